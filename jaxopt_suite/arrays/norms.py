"""Euclidean norms that neither overflow nor underflow, at the cost of one pass."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_suite.arrays.dtypes import abs_square, times, widen


def norms(arrays: Sequence[jax.Array | None]) -> jax.Array:
    """The norm of each array, or 0 for `None`. It is finite exactly when the array is.

    The plain sum of squares nearly always serves, so the second pass is under a `cond`. One covers
    the whole list, because each costs a round trip to the host on a GPU.
    """
    if not arrays:
        return jnp.zeros(0, jnp.float32)
    zero = jnp.zeros((), jnp.float32)
    squares = [zero if x is None else _sum_of_squares(x) for x in arrays]
    stacked = jnp.stack(squares)

    def rescaled() -> jax.Array:
        pairs = zip(arrays, squares, strict=True)
        return jnp.stack([zero if x is None else _rescaled_norm(x, plain) for x, plain in pairs])

    return lax.cond(_shift(stacked.sum()) == 1, lambda: root(stacked), rescaled)


def norm(x: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    """The norm over `axes`, which are kept, or over everything. It always takes two passes."""
    return _rescaled_norm(x, _sum_of_squares(x, axes=axes), axes=axes)


@jax.custom_jvp
def root(squares: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0, so that meta-gradients survive a zero leaf."""
    return jnp.sqrt(squares)


root.defjvps(lambda tangent, y, _: tangent / jnp.where(y > 0, 2 * y, jnp.inf))


@jax.jit(static_argnames="axes")
def _sum_of_squares(x: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    return jnp.sum(abs_square(widen(x)), axes, keepdims=axes is not None)


@jax.jit(static_argnames="axes")
def _rescaled_norm(
    x: jax.Array, plain: jax.Array, axes: tuple[int, ...] | None = None
) -> jax.Array:
    shift, limits = _shift(plain), jnp.finfo(plain.dtype)
    # Adding this changes no sum, but stops LLVM from turning (x·shift)² into x²·shift². It is no
    # constant, because XLA would store one that several leaves share at their full size.
    nothing = jnp.minimum(shift, limits.tiny)
    shifted = root(_sum_of_squares(times(x, shift) + nothing, axes))
    return jnp.where(jnp.isfinite(shifted), jnp.minimum(shifted / shift, limits.max), shifted)


def _shift(sum_of_squares: jax.Array) -> jax.Array:
    """A power of two by which to multiply an array so that its sum of squares is in range."""
    limits = jnp.finfo(sum_of_squares.dtype)
    large = 2.0 ** (limits.maxexp * 11 // 16)
    underflowed = sum_of_squares < float(limits.tiny) ** (2 / 3)
    shift = jnp.where(jnp.isfinite(sum_of_squares), jnp.where(underflowed, large, 1), 1 / large)
    return shift.astype(sum_of_squares.dtype)
