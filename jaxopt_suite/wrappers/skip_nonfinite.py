"""Dropping gradients that hold an inf or a NaN."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.core.call import Call, Result
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import Optimizer, Stage, Wrapper, expect_state, optimizer_of
from jaxopt_suite.core.states import SkipState
from jaxopt_suite.core.tree import Tree
from jaxopt_suite.wrappers.all_reduce import AllReduce


@dataclasses.dataclass(frozen=True, eq=False)
class SkipNonfinite(Wrapper):
    def init(self, tree: Tree, params: Sequence[jax.Array | None]) -> SkipState:
        return SkipState(jnp.zeros((), jnp.int32), self.inner.init(tree, params))

    def step(self, call: Call, state: SkipState) -> Result:
        expect_state("skip_nonfinite", state, SkipState)
        call = call.checked()
        outputs, inner = self.inner.step(call, state.inner)
        return outputs, SkipState(state.skipped + call.overflow.astype(jnp.int32), inner)


def guarded_stage(owner: str, opt: optax.GradientTransformation) -> Stage:
    """The stage of `opt`, for a wrapper that will decide whether it runs."""
    inner = stage_of(owner, opt)
    if inner.contains(AllReduce):
        raise ValueError(
            f"{owner} outside all_reduce would let devices disagree on whether to skip. "
            f"Write all_reduce({owner}(opt), axis_name)."
        )
    return inner


def skip_nonfinite(opt: optax.GradientTransformation) -> Optimizer:
    """Drop each gradient that holds an inf or a NaN, however many there are in a row.

    Such a call changes nothing but `skipped_count`: no weight decays and no clock advances. Outside
    `accumulate` it drops one micro-batch, and inside it the whole window.

    Example:
        >>> opt, w = js.skip_nonfinite(js.adamw(0.1)), jnp.ones(1)
        >>> w, state = opt.apply(jnp.array([jnp.nan]), opt.init(w), w)
        >>> w.tolist(), int(js.skipped_count(state))
        ([1.0], 1)
    """
    return optimizer_of(SkipNonfinite(guarded_stage("skip_nonfinite", opt)))
