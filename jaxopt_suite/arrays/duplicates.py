"""Summing the values of equal indices, in the same order in every run."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_suite.arrays.platforms import by_platform

_FAN_IN = 8


@jax.jit(static_argnames="end")
def sum_duplicates(indices: jax.Array, values: jax.Array, end: int) -> tuple[jax.Array, jax.Array]:
    """Each index below `end` once, with the sum of its values, and then padding.

    The indices lie in `[0, end]`, where `end` marks padding. The result has the same length, and
    strictly increasing indices: its padding counts up from `end` or beyond, with zeros as values.
    """
    return by_platform(
        cpu=lambda: _by_scatter(indices, values, end),
        accelerator=lambda: _by_shifts(indices, values, end),
    )


def _by_scatter(indices: jax.Array, values: jax.Array, end: int) -> tuple[jax.Array, jax.Array]:
    """For a CPU, whose scatter is serial. `searchsorted` is twice as fast there as an argsort."""
    count = len(indices)
    ordered = lax.sort(indices, is_stable=False)
    place = jnp.where(ordered < end, jnp.cumsum(_starts_a_run(ordered)) - 1, count)
    distinct = _padding(indices, end).at[place].set(ordered, mode="drop")
    sums = jnp.zeros_like(values).at[place[jnp.searchsorted(ordered, indices)]]
    return distinct, sums.add(values, mode="drop")


def _by_shifts(indices: jax.Array, values: jax.Array, end: int) -> tuple[jax.Array, jax.Array]:
    """For accelerators: uses no loop, and no scatter, whose atomic adds on a GPU have no order.

    After sorting, each entry adds the entries 1, 2, ..., 7 strides ahead that have the same index.
    The stride grows eightfold each round, so the first entry of a run ends up with the run's sum.
    """
    count, places = len(indices), jnp.arange(len(indices), dtype=jnp.int32)
    ordered, order = lax.sort((indices, places), num_keys=1, is_stable=True)
    sums, stride = _permuted(values, order), 1
    while stride < count:
        shifts = range(stride, min(count, _FAN_IN * stride), stride)
        sums = sum((_where(_ahead(ordered, n) == ordered, _ahead(sums, n)) for n in shifts), sums)
        stride *= _FAN_IN
    keys = jnp.where(_starts_a_run(ordered) & (ordered < end), ordered, _padding(indices, end))
    distinct, firsts = lax.sort((keys, places), num_keys=1, is_stable=False)
    return distinct, _where(distinct < end, _permuted(sums, firsts))


def _starts_a_run(ordered: jax.Array) -> jax.Array:
    return jnp.diff(ordered, prepend=~ordered[:1]) != 0


def _padding(indices: jax.Array, end: int) -> jax.Array:
    return end + jnp.arange(len(indices), dtype=indices.dtype)


def _permuted(values: jax.Array, order: jax.Array) -> jax.Array:
    return values.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _ahead(x: jax.Array, shift: int) -> jax.Array:
    """`x` shifted up by `shift` rows, and padded at the end with zeros."""
    return jnp.pad(x[shift:], [(0, shift)] + [(0, 0)] * (x.ndim - 1))


def _where(kept: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(lax.expand_dims(kept, range(1, rows.ndim)), rows, 0)
