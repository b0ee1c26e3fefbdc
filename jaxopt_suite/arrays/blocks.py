"""Blocks of `BLOCK` values along an array's last axis, for 8-bit state with a scale per block."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_suite.arrays.landmarks import landmark
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.arrays.rounding import from_bits, to_bits
from jaxopt_suite.arrays.specs import axes_of, size_of

BLOCK = 64

_TILE_ROWS, _LANES = 8, 2 * BLOCK  # A TPU stores a matrix as tiles of this shape.


def shape_of_scales(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-1], -(-shape[-1] // BLOCK)


@landmark
def largest(x: jax.Array) -> jax.Array:
    """Each block's maximum. `x` must be float32, finite and non-negative."""
    return by_platform(
        x,
        cpu=_largest_bits,
        accelerator=lambda x: split(x).max(-1),
        tpu=_largest_in_tiles if _fills_tiles(x) else None,
    )


@landmark
def multiply(x: jax.Array, per_block: jax.Array) -> jax.Array:
    return _combine(jnp.multiply, x, per_block)


@landmark
def divide(x: jax.Array, per_block: jax.Array) -> jax.Array:
    return _combine(jnp.divide, x, per_block)


def _combine(op: Callable[..., jax.Array], x: jax.Array, per_block: jax.Array) -> jax.Array:
    """`op(value, per_block[b])` for each value of `x`, where `b` is the value's block."""

    def spread() -> jax.Array:
        return _joined(jnp.zeros_like(split(x), per_block.dtype) + per_block[..., None], x)

    # Reshaping `x` would make an accelerator's compiler split the fused kernel in two.
    return by_platform(
        cpu=lambda: _joined(op(split(x), per_block[..., None]), x),
        accelerator=lambda: op(x, spread()),
        tpu=(lambda: op(x, _spread_in_tiles(per_block))) if _fills_tiles(x) else None,
    )


def split(x: jax.Array) -> jax.Array:
    """`x` with a last axis that runs along one block. The last block is padded with zeros."""
    *leading, length = x.shape
    size = min(BLOCK, length)
    sharding = jax.typeof(x).sharding
    shards = size_of(sharding.mesh, axes_of(sharding.spec[-1]))
    if shards > 1 and length % (shards * BLOCK):
        # An Explicit mesh axis splits blocks between devices, so gather the last axis first.
        x = jax.sharding.reshard(x, sharding.update(spec=jax.P(*sharding.spec[:-1])))
    if length % size:
        x = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -length % size)])
    return x.reshape(*leading, x.shape[-1] // size, size)


def _joined(blocks: jax.Array, like: jax.Array) -> jax.Array:
    *leading, count, size = blocks.shape
    x = blocks.reshape(*leading, count * size)[..., : like.shape[-1]]
    sharding = jax.typeof(like).sharding
    return x if jax.typeof(x).sharding.spec == sharding.spec else jax.sharding.reshard(x, sharding)


def _largest_bits(x: jax.Array) -> jax.Array:
    """Non-negative floats sort like their bits, and XLA:CPU vectorises the integer maximum.

    XLA:CPU also materialises a reduction's operand unless the reduction has two results, which is
    why a minimum is computed too.
    """

    def extremes(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return lax.max(a[0], b[0]), lax.min(a[1], b[1])

    bits, start = to_bits(split(x)), (np.uint32(0), ~np.uint32(0))
    return from_bits(lax.max(*lax.reduce((bits, bits), start, extremes, (bits.ndim - 1,))))


def _fills_tiles(x: jax.Array) -> bool:
    """Whether every shard of `x` is made of whole TPU tiles, however `x` is sharded.

    An axis of length 64 makes the TPU's compiler transpose every operand and result. Reshaping into
    tiles, and the rows and lanes within one, is free. Each row of a tile holds two blocks.
    """
    mesh = jax.typeof(x).sharding.mesh
    if x.ndim < 2 or mesh.explicit_axes:
        return False
    shards = size_of(mesh, mesh.auto_axes)
    return x.shape[-2] % (_TILE_ROWS * shards) == 0 and x.shape[-1] % (_LANES * shards) == 0


def _largest_in_tiles(x: jax.Array) -> jax.Array:
    *leading, rows, length = x.shape
    tiles = x.reshape(*leading, rows // _TILE_ROWS, _TILE_ROWS, length // _LANES, _LANES)
    first = _in_first_block(tiles.shape)
    halves = jnp.where(first, tiles, 0).max(-1), jnp.where(first, 0, tiles).max(-1)
    pairs = jnp.stack([half.reshape(*leading, rows, -1) for half in halves], -1)
    return pairs.reshape(*leading, rows, -1)


def _spread_in_tiles(per_block: jax.Array) -> jax.Array:
    *leading, rows, count = per_block.shape
    shape = (*leading, rows // _TILE_ROWS, _TILE_ROWS, count // 2)
    first, second = (per_block[..., i::2].reshape(*shape, 1) for i in range(2))
    return jnp.where(_in_first_block((*shape, _LANES)), first, second).reshape(*leading, rows, -1)


def _in_first_block(shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) < BLOCK
