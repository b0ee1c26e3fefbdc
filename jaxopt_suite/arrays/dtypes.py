"""Which leaves are trained, and in what precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_suite.arrays.rounding import round_nearest

FLOAT_NAMES = ("bfloat16", "float16", "float32", "float64")


def is_inexact(x: Any) -> bool:
    """Whether `x` holds floating or complex numbers. No other leaf is ever trained."""
    if isinstance(x, float | complex):
        return True
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def is_key(x: Any) -> bool:
    """Whether `x` is a typed PRNG key, or describes one."""
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether `dtype` is one of the two 16-bit floats."""
    return dtype in (jnp.bfloat16, jnp.float16)


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that arithmetic on `dtype` runs in: itself, or float32 if that is wider."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def real_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of magnitudes computed from `dtype`."""
    return np.finfo(wide_dtype(dtype)).dtype


def widen(x: Any) -> jax.Array:
    """`x` in the dtype that arithmetic on it runs in.

    If a 16-bit `x` was cast down earlier in the same program, XLA may drop both casts. One use of
    `x` would then see a finite value where another sees the inf that it overflowed to. So the
    result is rounded again, which changes nothing if the casts stay.
    """
    x = jnp.asarray(x)
    wide = x.astype(wide_dtype(x.dtype))
    return round_nearest(wide, x.dtype) if is_narrow(x.dtype) else wide


def times(x: jax.Array, factor: jax.Array | float | None) -> jax.Array:
    """`x`, widened, times a real factor whose own dtype never leaks into the result."""
    x = widen(x)
    return x if factor is None else x * jnp.asarray(factor).astype(x.dtype)


def saturate(x: jax.Array, limit: float) -> jax.Array:
    """`x`, or its real and imaginary parts, clipped to ±`limit`."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(saturate(x.real, limit), saturate(x.imag, limit))
    bound = np.asarray(limit, x.dtype)
    return jax.lax.clamp(-bound, x, bound)


def abs_square(x: jax.Array) -> jax.Array:
    """|x|², real also for complex `x`."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x
