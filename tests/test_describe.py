"""`describe` tells what an optimizer will do with each weight."""

import jax
import jax.numpy as jnp
import optax

import jaxopt_suite as js
from benchmarks.harness import nbytes
from benchmarks.workloads import abstract_tree


def summary(opt, params):
    rows = js.describe(opt, params).rows.items()
    return {name: (x.rule, x.decay, x.state_dtypes, x.state_bytes) for name, x in rows}


def test_groups_wrappers_and_formats():
    shapes = {"w": (64, 128), "b1": (8,), "table": (100, 4), "old": (3,), "other": ()}
    params = abstract_tree(shapes, "bfloat16") | {"steps": jnp.arange(3), "none": None}
    groups = {
        "table": ("table", js.adagrad(0.1, rowwise=True, rounding="stochastic")),
        "optax": ("other", optax.adam(0.1)),
        "rest": (True, js.muon(0.1, mask="^w", state_dtype="int8")),
    }
    opt = js.freeze(js.accumulate(js.partition(groups), 2), "old")
    window = ("float32", "bool")  # The accumulated sum, and a flag for each row.
    assert summary(opt, params) == {
        "b1": ("adamw", None, (*window, "int16"), 8 * (4 + 1 + 4 + 4 + 2)),
        "old": ("frozen", None, (), 0),
        "other": ("optax", None, ("float32",), 4 + 4 + 4),
        "table": ("adagrad", None, window, 400 * 4 + 100 + 100 * 4),
        "w": ("muon 64→128", 0.1, (*window, "int8", "int16"), 8192 * (4 + 1 + 2) + 64 + 128 * 4),
    }
    total = nbytes(jax.eval_shape(opt.init, params))
    assert f"8,604 weights; {total:,} bytes of state" in js.describe(opt, params)


def test_adafactors_own_decay_and_factors():
    opt = js.adafactor(0.1, weight_decay_rate=0.5, weight_decay_mask="big")
    assert summary(opt, abstract_tree({"big": (128, 256), "small": (4, 5)}, "float32")) == {
        "big": ("adafactor", 0.5, ("float32",), 4 * (128 + 256)),
        "small": ("adafactor, unfactored", None, ("float32",), 80),
    }


def test_a_bare_array_and_a_schedule():
    table = js.describe(js.sgd(0.1, weight_decay=js.schedules.constant(0.1)), jnp.ones(3))
    assert table.splitlines()[1].split() == ["-", "3", "float32", "sgd", "schedule", "-", "0"]


def test_tuples_are_shapes():
    assert summary(js.adam(0.1), {"w": (3, 4)}) == {"w": ("adam", None, ("float32",), 2 * 12 * 4)}
