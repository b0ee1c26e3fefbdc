"""A moving average of the weights."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.arrays.dtypes import is_inexact, times, wide_dtype, widen
from jaxopt_suite.arrays.rounding import dithered
from jaxopt_suite.core import checks, states
from jaxopt_suite.core.accessors import in_group, merge, step_count
from jaxopt_suite.core.call import Call, Result
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.hyperparams import check_hyperparam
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
from jaxopt_suite.modules import variables
from jaxopt_suite.wrappers._updates import if_updated

# Up to this decay, rounding leaves the average within 50 last places of the truth.
_STALLING_DECAY = 0.99


@WrapperState("average_weights", starts_from="weights")
class AverageState(NamedTuple):
    """A moving average of the weights. With `debias`, `inner` is a `DebiasState`."""

    average: PyTree
    inner: State


@WrapperState("debias")
class DebiasState(NamedTuple):
    """What an average that began at zero would be by now, if all the weights had been 1."""

    mass: jax.Array
    inner: State


@dataclasses.dataclass(frozen=True, eq=False)
class AverageWeights(Wrapper):
    name = "average_weights"

    decay: float | optax.Schedule
    debias: bool

    def init(self, tree: Tree, params: Sequence[jax.Array | None]) -> AverageState:
        def start(leaf: Any, param: jax.Array | None) -> jax.Array | None:
            if param is not None:
                return jnp.array(param, wide_dtype(param.dtype))
            # Integer leaves are copied so that the average is a whole model.
            return None if leaf is None or is_inexact(leaf) else jnp.array(leaf)

        inner = self.inner.init(tree, params)
        inner = DebiasState(jnp.zeros((), float), inner) if self.debias else inner
        return AverageState(tree.unflatten(map(start, tree.leaves, params)), inner)

    def step(self, call: Call, state: AverageState) -> Result:
        self.expect(state, AverageState)
        if self.debias != isinstance(state.inner, DebiasState):
            raise ValueError(f"average_weights: this state was made with debias={not self.debias}")
        mass, before = state.inner if self.debias else (None, state.inner)
        params = call.require_params("average_weights")
        outputs, after = self.inner.step(call, before)
        old = call.tree.flatten(state.average, "the state")
        call.tree.check_shapes(old, "the state")

        def follow(rate: Any, average: Any, param: jax.Array | None, output: Any) -> Any:
            if param is None or output is None:
                return average
            new = output if call.applying else add_update(param, output)
            change = times(widen(new) - average, rate)
            if callable(self.decay) or self.decay > _STALLING_DECAY:
                change = dithered(change, average, sum(count for count, _ in states.counts(after)))
            return average + change

        def moved() -> tuple[list[Any], jax.Array | None]:
            rate, new_mass = self._rate(before), None
            if mass is not None:
                new_mass = (mass + rate * (1 - mass)).astype(mass.dtype)
                rate = rate / jnp.where(new_mass > 0, new_mass, 1)
            return list(map(functools.partial(follow, rate), old, params, outputs)), new_mass

        average, mass = if_updated(self.inner, before, after, moved, (old, mass))
        inner = after if mass is None else DebiasState(mass, after)
        return outputs, AverageState(call.tree.unflatten(average), inner)

    def arguments(self) -> dict[str, Any]:
        return {k: x for k, x in super().arguments().items() if k != "debias" or x}

    def _rate(self, before: State) -> Any:
        """1 − decay, for the update that follows the wrapped state `before`."""
        if not callable(self.decay):
            return 1 - self.decay
        decay = jnp.asarray(self.decay(step_count(before)), float)
        if decay.shape:
            raise ValueError(f"average_weights: decay must give a scalar, got shape {decay.shape}")
        return 1 - jnp.clip(decay, 0, 1)


@config_type(AverageWeights.name)
def average_weights(
    opt: optax.GradientTransformation, decay: float | optax.Schedule, *, debias: bool = False
) -> Optimizer:
    """Track an exponential moving average of the weights, which `averaged_params` reads.

    It starts at the initial weights. After each update, but not after a skipped or accumulating
    call, average ← decay·average + (1 − decay)·weights. It is held in float32 or wider, and every
    row moves, also under a sparse gradient. A change too small for float32 is rounded without bias,
    so the average does not stall however near to 1 `decay` is.

    Args:
        opt: Our optimizer, or any optax transformation.
        decay: A number, or a schedule that is called with the number of earlier updates and
            clipped to [0, 1]. `lambda n: n / (n + 1)` gives the plain mean.
        debias: Whether to leave the initial weights out, as Adam's bias correction does.

    Example:
        >>> opt, w = js.average_weights(js.sgd(1.0), 0.75), jnp.zeros(1)
        >>> w, state = opt.apply(jnp.array([4.0]), opt.init(w), w)
        >>> w.tolist(), js.averaged_params(state).tolist()
        ([-4.0], [-1.0])
    """
    if callable(decay):
        check_hyperparam("average_weights", "decay", decay, {})
    else:
        decay = checks.static_number("average_weights", "decay", decay, checks.DECAY)
    debias = checks.flag("average_weights", "debias", debias)
    return optimizer_of(AverageWeights(stage_of("average_weights", opt), decay, debias))


def averaged_params(state: State, *, group: str | None = None) -> PyTree:
    """The average that `average_weights` tracks, in float32 or wider.

    A leaf that is frozen outside `average_weights` has no average. It comes from `state.params` if
    `state` is a `TrainState`, and is otherwise `None`.
    """
    found = in_group("averaged_params", state, states.find(state, AverageState), group)
    if not found:
        raise ValueError("averaged_params: wrap the optimizer in js.average_weights first")
    fallback = [state.params] if hasattr(state, "params") else []
    *_, last = trees = [node.average for node in found] + fallback
    tree = Tree(last)  # After `model.eval()`, an NNX module's structure differs from its average's.
    return variables.tied(tree.unflatten(merge([tree.flatten(x, "the average") for x in trees])))
