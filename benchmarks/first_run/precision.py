"""16-bit weights, bfloat16 products and small state, where a card's compiler differs most."""

import functools
from typing import Any

from benchmarks.first_run import Section
from benchmarks.first_run.checks import Check, bias, checking
from benchmarks.first_run.rules import pair

NOTE = (
    "The limits are those of each format's rounding. 16-bit weights take steps that rounding to "
    "nearest would mostly lose. For stochastic rounding, the error is only that along the move."
)


def small_steps(dtype: str, rate: float, rounding: str, **how: Any) -> Check:
    return Check(*pair("adamw", rate, rounding=rounding), dtype=dtype, steps=400, **how)


def small_state(name: str, dtype: str, limit: float) -> Check:
    return Check(*pair(name, state_dtype=dtype), limit)


def section(small: bool) -> Section:
    checks = {
        "compensated bfloat16 weights": lambda: small_steps(
            "bfloat16", 5e-4, "compensated", limit=0.03
        ),
        "compensated float16 weights": lambda: small_steps(
            "float16", 6e-5, "compensated", limit=0.03
        ),
        "stochastic bfloat16 weights": lambda: small_steps(
            "bfloat16", 5e-4, "stochastic", limit=0.02, measure=bias
        ),
        "muon, iterating in bfloat16": lambda: Check(*pair("muon", ns_dtype="bfloat16"), 0.05),
        "adamw, bfloat16 state": lambda: small_state("adamw", "bfloat16", 0.01),
    }
    for name in ("adamw", "adafactor", "muon"):  # By element, factored, and as a whole matrix.
        checks[f"{name}, int8 state"] = functools.partial(small_state, name, "int8", 0.1)
    return checking(NOTE, "Setting", dict([*checks.items()][:1]) if small else checks)
