"""Rounding float32 to 16 bits: to nearest, stochastically, or keeping the rest as a residual."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxopt_suite.arrays.landmarks import landmark

_EXPONENT = 0x7F800000
_GOLDEN_RATIO = 0x9E3779B9
_RESIDUAL_STEPS = 2.0**16


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


@functools.partial(landmark, static=(1,))
def cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x` as a `dtype` that it fits. A kernel neither saturates it, nor rounds it to 16 bits."""
    return x.astype(dtype)


def mix(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def random_bits(
    seed: jax.Array, shape: tuple[int, ...], rows: jax.Array | None = None
) -> jax.Array:
    """32 bits for each element, from a well-mixed seed and the element's position alone.

    So every device, every sharding and a resumed run all draw the same bits. For an array that was
    gathered from a table, `rows` are its indices, and it gets the bits that those rows would get.
    """
    return mix(counter(seed, shape, rows))


@functools.partial(landmark, static=(1,))
def counter(seed: jax.Array, shape: tuple[int, ...], rows: jax.Array | None) -> jax.Array:
    """`counter_at` each element's index in the flattened array."""
    total = seed  # Start from the seed, so that XLA finds no large constant to fold and store.
    for axis, length in enumerate(shape):
        index = jnp.arange(length) if axis or rows is None else rows
        stride = jnp.uint32(math.prod(shape[axis + 1 :]) * _GOLDEN_RATIO % 2**32)
        total = total[..., None] + lax.expand_dims(index.astype(jnp.uint32), range(axis)) * stride
    return total


def counter_at(seed: jax.Array, position: jax.Array) -> jax.Array:
    return seed + position * np.uint32(_GOLDEN_RATIO)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_nearest(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The float32 nearest to `x` that `dtype` can hold. Its derivative is 1, as a cast's is.

    A pair of casts will not do: XLA may remove it, to keep "excess precision".
    """
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype == jnp.bfloat16:
        return rounded
    step = float(info.smallest_subnormal)  # `reduce_precision` flushes subnormals to zero.
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / step) * step, rounded)


round_nearest.defjvp(lambda dtype, x, tangents: (round_nearest(x[0], dtype), tangents[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_stochastically(x: jax.Array, dtype: DTypeLike, bits: jax.Array) -> jax.Array:
    """One of the two float32s around `x` that `dtype` can hold, equal to `x` on average."""
    info = jnp.finfo(dtype)
    dropped = 23 - info.nmant

    def truncate_with_noise(y: jax.Array) -> jax.Array:
        return from_bits((to_bits(y) + (bits >> (32 - dropped))) >> dropped << dropped)

    if dtype == jnp.bfloat16:
        rounded = truncate_with_noise(x)
    else:  # Subnormals are spaced like the first normal binade, so they are rounded there.
        offset = jnp.where(jnp.abs(x) < float(info.tiny), jnp.sign(x) * float(info.tiny), 0)
        rounded = truncate_with_noise(x + offset) - offset
    return jnp.where(jnp.isnan(x), x, rounded)


round_stochastically.defjvp(  # Its mean is `x`, so its derivative is 1.
    lambda dtype, x, tangents: (round_stochastically(x[0], dtype, x[1]), tangents[0])
)


def dithered(change: jax.Array, total: jax.Array, count: Any) -> jax.Array:
    """A `change` that adding to the float32 `total` does not lose, on average over `count`.

    A small one is rounded to whole last places of `total`, up or down by a threshold that sweeps
    [0, 1) evenly. So the errors of successive steps cancel, and no element needs random bits.
    """
    if total.dtype == jnp.complex64:
        parts = (dithered(part(change), part(total), count) for part in (jnp.real, jnp.imag))
        return lax.complex(*parts)
    if total.dtype != jnp.float32:
        return change
    threshold = (count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_RATIO) >> 16).astype(jnp.float32)
    exact, binade = lax.stop_gradient(change), from_bits(to_bits(total) & jnp.uint32(_EXPONENT))
    place = binade * float(jnp.finfo(jnp.float32).eps)
    small = jnp.abs(exact) < 256 * place
    rounded = jnp.floor(exact / jnp.where(small, place, 1) + (threshold + 0.5) / 2**16) * place
    return change + jnp.where(small, rounded - exact, 0)


def _residual_unit(rounded: jax.Array, dtype: DTypeLike) -> jax.Array:
    """1/65536 of the spacing of `dtype` at `rounded`."""
    info = jnp.finfo(dtype)
    binade = from_bits(to_bits(rounded) & jnp.uint32(_EXPONENT))
    binade = jnp.clip(binade, max(float(info.tiny), 2.0**-100), 2.0**127)
    return binade * (float(info.eps) / _RESIDUAL_STEPS)


def residual_of(x: jax.Array, rounded: jax.Array, dtype: DTypeLike) -> jax.Array:
    """What rounding `x` to `dtype` dropped, as an int16 fraction of the spacing there."""
    steps = jnp.round((x - rounded) / _residual_unit(rounded, dtype))
    return jnp.clip(steps, -_RESIDUAL_STEPS / 2, _RESIDUAL_STEPS / 2 - 1).astype(jnp.int16)


def with_residual(weight: jax.Array, residual: jax.Array) -> jax.Array:
    """The float32 that a 16-bit weight and its residual stand for."""
    rounded = round_nearest(weight.astype(jnp.float32), weight.dtype)
    return rounded + residual.astype(jnp.float32) * _residual_unit(rounded, weight.dtype)
