"""Counting updates in an int32, in a run of any length.

What a user or a schedule reads stops at 2³¹ − 1. Random bits and moving averages need a count that
still changes, so beyond that the stored one cycles through the negative numbers.
"""

from typing import Any

import jax
import jax.numpy as jnp

LAST = 2**31 - 1


def advanced(count: jax.Array) -> jax.Array:
    """The stored count after one more update. It always differs from `count`."""
    return jnp.where(count == -1, -LAST - 1, count + 1)


def saturated(count: jax.Array) -> jax.Array:
    """The number of updates that a stored count stands for, or `LAST` if there were more."""
    return jnp.where(count < 0, LAST, count)


def plus(total: jax.Array, flag: Any) -> jax.Array:
    """`total`, plus one if `flag` holds and the sum does not overflow."""
    return total + (flag & (total < LAST)).astype(total.dtype)
