"""A hint that makes a CPU update a leaf's slots in a row, while its gradient is in the cache.

XLA:CPU queues a pass as soon as its operands are ready. If each hyperparameter is computed on its
own, every pass that reads b1 is queued before any that reads b2, and the gradients come from memory
twice. Scalars that are read from one array are ready at the same moment.

The array is made at lowering, so that no scalar takes on another's tangent or mapped axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_suite.arrays.varying import unvarying


def together(scalars: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """These `scalars` of one dtype, all ready at once on a CPU."""
    return dict(zip(scalars, _together.bind(*scalars.values()), strict=True))


def _from_one_array(*scalars: jax.Array) -> Sequence[jax.Array]:
    return jnp.unstack(lax.optimization_barrier(jnp.stack(scalars)))


def _lower_for_cpu(context: Any, *scalars: Any) -> Any:
    context = context.replace(avals_in=[*map(unvarying, context.avals_in)])
    return mlir.lower_fun(_from_one_array, multiple_results=True)(context, *scalars)


_together = Primitive("together")
_together.multiple_results = True
_together.def_impl(lambda *scalars: scalars)
_together.def_abstract_eval(lambda *scalars: scalars)
mlir.register_lowering(_together, lambda _, *scalars: scalars)
mlir.register_lowering(_together, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[_together] = lambda scalars, tangents: (_together.bind(*scalars), tangents)
ad.primitive_transposes[_together] = lambda cotangents, *_: cotangents
batching.primitive_batchers[_together] = lambda scalars, axes: (scalars, axes)
