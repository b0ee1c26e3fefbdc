"""An empty pytree leaf on which all arithmetic fails.

A pytree node cannot see what is mapped over its leaves. One that holds indices adds this leaf, so
that arithmetic on every leaf is an error and not a silent change of the indices. It is a PRNG key,
the only kind of array that JAX moves, stacks and selects but refuses to compute with.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from jaxopt_suite.arrays.varying import vary_like


def _not_random(*args: Any) -> NoReturn:
    raise TypeError("the guard of a SparseRows is not a random key")


_KIND = define_prng_impl(
    key_shape=(1,),
    seed=_not_random,
    split=_not_random,
    random_bits=_not_random,
    fold_in=_not_random,
    name="sparse_rows_guard",
    tag="SparseRows: no arithmetic leaf by leaf, see its docstring",  # JAX's errors quote this.
)


def guard_for(indices: jax.Array) -> jax.Array:
    """A guard that varies like `indices`. Its one axis has length 0, so any sharding fits it."""
    empty = jnp.asarray(np.zeros((0, 1), np.uint32))
    return jax.random.wrap_key_data(vary_like(empty, indices), impl=_KIND)
