"""The one place where code is chosen by platform, and the hints that one compiler needs.

Every alternative is traced, and JAX drops the others when it lowers the program. So a compiler
never sees another's workarounds, and an exported step is right for each platform that it names.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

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


def row_major(x: jax.Array) -> jax.Array:
    """`x`, constrained to row-major layout, except before JAX 0.12 and under `jax.export`.

    Before JAX 0.12, a layout constraint gathers a sharded array onto every device. `jax.export`
    rejects one, and only a lowering rule can tell that it is exporting, so this is a primitive.
    """
    return x if jax.__version_info__ < (0, 12) else _row_major_p.bind(x)


def _lower(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        return [x]
    return mlir.lower_fun(_constrained, multiple_results=False)(ctx, x)


def _constrained(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


_row_major_p = Primitive("row_major")
_row_major_p.def_impl(lambda x: x)
_row_major_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_row_major_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_row_major_p)
mlir.register_lowering(_row_major_p, _lower)
