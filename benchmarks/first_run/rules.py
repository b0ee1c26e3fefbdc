"""Every exported rule, in float32."""

import functools
from typing import Any

import jaxopt_suite as js
from benchmarks import numpy_reference
from benchmarks.first_run import Section
from benchmarks.first_run.checks import SIDE, Check, checking, exported

NOTE = (
    "Ten steps on a matrix, a vector and a table with sparse gradients, against NumPy in float64. "
    "The error is the worst leaf's distance from NumPy's, over the distance that it moved."
)
RATES = {"adadelta": 10.0, "lars": 10.0}  # At the others' rate they would move too little to judge.
OPTIONS = {
    "sgd": {"momentum": 0.9},
    "adamw": {"weight_decay": 0.1},
    "adafactor": {"min_dim_size_to_factor": SIDE},
}
OUR_OPTIONS = {
    "muon": {"matrices": "kernel", "ns_dtype": "float32"},
    "soap": {"matrices": "kernel"},
}


def pair(name: str, rate: float = 0.05, **ours: Any) -> tuple[js.Optimizer, numpy_reference.Rule]:
    """A rule and its twin."""
    rate, options = RATES.get(name, rate), OPTIONS.get(name, {})
    opt = getattr(js, name)(rate, **options | OUR_OPTIONS.get(name, {}) | ours)
    return opt, numpy_reference.Rule(name, rate, **options)


def check(name: str) -> Check:
    return Check(*pair(name))


def section(small: bool) -> Section:
    names = ["adamw"] if small else exported("optimizers")
    return checking(NOTE, "Rule", {name: functools.partial(check, name) for name in names})
