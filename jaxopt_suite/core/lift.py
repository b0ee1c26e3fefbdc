"""Updating one leaf: gather its touched rows, run `update_block` on them, and scatter them back.

So every rule takes sparse gradients, small state and 16-bit weights without knowing of them.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_suite.arrays import scratch, sparse
from jaxopt_suite.arrays.dtypes import times, wide_dtype, widen
from jaxopt_suite.arrays.platforms import by_platform, stand_in_unless, tie_on_tpu
from jaxopt_suite.arrays.sparse import Gradient, MaskedRows, SparseRows
from jaxopt_suite.core.block import (
    Block,
    Given,
    LeafState,
    Recipe,
    RuleFn,
    blocks_span_rows,
    update_block,
)
from jaxopt_suite.core.rows import Gathered, Masked, Rows

_LARGE_LEAF = 2**16


def _gathers(recipe: Recipe, grad: Gradient, state: LeafState) -> bool:
    """Whether only the rows that the gradient lists are read."""
    lazy = recipe.lazy and isinstance(grad, SparseRows) and not recipe.whole_leaf
    return lazy and not any(map(blocks_span_rows, state.slots.values()))


def _locate(recipe: Recipe, given: Given, state: LeafState) -> tuple[Rows, jax.Array]:
    """The rows to update, and the gradient for them."""
    grad: Any = given.grad
    if _gathers(recipe, grad, state):
        return Gathered(given.live, grad), grad.values
    if not recipe.lazy or not isinstance(grad, SparseRows | MaskedRows):
        return Rows(given.live), sparse.dense(grad)
    masked = MaskedRows(sparse.dense(grad), sparse.touched_rows(grad))
    return Masked(given.live, masked), masked.values


def lift(
    recipe: Recipe, given: Given, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Run a rule on one leaf. Returns the new weight, or the update, and the leaf's new state."""
    recipe, tracers = recipe.without_tracers
    return _lift(recipe, given._replace(traced_options=tracers), param, state)


@functools.partial(jax.jit, static_argnums=0)
def _lift(
    recipe: Recipe, given: Given, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    coded = any(slot.scales is not None for slot in state.slots.values())
    cpu = accelerator = functools.partial(_run, recipe)
    if _has_large_temporaries(recipe, given.grad, state):
        cpu = functools.partial(_in_turn, recipe)
    if coded and not _gathers(recipe, given.grad, state):
        accelerator = functools.partial(_scales_first, recipe)
    return by_platform(given, param, state, cpu=cpu, accelerator=accelerator)


def _scales_first(
    recipe: Recipe, given: Given, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Run the rule twice: for the new scales of its 8-bit slots, and then for all else.

    A block's codes wait for its scale, so a single run would store every slot wide until then.
    Reading the 8-bit inputs again is far cheaper. The barrier stops XLA from merging the two runs.
    """
    scales = {
        name: slot.scales for name, slot in _run(recipe, given, param, state)[1].slots.items()
    }
    return _run(recipe, *lax.optimization_barrier((given, param, state, scales)))


def _in_turn(
    recipe: Recipe, given: Given, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Run the rule so that all leaves share one leaf's temporaries."""
    given = given._replace(live=None)  # A CPU gets here only on a live call: see `Call.if_live`.

    def applying(carry: tuple[Any, LeafState], given: Given) -> tuple[Any, LeafState]:
        return _run(recipe, given, *carry)

    def updating(carry: tuple[Any, LeafState], inputs: Any) -> tuple[Any, LeafState]:
        given, param = inputs
        return _run(recipe, given, param, carry[1])

    if recipe.applying:
        return scratch.in_turn(applying, (param, state), given, given.step > 0)
    blank = jnp.zeros(given.grad.shape, wide_dtype(given.grad.dtype))
    return scratch.in_turn(updating, (blank, state), (given, param), given.step > 0)


def _has_large_temporaries(recipe: Recipe, grad: Gradient, state: LeafState) -> bool:
    """Most rules update wide slots in place. Narrow ones are read twice, so copied or decoded.

    Taking turns would speed the others up a little too, but only when their buffers are donated,
    which cannot be known here; otherwise it costs a copy of each.
    """
    narrow = any(x.dtype.itemsize < 4 for x in jax.tree.leaves(state))
    marked = recipe.applying and getattr(recipe.rule, "needs_scratch", False)
    few_rows = recipe.lazy and isinstance(grad, SparseRows)
    return (narrow or marked) and not few_rows and math.prod(grad.shape) >= _LARGE_LEAF


def needs_scratch(rule: RuleFn) -> RuleFn:
    """Mark a rule that XLA cannot run in place: its update reads an old slot, or takes a norm."""
    vars(rule)["needs_scratch"] = True
    return rule


def _run(
    recipe: Recipe,
    given: Given,
    param: jax.Array | None,
    state: LeafState,
    scales: Mapping[str, jax.Array | None] | None = None,
) -> tuple[Any, LeafState]:
    """Gather, update and scatter. `scales` are the 8-bit slots' new ones, if they are known."""
    recipe = recipe.with_tracers(given.traced_options)
    rows, grad = _locate(recipe, given, state)
    grad = times(grad, given.factor)
    if given.live is not None:
        grad = stand_in_unless(given.live, grad)
    parts = {
        name: rows if name in recipe.row_slots and not blocks_span_rows(x) else Rows(given.live)
        for name, x in state.slots.items()
    }

    weight, residual = jax.tree.map(rows.take, (param, None if param is None else state.residual))
    slots = {name: jax.tree.map(parts[name].take, x) for name, x in state.slots.items()}
    block = Block(grad, weight, LeafState(slots, residual), rows.indices, rows.present)

    update, new = update_block(recipe, given, block, scales or {})

    slots = {
        name: jax.tree.map(parts[name].put, state.slots[name], new.slots[name]) for name in slots
    }
    if param is None:
        return rows.as_update(update), state._replace(slots=slots)
    state = LeafState(slots, jax.tree.map(rows.put, state.residual, new.residual))
    if rows.indices is None:
        alike = [x for x in jax.tree.leaves(state) if x.shape == update.shape]
        update = tie_on_tpu(update, alike, given.step < 0)
    if recipe.applying:
        return rows.put(param, widen(weight) + update), state
    return rows.as_update(update), state
