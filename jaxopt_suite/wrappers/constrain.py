"""Projecting the weights after each update."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.arrays.dtypes import widen
from jaxopt_suite.arrays.sparse import dense
from jaxopt_suite.core.call import Call, Result, only
from jaxopt_suite.core.evaluation import OFFSET
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import (
    Optimizer,
    Stage,
    State,
    Wrapper,
    add_update,
    config_type,
    optimizer_of,
)
from jaxopt_suite.core.tree import PyTree, Tree
from jaxopt_suite.engine.rule import Rule
from jaxopt_suite.wrappers._updates import if_updated
from jaxopt_suite.wrappers.average_weights import AverageWeights

Projection = Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Constrain(Wrapper):
    name = "constrain"

    fn: Projection

    def step(self, call: Call, state: State) -> Result:
        trained = [stage is not None for stage in self.trained_by(call.tree)]
        params = only(call.require_params("constrain"), trained)
        outputs, after = self.inner.step(call, state)

        def whole(param: jax.Array | None, output: Any) -> jax.Array | None:
            """A leaf's output as an array, even if its gradient was sparse or absent."""
            if param is None or output is not None:
                return None if output is None else dense(output)
            return param if call.applying else jnp.zeros_like(widen(param))

        def projected() -> list[Any]:
            moved = outputs if call.applying else jax.tree.map(add_update, params, outputs)
            new = self._project(call.tree, moved)
            if call.applying:
                return new
            return jax.tree.map(lambda x, param: widen(x) - widen(param), new, params)

        outputs = list(map(whole, params, outputs))
        return if_updated(self.inner, state, after, projected, outputs), after

    def _project(self, tree: Tree, weights: list[Any]) -> list[Any]:
        what = "the weights that constrain's fn returns"
        new = tree.flatten(self.fn(tree.unflatten(jax.tree.map(widen, weights))), what)
        tree.check_shapes(new, what)
        for name, before, x in zip(tree.names, weights, new, strict=True):
            if (before is None) != (x is None):
                got = "None for the trained" if x is None else "a value for the untrained"
                raise ValueError(f"constrain: fn returns {got} leaf {name!r}")
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, weights)


def _inside_averages(stage: Stage, fn: Projection) -> Stage:
    """`stage` with the constraint, placed where every average sees its result."""
    if not stage.contains(AverageWeights):
        return Constrain(stage, fn)
    if not isinstance(stage, Wrapper):
        raise ValueError(
            "constrain: an average_weights inside a partition would miss the projection. Write "
            "average_weights(constrain(partition({...}), fn), decay)."
        )
    return dataclasses.replace(stage, inner=_inside_averages(stage.inner, fn))


@config_type(Constrain.name)
def constrain(opt: optax.GradientTransformation, fn: Projection) -> Optimizer:
    """Replace the weights by `fn(weights)` after each update of `opt`.

    An `average_weights` sees the projected weights, on whichever side of this wrapper it is. With
    `apply` the weights are exactly what `fn` returns, cast to their dtypes. Adding the result of
    `update` reaches them only up to rounding. All of a sparse table is projected.

    Args:
        opt: Our optimizer, or any optax transformation.
        fn: A function such as those of `optax.projections`. It gets the weights in float32 or
            wider, with `None` for those that `opt` does not train, and returns the same tree.

    Example:
        >>> opt = js.constrain(js.sgd(1.0), optax.projections.projection_non_negative)
        >>> w = jnp.ones(2)
        >>> opt.apply(jnp.array([0.5, 3.0]), opt.init(w), w)[0].tolist()
        [0.5, 0.0]
    """
    inner = stage_of("constrain", opt)
    if not callable(fn):
        raise TypeError(f"constrain: fn must be a function from weights to weights, got {fn!r}")
    for rule in inner.innermost():
        if isinstance(rule, Rule) and OFFSET in rule.slots:
            raise ValueError(
                f"constrain: {rule.name} evaluates other weights than those that it trains, and "
                "they would break the constraint. Use a rule such as adamw."
            )
    return optimizer_of(_inside_averages(inner, fn))
