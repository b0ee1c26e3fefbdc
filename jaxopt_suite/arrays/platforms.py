"""The one place where code is chosen by platform.

Every alternative is traced, and JAX drops the others when it lowers the program. So a compiler
never sees another's workarounds, and an exported step is right for each platform that it names.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxopt_suite.arrays.layouts import row_major

T = TypeVar("T")


def by_platform(
    *args: Any,
    cpu: Callable[..., T],
    accelerator: Callable[..., T],
    tpu: Callable[..., T] | None = None,
) -> T:
    """`cpu(*args)` on a CPU, and elsewhere `accelerator(*args)` unless a TPU has its own code."""
    if cpu is accelerator and tpu is None:
        return cpu(*args)
    special = {} if tpu is None else {"tpu": tpu}
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator, **special)


def stored_on_gpu(tree: T) -> T:
    """`tree`, materialised in row-major order on a GPU, so that nothing fuses across it."""
    return by_platform(
        cpu=lambda: tree,
        accelerator=lambda: lax.optimization_barrier(jax.tree.map(row_major, tree)),
        tpu=lambda: tree,
    )


def zero_unless(condition: ArrayLike, x: jax.Array) -> jax.Array:
    """`x` if the scalar `condition` holds, and otherwise zeros, even in place of a NaN.

    The zero is computed at run time. XLA would merge a constant with the zeros of the same shape
    from which a scanned layer's gradient starts, and then materialise them as a full array.
    """
    return jnp.where(condition, x, jnp.asarray(condition).astype(x.dtype))


def ones_unless(live: jax.Array, grad: jax.Array) -> jax.Array:
    """`grad` if it is `live`, and otherwise ones, for an update whose result will be dropped.

    The update's derivative is multiplied by 0, so it must be finite. A NaN gradient would spoil it,
    and so would zeros, at which the square root of a fresh second moment is infinitely steep.
    """
    return jnp.where(live, grad, (~live).astype(grad.dtype))


def fuse_on_tpu(x: jax.Array, others: list[jax.Array], runtime_false: jax.Array) -> jax.Array:
    """`x`, computed in one kernel with those of `others` that have its shape and sharding.

    The TPU's compiler gives a kernel several results only if one is an operand of another. So `x`
    selects them on `runtime_false`, which is always false but computed at run time.
    """

    def select(x: jax.Array, y: jax.Array) -> jax.Array:
        spec = jax.typeof(y).sharding.spec
        fits = y.shape == x.shape and (not any(spec) or spec == jax.typeof(x).sharding.spec)
        return jnp.where(runtime_false, y.astype(x.dtype), x) if fits else x

    return by_platform(cpu=lambda: x, accelerator=lambda: x, tpu=lambda: reduce(select, others, x))
