"""Finding where the infs and NaNs of a failing run come from."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays.dtypes import is_inexact
from jaxopt_suite.core.tree import PyTree, Tree, some
from jaxopt_suite.loop.history import losses_in


def nonfinite_names(tree: PyTree) -> list[str]:
    """The paths of the leaves that hold an inf or a NaN."""
    flat = Tree(tree)
    floating = {name: x for name, x in zip(flat.names, flat.leaves, strict=True) if is_inexact(x)}
    finite = jax.device_get(_finite(list(floating.values())))
    return [name for name, ok in zip(floating, finite, strict=True) if not ok]


@jax.jit
def _finite(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jnp.isfinite(x).all() for x in leaves]


def gradient_report(leaves: list[str]) -> str:
    """A sentence on the leaves whose gradient is non-finite."""
    if not leaves:
        return "Every leaf's gradient is finite, so look at the loss and its weight."
    others = f" (and {len(leaves) - 1} more)" if len(leaves) > 1 else ""
    return f"The first leaf with a non-finite gradient is {leaves[0]!r}{others}."


def nonfinite_report(metrics: Mapping[str, Any], sources: Mapping[str, PyTree]) -> str:
    """A sentence on each of a step's losses, and on each source that holds an inf or a NaN."""
    found = [f"The {name} is {value:g}." for name, value in losses_in(metrics).items()]
    for source, tree in sources.items():
        if names := nonfinite_names(tree):
            where = f", at {some(names)}" if any(names) else ""
            found.append(f"There is an inf or a NaN in the {source}{where}.")
    return " ".join(found)
