"""Rewriting a jaxpr so that each lookup in a table adds a zero probe to its rows.

The gradient of a probe is the gradient of those rows, so the table itself is never
differentiated. A value that is a view of a table is known while rewriting and needs no array:
the rewritten code passes `None` in its place, also across loops and branches.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from jaxopt_suite.arrays.explicit import unsharded
from jaxopt_suite.autodiff import jaxprs
from jaxopt_suite.autodiff.influence import reached_in_loop, reached_operands, reached_variables
from jaxopt_suite.autodiff.jaxprs import bind, callee, context_of, jaxpr_and_consts, scan_operands
from jaxopt_suite.autodiff.lookups import Corners, Lookup
from jaxopt_suite.autodiff.views import View

Values = list[Any]
Views = Sequence[View | None]
Results = tuple[Values, list[Corners]]


@dataclasses.dataclass(frozen=True)
class Probed:
    """A jaxpr, or one equation, rewritten.

    Attributes:
        run: Takes the inputs and one probe per lookup. Returns the outputs, and for each lookup
            the corners of what it read.
        views: For each output, the view that it is, if any.
        lookups: The lookups that give their table a gradient.
    """

    run: Callable[[Values, Values], Results]
    views: Views
    lookups: Sequence[Lookup] = ()


def probe_jaxpr(closed: Any, inputs: Views, outputs: Sequence[bool]) -> Probed:
    """Rewrite a jaxpr, given which inputs are views and which outputs get a gradient."""
    jaxpr, consts = jaxpr_and_consts(closed)
    reached = reached_variables(jaxpr, outputs)
    views = dict(zip(jaxpr.invars, inputs, strict=True))

    def views_of(atoms: Sequence[Any]) -> Views:
        return [views.get(x) if isinstance(x, Var) else None for x in atoms]

    steps = []
    for eqn in jaxpr.eqns:
        steps.append(_probe(eqn, views_of(eqn.invars), [var in reached for var in eqn.outvars]))
        views.update(zip(eqn.outvars, steps[-1].views, strict=True))

    def run(args: Values, probes: Values) -> Results:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atoms: Sequence[Any]) -> Values:
            return [values[x] if isinstance(x, Var) else x.val for x in atoms]

        corners = []
        for eqn, step, own in zip(jaxpr.eqns, steps, _split(probes, steps), strict=True):
            with context_of(eqn):
                results, found = step.run(read(eqn.invars), own)
            values.update(zip(eqn.outvars, results, strict=True))
            corners += found
        return read(jaxpr.outvars), corners

    return Probed(run, views_of(jaxpr.outvars), _lookups(steps))


def with_arrays(values: Values, views: Views) -> Values:
    """`values`, with the whole array in the place of each of `views`."""
    return [view.whole() if view else x for x, view in zip(values, views, strict=True)]


def _probe(eqn: JaxprEqn, views: Views, reached: Sequence[bool]) -> Probed:
    if any(views):
        if eqn.primitive is primitives.scan_p:
            return _scan(eqn, views, reached)
        if eqn.primitive is primitives.cond_p:
            return _cond(eqn, views, reached)
        if callee(eqn) is not None:
            return _call(eqn, views, reached)
        if views[0] and (view := views[0].after(eqn)):
            return Probed(lambda args, probes: ([None], []), [view])
        if views[0] and (lookup := Lookup.match(eqn, views[0])):
            return _lookup(lookup, probed=reached[0] and views[0].is_trained)
        _forbid_gradients(eqn, views, reached_operands(eqn, reached))
    return Probed(
        lambda args, probes: (bind(eqn, with_arrays(args, views)), []), [None] * len(eqn.outvars)
    )


def _lookup(lookup: Lookup, probed: bool) -> Probed:
    def run(args: Values, probes: Values) -> Results:
        rows, corners = lookup.read(args[1:], probes[0] if probed else None)
        return [rows], [corners] if probed else []

    return Probed(run, [None], [lookup] if probed else [])


def _call(eqn: JaxprEqn, views: Views, reached: Sequence[bool]) -> Probed:
    """A `jit` is inlined. A `checkpoint` is applied again to its rewritten body."""
    body = probe_jaxpr(callee(eqn), views, reached)
    if not jaxprs.is_checkpoint(eqn):
        return body
    params = jaxprs.parameters(eqn)
    prevent_cse = any(jax.tree.leaves(params.get("prevent_cse", True)))
    run = jax.checkpoint(body.run, prevent_cse=prevent_cse, policy=params["policy"])
    return dataclasses.replace(body, run=run)


def _scan(eqn: JaxprEqn, views: Views, reached: Sequence[bool]) -> Probed:
    """Each iteration gets its own slice of the probes, and the corners are stacked."""
    outputs = reached_in_loop(eqn, reached)
    const_views, carry_views, x_views = scan_operands(eqn, views)
    carried = len(carry_views)
    # A carry remains a view only if the body returns it unchanged. Iterate to a fixed point.
    while True:
        inputs = [*const_views, *carry_views, *[None] * len(x_views)]
        body = probe_jaxpr(eqn.params["jaxpr"], inputs, outputs)
        steady = _common([carry_views, body.views[:carried]])
        if steady == carry_views:
            break
        carry_views = steady
    lost = _without(views, inputs)
    _forbid_gradients(eqn, lost, reached_operands(eqn, reached))
    body = _keep_views(eqn, body, [*carry_views, *[None] * (len(outputs) - carried)], outputs)

    def run(args: Values, probes: Values) -> Results:
        consts, init, xs = scan_operands(eqn, with_arrays(args, lost))

        def iteration(carry: Values, scanned: tuple[Values, Values]) -> tuple[Values, Any]:
            results, corners = body.run([*consts, *carry, *scanned[0]], scanned[1])
            return results[:carried], (results[carried:], corners)

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(iteration, init, (xs, probes), **options)
        ys, corners = stacked
        return carry + ys, corners

    return Probed(run, body.views, [x.repeated(eqn.params["length"]) for x in body.lookups])


def _cond(eqn: JaxprEqn, views: Views, reached: Sequence[bool]) -> Probed:
    """The lookups of the branches that are not taken read only padding."""
    branches = [probe_jaxpr(branch, views[1:], reached) for branch in eqn.params["branches"]]
    agreed = _common([branch.views for branch in branches])
    branches = [_keep_views(eqn, branch, agreed, reached) for branch in branches]

    def take(taken: int, args: Values, probes: Values) -> Results:
        results, found = branches[taken].run(args, _split(probes, branches)[taken])
        before, after = (
            [lookup.no_corners() for lookup in _lookups(others)]
            for others in (branches[:taken], branches[taken + 1 :])
        )
        return results, before + jax.tree.map(unsharded, found) + after

    def run(args: Values, probes: Values) -> Results:
        choices = [functools.partial(take, i) for i in range(len(branches))]
        if (platforms := eqn.params.get("branches_platforms")) is None:
            return lax.switch(args[0], choices, args[1:], probes)
        pairs = zip(platforms, choices, strict=True)
        named = {name: choice for names, choice in pairs for name in names or ("default",)}
        return lax.platform_dependent(args[1:], probes, **named)

    return Probed(run, agreed, _lookups(branches))


def _keep_views(eqn: JaxprEqn, body: Probed, kept: Views, reached: Sequence[bool]) -> Probed:
    """`body`, returning whole arrays in place of all its views but `kept`."""
    lost = _without(body.views, kept)
    _forbid_gradients(eqn, lost, reached)

    def run(args: Values, probes: Values) -> Results:
        results, corners = body.run(args, probes)
        return with_arrays(results, lost), corners

    return Probed(run, kept, body.lookups)


def _forbid_gradients(eqn: JaxprEqn, views: Views, reached: Sequence[bool]) -> None:
    for view in itertools.compress(views, reached):
        if view:
            view.forbid_gradient(eqn)


def _common(alternatives: Sequence[Views]) -> list[View | None]:
    """At each position, the view that all the alternatives have there, if any."""
    return [views[0] if len(set(views)) == 1 else None for views in zip(*alternatives, strict=True)]


def _without(views: Views, kept: Views) -> Views:
    return [None if keep else view for view, keep in zip(views, kept, strict=True)]


def _lookups(parts: Sequence[Probed]) -> list[Lookup]:
    return [lookup for part in parts for lookup in part.lookups]


def _split(probes: Values, parts: Sequence[Probed]) -> list[Values]:
    """`probes`, split into one list for each of `parts`."""
    remaining = iter(probes)
    return [list(itertools.islice(remaining, len(part.lookups))) for part in parts]
