"""The states of the wrappers, and how to find any state inside another.

States are NamedTuples of arrays, which every serialiser in the ecosystem understands. They are
declared here, below the wrappers that use them, so that the readers can know them all.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxopt_suite.core.optimizer import Stage, State
from jaxopt_suite.core.rule import Rule, RuleState
from jaxopt_suite.core.tree import PyTree


class ForeignState(NamedTuple):
    """A foreign transformation's state, and the count of updates that we keep for it."""

    updates: jax.Array
    inner: State


class AccumulateState(NamedTuple):
    """An accumulation window.

    Attributes:
        calls: How many calls the window has taken.
        weight: Their total weight. While it is 0, `total` and `touched` are stale.
        total: A tree of weighted sums of gradients.
        touched: A tree with a flag for each row that some gradient had.
        inner: The wrapped optimizer's state.
    """

    calls: jax.Array
    weight: jax.Array
    total: PyTree
    touched: PyTree
    inner: State


class SkipState(NamedTuple):
    """How many non-finite gradients were dropped, by this wrapper or outside it."""

    skipped: jax.Array
    inner: State


class LogMaxStatistics(NamedTuple):
    """Bias-corrected moving statistics of log2 of the largest gradient entry."""

    samples: jax.Array
    fast_mean: jax.Array
    slow_mean: jax.Array
    variance: jax.Array


class LossScaleState(NamedTuple):
    """A loss scale, and how many finite gradients it has seen since it last changed."""

    scale: jax.Array
    streak: jax.Array
    skipped: jax.Array
    statistics: LogMaxStatistics | None
    inner: State


class AverageState(NamedTuple):
    """A moving average of the weights."""

    average: PyTree
    inner: State


class PartitionState(NamedTuple):
    """The state of each group's optimizer."""

    groups: dict[str, State]


Groups = tuple[str, ...]
"""The names of the partition groups, ours or optax's, that a state lies in, outermost first."""

_GROUP_FIELDS = (jax.tree_util.GetAttrKey("groups"), jax.tree_util.GetAttrKey("inner_states"))


def rewrite(
    state: State, kinds: tuple[type, ...], fn: Callable[[Any, Groups], Any], within: Groups = ()
) -> State:
    """`state`, with `fn(node, groups)` in place of each outermost node of one of `kinds`."""

    def visit(path: tuple[Any, ...], node: Any) -> Any:
        if not isinstance(node, kinds):
            return node
        steps = itertools.pairwise(path)
        names = (
            str(key.key) for field, key in steps if field in _GROUP_FIELDS and hasattr(key, "key")
        )
        return fn(node, (*within, *names))

    # Rules hold nearly all the leaves and no other state, so the search stops at them.
    return jax.tree.map_with_path(
        visit, state, is_leaf=lambda x: isinstance(x, (RuleState, *kinds))
    )


def find(state: State, *kinds: type, nested: bool = False) -> list[tuple[Any, Groups]]:
    """The outermost nodes of one of `kinds`, or with `nested` all of them, and their groups."""
    found = []

    def collect(node: Any, groups: Groups) -> Any:
        found.append((node, groups))
        if nested and hasattr(node, "inner"):
            rewrite(node.inner, kinds, collect, groups)
        return node

    rewrite(state, kinds, collect)
    return found


def counts(state: State) -> list[tuple[jax.Array, Groups]]:
    """The count of updates of each rule and foreign transformation, and its groups."""
    clocks = find(state, RuleState, ForeignState)
    return [(s.count if isinstance(s, RuleState) else s.updates, groups) for s, groups in clocks]


def sole_rule(stage: Stage) -> Rule | None:
    """The rule at the bottom of a stack, if there is just one and it is ours."""
    innermost = [s for s in stage.walk() if not s.children()]
    return innermost[0] if len(innermost) == 1 and isinstance(innermost[0], Rule) else None


def learning_rate(stage: Stage, state: State) -> jax.Array | None:
    """The rate of the next update, if there is a single known one."""
    if (rule := sole_rule(stage)) is None:
        return None
    ((rule_state, _),) = find(state, RuleState)
    return rule.current_hyperparams(rule_state)["learning_rate"]
