"""Leaving a micro-batch's gradient unreduced, so that the devices add theirs up once per update.

A weight's gradient is a linear function of a few sums over the examples, such as a matrix product,
a convolution or a scatter. Each device takes those sums over its own examples, and applies the
function to them. Every other sum, such as batch norm's, still runs over the whole micro-batch.
"""

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from jaxopt_suite.autodiff import jaxprs
from jaxopt_suite.autodiff.dimensions import shape_of, summed
from jaxopt_suite.autodiff.flow import Flow
from jaxopt_suite.autodiff.jaxprs import Values, name_of
from jaxopt_suite.autodiff.rebuilding import rebuilt
from jaxopt_suite.autodiff.splits import Split, lost_by
from jaxopt_suite.parallel import partial_sums
from jaxopt_suite.parallel.meshes import Axes
from jaxopt_suite.parallel.partial_sums import (
    ADDITIVE,
    FACTORS,
    PartialSum,
    can_contract,
    in_full,
    is_partial,
)


class _Whole(enum.IntEnum):
    """Why the devices must add up a value in each micro-batch."""

    NEVER = 0
    FOR_AN_OPERATION = 1
    FOR_THE_EXAMPLES = 2  # Like batch norm's statistics. A gradient gets this sum for free.


class _Demand(NamedTuple):
    """What needs a value.

    Attributes:
        gradients: The weights whose gradient is linear in it.
        operation: One that needs it whole.
    """

    gradients: frozenset[int] = frozenset()
    whole: _Whole = _Whole.NEVER
    operation: JaxprEqn | None = None

    def __or__(self, other: "_Demand") -> "_Demand":
        gradients, whole = self.gradients | other.gradients, max(self.whole, other.whole)
        return _Demand(gradients, whole, self.operation or other.operation)

    @property
    def is_deferred(self) -> bool:
        return bool(self.gradients) and not self.whole


_IN_FULL = _Demand(whole=_Whole.FOR_AN_OPERATION)


@dataclasses.dataclass
class Plan:
    """Which values of one jaxpr may be partial sums, in one place from which it is called.

    Attributes:
        over: The mesh axes along which devices keep their own parts.
        missed: The weights whose gradient cannot be one, each with the operation that prevents it.
    """

    flow: Flow[Split]
    over: Axes
    demands: dict[Var, _Demand]
    inner: dict[JaxprEqn, list["Plan"]] = dataclasses.field(default_factory=dict)
    missed: dict[int, JaxprEqn] = dataclasses.field(default_factory=dict)

    def defers(self, atom: Any) -> bool:
        return isinstance(atom, Var) and self.demands[atom].is_deferred

    def add(self, atom: Any, demand: _Demand) -> None:
        """A scalar, or a term that is the same on all devices, is never worth deferring."""
        if isinstance(atom, Var):
            is_data = self.flow.of([atom])[0].is_data
            self.demands[atom] |= demand if is_data else _Demand(whole=demand.whole) | _IN_FULL


def plan(flow: Flow[Split], over: Axes, gradients: Sequence[int | None]) -> Plan:
    """The plan for a jaxpr, given for each output the weight whose gradient it is, if any."""
    missed: dict[int, JaxprEqn] = {}
    while True:
        wanted = (None if i in missed else i for i in gradients)
        results = [_IN_FULL if i is None else _Demand(frozenset([i])) for i in wanted]
        found = _plan(flow, over, results)
        if not found.missed:
            return dataclasses.replace(found, missed=missed)
        missed |= found.missed  # What these need in full may be a term of another gradient.


def run(plan: Plan, args: Values) -> Values:
    """The outputs of a jaxpr, of which those that the plan defers may be `PartialSum`s."""
    over = plan.over

    def rule(eqn: JaxprEqn, operands: Values) -> Values:
        if not any(map(plan.defers, eqn.outvars)) and not any(map(is_partial, operands)):
            return jaxprs.bind(eqn, operands)
        if eqn in plan.inner:
            return _run_bodies(plan, eqn, operands)
        if along := _along_examples(plan, eqn):
            return [partial_sums.contracted(eqn, operands, along, over)]
        if not any(map(is_partial, operands)):
            return jaxprs.bind(eqn, operands)
        linear = _linear_operands(plan, eqn)
        terms = [_as_term(x, over) if i in linear else in_full(x) for i, x in enumerate(operands)]
        if not any(map(is_partial, terms)):
            return jaxprs.bind(eqn, terms)
        return partial_sums.mapped(eqn, terms)

    return jaxprs.evaluate(plan.flow.body, args, rule)


def _run_bodies(plan: Plan, eqn: JaxprEqn, operands: Values) -> Values:
    """A loop's carry, and the results of all branches, must be of one kind."""
    first, over = plan.inner[eqn][0], plan.over
    body = first.flow.body
    demands = [plan.demands[var] for var in eqn.outvars]
    if eqn.primitive is not primitives.cond_p:
        demands = [x | first.demands[var] for x, var in zip(demands, body.carry, strict=False)]

    def run_body(inner: Plan, args: Values) -> Values:
        results = run(inner, args)
        pairs = zip(results, demands, strict=False)
        alike = [PartialSum.of(x, over) if to.is_deferred else in_full(x) for x, to in pairs]
        return alike + results[len(alike) :]

    carry = zip(body.carry, demands, strict=False)
    starts = {body.operands[var] for var, demand in carry if demand.is_deferred}
    operands = [PartialSum.of(x, over) if i in starts else x for i, x in enumerate(operands)]
    results = rebuilt(eqn, [functools.partial(run_body, x) for x in plan.inner[eqn]], operands)
    return [
        x.stacked() if i in body.stacked and is_partial(x) else x for i, x in enumerate(results)
    ]


def _as_term(x: Any, over: Axes) -> PartialSum:
    return x if is_partial(x) else PartialSum.of(x, over)


def _plan(flow: Flow[Split], over: Axes, results: Sequence[_Demand]) -> Plan:
    """The demand for each value, found backwards from that for the results of its equation."""
    body = flow.body
    plan = Plan(flow, over, collections.defaultdict(_Demand))
    for atom, demand in zip(body.jaxpr.outvars, results, strict=True):
        plan.add(atom, demand)
    for eqn in reversed(body.jaxpr.eqns):
        (_through_bodies if eqn in flow.inner else _through)(plan, eqn)
    carried = [x | plan.demands[var] for x, var in zip(results, body.carry, strict=False)]
    if carried != list(results[: len(carried)]):
        return _plan(flow, over, [*carried, *results[len(carried) :]])
    return plan


def _through_bodies(plan: Plan, eqn: JaxprEqn) -> None:
    results = [plan.demands[var] for var in eqn.outvars]
    plan.inner[eqn] = [_plan(flow, plan.over, results) for flow in plan.flow.inner[eqn]]
    for inner in plan.inner[eqn]:
        plan.missed |= inner.missed
        for var, i in inner.flow.body.operands.items():
            demand = inner.demands[var]
            if eqn.primitive is primitives.scan_p:  # No partial sum enters a loop.
                demand |= _IN_FULL._replace(operation=eqn)
            plan.add(eqn.invars[i], demand)


def _through(plan: Plan, eqn: JaxprEqn) -> None:
    flow = plan.flow
    demand = functools.reduce(_Demand.__or__, (plan.demands[x] for x in eqn.outvars), _Demand())
    has_examples = any(x.examples for x in flow.of(eqn.outvars))
    linear = _linear_operands(plan, eqn)
    if has_examples or demand.whole is not _Whole.FOR_THE_EXAMPLES:
        is_understood = linear or _along_examples(plan, eqn)
        if has_examples or demand.whole or not is_understood:
            cause = lost_by(flow.of(eqn.invars)) or demand.operation or eqn
            plan.missed |= dict.fromkeys(demand.gradients, cause)
    if has_examples or demand.whole is _Whole.FOR_THE_EXAMPLES:
        demand = other = _Demand(whole=_Whole.FOR_THE_EXAMPLES)
    else:
        other = _IN_FULL._replace(operation=eqn)
        demand = other if demand.whole else demand
    for i, atom in enumerate(eqn.invars):
        plan.add(atom, demand if i in linear else other)


def _linear_operands(plan: Plan, eqn: JaxprEqn) -> list[int]:
    """The operands that may be partial sums, if the results may."""
    name, splits = name_of(eqn), plan.flow.of(eqn.invars)
    if not all(map(_adds_up, eqn.outvars)):
        return []
    if any(x.examples for x in splits):
        return [0] if name == "scatter-add" and _along_examples(plan, eqn) else []
    if name in ADDITIVE:
        return [i for i, x in enumerate(eqn.invars) if _adds_up(x)]
    factors = [i for i in FACTORS.get(name, ()) if splits[i].is_data and _adds_up(eqn.invars[i])]
    return sorted(factors, key=lambda i: -math.prod(shape_of(eqn.invars[i])))[:1]


def _along_examples(plan: Plan, eqn: JaxprEqn) -> dict[int, int]:
    """The dimension of each operand, if `eqn` is a sum over the examples."""
    splits = plan.flow.of(eqn.invars)
    for along in summed(eqn):
        if any(j in splits[i].examples for i, j in along.items()):
            return along if _adds_up(eqn.outvars[0]) and can_contract(eqn, plan.over) else {}
    return {}


def _adds_up(atom: Any) -> bool:
    """Whether its dtype is a float that is fine enough to be rounded part by part."""
    dtype = atom.aval.dtype
    return jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 2
