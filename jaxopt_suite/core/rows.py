"""The part of a leaf that one update reads and writes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays import scatter, sparse
from jaxopt_suite.arrays.sparse import MaskedRows, SparseRows


class Rows:
    """All of a leaf.

    Attributes:
        indices: Which row of the leaf each row of the part is, if they differ.
        present: Which rows of the part the gradient touched, if not all.
    """

    indices: jax.Array | None = None
    present: jax.Array | None = None

    def take(self, whole: jax.Array) -> jax.Array:
        return whole

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return part.astype(whole.dtype)

    def as_update(self, part: jax.Array) -> Any:
        return part


class Gathered(Rows):
    """The rows that a sparse gradient lists, and its padding."""

    indices: jax.Array

    def __init__(self, grad: SparseRows) -> None:
        self.indices, self.present, self._shape = grad.indices, sparse.is_real_row(grad), grad.shape

    def take(self, whole: jax.Array) -> jax.Array:
        return sparse.take_rows(whole, self.indices)

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return scatter.set_rows(whole, self.indices, part)

    def as_update(self, part: jax.Array) -> SparseRows:
        return SparseRows(self.indices, part, self._shape)


class Masked(Rows):
    """Every row is read, but only the touched ones are written."""

    present: jax.Array

    def __init__(self, grad: MaskedRows) -> None:
        self.present = grad.touched

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return jnp.where(sparse.per_row(self.present, part.ndim), part.astype(whole.dtype), whole)

    def as_update(self, part: jax.Array) -> jax.Array:
        return self.put(jnp.zeros_like(part), part)
