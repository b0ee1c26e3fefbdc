"""Reading and writing some rows of a table in place.

Indices here are strictly increasing, and those outside the table are padding. The compiler is told
so, which spares an accelerator atomic writes and a sort of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_suite.arrays.platforms import by_platform, row_major

_LARGE_TABLE = 2**20
_LONGEST_TPU_COLUMN = 32
_INCREASING: dict[str, Any] = {
    "indices_are_sorted": True,
    "unique_indices": True,
    "wrap_negative_indices": False,
}


def cpu_upcasts(table: jax.Array) -> bool:
    """Whether XLA:CPU would convert all of a large `table` to float32 to gather or scatter rows."""
    old = jax.__version_info__ < (0, 12)
    return old and table.dtype == jnp.bfloat16 and table.size >= _LARGE_TABLE


def tpu_transposes(table: jax.Array) -> bool:
    """Whether a TPU should be asked for columns of `table.T` rather than for rows of `table`.

    It stores a narrow table transposed, and would copy all of it to reach some rows. It can reach
    columns in place, but only short ones.
    """
    explicit = jax.typeof(table).sharding.mesh.explicit_axes
    narrow = table.ndim == 2 and 2 < table.shape[1] <= _LONGEST_TPU_COLUMN
    return narrow and table.size >= _LARGE_TABLE and not explicit


def take_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows of `table` at `indices`, with zeros for the padding."""
    options = {"mode": "fill", "fill_value": 0, **_INCREASING}

    def by_rows() -> jax.Array:
        return table.at[indices].get(**options)

    def by_columns() -> jax.Array:
        return table.T.at[:, indices].get(**options).T

    # Without the barrier, XLA fuses this read into the later write, and must copy the table.
    return by_platform(
        cpu=by_rows,
        accelerator=lambda: lax.optimization_barrier(by_rows()),
        tpu=(lambda: lax.optimization_barrier(by_columns())) if tpu_transposes(table) else None,
    )


def add_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`table` with `rows` added at `indices`."""
    return table.at[indices].add(rows, mode="drop", **_INCREASING)


def set_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`table` with the rows at `indices` replaced."""
    return by_platform(
        *(table, indices, _replicated(rows.astype(table.dtype))),
        cpu=_sweep if cpu_upcasts(table) and indices.size else _scatter,
        accelerator=_scatter,
        tpu=_scatter_columns if tpu_transposes(table) else None,
    )


def _replicated(rows: jax.Array) -> jax.Array:
    """If `rows` were sharded by column, XLA would shard the table so too, and all-gather it."""
    mesh = jax.typeof(rows).sharding.mesh
    if not mesh.auto_axes or mesh.explicit_axes:
        return rows
    return lax.with_sharding_constraint(rows, NamedSharding(mesh, PartitionSpec()))


def _scatter(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[indices].set(rows, mode="drop", **_INCREASING)


def _scatter_columns(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    # Without these constraints, the compiler would transpose the operands back.
    columns = row_major(table.T).at[:, indices].set(row_major(rows.T), mode="drop", **_INCREASING)
    return row_major(columns).T


def _sweep(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`_scatter` as one pass over the table, which avoids XLA:CPU's float32 copy of it."""
    places = jnp.arange(len(indices), dtype=jnp.int32)
    # This identity scatter blocks fusion, which would recompute `rows` inside the pass.
    rows = _scatter(jnp.zeros_like(rows), places, rows)
    source = _scatter(jnp.full(len(table), -1, jnp.int32), indices, places)
    replaced = lax.broadcast_in_dim(source >= 0, table.shape, (0,))
    return lax.select(replaced, rows[jnp.maximum(source, 0)], table)
