"""One lookup in a table: which rows it reads, and how its gradient lands on them.

`gather`, `dynamic_slice` and `slice` all read windows of one shape from the table. The usual
window is one whole row; it may also be several rows, or part of one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jaxopt_suite.arrays.explicit import unsharded
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.arrays.scatter import cpu_upcasts, tpu_transposes
from jaxopt_suite.arrays.sparse import SparseRows
from jaxopt_suite.arrays.varying import vary, varying_axes
from jaxopt_suite.autodiff.jaxprs import Values, bind, replay
from jaxopt_suite.autodiff.views import View

Mode = lax.GatherScatterMode

Corners = dict[int, jax.Array]
"""Where each window starts, along the rows and along each other axis that it does not span."""


def is_lookup(eqn: JaxprEqn) -> bool:
    """Whether `eqn` reads rows of its first operand. Reading whole columns is no lookup."""
    if eqn.primitive is primitives.gather_p:
        is_batched = 0 in eqn.params["dimension_numbers"].operand_batching_dims
        if is_batched or eqn.params["mode"] is Mode.ONE_HOT:
            return False
    elif eqn.primitive not in (primitives.dynamic_slice_p, primitives.slice_p):
        return False
    table: Any = eqn.invars[0].aval
    window, strides = _window(eqn), eqn.params.get("strides") or ()
    return set(strides[1:]) <= {1} and (window == table.shape or window[0] < table.shape[0])


class Lookup:
    """An equation that reads some rows of `table`, as the last of a `Use`'s `path`.

    Attributes:
        window: The size of a window along each axis of the table.
        window_axes: The axes of the result that run along a window. The others count windows.
        stride: How far apart a window's rows lie in the table.
        repeats: The lengths of the enclosing scans, outermost first.
    """

    def __init__(self, path: Sequence[JaxprEqn], view: View, table: jax.Array) -> None:
        self.path, self.eqn, self.view, self.table = path, path[-1], view, table
        result: Any = self.eqn.outvars[0].aval
        numbers = self.eqn.params.get("dimension_numbers")
        self.window = _window(self.eqn)
        self.window_axes = tuple(numbers.offset_dims if numbers else range(table.ndim))
        self.stride = (self.eqn.params.get("strides") or (1,))[0]
        self.repeats = tuple(x.params["length"] for x in path if x.primitive is primitives.scan_p)
        self._shape, self._result_shape = table.shape, result.shape
        self._batch = tuple(n for i, n in enumerate(result.shape) if i not in self.window_axes)
        self._cut_axes = [i for i, n in enumerate(table.shape) if i == 0 or self.window[i] < n]
        self._varying = result.manual_axis_type.varying
        fits_int32 = table.shape[0] + self.stride * self.window[0] < 2**31
        self._index_dtype = jnp.int32 if fits_int32 else jnp.int64

    def zero_probe(self) -> jax.Array:
        """Zeros to add to the result. Their gradient is the gradient of the rows that were read."""
        return vary(jnp.zeros(self.repeats + self._result_shape, self.table.dtype), self._varying)

    def no_corners(self) -> Corners:
        """The corners of a lookup that did not run: all padding."""
        padding = jnp.full(self.repeats + self._batch, self._shape[0], self._index_dtype)
        return dict.fromkeys(self._cut_axes, vary(padding, self._varying))

    def read(self, indices: Values, probe: jax.Array | None = None) -> tuple[jax.Array, Corners]:
        """The equation's result plus `probe`, and where its windows lie."""
        starts, inside = self._clamp(self._starts(indices))
        mode = self.eqn.params.get("mode", Mode.CLIP)
        # The fill value has the view's dtype, and may not fit the table's, so fill after the cast.
        fill_late = mode is Mode.FILL_OR_DROP and self.view.casts
        changes = {"fill_value": 0} if fill_late else {}
        result = self._bind(replay(self.view.placements, self.table), indices, changes)
        if probe is not None:
            result += unsharded(probe)
        result = functools.reduce(lax.convert_element_type, self.view.casts, result)
        if fill_late:
            fill = jnp.asarray(self.eqn.params["fill_value"], result.dtype)
            result = jnp.where(jnp.expand_dims(inside, self.window_axes), result, fill)
        if mode is not Mode.CLIP:  # Even where the result is clamped, the gradient is dropped.
            starts[0] = jnp.where(inside, starts[0], self._shape[0])
        return result, {i: vary(unsharded(starts[i]), self._varying) for i in self._cut_axes}

    def rows(self, corners: Corners, gradient: jax.Array) -> SparseRows:
        """The table's gradient from this lookup, given the gradient of its probe."""
        count = math.prod(self.repeats + self._batch)
        corners = {axis: unsharded(start).reshape(count) for axis, start in corners.items()}
        axes = [len(self.repeats) + axis for axis in self.window_axes]
        values = jnp.moveaxis(gradient, axes, range(-len(axes), 0)).reshape(count, *self.window)
        if len(corners) > 1:
            values = jax.vmap(self._to_whole_rows)(values, corners)
        offsets = self.stride * jnp.arange(self.window[0], dtype=self._index_dtype)
        indices = corners[0][:, None] + offsets[None]
        # Devices that replicate the table must sum their gradients, so concatenate their rows.
        replicas = self._varying - varying_axes(self.table)
        if replicas:
            names = tuple(sorted(replicas, key=str))
            indices, values = (
                lax.all_gather(vary(x, replicas), names, tiled=True, to="invarying")
                for x in (indices, values)
            )
        return SparseRows(indices, values, self._shape)

    def _bind(self, table: jax.Array, indices: Sequence[Any], changes: dict[str, Any]) -> jax.Array:
        """Run the equation on `table`, in a form that keeps each platform from copying it."""

        def plainly() -> jax.Array:
            return bind(self.eqn, [table, *indices], **changes)[0]

        def tied() -> jax.Array:
            # The barrier keeps the table's upcast inside any loop, where it fuses with the read.
            return bind(self.eqn, lax.optimization_barrier([table, *indices]), **changes)[0]

        def by_columns() -> jax.Array:
            transposed = {
                "dimension_numbers": lax.GatherDimensionNumbers((0,), (1,), (1,)),
                "slice_sizes": self.window[::-1],
            }
            (columns,) = bind(self.eqn, [table.T, *indices], **changes, **transposed)
            return jnp.moveaxis(columns, 0, self.window_axes[0])

        traced = any(isinstance(x, jax.core.Tracer) for x in indices)
        one_row_each = self.eqn.params.get("dimension_numbers") == lax.GatherDimensionNumbers(
            self.window_axes, collapsed_slice_dims=(0,), start_index_map=(0,)
        )
        return by_platform(
            cpu=tied if traced and cpu_upcasts(table) else plainly,
            accelerator=plainly,
            tpu=by_columns if one_row_each and tpu_transposes(table) else None,
        )

    def _starts(self, indices: Sequence[Any]) -> dict[int, Any]:
        """Where the equation asks for its windows to start, by axis of the table."""
        if self.eqn.primitive is not primitives.gather_p:
            return dict(enumerate(self.eqn.params.get("start_indices", indices)))
        numbers, table_of_starts = self.eqn.params["dimension_numbers"], jnp.asarray(indices[0])
        starts = {axis: table_of_starts[..., i] for i, axis in enumerate(numbers.start_index_map)}
        for axis, along in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        ):
            starts[axis] = lax.broadcasted_iota(jnp.int32, self._batch, along)
        return starts

    def _clamp(self, asked: dict[int, Any]) -> tuple[Corners, jax.Array]:
        """The starts, clamped so that each window fits in the table, and which needed no clamp."""
        starts, inside = {}, jnp.ones(self._batch, bool)
        for axis in sorted({*asked, *self._cut_axes}):
            start = jnp.asarray(asked[axis]) if axis in asked else jnp.zeros(self._batch, int)
            if start.dtype.itemsize < 4:
                start = start.astype(jnp.int32)
            nearest = jnp.clip(start, 0, self._shape[axis] - self.window[axis])
            starts[axis], inside = nearest.astype(self._index_dtype), inside & (nearest == start)
        return starts, inside

    def _to_whole_rows(self, window: jax.Array, corner: Corners) -> jax.Array:
        zero = self._index_dtype(0)
        start = [zero, *(corner.get(axis, zero) for axis in range(1, window.ndim))]
        rows = jnp.zeros((self.window[0], *self._shape[1:]), window.dtype)
        return lax.dynamic_update_slice(rows, window, start)


def total(table: jax.Array, parts: Sequence[SparseRows]) -> SparseRows:
    """The sum of the gradients from all of a table's lookups, of which there may be none."""
    if not parts:
        return SparseRows([], jnp.zeros((0, *table.shape[1:]), table.dtype), table.shape)
    indices = jnp.concatenate([part.indices for part in parts])
    return SparseRows(indices, jnp.concatenate([part.values for part in parts]), table.shape)


def _window(eqn: JaxprEqn) -> tuple[int, ...]:
    result: Any = eqn.outvars[0].aval
    return tuple(eqn.params.get("slice_sizes", result.shape))
