"""The formats in which per-weight state is stored.

The stored array's dtype names its format, so stored state can be read without its optimizer:

- float32 or a wider dtype holds the values as they are;
- a 16-bit float holds them rounded stochastically;
- `int8` (signed values) and `uint8` (non-negative ones) hold codes. Each block of 64 values
  along the last axis has one float32 scale.

A code is a tiny float with three mantissa bits: the top bits of `|value| / scale + offset`. The
offset gives zero a code and makes the lowest binade linear. Between two codes the map is affine,
so adding random bits before truncating is exactly unbiased.
"""

import functools
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite.arrays import blocks
from jaxopt_suite.arrays.dtypes import is_narrow, saturate, wide_dtype
from jaxopt_suite.arrays.rounding import cast, from_bits, round_stochastically, to_bits

SMALL_LEAF = 4096
"""A leaf with fewer values than this keeps its state uncompressed: there is little to save."""

_DROPPED_BITS = 20
_ONE = 0x3F800000
_INFINITE_CODE = 255  # In `uint8`: an overflowed square, which its block's scale ignores.


class Stored(NamedTuple):
    """One slot of one leaf. Only the 8-bit formats have scales."""

    data: jax.Array
    scales: jax.Array | None = None

    @property
    def blocks_span_rows(self) -> bool:
        """Whether rows share a scale, so that none can be rewritten alone."""
        return self.scales is not None and self.data.ndim == 1


def storage_dtype(
    state_dtype: str | None, shape: tuple[int, ...], dtype: DTypeLike, *, signed: bool
) -> np.dtype:
    """The format that `state_dtype` gives to a slot whose wide form has this shape and dtype."""
    if state_dtype is None or np.prod(shape) < SMALL_LEAF:
        return np.dtype(dtype)
    if state_dtype == "bfloat16" or shape[-1] <= 4:  # Scales for such short rows cost more.
        return np.dtype(jnp.bfloat16)
    return np.dtype(np.int8 if signed else np.uint8)


def is_coded(dtype: DTypeLike) -> bool:
    return dtype in (jnp.int8, jnp.uint8)


def full_like(param: jax.Array, value: ArrayLike, dtype: DTypeLike) -> Stored:
    """A slot shaped like `param` and filled with `value`, made without a float32 copy."""
    if not is_coded(dtype):
        return Stored(jnp.full_like(param, value, dtype))
    code, scale = _encode_blocks(jnp.full(1, value, jnp.float32), np.dtype(dtype), None, None)
    assert scale is not None
    data = jnp.full_like(param, code[0], dtype)
    return Stored(data, jnp.full_like(blocks.split(data)[..., 0], scale[0], jnp.float32))


def encode(
    x: jax.Array, dtype: DTypeLike, bits: jax.Array | None = None, scales: jax.Array | None = None
) -> Stored:
    """Store `x` as `dtype`: without bias given random `bits`, or else to the nearest value.

    `scales` are those that an earlier call found for the same `x`.
    """
    if is_coded(dtype):
        x = x.astype(jnp.float32)
        codes, scales = _encode_blocks(x, np.dtype(dtype), bits, scales)
        return Stored(codes, _marked(scales, x))
    if dtype == jnp.float16:  # A finite value must not become an inf that no guard has seen.
        x = saturate(x, float(jnp.finfo(dtype).max)) + (x - x)  # An inf becomes a NaN.
    if is_narrow(dtype) and bits is not None:
        return Stored(cast(round_stochastically(x.astype(jnp.float32), dtype, bits), dtype))
    return Stored(x.astype(dtype))


def decode(stored: Stored) -> jax.Array:
    """The values that `stored` holds, in float32 or wider."""
    data, scales = stored
    if scales is None:
        return data.astype(wide_dtype(data.dtype))
    return _decode_blocks(data, _unless_marked(scales))


@jax.custom_jvp
def _marked(scales: jax.Array, x: jax.Array) -> jax.Array:
    """`scales`, with a tangent if `x` has one. Codes are integers, so they lose that of `x`."""
    return scales


_marked.defjvp(lambda primals, tangents: (_marked(*primals), 0 * blocks.split(tangents[1])[..., 0]))


@jax.custom_jvp
def _unless_marked(scales: jax.Array) -> jax.Array:
    return scales


@_unless_marked.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise ValueError(
        "int8 state cannot carry a derivative from one step to the next. Pass "
        'state_dtype="bfloat16" or None to the rule that you differentiate through.'
    )


@jax.jit
def _decode_blocks(data: jax.Array, scales: jax.Array) -> jax.Array:
    _, zero, offset = _code(data.dtype)
    codes = data.astype(jnp.int32)
    level = from_bits((jnp.abs(codes).astype(jnp.uint32) << _DROPPED_BITS) + zero) - offset
    x = blocks.multiply(level, scales)
    if data.dtype == jnp.int8:
        return jnp.where(codes < 0, -x, x)
    return jnp.where(codes == _INFINITE_CODE, jnp.inf, x)


def _code(dtype: DTypeLike) -> tuple[int, np.uint32, float]:
    """The largest code of a finite value, and the offset both as bits and as a number."""
    top = 127 if dtype == jnp.int8 else _INFINITE_CODE - 1
    zero = np.uint32(_ONE - (top << _DROPPED_BITS))
    return top, zero, float(zero.view(np.float32))


@functools.partial(jax.jit, static_argnums=1)
def _encode_blocks(
    x: jax.Array, dtype: DTypeLike, bits: jax.Array | None, scales: jax.Array | None
) -> Stored:
    top, zero, offset = _code(dtype)
    finite = jnp.isfinite(x)
    magnitude = jnp.where(finite, jnp.abs(x), 0)
    if scales is None:
        scales = jnp.minimum(blocks.largest(magnitude) / (1 - offset), 2.0**126)
    divisors = jnp.maximum(scales, jnp.finfo(jnp.float32).tiny)
    level = blocks.divide(magnitude, divisors) + offset
    noise = jnp.uint32(1 << (_DROPPED_BITS - 1)) if bits is None else bits >> (32 - _DROPPED_BITS)
    codes = jnp.minimum((to_bits(level) - zero + noise) >> _DROPPED_BITS, top).astype(jnp.int32)
    if dtype == jnp.int8:
        codes = jnp.where(x < 0, -codes, codes)
    else:  # Rules divide by these values, so only a true zero may be stored as one.
        codes = jnp.maximum(codes, (magnitude > 0).astype(jnp.int32))
        codes = jnp.where(finite, codes, _INFINITE_CODE)
    return Stored(codes.astype(dtype), scales)
