"""The norms of each leaf's gradient, update and weights."""

from collections.abc import Sequence

import jax

from jaxopt_suite.arrays import norms
from jaxopt_suite.arrays.dtypes import times, widen
from jaxopt_suite.arrays.sparse import dense
from jaxopt_suite.core.call import Call

KINDS = ("grad_norm", "update_norm", "weight_norm")
"""Each is followed by `/` and a leaf's path in the name of a metric."""


def leaf_norms(
    call: Call, new: Sequence[jax.Array], trained: Sequence[bool], stacked: Sequence[bool]
) -> dict[str, jax.Array]:
    """The metrics for a call with an unscaled gradient, after which the weights were `new`."""
    measured, metrics = call.measured()[1], {}
    for i, (grad, old) in enumerate(zip(call.grads, call.tree.leaves, strict=True)):
        if grad is None or not trained[i]:
            continue
        norm = _layer_norms if stacked[i] and old.ndim else norms.fused_norm
        of_grad = times(norm(dense(grad)), call.factor_of(i)) if stacked[i] else measured[i]
        values = of_grad, norm(widen(new[i]) - widen(old)), norm(new[i])
        for kind, value in zip(KINDS, values, strict=True):
            metrics[f"{kind}/{call.tree.names[i]}"] = value
    return metrics


def _layer_norms(x: jax.Array) -> jax.Array:
    return norms.norm(x, tuple(range(1, x.ndim))).reshape(len(x))
