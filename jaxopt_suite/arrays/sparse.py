"""Gradients that touch only some rows of a table."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite.arrays.dtypes import widen
from jaxopt_suite.arrays.duplicates import sum_duplicates
from jaxopt_suite.arrays.explicit import on_auto_axes
from jaxopt_suite.arrays.guard import guard_for
from jaxopt_suite.arrays.scatter import set_rows, take_rows


def per_row(flags: jax.Array, ndim: int) -> jax.Array:
    """One value per row, shaped to broadcast against an array of rank `ndim`."""
    return flags.reshape(flags.shape + (1,) * (ndim - 1))


@jax.tree_util.register_pytree_with_keys_class
class SparseRows:
    """A gradient, or an update, for some rows of a table.

    It has the arithmetic of the table that it stands for: `+` and `-` with rows or a table, and `*`
    and `/` by a scalar. Arithmetic on each leaf of the pytree would reach the indices, so it is an
    error. Give `jax.tree.map` an `is_leaf` that stops at a `SparseRows`, and put a stock optax
    transformation inside a wrapper such as `skip_nonfinite`, which hands it dense gradients.

    Args:
        indices: Integer row numbers, of any shape. They may repeat, in which case their values
            are summed. One outside `[0, rows)` is padding, and its values are ignored.
        values: One row per index, so of shape `indices.shape + shape[1:]`.
        shape: The shape of the whole table.

    Attributes:
        indices: The row numbers, flattened.
        values: One row for each of those.
        shape: The shape of the whole table.

    Example:
        >>> js.SparseRows([2, 0, 2, -1], [1.0, 5.0, 2.0, 9.0], (3,)).to_dense().tolist()
        [5.0, 0.0, 3.0]
        >>> rows = js.SparseRows([0], [1.0], (3,)) + 2 * js.SparseRows([2], [4.0], (3,))
        >>> rows.to_dense().tolist()
        [1.0, 0.0, 8.0]
    """

    __slots__ = ("_guard", "indices", "shape", "values")
    __array_ufunc__ = None  # So that `numpy_array + rows` defers to `__radd__`.

    indices: jax.Array
    values: jax.Array
    shape: tuple[int, ...]

    def __init__(
        self, indices: ArrayLike | Sequence, values: ArrayLike | Sequence, shape: Sequence[int]
    ) -> None:
        self.shape = tuple(int(size) for size in shape)
        if not self.shape:
            raise ValueError("SparseRows: shape must be that of a table with rows, got ()")
        if isinstance(indices, np.ndarray) and indices.dtype.kind in "iu" and indices.itemsize > 4:
            # JAX would wrap a 64-bit index around, perhaps onto a real row.
            inside = (indices >= 0) & (indices < self.shape[0])
            indices = np.where(inside, indices, self.shape[0])
        indices, values = jnp.asarray(indices), jnp.asarray(values)
        if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError(f"SparseRows: indices must be integers, got {indices.dtype}")
        if values.shape != indices.shape + self.shape[1:]:
            raise ValueError(
                f"SparseRows: indices of shape {indices.shape} into a table of shape {self.shape} "
                f"need values of shape {indices.shape + self.shape[1:]}, got {values.shape}"
            )
        if indices.dtype.itemsize < 4 or not indices.size:
            indices = indices.astype(jnp.int32)
        self.indices = indices.reshape(-1)
        self.values = values.reshape(indices.size, *self.shape[1:])
        self._guard = guard_for(self.indices)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def ndim(self) -> int:
        """The rank of the whole table."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries in the whole table."""
        return math.prod(self.shape)

    def to_dense(self) -> jax.Array:
        """The whole table's gradient, with zeros in the absent rows."""
        return on_auto_axes(_summed, self, like=None)

    @overload
    def __add__(self, other: "SparseRows") -> "SparseRows": ...

    @overload
    def __add__(self, other: ArrayLike) -> jax.Array: ...

    def __add__(self, other: "SparseRows | ArrayLike") -> "SparseRows | jax.Array":
        """Adding a `SparseRows` concatenates the entries. Adding a table gives a table."""
        if not isinstance(other, SparseRows):
            return self.__radd__(other)
        if other.shape != self.shape:
            raise ValueError(f"cannot add rows of a {self.shape} table to rows of {other.shape}")
        left, right = _unstacked(self), _unstacked(other)
        indices = jnp.concatenate([left.indices, right.indices])
        return SparseRows(indices, jnp.concatenate([left.values, right.values]), self.shape)

    def __radd__(self, table: ArrayLike) -> jax.Array:
        """`table + rows`, which is how `optax.apply_updates` applies a sparse update."""
        table = jnp.asarray(table)
        if table.shape != self.shape:
            raise ValueError(f"cannot add rows of a {self.shape} table to shape {table.shape}")
        return on_auto_axes(_added, table, self, like=table)

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __sub__(self, other: "SparseRows | ArrayLike") -> "SparseRows | jax.Array":
        return self + -(other if isinstance(other, SparseRows) else jnp.asarray(other))

    def __rsub__(self, table: ArrayLike) -> jax.Array:
        return -self + table

    def __mul__(self, factor: ArrayLike) -> "SparseRows":
        return with_values(_unstacked(self), self.values * _scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "SparseRows":
        return with_values(_unstacked(self), self.values / _scalar(divisor))

    def __repr__(self) -> str:
        return f"SparseRows(indices={self.indices!r}, values={self.values!r}, shape={self.shape})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, ...]]:
        key, names = jax.tree_util.GetAttrKey, ("_guard", "indices", "values")
        return [(key(name), getattr(self, name)) for name in names], self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], children: Sequence[Any]) -> Self:
        # Transformations put tracers, specs and batched arrays here, so nothing is checked.
        rows = object.__new__(cls)
        rows.shape, (rows._guard, rows.indices, rows.values) = shape, children
        return rows


def _summed(rows: SparseRows) -> jax.Array:
    return dense(coalesce(rows)).astype(rows.dtype)


def _added(table: jax.Array, rows: SparseRows) -> jax.Array:
    rows = coalesce(rows)
    return set_rows(table, rows.indices, widen(take_rows(table, rows.indices)) + rows.values)


def _unstacked(rows: SparseRows) -> SparseRows:
    if rows.indices.ndim != 1:
        raise ValueError(
            f"this SparseRows is a stack of {rows.indices.shape[:-1]} gradients, as vmap, pmap and "
            "scan return. Use it under jax.vmap, or sum the stack with "
            "SparseRows(rows.indices, rows.values, rows.shape)."
        )
    return rows


def _scalar(x: Any) -> ArrayLike:
    if np.ndim(x):
        raise TypeError(f"SparseRows can be scaled only by a scalar, got shape {np.shape(x)}")
    return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaskedRows:
    """A dense gradient that remembers which rows were touched. The others hold zeros."""

    values: jax.Array
    touched: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype


Gradient = jax.Array | SparseRows | MaskedRows
"""One leaf's gradient. Inside an optimizer, `SparseRows` are always coalesced."""


def is_real_row(rows: SparseRows) -> jax.Array:
    """For each index, whether it is a row of the table rather than padding."""
    return (rows.indices >= 0) & (rows.indices < rows.shape[0])


def coalesce(rows: SparseRows) -> SparseRows:
    """The same gradient in float32 or wider, with strictly increasing indices.

    So each row comes once, and the padding, which holds zeros, comes last.
    """
    count, end = _unstacked(rows).indices.size, rows.shape[0]
    values = widen(rows.values)
    if count == 0:
        return with_values(rows, values)
    indices = jnp.where(is_real_row(rows), rows.indices, end)
    if end + count > jnp.iinfo(indices.dtype).max:
        indices = indices.astype(jnp.uint32)  # To make room for the padding.
    distinct, sums = sum_duplicates(indices, values, end)
    return SparseRows(distinct, sums, rows.shape)


def values_of(grad: Gradient) -> jax.Array:
    """The numbers that a gradient holds, whatever its kind."""
    return grad.values if isinstance(grad, SparseRows | MaskedRows) else grad


def with_values(grad: Gradient, values: jax.Array) -> Any:
    """A gradient of the same kind and rows as `grad` that holds `values`."""
    if isinstance(grad, SparseRows):
        return SparseRows(grad.indices, values, grad.shape)
    return MaskedRows(values, grad.touched) if isinstance(grad, MaskedRows) else values


def map_values(fn: Callable[[jax.Array], jax.Array], grad: Gradient) -> Gradient:
    """Apply `fn`, which must keep zeros at zero, to the numbers that a gradient holds."""
    return with_values(grad, fn(values_of(grad)))


def dense(grad: Gradient) -> jax.Array:
    """A gradient as one array of its leaf's shape."""
    if isinstance(grad, SparseRows):
        return set_rows(jnp.zeros(grad.shape, grad.dtype), grad.indices, grad.values)
    return values_of(grad)


def touched_rows(grad: Gradient) -> jax.Array:
    """One flag per row of the leaf. A dense gradient touches them all."""
    if isinstance(grad, SparseRows):
        return set_rows(jnp.zeros(grad.shape[0], bool), grad.indices, is_real_row(grad))
    return grad.touched if isinstance(grad, MaskedRows) else jnp.ones(grad.shape[0], bool)
