"""Euclidean norms that neither overflow nor underflow, at the cost of one pass."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_suite.arrays.dtypes import abs_square, widen

# Below this, a sum of float32 squares may have lost a noticeable part to underflow.
_SMALLEST_TRUSTED_SUM = 1e-24


def norms(arrays: Sequence[jax.Array | None]) -> jax.Array:
    """The norm of each array, or 0 for `None`. It is finite exactly when the array is.

    The plain sum of squares nearly always serves. One `cond` covers the whole list, because
    each costs a round trip to the host on a GPU.
    """
    if not arrays:
        return jnp.zeros(0, jnp.float32)
    zero = jnp.zeros((), jnp.float32)
    squares = jnp.stack([zero if x is None else _sum_of_squares(x) for x in arrays])
    total = squares.sum()

    def rescaled() -> jax.Array:
        return jnp.stack([zero if x is None else _rescaled_norm(x) for x in arrays])

    trusted = jnp.isfinite(total) & (total > _SMALLEST_TRUSTED_SUM)
    return lax.cond(trusted, lambda: jnp.sqrt(squares), rescaled)


def norm(x: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    """The norm over `axes`, which are kept, or over everything. It takes two passes."""
    magnitude, keep = jnp.abs(widen(x)), axes is not None
    peak = jnp.max(magnitude, axes, keepdims=keep, initial=0)
    limits = jnp.finfo(peak.dtype)
    unit = jnp.clip(peak, limits.tiny, 1 / limits.tiny)  # Its reciprocal must be normal too.
    return _saturating_product(unit, jnp.sum((magnitude / unit) ** 2, axes, keepdims=keep))


@jax.jit
def _sum_of_squares(x: jax.Array) -> jax.Array:
    return jnp.sum(abs_square(widen(x)))


@jax.jit
def _rescaled_norm(x: jax.Array) -> jax.Array:
    """One pass that sums the squares at three scales, then takes the first that is in range."""
    magnitude = jnp.abs(widen(x))
    shift = 2.0 ** (jnp.finfo(magnitude.dtype).maxexp * 11 // 16)
    units = (1 / shift, 1.0, shift)
    squares = tuple((magnitude / unit) ** 2 for unit in units)
    # A variadic reduction consumes its operands as they are computed, so it needs no scratch.
    add = functools.partial(jax.tree.map, jnp.add)
    sums = lax.reduce(squares, (jnp.zeros((), magnitude.dtype),) * 3, add, range(x.ndim)[-1:])
    small, plain, large = (
        _saturating_product(unit, part.sum()) for unit, part in zip(units, sums, strict=True)
    )
    return jnp.where(jnp.isfinite(small), small, jnp.where(jnp.isfinite(plain), plain, large))


def _saturating_product(unit: jax.Array | float, sum_of_squares: jax.Array) -> jax.Array:
    """`unit * sqrt(sum_of_squares)`, kept finite if the sum is."""
    root = jnp.sqrt(sum_of_squares)
    return jnp.where(jnp.isfinite(root), jnp.minimum(unit * root, jnp.finfo(root.dtype).max), root)
