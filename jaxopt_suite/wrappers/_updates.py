"""For wrappers whose work follows an update, and not a skipped or accumulating call."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax

from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.core import states
from jaxopt_suite.core.call import where
from jaxopt_suite.core.optimizer import Stage, State
from jaxopt_suite.wrappers.accumulate import Accumulate

T = TypeVar("T")


def if_updated(stage: Stage, before: State, after: State, new: Callable[[], T], old: T) -> T:
    """`new()` if `stage` made an update between these two of its states, and otherwise `old`."""
    counts = zip(states.counts(before), states.counts(after), strict=True)
    updated = jnp.stack([first != second for (first, _), (second, _) in counts]).any()

    def under_cond() -> T:
        return lax.cond(updated, new, lambda: old)

    if stage.contains(Accumulate):  # Most calls make no update.
        return under_cond()
    # Without a branch, an accelerator fuses the work into the rule's kernel.
    return by_platform(cpu=under_cond, accelerator=lambda: where(updated, new(), old))
