"""Updating one leaf: gather its touched rows, run `update_block` on them, and scatter them back.

This gives every rule sparse gradients, 8-bit state and 16-bit weights with no code of its own.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays import counts, scratch, sparse
from jaxopt_suite.arrays.dtypes import times, wide_dtype, widen
from jaxopt_suite.arrays.platforms import by_platform, fuse_on_tpu, ones_unless
from jaxopt_suite.arrays.sparse import Gradient, MaskedRows, SparseRows
from jaxopt_suite.engine import fusing
from jaxopt_suite.engine.block import Block, LeafInputs, LeafSpec, LeafState, update_block
from jaxopt_suite.engine.rows import Gathered, Masked, Rows

_LARGE_LEAF = 2**16


class Job(NamedTuple):
    """The arguments of `lift` for one leaf."""

    spec: LeafSpec
    inputs: LeafInputs
    param: jax.Array | None
    state: LeafState


def gathers(spec: LeafSpec, grad: Gradient, state: LeafState) -> bool:
    """Whether only the rows that the gradient lists are read."""
    lazy = spec.lazy and isinstance(grad, SparseRows) and not spec.whole_leaf
    return lazy and not any(slot.blocks_span_rows for slot in state.slots.values())


def _locate(
    spec: LeafSpec, inputs: LeafInputs, state: LeafState, start: jax.Array | None
) -> tuple[Rows, jax.Array]:
    """The rows to update, and the gradient for them."""
    grad: Any = inputs.grad
    if gathers(spec, grad, state):
        return Gathered(inputs.live, grad, start), grad.values
    dense = sparse.dense(grad)
    if spec.lazy and isinstance(grad, SparseRows | MaskedRows):
        return Masked(inputs.live, sparse.touched_rows(grad)), dense
    return Rows(inputs.live), dense


def lift(
    spec: LeafSpec, inputs: LeafInputs, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Run a rule on one leaf. Returns the new weight, or the update, and the leaf's new state."""
    spec, tracers = spec.without_tracers
    return _lift(spec, inputs._replace(traced_options=tracers), param, state)


@functools.partial(jax.jit, static_argnums=0)
def _lift(
    spec: LeafSpec, inputs: LeafInputs, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    if spec.owners:
        return _on_owners(spec, inputs, param, state)
    through_xla = functools.partial(_through_xla, spec)
    if spec.fused:
        return fusing.fused(spec, _in_a_kernel(spec), through_xla, inputs, param, state)
    return through_xla(inputs, param, state)


def path_of(job: Job, platform: str) -> str:
    """Whether a fused leaf gets a kernel, or else why not."""
    return fusing.path(job.spec, _in_a_kernel(job.spec), platform, *job[1:])


def _in_a_kernel(spec: LeafSpec) -> fusing.Update:
    return functools.partial(_run, spec, for_xla=False)


def _through_xla(
    spec: LeafSpec, inputs: LeafInputs, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    coded = any(slot.scales is not None for slot in state.slots.values())
    cpu = accelerator = functools.partial(_run, spec)
    if _has_large_temporaries(spec, inputs.grad, state):
        cpu = functools.partial(_in_turn, spec)
    if coded and not gathers(spec, inputs.grad, state) and not spec.costly:
        accelerator = functools.partial(_scales_first, spec)
    return by_platform(inputs, param, state, cpu=cpu, accelerator=accelerator)


def _on_owners(
    spec: LeafSpec, inputs: LeafInputs, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Update a table that is split by rows, with no exchange: each device has the gradient."""
    by_row = P(spec.owners)
    slots = {name: by_row if name in spec.row_slots else P() for name in state.slots}
    specs = by_row, LeafState(slots, by_row)  # type: ignore[arg-type]
    read = jax.tree.map(lambda _: P(), inputs)
    if _is_by_row(inputs.missed):
        read = read._replace(missed=by_row)

    def update(inputs: LeafInputs, part: Any, state: LeafState) -> tuple[Any, LeafState]:
        return _run(spec, inputs, part, state, start=lax.axis_index(spec.owners) * len(part))

    on_each = jax.shard_map(update, in_specs=(read, *specs), out_specs=specs, check_vma=False)
    return on_each(inputs, param, state)


def _is_by_row(missed: jax.Array | None) -> bool:
    return missed is not None and len(missed) > 1


def _step_of(rows: Rows, inputs: LeafInputs) -> jax.Array:
    if inputs.missed is None:
        return inputs.step
    missed = rows.take(inputs.missed) if _is_by_row(inputs.missed) else inputs.missed
    return jnp.maximum(counts.saturated(inputs.count) - missed, 1)


def _scales_first(
    spec: LeafSpec, inputs: LeafInputs, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Run the rule twice: first for the new scales of its 8-bit slots, then for everything else.

    A block's codes depend on its scale, so a single run would materialise every slot in float32.
    Reading the 8-bit inputs again is far cheaper. The barrier stops XLA from merging the two runs.
    """
    scales = {name: slot.scales for name, slot in _run(spec, inputs, param, state)[1].slots.items()}
    return _run(spec, *lax.optimization_barrier((inputs, param, state, scales)))


def _in_turn(
    spec: LeafSpec, inputs: LeafInputs, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Update leaves one after another on a CPU, so that they reuse the same temporary memory."""
    inputs = inputs._replace(live=None)  # A CPU gets here only on a live call: see `Call.if_live`.

    def applying(carry: tuple[Any, LeafState], inputs: LeafInputs) -> tuple[Any, LeafState]:
        return _run(spec, inputs, *carry)

    def updating(carry: tuple[Any, LeafState], read: Any) -> tuple[Any, LeafState]:
        inputs, param = read
        return _run(spec, inputs, param, carry[1])

    if spec.applying:
        return scratch.in_turn(applying, (param, state), inputs, inputs.step > 0)
    blank = jnp.zeros(inputs.grad.shape, wide_dtype(inputs.grad.dtype))
    return scratch.in_turn(updating, (blank, state), (inputs, param), inputs.step > 0)


def _has_large_temporaries(spec: LeafSpec, grad: Gradient, state: LeafState) -> bool:
    """Whether to use `_in_turn`. Narrow slots are read twice, so XLA copies or decodes them.

    Most rules update float32 slots in place. `_in_turn` would speed those up a little too, but only
    if their buffers are donated, which cannot be known here; otherwise it costs a copy of each.
    """
    narrow = any(x.dtype.itemsize < 4 for x in jax.tree.leaves(state))
    marked = spec.applying and spec.needs_scratch
    large = math.prod(grad.shape) >= _LARGE_LEAF and not gathers(spec, grad, state)
    return large and (narrow or marked)


def _run(
    spec: LeafSpec,
    inputs: LeafInputs,
    param: jax.Array | None,
    state: LeafState,
    scales: Mapping[str, jax.Array | None] | None = None,
    start: jax.Array | None = None,
    for_xla: bool = True,
) -> tuple[Any, LeafState]:
    """Gather, update and scatter. `scales` are the 8-bit slots' new ones, if they are known."""
    spec = spec.with_tracers(inputs.traced_options)
    rows, grad = _locate(spec, inputs, state, start)
    grad = times(grad, inputs.factor)
    if inputs.live is not None:
        grad = ones_unless(inputs.live, grad)
    parts = {
        name: rows if name in spec.row_slots and not x.blocks_span_rows else Rows(inputs.live)
        for name, x in state.slots.items()
    }

    weight, residual = jax.tree.map(rows.take, (param, None if param is None else state.residual))
    slots = {name: jax.tree.map(parts[name].take, x) for name, x in state.slots.items()}
    step = _step_of(rows, inputs)
    block = Block(grad, weight, LeafState(slots, residual), rows.indices, rows.present, step)

    update, new = update_block(spec, inputs, block, scales or {})

    slots = {
        name: jax.tree.map(parts[name].put, state.slots[name], new.slots[name]) for name in slots
    }
    if param is None:
        return rows.as_update(update), state._replace(slots=slots)
    state = LeafState(slots, jax.tree.map(rows.put, state.residual, new.residual))
    if rows.indices is None and for_xla:
        update = fuse_on_tpu(update, jax.tree.leaves(state), inputs.step < 0)
    if spec.applying:
        return rows.put(param, widen(weight) + update), state
    return rows.as_update(update), state
