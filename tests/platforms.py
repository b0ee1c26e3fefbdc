"""Running the suite on an accelerator, and an accelerator's code on the CPU."""

import os
import types

import jax
import pytest
from jax import lax

from jaxopt_suite.arrays import platforms

PLATFORMS = ("cpu", "cuda", "tpu")

code_for = jax.make_user_context(None)
"""Within `with code_for("tpu"):` the package traces its TPU code, whatever will compile it."""


def _platform_dependent(*args, default, **branches):
    if code_for.value is None:
        return lax.platform_dependent(*args, default=default, **branches)
    return branches.get(code_for.value, default)(*args)


platforms.lax = types.SimpleNamespace(**vars(lax) | {"platform_dependent": _platform_dependent})


def use_accelerator():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share the card.
    jax.config.update("jax_default_matmul_precision", "highest")  # Tolerances are float32's.
    if jax.default_backend() == "cpu":
        raise pytest.UsageError(
            "--accelerator: JAX finds no GPU or TPU. Install its plugin, as with "
            "JAXOPT_SUITE_EXTRAS=cuda13, and leave JAX_PLATFORMS unset."
        )


def suits_an_accelerator(item):
    """Doctests print a CPU's digits, and some count on its four devices."""
    return not (item.get_closest_marker("cpu") or isinstance(item, pytest.DoctestItem))
