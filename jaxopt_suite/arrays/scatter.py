"""Replacing some rows of a table in place."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

_LARGE_TABLE = 2**20


def gets_widened(table: jax.Array) -> bool:
    """Whether XLA:CPU would convert all of a large `table` to float32 to gather or scatter rows."""
    old = jax.__version_info__ < (0, 12)
    return old and table.dtype == jnp.bfloat16 and table.size >= _LARGE_TABLE


def set_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`table` with the rows at distinct `indices` replaced. An index past its end is ignored."""
    operands = table, indices, _on_every_device(rows.astype(table.dtype))
    if gets_widened(table) and indices.size:
        return lax.platform_dependent(*operands, cpu=_sweep, default=_scatter)
    return _scatter(*operands)


def _on_every_device(rows: jax.Array) -> jax.Array:
    """Given rows that are split by column, the compiler would split the table, then gather it."""
    mesh = jax.typeof(rows).sharding.mesh
    if not mesh.auto_axes or mesh.explicit_axes:
        return rows
    return lax.with_sharding_constraint(rows, NamedSharding(mesh, PartitionSpec()))


def _scatter(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[indices].set(rows, mode="drop")


def _sweep(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """The same by one pass over the table, which at least needs no copy of it."""
    places = jnp.arange(len(indices), dtype=jnp.int32)
    # XLA fuses nothing through a scatter. Without this one, the pass would compute `rows` anew.
    rows = _scatter(jnp.zeros_like(rows), places, rows)
    source = _scatter(jnp.full(len(table), -1, jnp.int32), indices, places)
    replaced = lax.broadcast_in_dim(source >= 0, table.shape, (0,))
    return lax.select(replaced, rows[jnp.maximum(source, 0)], table)
