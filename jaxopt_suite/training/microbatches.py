"""Running a function over the micro-batches of a batch, and summing by weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxopt_suite.arrays.dtypes import times, wide_dtype
from jaxopt_suite.arrays.sparse import SparseRows
from jaxopt_suite.core.tree import PyTree, is_leaf, leaves_with_paths, show


class Piece(NamedTuple):
    """What one micro-batch gives.

    Attributes:
        weight: How much data it holds.
        means: Means over that data: a pytree of arrays and `SparseRows`.
        model_state: The model state after it.
    """

    weight: jax.Array
    means: PyTree
    model_state: PyTree


class Totals(NamedTuple):
    """What a whole batch gives. Its means are `sums` times `factor`.

    The product is left to the consumer, who can fold it into a pass that it makes anyway.
    """

    weight: jax.Array
    sums: PyTree
    factor: jax.Array
    model_state: PyTree


PieceFn = Callable[[PyTree, PyTree, jax.Array], Piece]
"""`(micro_batch, model_state, index) -> Piece`."""


def batch_size(batch: PyTree) -> int:
    """The length of the leading axis, which every leaf must share."""
    shapes = {show(path): np.shape(x) for path, x in leaves_with_paths(batch) if x is not None}
    if not shapes:
        raise ValueError("the batch holds no arrays")
    first = next(iter(shapes))
    for name, shape in shapes.items():
        if not shape:
            raise ValueError(
                f"the batch's leaf {name!r} is a scalar, but each leaf needs a leading axis with "
                "one entry per example"
            )
        if shape[0] != shapes[first][0]:
            raise ValueError(
                f"the batch's leaves disagree in length: {first!r} has {shapes[first][0]} "
                f"examples but {name!r} has {shape[0]}"
            )
    if shapes[first][0] == 0:
        raise ValueError("the batch is empty: its leading axis has length 0")
    return shapes[first][0]


def sum_over(fn: PieceFn, batch: PyTree, model_state: PyTree, count: int) -> Totals:
    """Run `fn` on `count` equal micro-batches in turn, and then on the remainder, if any."""
    total = batch_size(batch)
    size = total // count
    if count == 1 or size == 0:  # No sum is needed, so a 16-bit gradient stays that small.
        piece = fn(batch, model_state, jnp.zeros((), jnp.int32))
        return Totals(
            piece.weight, piece.means, jnp.ones_like(piece.weight), _carried(piece, model_state)
        )

    fn = jax.jit(fn)  # Traced once, though we ask for its types before the scan does.
    stacked = jax.tree.map(lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), batch)
    indices = jnp.arange(count + 1, dtype=jnp.int32)
    like = jax.eval_shape(fn, jax.tree.map(lambda x: x[0], stacked), model_state, indices[0])

    def add(carry: Piece, inputs: tuple[PyTree, jax.Array]) -> tuple[Piece, PyTree]:
        piece = fn(inputs[0], carry.model_state, inputs[1])
        dense, rows = _split(_map(lambda x: _weighted(x, piece.weight), piece.means))
        sums = jax.tree.map(jnp.add, carry.means, dense)
        return Piece(carry.weight + piece.weight, sums, _carried(piece, carry.model_state)), rows

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, wide_dtype(x.dtype)), _split(like.means)[0])
    carry = Piece(jnp.zeros((), like.weight.dtype), zeros, model_state)
    carry, stacked_rows = lax.scan(add, carry, (stacked, indices[:count]))
    rows = [stacked_rows]
    if count * size < total:
        remainder = jax.tree.map(lambda x: x[count * size :], batch)
        carry, last_rows = add(carry, (remainder, indices[count]))
        rows.append(last_rows)
    sums = _map(
        lambda dense, *parts: dense if parts[0] is None else _joined(parts), carry.means, *rows
    )
    return Totals(
        carry.weight, sums, 1 / jnp.where(carry.weight > 0, carry.weight, 1), carry.model_state
    )


def _map(fn: Callable[..., Any], *trees: PyTree) -> PyTree:
    return jax.tree.map(fn, *trees, is_leaf=is_leaf)


def _split(tree: PyTree) -> tuple[PyTree, PyTree]:
    """The dense leaves, which are summed, and the sparse ones, which are listed."""
    return (
        _map(lambda x: None if isinstance(x, SparseRows) else x, tree),
        _map(lambda x: x if isinstance(x, SparseRows) else None, tree),
    )


def _weighted(mean: jax.Array | SparseRows | None, weight: jax.Array) -> Any:
    """`mean` times `weight`. At weight 0 that is nothing at all, even if the mean is 0/0."""
    if isinstance(mean, SparseRows):
        indices = jnp.where(weight == 0, mean.shape[0], mean.indices)
        return SparseRows(indices, times(mean.values, weight), mean.shape)
    return None if mean is None else jnp.where(weight == 0, 0, times(mean, weight))


def _joined(parts: tuple[SparseRows, ...]) -> SparseRows:
    """The sum of sparse gradients, some perhaps stacked along a further axis."""
    flat = [SparseRows(part.indices, part.values, part.shape) for part in parts]
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *flat)


def _carried(piece: Piece, before: PyTree) -> PyTree:
    """The model state after a micro-batch. One of weight 0 leaves it as it was."""
    return optax.tree.where(piece.weight == 0, before, piece.model_state)
