"""Replacing some rows of a table in place."""

import jax
import jax.numpy as jnp
from jax import lax

# Older versions of XLA:CPU convert a whole bfloat16 table to float32 and back around a scatter.
_SCATTER_WIDENS = jax.__version_info__ < (0, 12)
_LARGE_TABLE = 2**20


def set_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """`table` with the rows at distinct `indices` replaced. An index past its end is ignored."""
    operands = table, indices, rows.astype(table.dtype)
    wasteful = _SCATTER_WIDENS and table.dtype == jnp.bfloat16 and table.size >= _LARGE_TABLE
    if wasteful and indices.size and jax.typeof(table).sharding.mesh.size <= 1:
        return lax.platform_dependent(*operands, cpu=_sweep, default=_scatter)
    return _scatter(*operands)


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
