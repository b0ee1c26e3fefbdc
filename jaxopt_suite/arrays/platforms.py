"""The one place where code is chosen by platform.

Every alternative is traced, and JAX drops the others when it lowers the program. So a compiler
never sees another's workarounds, and an exported step is right for each platform that it names.
"""

import functools
from collections.abc import Callable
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
    """`tree`, which a GPU must write out in row-major order before anything reads it."""
    return by_platform(
        cpu=lambda: tree,
        accelerator=lambda: lax.optimization_barrier(jax.tree.map(row_major, tree)),
        tpu=lambda: tree,
    )


def zero_unless(condition: ArrayLike, x: jax.Array) -> jax.Array:
    """`x` if the scalar `condition` holds, and otherwise zeros, even in place of a NaN.

    The zero is computed. XLA would merge a constant one with the zeros of that shape from which a
    scanned layer's gradient starts, and then write and read them all as an array.
    """
    return jnp.where(condition, x, jnp.asarray(condition).astype(x.dtype))


def stand_in_unless(live: jax.Array, grad: jax.Array) -> jax.Array:
    """`grad` if it is `live`, and otherwise ones, for an update whose result will be dropped.

    Its derivative is multiplied by 0, and must be finite. A NaN would spoil it, and so would
    zeros, at which a fresh second moment's square root is infinitely steep.
    """
    return jnp.where(live, grad, (~live).astype(grad.dtype))


def tie_on_tpu(x: jax.Array, others: list[jax.Array], never: jax.Array) -> jax.Array:
    """`x`, computed in one kernel with `others`. `never` is false, but only at run time.

    The TPU's compiler gives a kernel several results only if one is an operand of another.
    """

    def tied() -> jax.Array:
        return functools.reduce(lambda x, y: jnp.where(never, y.astype(x.dtype), x), others, x)

    return by_platform(cpu=lambda: x, accelerator=lambda: x, tpu=tied)
