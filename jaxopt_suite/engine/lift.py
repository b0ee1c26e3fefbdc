"""Updating one leaf: gather its touched rows, run `update_block` on them, and scatter them back.

This gives every rule sparse gradients, 8-bit state and 16-bit weights with no code of its own.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays import counts, scratch, sparse
from jaxopt_suite.arrays.derivatives import barrier
from jaxopt_suite.arrays.dtypes import times, wide_dtype
from jaxopt_suite.arrays.platforms import by_platform, fuse_on_tpu, ones_unless
from jaxopt_suite.arrays.sparse import Gradient, MaskedRows, SparseRows
from jaxopt_suite.engine import fusing
from jaxopt_suite.engine.block import Block, Job, LeafInputs, LeafResult, LeafState, update_block
from jaxopt_suite.engine.rows import Gathered, Masked, Rows

_LARGE_LEAF = 2**16


def is_large(grad: Gradient | None) -> bool:
    """Whether a leaf is large enough for a CPU's cache to matter."""
    return grad is not None and math.prod(grad.shape) >= _LARGE_LEAF


def gathers(job: Job) -> bool:
    """Whether only the rows that the gradient lists are read."""
    lazy = job.spec.lazy and isinstance(job.inputs.grad, SparseRows) and not job.spec.whole_leaf
    return lazy and not any(slot.blocks_span_rows for slot in job.state.slots.values())


def _locate(job: Job, start: jax.Array | None) -> tuple[Rows, jax.Array]:
    """The rows to update, and the gradient for them."""
    grad: Any = job.inputs.grad
    if gathers(job):
        return Gathered(job.inputs.live, grad, start), grad.values
    dense = sparse.dense(grad)
    if job.spec.lazy and isinstance(grad, SparseRows | MaskedRows):
        return Masked(job.inputs.live, sparse.touched_rows(grad)), dense
    return Rows(job.inputs.live), dense


def lift(job: Job) -> LeafResult:
    """Run a rule on one leaf."""
    spec, tracers = job.spec.without_tracers
    return _lift(job._replace(spec=spec, inputs=job.inputs._replace(traced_options=tracers)))


@jax.jit
def _lift(job: Job) -> LeafResult:
    if job.spec.owners:
        return _on_owners(job)
    return fusing.fused(job, in_a_kernel, _through_xla) if job.spec.fused else _through_xla(job)


def in_a_kernel(job: Job) -> LeafResult:
    return _run(job, for_xla=False)


def _through_xla(job: Job) -> LeafResult:
    coded = any(slot.scales is not None for slot in job.state.slots.values())
    cpu = _in_turn if _has_large_temporaries(job) else _run
    accelerator = _scales_first if coded and not gathers(job) and not job.spec.costly else _run
    return by_platform(job, cpu=cpu, accelerator=accelerator)


def _on_owners(job: Job) -> LeafResult:
    """Update a table that is split by rows, with no exchange: each device has the gradient."""
    spec, inputs, param, state = job
    by_row = P(spec.owners)
    slots = {name: by_row if name in spec.row_slots else P() for name in state.slots}
    specs = by_row, LeafState(slots, by_row)  # type: ignore[arg-type]
    read = jax.tree.map(lambda _: P(), inputs)
    if _is_by_row(inputs.missed):
        read = read._replace(missed=by_row)

    def update(inputs: LeafInputs, part: Any, state: LeafState) -> LeafResult:
        return _run(Job(spec, inputs, part, state), start=lax.axis_index(spec.owners) * len(part))

    on_each = jax.shard_map(update, in_specs=(read, *specs), out_specs=specs, check_vma=False)
    return on_each(inputs, param, state)


def _is_by_row(missed: jax.Array | None) -> bool:
    return missed is not None and len(missed) > 1


def _step_of(rows: Rows, inputs: LeafInputs) -> jax.Array:
    if inputs.missed is None:
        return inputs.step
    missed = rows.take(inputs.missed) if _is_by_row(inputs.missed) else inputs.missed
    return jnp.maximum(counts.saturated(inputs.count) - missed, 1)


def _scales_first(job: Job) -> LeafResult:
    """Run the rule twice: first for the new scales of its 8-bit slots, then for everything else.

    A block's codes depend on its scale, so a single run would materialise every slot in float32.
    Reading the 8-bit inputs again is far cheaper. The barrier stops XLA from merging the two runs.
    """
    scales = {name: slot.scales for name, slot in _run(job)[1].slots.items()}
    return _run(*barrier((job, scales)))


def _in_turn(job: Job) -> LeafResult:
    """Update leaves one after another on a CPU, so that they reuse the same temporary memory."""
    spec, inputs, param, state = job
    inputs = inputs._replace(live=None)  # A CPU gets here only on a live call: see `Call.if_live`.

    def applying(carry: LeafResult, inputs: LeafInputs) -> LeafResult:
        return _run(Job(spec, inputs, *carry))

    def updating(carry: LeafResult, read: Any) -> LeafResult:
        inputs, param = read
        return _run(Job(spec, inputs, param, carry[1]))

    if spec.applying:
        return scratch.in_turn(applying, (param, state), inputs, inputs.step > 0)
    blank = jnp.zeros(inputs.grad.shape, wide_dtype(inputs.grad.dtype))
    return scratch.in_turn(updating, (blank, state), (inputs, param), inputs.step > 0)


def _has_large_temporaries(job: Job) -> bool:
    """Whether to use `_in_turn`. Narrow slots are read twice, so XLA copies or decodes them.

    Most rules update float32 slots in place. `_in_turn` would speed those up a little too, but only
    if their buffers are donated, which cannot be known here; otherwise it costs a copy of each.
    """
    narrow = any(x.dtype.itemsize < 4 for x in jax.tree.leaves(job.state))
    marked = job.spec.applying and job.spec.needs_scratch
    large = is_large(job.inputs.grad) and not gathers(job)
    return large and (narrow or marked)


def _run(
    job: Job,
    scales: Mapping[str, jax.Array | None] | None = None,
    start: jax.Array | None = None,
    for_xla: bool = True,
) -> LeafResult:
    """Gather, update and scatter. `scales` are the 8-bit slots' new ones, if they are known."""
    spec, inputs, param, state = job
    spec = spec.with_tracers(inputs.traced_options)
    rows, grad = _locate(job, start)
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

    result, new = update_block(spec, inputs, block, scales or {})

    slots = {
        name: jax.tree.map(parts[name].put, state.slots[name], new.slots[name]) for name in slots
    }
    if param is None:
        return rows.as_update(result), state._replace(slots=slots)
    state = LeafState(slots, jax.tree.map(rows.put, state.residual, new.residual))
    if rows.indices is None and for_xla:
        result = fuse_on_tpu(result, jax.tree.leaves(state), inputs.step < 0)
    return rows.put(param, result) if spec.applying else rows.as_update(result), state
