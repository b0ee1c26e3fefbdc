"""The primitives that `vectors` has no instruction for, in terms of others, with XLA's results.

Each function takes a primitive's operands and parameters. A value of 8 or 16 bits is given, and
returned, in the type that it is held as.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_suite.arrays.rounding import cast, from_bits, round_nearest, to_bits
from jaxopt_suite.kernels.program import UnsupportedError, held_as


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = _integer_pow(x * x, y=y // 2)
    return half * x if y % 2 else half


def _reduce_precision(x: jax.Array, *, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    if x.dtype != jnp.float32:
        raise UnsupportedError(f"rounds {x.dtype}")
    rounded, dropped = x, 23 - mantissa_bits
    if dropped > 0:
        bits = to_bits(x)
        to_even = np.uint32(2 ** (dropped - 1) - 1) + (bits >> dropped & 1)
        rounded = from_bits((bits + to_even) & np.uint32(2**32 - 2**dropped))
    if exponent_bits < 8:
        size, limit = jnp.abs(rounded), 2.0**2 ** (exponent_bits - 1)
        rounded *= jnp.where(size >= limit, np.float32(np.inf), (size >= 4 / limit).astype(x.dtype))
    return jnp.where(x != x, x, rounded)


def convert(x: jax.Array, *, new_dtype: np.dtype) -> jax.Array:
    held, is_float = held_as(new_dtype), jnp.issubdtype(x.dtype, jnp.floating)
    if new_dtype == jnp.bool:
        return x != 0
    if x.dtype == jnp.bool:
        return lax.select(x, np.ones((), held), np.zeros((), held))
    if jnp.issubdtype(new_dtype, jnp.floating):
        return cast(x, held) if held == new_dtype else round_nearest(cast(x, held), new_dtype)
    info = np.iinfo(new_dtype)
    if is_float:  # Out of range it saturates, and a NaN gives 0.
        low, above = float(info.min), float(info.max + 1)
        whole = cast(jnp.where(x < above, jnp.maximum(x, low), 0), held)
        return jnp.where(x >= above, np.array(info.max, held), whole)
    whole, unused_bits = cast(x, held), 8 * (held.itemsize - new_dtype.itemsize)
    if not unused_bits:
        return whole
    return whole << unused_bits >> unused_bits if info.min else whole & info.max


REWRITES: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high, **_: lax.min(lax.max(x, low), high),
    "exp2": lambda x, **_: jnp.exp(x * np.log(2).item()),
    "is_finite": lambda x, **_: jnp.abs(x) < np.inf,
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "sign": lambda x, **_: jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x)),
    "square": lambda x, **_: x * x,
    "integer_pow": _integer_pow,
    "reduce_precision": _reduce_precision,
}
