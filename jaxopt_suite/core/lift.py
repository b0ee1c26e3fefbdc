"""The seam: a rule written for one wide, dense array, run on one real leaf.

`lift` gathers the touched rows, decodes the slots, runs the rule with its weight decay, rounds,
encodes and scatters. So every rule takes sparse gradients, small state and 16-bit weights
without knowing of them.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays import norms, rounding, scratch, sparse, storage
from jaxopt_suite.arrays.dtypes import abs_square, is_narrow, real_dtype, times, wide_dtype, widen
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


class _Given(NamedTuple):
    """What one leaf's update reads and does not replace."""

    grad: Gradient
    factor: jax.Array | None
    hyperparams: Mapping[str, jax.Array]
    step: jax.Array
    leaf_id: jax.Array
    traced_options: list[jax.Array]


def _blocks_span_rows(stored: Stored) -> bool:
    return stored.scales is not None and stored.data.ndim == 1


def _locate(grad: Gradient, state: LeafState, lazy: bool) -> tuple[Rows, jax.Array]:
    """The rows to update, and the gradient for them."""
    if not lazy or not isinstance(grad, SparseRows | MaskedRows):
        return Rows(), sparse.dense(grad)
    if isinstance(grad, SparseRows) and not any(map(_blocks_span_rows, state.slots.values())):
        return Gathered(grad), grad.values
    masked = MaskedRows(sparse.dense(grad), sparse.touched_rows(grad))
    return Masked(masked), masked.values


def name_hash(name: str) -> jax.Array:
    """A number for a leaf or a slot that is the same in every process."""
    return jnp.uint32(zlib.crc32(name.encode()))


def lift(
    recipe: Recipe,
    grad: Gradient,
    factor: jax.Array | None,
    param: jax.Array | None,
    state: LeafState,
    hyperparams: Mapping[str, jax.Array],
    step: jax.Array,
    leaf_id: jax.Array,
) -> tuple[Any, LeafState]:
    """Run a rule on one leaf. Returns the new weight, or the update, and the leaf's new state."""
    recipe, tracers = recipe.without_tracers
    return _lift(recipe, _Given(grad, factor, hyperparams, step, leaf_id, tracers), param, state)


@functools.partial(jax.jit, static_argnums=0)
def _lift(
    recipe: Recipe, given: _Given, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    if not _has_large_temporaries(recipe, given.grad, state):
        return _run(recipe, given, param, state)

    def applying(carry: tuple[Any, LeafState], given: _Given) -> tuple[Any, LeafState]:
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
    recipe: Recipe, given: _Given, param: jax.Array | None, state: LeafState
) -> tuple[Any, LeafState]:
    """Gather, decode, run the rule, round, encode and scatter."""
    grad, factor, hyperparams, step, leaf_id, traced_options = given
    recipe = recipe.with_tracers(traced_options)
    rows, g = _locate(grad, state, recipe.lazy)
    g = times(g, factor)
    real = real_dtype(g.dtype)

    def random_bits(purpose: str) -> jax.Array:
        seed = rounding.mix(rounding.mix(step.astype(jnp.uint32)) + leaf_id) ^ name_hash(purpose)
        return rounding.random_bits(seed, g.shape, rows.indices)

    def make_key() -> jax.Array:
        key = jax.random.key(recipe.options.get("seed", 0))
        return jax.random.fold_in(jax.random.fold_in(key, leaf_id), step)

    def rows_of(name: str) -> Rows:
        return Rows() if name in recipe.scalar_slots else rows

    def decode(name: str) -> jax.Array:
        value = storage.decode(jax.tree.map(rows_of(name).take, state.slots[name]))
        return value.astype(jnp.promote_types(value.dtype, real))

    def encode(name: str) -> Stored:
        old, where, value = state.slots[name], rows_of(name), new_slots[name]
        if _blocks_span_rows(old):
            where, value = Rows(), where.put(slots[name], value)
        narrow = old.data.dtype.itemsize < 4
        new = storage.encode(value, old.data.dtype, random_bits(name) if narrow else None)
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
