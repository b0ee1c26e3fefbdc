"""The arrays that a rule's state gains during a run, for which `init` makes no place.

A rule has one count. A leaf that joins late, or changes its group, has moments younger than that
and needs their bias correction, so the restored state also says how many updates each leaf missed.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxopt_suite.arrays.counts import LAST
from jaxopt_suite.checkpoint.names import Leaf
from jaxopt_suite.core import states
from jaxopt_suite.core.accessors import may_read_the_step, unboxed
from jaxopt_suite.core.hyperparams import SCALE, with_scale
from jaxopt_suite.core.optimizer import Groups
from jaxopt_suite.core.rule import MISSED, RuleState
from jaxopt_suite.core.tree import PyTree, Tree, refilled, show


def with_places(like: PyTree) -> PyTree:
    """`like`, with a place for each leaf's missed updates, typed like its rule's count."""

    def add(rule: RuleState, _: Any) -> RuleState:
        if not may_read_the_step(rule):
            return rule
        trees = [rule.slots[name] for name in rule.slot_names]
        by_leaf = zip(*(Tree(tree).leaves for tree in trees), strict=True)
        trained = (any(x is not None for x in slots) for slots in by_leaf)
        places = refilled(trees[0], (unboxed(rule.count) if x else None for x in trained))
        return rule._replace(slots={**rule.slots, MISSED: places})

    return states.rewrite(like, (RuleState,), add)


def with_scales(like: PyTree, saved: Iterable[Leaf]) -> PyTree:
    """`like`, with a place for the factor on a scheduled rate wherever one was saved."""
    scaled = {x.group for x in saved if (x.kind, x.within) == ("hyperparams", SCALE)}

    def fit(rule: RuleState, groups: Groups) -> RuleState:
        was_scaled = bool(scaled & {"", show(groups)} if groups else scaled)
        held = with_scale(rule.hyperparams, was_scaled and rule.hyperparams.has_scheduled_rate)
        return rule._replace(hyperparams=held)

    return states.rewrite(like, (RuleState,), fit)


def without_unused_places(tree: PyTree) -> PyTree:
    def drop(rule: RuleState, _: Any) -> RuleState:
        if jax.tree.leaves(rule.slots.get(MISSED)):
            return rule
        return rule._replace(slots={name: rule.slots[name] for name in rule.slot_names})

    return states.rewrite(tree, (RuleState,), drop)


def missed_updates(
    wanted: Mapping[str, Leaf],
    sources: Mapping[str, Leaf],
    read: Mapping[str, Any],
    restored: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """The values for the places of those rules in which any leaf has missed an update."""
    slots = {(x.owner, _weight(x)): x for x in wanted.values() if x.kind == "slots"}
    by_rule: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for leaf in wanted.values():
        if leaf.kind != "missed" or (slot := slots.get((leaf.owner, _weight(leaf)))) is None:
            continue
        count = age = _count(restored, leaf)
        if (source := sources.get(slot.name)) is None:
            age = 0 * count
        elif source.kind == "slots":
            earlier = read.get(source._replace(within=leaf.within).sibling("slots"), 0)
            age = _count(read, source) - earlier
        by_rule[leaf.owner][leaf.name] = np.asarray(count - age, np.int32)
    used = (values for values in by_rule.values() if any(x.any() for x in values.values()))
    return {name: x for values in used for name, x in values.items()}


def _weight(leaf: Leaf) -> str:
    return leaf.within.partition("/")[2]


def _count(values: Mapping[str, Any], leaf: Leaf) -> np.ndarray:
    stored = np.asarray(values[leaf._replace(within="").sibling("count")])
    return np.where(stored < 0, LAST, stored)
