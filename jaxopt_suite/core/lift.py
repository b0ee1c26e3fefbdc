"""The seam: a rule written for one wide, dense array, run on one real leaf.

`lift` gathers the touched rows, decodes the slots, runs the rule with its weight decay, rounds,
encodes and scatters. So every rule takes sparse gradients, small state and 16-bit weights
without knowing of them.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_suite.arrays import norms, rounding, scratch, sparse, storage
from jaxopt_suite.arrays.dtypes import abs_square, is_narrow, real_dtype, times, wide_dtype, widen
from jaxopt_suite.arrays.platforms import by_platform, stand_in_unless, tie_on_tpu
from jaxopt_suite.arrays.sparse import Gradient, MaskedRows, SparseRows
from jaxopt_suite.arrays.storage import Stored
from jaxopt_suite.core.call import missing_params
from jaxopt_suite.core.rows import Gathered, Masked, Rows
from jaxopt_suite.core.values import ByValue

Slots = dict[str, jax.Array]

_LARGE_LEAF = 2**16


class Context:
    """What a rule can know besides its gradient and its slots.

    Every hyperparameter (as a scalar of the leaf's precision), option and selector (as this
    leaf's bool) is an attribute, under its own name.

    Attributes:
        step: The number of this update, from 1, as a float.
    """

    def __init__(
        self,
        rule: str,
        arguments: Mapping[str, Any],
        step: jax.Array,
        param: jax.Array | None,
        present: jax.Array | None,
        make_key: Callable[[], jax.Array],
    ) -> None:
        self._rule, self._arguments, self.step = rule, arguments, step
        self._param, self._present, self._make_key = param, present, make_key

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._arguments:
            known = ", ".join(self._arguments)
            raise AttributeError(f"{self._rule} has no argument {name!r}; it has {known}")
        return self._arguments[name]

    @property
    def param(self) -> jax.Array:
        """The weight, in float32 or wider. Reading it makes the rule need `params`."""
        if self._param is None:
            raise missing_params(self._rule)
        return self._param

    @property
    def key(self) -> jax.Array:
        """A random key that differs between leaves, steps and values of the option `seed`."""
        return self._make_key()

    def norm(self, x: jax.Array) -> jax.Array:
        """The norm of `x` over the whole leaf or, in a lazy update, over the touched rows."""
        if self._present is not None:
            x = jnp.where(sparse.per_row(self._present, x.ndim), x, 0)
        return norms.root(jnp.sum(abs_square(x)))


RuleFn = Callable[[jax.Array, Slots, Context], tuple[jax.Array, Slots]]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe(ByValue):
    """Everything static about one leaf's update. Leaves that share it and a shape trace once."""

    name: str
    rule: RuleFn
    options: Mapping[str, Any]
    scalar_slots: tuple[str, ...]
    decay_mode: str | None  # None if this leaf does not decay.
    lazy: bool
    rounding: str
    applying: bool


class LeafState(NamedTuple):
    """One leaf's share of a rule's state."""

    slots: dict[str, Stored]
    residual: jax.Array | None


class Given(NamedTuple):
    """What one leaf's update reads and does not replace.

    If `live` is an array and false, the gradient may hold anything, and nothing must change.
    """

    grad: Gradient
    factor: jax.Array | None
    hyperparams: Mapping[str, jax.Array]
    step: jax.Array
    leaf_id: jax.Array
    live: jax.Array | None
    traced_options: Sequence[jax.Array] = ()


def _blocks_span_rows(stored: Stored) -> bool:
    return stored.scales is not None and stored.data.ndim == 1


def _gathers(recipe: Recipe, grad: Gradient, state: LeafState) -> bool:
    """Whether only the rows that the gradient lists are read."""
    lazy = recipe.lazy and isinstance(grad, SparseRows)
    return lazy and not any(map(_blocks_span_rows, state.slots.values()))


def _locate(recipe: Recipe, given: Given, state: LeafState) -> tuple[Rows, jax.Array]:
    """The rows to update, and the gradient for them."""
    grad: Any = given.grad
    if _gathers(recipe, grad, state):
        return Gathered(given.live, grad), grad.values
    if not recipe.lazy or not isinstance(grad, SparseRows | MaskedRows):
        return Rows(given.live), sparse.dense(grad)
    masked = MaskedRows(sparse.dense(grad), sparse.touched_rows(grad))
    return Masked(given.live, masked), masked.values


def name_hash(name: str) -> jax.Array:
    """A number for a leaf or a slot that is the same in every process."""
    return jnp.uint32(zlib.crc32(name.encode()))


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
    """Gather, decode, run the rule, round, encode (by `scales`, if they are known) and scatter."""
    _, factor, hyperparams, step, leaf_id, live, traced_options = given
    recipe = recipe.with_tracers(traced_options)
    rows, g = _locate(recipe, given, state)
    g = times(g, factor) if live is None else stand_in_unless(live, times(g, factor))
    real = real_dtype(g.dtype)

    def random_bits(purpose: str) -> jax.Array:
        seed = rounding.mix(rounding.mix(step.astype(jnp.uint32)) + leaf_id) ^ name_hash(purpose)
        return rounding.random_bits(seed, g.shape, rows.indices)

    def make_key() -> jax.Array:
        key = jax.random.key(recipe.options.get("seed", 0))
        return jax.random.fold_in(jax.random.fold_in(key, leaf_id), step)

    def rows_of(name: str) -> Rows:
        return Rows(live) if name in recipe.scalar_slots else rows

    def decode(name: str) -> jax.Array:
        value = storage.decode(jax.tree.map(rows_of(name).take, state.slots[name]))
        return value.astype(jnp.promote_types(value.dtype, real))

    def encode(name: str) -> Stored:
        old, where, value = state.slots[name], rows_of(name), new_slots[name]
        if _blocks_span_rows(old):
            where, value = Rows(live), where.put(slots[name], value)
        bits = random_bits(name) if old.data.dtype.itemsize < 4 else None
        new = storage.encode(value, old.data.dtype, bits, (scales or {}).get(name))
        return jax.tree.map(where.put, old, new)

    weight = master = None
    if param is not None:
        weight = rows.take(param)
        master = widen(weight)
        if state.residual is not None:
            master = rounding.with_residual(weight, rows.take(state.residual))

    slots = {name: decode(name) for name in state.slots}
    arguments = {**recipe.options, **{name: x.astype(real) for name, x in hyperparams.items()}}
    context = Context(recipe.name, arguments, step.astype(real), master, rows.present, make_key)
    update, new_slots = _run_with_decay(recipe, g, slots, context)
    stored, residual = {name: encode(name) for name in slots}, state.residual

    if param is None or weight is None or master is None:
        return rows.as_update(update), LeafState(stored, residual)
    if is_narrow(param.dtype) and recipe.rounding != "nearest":
        target = master + update
        if recipe.rounding == "stochastic":
            rounded = rounding.round_stochastically(target, param.dtype, random_bits(""))
        else:
            rounded = rounding.round_nearest(target, param.dtype)
        if residual is not None:
            residual = rows.put(residual, rounding.residual_of(target, rounded, param.dtype))
        update = rounded - widen(weight)  # So that whoever adds it lands on `rounded`.
    if rows.indices is None:
        alike = [x for x in jax.tree.leaves((stored, residual)) if x.shape == update.shape]
        update = tie_on_tpu(update, alike, step < 0)
    result = rows.put(param, widen(weight) + update) if recipe.applying else rows.as_update(update)
    return result, LeafState(stored, residual)


def _run_with_decay(
    recipe: Recipe, grad: jax.Array, slots: Slots, h: Context
) -> tuple[jax.Array, Slots]:
    mode = recipe.decay_mode
    if mode == "inner":
        return _run_checked(recipe, grad, slots, h)
    strength = h._arguments.get("weight_decay")
    h._arguments = {**h._arguments, "weight_decay": 0.0}  # The rule must not apply it again.
    if mode is None:
        return _run_checked(recipe, grad, slots, h)
    if mode == "coupled":
        return _run_checked(recipe, grad + times(h.param, strength), slots, h)
    shrinkage = times(h.param, h.learning_rate * strength)
    if mode == "before":
        h._param = h.param - shrinkage
    update, slots = _run_checked(recipe, grad, slots, h)
    return update - shrinkage, slots


def _run_checked(
    recipe: Recipe, grad: jax.Array, slots: Slots, h: Context
) -> tuple[jax.Array, Slots]:
    result = recipe.rule(grad, dict(slots), h)
    expected, got = jax.tree.map(jnp.shape, ((grad, slots), result))
    if got != expected:
        raise ValueError(
            f"{recipe.name} must return (update, slots) of shapes {expected}, got {got}"
        )
    return result
