"""Reading and changing an optimizer's state, however it is wrapped.

Each function takes an optimizer's state or any pytree that holds one, such as a `TrainState`.
Under `partition`, `group=` picks one group's optimizer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite.arrays import storage
from jaxopt_suite.arrays.counts import saturated
from jaxopt_suite.arrays.dtypes import is_inexact, wide_dtype
from jaxopt_suite.arrays.host import has_data, snapshot
from jaxopt_suite.arrays.storage import Stored
from jaxopt_suite.core import checks, states
from jaxopt_suite.core import hyperparams as hyper
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import Groups, Optimizer, State
from jaxopt_suite.core.rule import MISSED, RuleState
from jaxopt_suite.core.states import ForeignState
from jaxopt_suite.core.tree import PyTree, Tree, is_leaf, some
from jaxopt_suite.engine.rule import Rule

S = TypeVar("S")


def step_count(state: State, *, group: str | None = None) -> jax.Array:
    """How many updates have been applied. Skipped and accumulating calls do not count.

    Schedules are evaluated at this count. If the groups' counts differ, it is the largest.
    """
    counts = in_group("step_count", state, states.counts(state), group)
    if not counts:
        raise _no_rule_error("step_count")
    return largest([saturated(unboxed(count)) for count in counts])


def set_step_count(
    state: S, n: ArrayLike, *, group: str | None = None, opt: Optimizer | None = None
) -> S:
    """A state whose next update is number `n + 1`, for taking over a run from elsewhere.

    A state does not hold its schedules. So until the next update, `hyperparams` shows the
    scheduled values as NaN, unless you pass the optimizer as `opt`. Training is right either way.
    """
    if not isinstance(n, jax.core.Tracer):
        n = checks.count("set_step_count", "n", n, minimum=0)
        checks.number("set_step_count", "n", n, checks.Interval(0, 2**31))
    elif n.shape not in ((), step_count(state, group=group).shape):
        raise ValueError(f"set_step_count: n must be a scalar, got shape {n.shape}")
    step_count(state, group=group)
    rule = None if opt is None else states.sole_rule(stage_of("set_step_count", opt))

    def set_count(node: RuleState | ForeignState, groups: Groups) -> RuleState | ForeignState:
        if not _matches(groups, group):
            return node
        if isinstance(node, RuleState):
            return _with_count(node, n, rule)
        inner = states.rewrite(node.inner, (RuleState, ForeignState), set_count, groups)
        inner = jax.tree.map_with_path(set_optax_count, inner)
        return ForeignState(_overwrite(node.updates, n), inner)

    def set_optax_count(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        return _overwrite(leaf, n) if path[-1:] == (jax.tree_util.GetAttrKey("count"),) else leaf

    return states.rewrite(state, (RuleState, ForeignState), set_count)


def _with_count(node: RuleState, n: ArrayLike, rule: Rule | None) -> RuleState:
    held = node.hyperparams
    known = {} if rule is None else hyper.resolve(rule.hyperparams, held, jnp.asarray(n))
    values = {
        name: old if name in held.overridden else _overwrite(old, known.get(name, hyper.unknown()))
        for name, old in held.values.items()
    }
    if MISSED in node.slots:
        missed = jax.tree.map(jnp.zeros_like, node.slots[MISSED])
        node = node._replace(slots={**node.slots, MISSED: missed})
    return node._replace(count=_overwrite(node.count, n), hyperparams=held._replace(values=values))


def hyperparams(state: State, *, group: str | None = None) -> dict[str, jax.Array]:
    """The values that the next update will use."""
    values = _one_rule("hyperparams", state, group).hyperparams.values
    return {name: unboxed(value) for name, value in values.items()}


def set_hyperparams(state: S, /, *, group: str | None = None, **values: ArrayLike) -> S:
    """A state in which these values override the optimizer's own. Nothing is recompiled.

    A scheduled learning rate cannot be set, but `learning_rate_scale=` multiplies it from now on.
    That adds an array to the state, so the first time the step compiles again.

    Example:
        >>> state = js.set_hyperparams(js.sgd(0.1).init(jnp.ones(2)), learning_rate=0.5)
        >>> float(js.hyperparams(state)["learning_rate"])
        0.5
    """
    rule = _one_rule("set_hyperparams", state, group)
    before = hyper.with_writes(rule).hyperparams
    rescales = hyper.SCALE in values and before.has_scheduled_rate
    held, overridden = map(dict, hyper.with_scale(before, True) if rescales else before)
    held = jax.tree.map(lambda x: x if is_inexact(x) else jnp.asarray(x, float), held)
    for name, value in values.items():
        if name not in held:
            raise ValueError(
                f"set_hyperparams: this optimizer has no hyperparameter {name!r}; it has "
                f"{', '.join(held)}. One that was None when it was made cannot be set."
            )
        if name not in overridden:
            other = f" To scale it, set {hyper.SCALE}." if name == "learning_rate" else ""
            raise ValueError(
                f"set_hyperparams: {name} follows a schedule, so it cannot be set. Make the "
                f"optimizer with a number instead, or change the schedule.{other}"
            )
        if jnp.shape(value) == () or jnp.shape(value) != jnp.shape(unboxed(held[name])):
            ranges = hyper.ranges_of(held, rule.slot_names)
            value = hyper.check_number("set_hyperparams", name, value, ranges)
        held[name] = _overwrite(held[name], value)
        overridden[name] = _overwrite(overridden[name], True)
    if rescales:
        ratio = unboxed(held[hyper.SCALE]) / unboxed(before.values.get(hyper.SCALE, 1))
        held["learning_rate"] = jax.tree.map(lambda x: x * ratio, held["learning_rate"])
    new = rule._replace(hyperparams=hyper.Hyperparams(held, overridden))
    return _map_rules(state, group, lambda _: new)


def is_scheduled(state: State, group: str | None) -> bool:
    """Whether the learning rate follows a schedule."""
    return _one_rule("hyperparams", state, group).hyperparams.has_scheduled_rate


def slots(state: State, *, group: str | None = None) -> dict[str, PyTree]:
    """Each slot, decoded, as a tree shaped like the weights; `None` where a leaf lacks it."""
    trees: dict[str, list[PyTree]] = {}
    for rule in _rules("slots", state, group):
        for name in rule.slot_names:
            tree, stored = _stored(rule, name)
            decoded = (None if s.data is None else storage.decode(s) for s in stored)
            trees.setdefault(name, []).append(tree.unflatten(decoded))
    return {name: merge(parts) for name, parts in trees.items()}


def set_slots(state: S, /, *, group: str | None = None, **trees: PyTree) -> S:
    """The inverse of `slots`: a state that holds these trees, in its own storage format."""
    known = dict.fromkeys(name for r in _rules("set_slots", state, group) for name in r.slot_names)
    if unknown := [name for name in trees if name not in known]:
        raise ValueError(f"set_slots: there is no slot {some(unknown)}; the slots are {[*known]}")

    def fill(rule: RuleState) -> RuleState:
        data, scales = dict(rule.slots), dict(rule.scales)
        for name in trees.keys() & data.keys():
            tree, old = _stored(rule, name)
            given = tree.flatten(snapshot(trees[name]), f"the values for {name}")
            tree.check_shapes(given, f"the values for {name}")
            new = [_store(name, *leaf) for leaf in zip(tree.names, old, given, strict=True)]
            data[name] = tree.unflatten(s.data for s in new)
            if name in scales:
                scales[name] = tree.unflatten(s.scales for s in new)
        return rule._replace(slots=data, scales=scales)

    return _map_rules(state, group, fill)


def _stored(rule: RuleState, name: str) -> tuple[Tree, list[Stored]]:
    tree = Tree(rule.slots[name], "the slots")
    if name not in rule.scales:
        return tree, list(map(Stored, tree.leaves))
    return tree, list(map(Stored, tree.leaves, tree.flatten(rule.scales[name], "the scales")))


def _store(slot: str, leaf: str, old: Stored, value: ArrayLike | None) -> Stored:
    if old.data is None:
        return old
    if value is None:
        raise ValueError(f"set_slots: {slot} has no value for the leaf {leaf!r}")
    dtype = old.data.dtype
    new = storage.encode(jnp.asarray(value, wide_dtype(dtype)), dtype)
    return jax.tree.map(_overwrite, old, new)


def _overwrite(old: jax.Array, new: ArrayLike) -> jax.Array:
    """`new` with the shape, dtype, sharding and NNX variable of `old`, so nothing recompiles."""
    return jax.tree.map(
        lambda x: jnp.where(True, jnp.asarray(new).astype(jnp.result_type(x)), x), old
    )


def may_read_the_step(rule: RuleState) -> bool:
    """False for the built-in rules that never do, whose states need no count of missed updates."""
    names, values = set(rule.slot_names), rule.hyperparams.values
    if not names or hyper.is_a_users(values, names):
        return bool(names)
    if (dampening := values.get("dampening")) is not None:  # It spares SGD's first step.
        return not has_data(unboxed(dampening)) or bool(np.any(unboxed(dampening)))
    return names != {"momentum"} and not names & {"sum_of_squares", "update_second_moment"}


def unboxed(x: Any) -> jax.Array:
    """An array, without the variable in which `nnx.Optimizer` holds it."""
    return jax.tree.leaves(x)[0]


def largest(counts: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.maximum, map(unboxed, counts))


def merge(trees: Sequence[PyTree]) -> PyTree:
    """For each leaf, the first value that is not `None`."""
    return jax.tree.map(
        lambda *xs: next((x for x in xs if x is not None), None), *trees, is_leaf=is_leaf
    )


def _matches(groups: Groups, group: str | None) -> bool:
    """A state outside any partition belongs to every group. Nested names are joined with `/`."""
    return group is None or not groups or group in (*groups, "/".join(groups))


def in_group(
    who: str, state: State, found: Sequence[tuple[Any, Groups]], group: str | None
) -> list[Any]:
    """The nodes among `found` that belong to `group`, which must be one that `state` has."""
    if group is not None:
        known = [groups for _, groups in states.counts(state) if groups]
        if not any(_matches(groups, group) for groups in known):
            names = ["/".join(groups) for groups in known]
            raise ValueError(f"{who}: there is no group {group!r}; the groups are {names}")
    return [node for node, groups in found if _matches(groups, group)]


def _rules(who: str, state: State, group: str | None) -> list[RuleState]:
    if rules := in_group(who, state, states.find(state, RuleState), group):
        return rules
    raise _no_rule_error(who)


def _one_rule(who: str, state: State, group: str | None) -> RuleState:
    rule, *others = _rules(who, state, group)
    if others:
        names = ["/".join(groups) for _, groups in states.find(state, RuleState) if groups]
        advice = f"pass group=, one of {names}" if names else "pass the state of one of them"
        raise ValueError(f"{who}: this state holds several rules; {advice}")
    return rule


def _map_rules(state: S, group: str | None, fn: Callable[[RuleState], RuleState]) -> S:
    return states.rewrite(
        state, (RuleState,), lambda node, groups: fn(node) if _matches(groups, group) else node
    )


def _no_rule_error(who: str) -> ValueError:
    return ValueError(
        f"{who}: found no state of a jaxopt_suite rule here. An optax transformation has no "
        "hyperparameters or slots to read, and a step count only inside one of our wrappers."
    )
