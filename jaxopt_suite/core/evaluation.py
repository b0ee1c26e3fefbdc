"""The weights to evaluate, for rules that train other ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite.arrays import rounding, storage
from jaxopt_suite.arrays.dtypes import widen
from jaxopt_suite.arrays.explicit import on_auto_axes
from jaxopt_suite.arrays.storage import Stored
from jaxopt_suite.core import states
from jaxopt_suite.core.rule import RuleState
from jaxopt_suite.core.stage import State
from jaxopt_suite.core.tree import PyTree, Tree, leaves_with_paths, show
from jaxopt_suite.modules import variables

OFFSET = "eval_offset"
"""A rule with a slot of this name is evaluated at each weight plus that slot."""


def eval_params(state: State, params: PyTree = None) -> PyTree:
    """The weights to evaluate and export, with the dtypes and sharding of `params`.

    For `schedule_free_adamw` they are the average that it keeps. For any other rule they are
    `params` themselves. Go on training with `params`, never with these.

    Args:
        state: An optimizer's state, or anything that holds one.
        params: The weights being trained. They may be left out if `state` is a `TrainState`.

    Example:
        >>> opt, w = js.schedule_free_adamw(0.5), jnp.zeros(1)
        >>> state = opt.init(w)
        >>> for _ in range(2):
        ...     w, state = opt.apply(jnp.ones(1), state, w)
        >>> round(w.item(), 3), round(js.eval_params(state, w).item(), 3)
        (-0.775, -0.75)
    """
    if params is None:
        if not hasattr(state, "params"):
            raise TypeError("eval_params needs the weights: call eval_params(state, params)")
        params = state.params
    rules = [rule for rule, _ in states.find(state, RuleState) if OFFSET in rule.slots]
    if not rules:
        if states.find(params, RuleState):
            raise TypeError("eval_params: the order is (state, params), with the weights second")
        hidden = any(OFFSET in path for path, _ in leaves_with_paths(state))
        if hidden or isinstance(state, optax.GradientTransformation):
            raise TypeError(
                f"eval_params: expected a state as init makes it, got a {type(state).__name__}. "
                "For an nnx.Optimizer, pass its opt_state."
            )
        return params
    tree = Tree(params)
    weights = dict(zip(tree.paths, tree.leaves, strict=True))
    for rule in rules:
        parts = rule.slots[OFFSET], rule.scales.get(OFFSET), rule.residual
        offsets, scales, residuals = (dict(leaves_with_paths(part)) for part in parts)
        for path, offset in offsets.items():
            if offset is None:
                continue
            if weights.get(path) is None or np.shape(weights[path]) != offset.shape:
                raise ValueError(
                    f"eval_params: this state trains a leaf {show(path)!r} of shape "
                    f"{offset.shape}, which these weights do not have"
                )
            stored = Stored(offset, scales.get(path))
            weights[path] = shifted(weights[path], stored, residuals.get(path))
    return variables.tied(tree.unflatten(weights.values()))


def without_offsets(state: State) -> State:
    """`state`, such that the weights being trained are also those to evaluate."""

    def clear(rule: RuleState, _: Any) -> RuleState:
        if OFFSET not in rule.slots:
            return rule
        zeros = jax.tree.map(jnp.zeros_like, rule.slots[OFFSET])
        return rule._replace(slots={**rule.slots, OFFSET: zeros})

    return states.rewrite(state, (RuleState,), clear)


def shifted(weight: Any, offset: Stored, residual: jax.Array | None) -> jax.Array:
    """The weight, with any bits that its residual holds, plus the offset."""
    result = on_auto_axes(_shifted, weight, offset, residual, like=weight)
    if isinstance(result, jax.core.Tracer) or not getattr(weight, "committed", False):
        return result
    return jax.device_put(result, weight.sharding)


@jax.jit
def _shifted(weight: jax.Array, offset: Stored, residual: jax.Array | None) -> jax.Array:
    exact = widen(weight) if residual is None else rounding.with_residual(weight, residual)
    return (exact + storage.decode(offset)).astype(weight.dtype)
