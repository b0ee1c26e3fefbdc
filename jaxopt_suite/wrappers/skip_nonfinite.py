"""Dropping gradients that hold an inf or a NaN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.arrays.counts import plus
from jaxopt_suite.extend import Call, Optimizer, Tree, Wrapper, WrapperState
from jaxopt_suite.wrappers.all_reduce import AllReduce


@WrapperState("skip_nonfinite")
class SkipState(NamedTuple):
    """How many non-finite gradients were dropped, by this wrapper or outside it."""

    skipped: jax.Array
    inner: Any


class SkipNonfinite(Wrapper, name="skip_nonfinite"):
    guards = True

    def __post_init__(self) -> None:
        check_reduced(self)

    def init(self, tree: Tree, params: Sequence[jax.Array | None]) -> SkipState:
        return SkipState(jnp.zeros((), jnp.int32), self.inner.init(tree, params))

    def step(self, call: Call, state: SkipState) -> tuple[list[Any], SkipState]:
        self.expect(state, SkipState)
        call = call.checked(self.gain(call))
        outputs, inner = self.inner.step(call, state.inner)
        return outputs, SkipState(plus(state.skipped, call.overflow), inner)


def check_reduced(guard: Wrapper) -> None:
    """Raise if a wrapper that may skip a step would sit outside an `all_reduce`."""
    if guard.inner.contains(AllReduce):
        raise ValueError(
            f"{guard.name} outside all_reduce would let devices disagree on whether to skip. "
            f"Write all_reduce({guard.name}(opt), axis_name)."
        )


def skip_nonfinite(opt: optax.GradientTransformation) -> Optimizer:
    """Drop each gradient that holds an inf or a NaN, however many there are in a row.

    Such a call changes nothing but `skipped_count`: no weight decays and no step count advances.
    Outside `accumulate` it drops one micro-batch, and inside it the whole window.

    Example:
        >>> opt, w = js.skip_nonfinite(js.adamw(0.1)), jnp.ones(1)
        >>> w, state = opt.apply(jnp.array([jnp.nan]), opt.init(w), w)
        >>> w.tolist(), int(js.skipped_count(state))
        ([1.0], 1)
    """
    return SkipNonfinite.wrap(opt)
