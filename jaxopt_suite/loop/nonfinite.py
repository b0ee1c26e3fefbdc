"""Finding where the infs and NaNs of a failing run come from."""

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays.dtypes import is_inexact
from jaxopt_suite.core.tree import PyTree, Tree, some
from jaxopt_suite.step.state import TrainState
from jaxopt_suite.step.trainer import Trainer


def nonfinite_names(tree: PyTree) -> list[str]:
    """The paths of the leaves that hold an inf or a NaN."""
    flat = Tree(tree)
    floating = {name: x for name, x in zip(flat.names, flat.leaves, strict=True) if is_inexact(x)}
    finite = jax.device_get(_finite(list(floating.values())))
    return [name for name, ok in zip(floating, finite, strict=True) if not ok]


@jax.jit
def _finite(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jnp.isfinite(x).all() for x in leaves]


def diagnose(trainer: Trainer, state: TrainState, batch: PyTree, loss: float) -> str:
    """A few sentences on what is non-finite in a step from `state` on `batch`."""
    if leaves := trainer.nonfinite_leaves(state, batch):
        others = f" (and {len(leaves) - 1} more)" if len(leaves) > 1 else ""
        found = f"The first leaf with a non-finite gradient is {leaves[0]!r}{others}."
    else:
        found = "Every leaf's gradient is finite, so look at the loss and its weight."
    sources = {"batch": batch, "weights": state.params, "model state": state.model_state}
    found += f" The loss is {loss:g}."
    for source, tree in sources.items():
        if names := nonfinite_names(tree):
            where = f", at {some(names)}" if any(names) else ""
            found += f" There is an inf or a NaN in the {source}{where}."
    return found
