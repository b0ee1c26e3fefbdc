"""A moving average of the weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxopt_suite.arrays.dtypes import is_inexact, wide_dtype, widen
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.arrays.rounding import dithered
from jaxopt_suite.core import checks, states
from jaxopt_suite.core.accessors import in_group, merge
from jaxopt_suite.core.call import Call, Result, where
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import (
    Optimizer,
    State,
    Wrapper,
    add_update,
    config_type,
    optimizer_of,
)
from jaxopt_suite.core.states import WrapperState
from jaxopt_suite.core.tree import PyTree, Tree
from jaxopt_suite.wrappers.accumulate import Accumulate

_STALLING_DECAY = (
    0.99  # Up to this, rounding leaves the average within 50 last places of the truth.
)


@WrapperState("average_weights", starts_from="weights")
class AverageState(NamedTuple):
    """A moving average of the weights."""

    average: PyTree
    inner: State


@dataclasses.dataclass(frozen=True, eq=False)
class AverageWeights(Wrapper):
    name = "average_weights"

    decay: float

    def init(self, tree: Tree, params: Sequence[jax.Array | None]) -> AverageState:
        def start(leaf: Any, param: jax.Array | None) -> jax.Array | None:
            if param is not None:
                return jnp.array(param, wide_dtype(param.dtype))
            # Integer leaves are copied so that the average is a whole model.
            return None if leaf is None or is_inexact(leaf) else jnp.array(leaf)

        average = tree.unflatten(map(start, tree.leaves, params))
        return AverageState(average, self.inner.init(tree, params))

    def step(self, call: Call, state: AverageState) -> Result:
        self.expect(state, AverageState)
        params = call.require_params("average_weights")
        outputs, inner = self.inner.step(call, state.inner)

        def follow(average: Any, param: jax.Array | None, output: Any) -> Any:
            if param is None or output is None:
                return average
            new = output if call.applying else add_update(param, output)
            change = (1 - self.decay) * (widen(new) - average)
            if self.decay > _STALLING_DECAY:
                change = dithered(change, average, sum(after for (_, (after, _)) in counts))
            return average + change

        old = call.tree.flatten(state.average, "the state")
        call.tree.check_shapes(old, "the state")
        counts = [*zip(states.counts(state.inner), states.counts(inner), strict=True)]
        updated = jnp.stack([before != after for (before, _), (after, _) in counts]).any()

        def moved() -> list[Any]:
            return list(map(follow, old, params, outputs))

        def under_cond() -> list[Any]:
            return lax.cond(updated, moved, lambda: old)

        if self.inner.contains(Accumulate):  # Most calls make no update.
            average = under_cond()
        else:  # Without a branch, an accelerator fuses the average into the rule's kernel.
            average = by_platform(cpu=under_cond, accelerator=lambda: where(updated, moved(), old))
        return outputs, AverageState(call.tree.unflatten(average), inner)


@config_type(AverageWeights.name)
def average_weights(opt: optax.GradientTransformation, decay: float) -> Optimizer:
    """Track an exponential moving average of the weights, which `averaged_params` reads.

    It starts at the initial weights. After each update, but not after a skipped or accumulating
    call, average ← decay·average + (1 − decay)·weights. It is held in float32 or wider, and every
    row moves, also under a sparse gradient. A change too small for float32 is rounded without bias,
    so the average does not stall however near to 1 `decay` is.

    Example:
        >>> opt, w = js.average_weights(js.sgd(1.0), 0.75), jnp.zeros(1)
        >>> w, state = opt.apply(jnp.array([4.0]), opt.init(w), w)
        >>> w.tolist(), js.averaged_params(state).tolist()
        ([-4.0], [-1.0])
    """
    decay = checks.static_number("average_weights", "decay", decay, checks.DECAY)
    return optimizer_of(AverageWeights(stage_of("average_weights", opt), decay))


def averaged_params(state: State, *, group: str | None = None) -> PyTree:
    """The average that `average_weights` tracks, in float32 or wider.

    A leaf that is frozen outside `average_weights` has no average. It comes from `state.params` if
    `state` is a `TrainState`, and is otherwise `None`.
    """
    found = in_group("averaged_params", state, states.find(state, AverageState), group)
    if not found:
        raise ValueError("averaged_params: wrap the optimizer in js.average_weights first")
    fallback = [state.params] if hasattr(state, "params") else []
    return merge([node.average for node in found] + fallback)
