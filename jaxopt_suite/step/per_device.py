"""Running a function on each device's share of a batch, with one reduction at the end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays.dtypes import is_inexact
from jaxopt_suite.arrays.sparse import SparseRows
from jaxopt_suite.autodiff.jaxprs import bodies, is_high_level
from jaxopt_suite.core.tree import PyTree, is_leaf
from jaxopt_suite.parallel.layout import spec_over_data
from jaxopt_suite.parallel.meshes import AXIS
from jaxopt_suite.step import microbatches
from jaxopt_suite.step.carried import Carried
from jaxopt_suite.step.microbatches import Microbatches, Piece, PieceFn, Totals

DeviceFn = Callable[[PyTree, PyTree], PyTree]
"""`(replicated inputs, one device's micro-batches) -> that device's results`."""


def sum_over(
    fn: PieceFn,
    shared: PyTree,
    batch: Microbatches,
    carried: Carried,
    *,
    whole_weights: bool,
    scatter: bool,
) -> Totals:
    """Like `microbatches.sum_over`, but `fn` sees one device's examples, under the axis name.

    `whole_weights` says whether each device may hold all of `shared`, and `scatter` whether each
    needs only its part of the sums, which halves what is sent.
    """
    devices = jax.sharding.get_abstract_mesh().shape[AXIS]

    def numbered(shared: PyTree, examples: PyTree, state: Carried, index: jax.Array) -> Piece:
        return fn(shared, examples, state, index * devices + lax.axis_index(AXIS))

    def share(common: PyTree, stacked: PyTree) -> Piece:
        own = microbatches.scan_over(numbered, common[0], stacked, common[1])
        sums = microbatches.weighted(own.sums, own.factor * own.weight)
        return Piece(own.weight, sums, own.carried, own.tallies)

    def as_one_device(*args: Any) -> Piece:
        def on_copies(count: int) -> Piece:
            return jax.vmap(lambda: numbered(*args), axis_name=AXIS, axis_size=count)()

        # If the loss sums its weight over the axis, the stacked weights total `devices` times the
        # true one. To match, this weight is computed on an axis of the same size.
        piece = jax.tree.map(lambda x: x[0], on_copies(1))
        return piece._replace(weight=on_copies(devices).weight.mean())

    if batch.stacked is None or jax.tree.leaves(batch.stacked)[0].shape[1] % devices:
        # Leftover examples would have statistics of their own. The compiler splits these instead.
        return microbatches.sum_over(as_one_device, shared, batch, carried)
    on_each = _with_shard_map if whole_weights else _with_vmap
    weights, sums, states, tallies = on_each(share, (shared, carried), batch.stacked)
    whole = Piece(
        weights.sum(),
        jax.tree.map(functools.partial(_summed, scatter), sums, is_leaf=is_leaf),
        jax.tree.map(functools.partial(_merge_state, weights), states),
        jax.tree.map(lambda x: x.sum(0), tallies),
    )
    totals = microbatches.from_sums(whole)
    return microbatches.with_remainder(totals, as_one_device, shared, batch, carried)


def communicates(fn: Callable[[], Any]) -> bool:
    """Whether `fn` exchanges values between devices, as batch norm with an axis name does."""

    def search(eqn: Any) -> bool:
        axes = eqn.params.get("axes", eqn.params.get("axis_name"))
        if AXIS in (axes if isinstance(axes, tuple) else (axes,)):
            return eqn.primitive.name != "axis_index"
        if is_high_level(eqn) and not bodies(eqn):
            return True  # It may expand to anything, and saying yes is safe.
        return any(search(inner) for body in bodies(eqn) for inner in body.eqns)

    return any(map(search, jax.make_jaxpr(fn)().jaxpr.eqns))


def _with_shard_map(share: DeviceFn, common: PyTree, stacked: PyTree) -> PyTree:
    """Each device runs `share` as a program of its own. The results are stacked."""

    def stackable(*args: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[None], share(*args))

    # With `check_vma` off, a model's own loops need not mark which values vary by device.
    mapped = jax.shard_map(
        stackable, in_specs=(P(), P(None, AXIS)), out_specs=P(AXIS), check_vma=False
    )
    return mapped(common, stacked)


def _with_vmap(share: DeviceFn, common: PyTree, stacked: PyTree) -> PyTree:
    """Like `_with_shard_map`, but XLA fetches what each device needs of sharded weights."""
    devices = jax.sharding.get_abstract_mesh().shape[AXIS]

    def by_device(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), devices, x.shape[1] // devices, *x.shape[2:])

    def pinned(x: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(x, P(AXIS, *[P.UNCONSTRAINED] * (x.ndim - 1)))

    mapped = jax.vmap(share, (None, 1), axis_name=AXIS, spmd_axis_name=AXIS)
    return jax.tree.map(pinned, mapped(common, jax.tree.map(by_device, stacked)))


def _summed(scatter: bool, stacked: jax.Array | SparseRows | None) -> Any:
    if isinstance(stacked, SparseRows):
        return microbatches.joined(stacked)
    if stacked is None:
        return None
    mesh = jax.sharding.get_abstract_mesh()
    spec = spec_over_data(P(*[None] * (stacked.ndim - 1)), stacked.shape[1:], mesh)
    if not scatter or AXIS not in spec or mesh.size > mesh.shape[AXIS]:
        return stacked.sum(0)

    def own_part(x: jax.Array) -> jax.Array:
        return lax.psum_scatter(x[0], AXIS, scatter_dimension=[*spec].index(AXIS), tiled=True)

    return jax.shard_map(own_part, in_specs=P(AXIS), out_specs=spec)(stacked)


def _merge_state(weights: jax.Array, stacked: jax.Array) -> jax.Array:
    """The weighted mean of a model state's leaf over devices. Integers take the heaviest's."""
    heaviest = stacked[jnp.argmax(weights)]
    if not is_inexact(stacked):
        return heaviest
    mean = jax.vmap(microbatches.weighted)(stacked, weights / weights.sum()).sum(0)
    # Rounding must not move a value on which all agree.
    return jnp.where((stacked == heaviest).all(0), heaviest, mean.astype(stacked.dtype))
