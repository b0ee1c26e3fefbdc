"""Constraining an array's memory layout."""

from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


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
