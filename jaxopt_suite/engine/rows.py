"""The part of a leaf that one update reads and writes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays import scatter, sparse
from jaxopt_suite.arrays.platforms import zero_unless
from jaxopt_suite.arrays.sparse import SparseRows


class Rows:
    """All of a leaf.

    Attributes:
        live: Whether to write anything; `None` if the step cannot be skipped.
        indices: Each row's index in the leaf, if the rows are gathered.
        present: Which rows of the part the gradient touched, if not all.
    """

    indices: jax.Array | None = None
    present: jax.Array | None = None

    def __init__(self, live: jax.Array | None) -> None:
        self.live = live

    def take(self, whole: jax.Array) -> jax.Array:
        return whole

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return self.if_live(part.astype(whole.dtype), whole)

    def as_update(self, part: jax.Array) -> Any:
        return part if self.live is None else zero_unless(self.live, part)

    def if_live(self, new: jax.Array, old: jax.Array) -> jax.Array:
        return new if self.live is None else jnp.where(self.live, new, old)


class Gathered(Rows):
    """The rows that a sparse gradient lists, and its padding.

    If the arrays are one device's part of a table, `start` is the table's row with which they
    begin. The other devices' rows are then read as zeros, and not written.
    """

    indices: jax.Array

    def __init__(self, live: jax.Array | None, grad: SparseRows, start: jax.Array | None) -> None:
        super().__init__(live)
        self.indices, self.present, self._shape = grad.indices, sparse.is_real_row(grad), grad.shape
        self._places = grad.indices if start is None else grad.indices.astype(start.dtype) - start

    def take(self, whole: jax.Array) -> jax.Array:
        return scatter.take_rows(whole, self._places)

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        padding = len(whole) + jnp.arange(len(part), dtype=self._places.dtype)
        return scatter.set_rows(whole, self.if_live(self._places, padding), part)

    def as_update(self, part: jax.Array) -> SparseRows:
        return SparseRows(self.indices, super().as_update(part), self._shape)


class Masked(Rows):
    """Every row is read, but only the touched ones are written."""

    present: jax.Array

    def __init__(self, live: jax.Array | None, touched: jax.Array) -> None:
        super().__init__(live)
        self.present = touched

    def put(self, whole: jax.Array, part: jax.Array) -> jax.Array:
        return jnp.where(sparse.per_row(self.present, part.ndim), super().put(whole, part), whole)

    def as_update(self, part: jax.Array) -> jax.Array:
        return self.put(jnp.zeros_like(part), part)
