"""How a traced loss uses each weight.

Each weight is followed through casts and into the bodies of calls, loops and branches. Every other
operation that takes it is a `Use`. It is also followed past a function of it alone that keeps its
shape, such as rounding, and into the bodies that can only be read, but is then no longer direct.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxopt_suite.autodiff.influence import reached_operands, reached_outputs, reached_variables
from jaxopt_suite.autodiff.jaxprs import TRANSPARENT, Body, bodies, body_of, name_of
from jaxopt_suite.autodiff.lookups import is_lookup
from jaxopt_suite.autodiff.views import View, keeps_values

Views = Sequence[View | None]


class Kind(enum.Enum):
    LOOKED_UP = "some of its rows are read"
    SCANNED = "a scan takes one slice of it in each iteration"
    OPAQUE = "anything else"


class Use(NamedTuple):
    """One use of a weight.

    Attributes:
        path: The calls, loops and branches that it lies in, outermost first, and then its equation.
        has_gradient: Whether the loss's gradient may reach the weight through it.
    """

    kind: Kind
    view: View
    path: tuple[JaxprEqn, ...]
    has_gradient: bool


@dataclasses.dataclass
class Usage:
    """How one jaxpr uses the weights, in one place from which it is called.

    Attributes:
        reached: The variables that get a gradient.
        views: The variables that stand for a weight.
        uses: All the uses, at any depth, in the program's order.
        inner: The usage of each body, for the `TRANSPARENT` equations that take a weight.
    """

    body: Body
    reached: set[Var]
    views: dict[Var, View]
    uses: list[Use] = dataclasses.field(default_factory=list)
    inner: dict[JaxprEqn, list["Usage"]] = dataclasses.field(default_factory=dict)

    def views_of(self, atoms: Sequence[Any]) -> Views:
        return [self.views.get(x) if isinstance(x, Var) else None for x in atoms]

    def add(self, kind: Kind, view: View, eqn: JaxprEqn, is_reached: bool) -> None:
        self.uses.append(Use(kind, view, (eqn,), is_reached and view.is_trained))

    def add_inner(self, eqn: JaxprEqn, inner: "Usage") -> None:
        self.uses += [use._replace(path=(eqn, *use.path)) for use in inner.uses]


def analyse(closed: Any, inputs: Views, *, has_loss: bool) -> Usage:
    """How a jaxpr uses those inputs that are weights. Its loss, if any, is its first output."""
    body = body_of(closed)
    results = [has_loss and i == 0 for i in range(len(body.jaxpr.outvars))]
    return _follow(body, inputs, results)


def _follow(body: Body, operands: Views, results: Sequence[bool]) -> Usage:
    """A body's usage, given its equation's operands and which of its results get a gradient."""
    reached = reached_variables(body, results)
    given = {var: operands[i] for var, i in body.operands.items() if var not in body.scanned}
    inputs = {var: view for var, view in given.items() if view}
    while True:
        usage = Usage(body, reached, dict(inputs))
        for eqn in body.jaxpr.eqns:
            _through(usage, eqn)
        # A carry remains a view only if the body returns it unchanged. Iterate to a fixed point.
        returned = dict(zip(body.carry, usage.views_of(body.jaxpr.outvars), strict=False))
        steady = {var: view for var, view in inputs.items() if returned.get(var, view) == view}
        if steady == inputs:
            return usage
        inputs = steady


def _through(usage: Usage, eqn: JaxprEqn) -> None:
    """Add an equation's uses to `usage`, and those of its results that are views."""
    views = usage.views_of(eqn.invars)
    if not any(views):
        return
    if name_of(eqn) in TRANSPARENT:
        _through_bodies(usage, eqn, views)
    elif not keeps_values(eqn):
        _through_operation(usage, eqn, views)
    if views[0] and _keeps_shape(eqn):
        usage.views.setdefault(eqn.outvars[0], views[0].after(eqn))


def _through_operation(usage: Usage, eqn: JaxprEqn, views: Views) -> None:
    is_reached = bool(reached_operands(eqn, usage.reached))
    for i, view in enumerate(views):
        if view:
            kind = Kind.LOOKED_UP if i == 0 and is_lookup(eqn) else Kind.OPAQUE
            usage.add(kind, view, eqn, is_reached)
    for body in bodies(eqn):
        inside = [view.after(eqn) if view else None for view in views]
        usage.add_inner(eqn, _follow(body, inside, [is_reached] * len(body.jaxpr.outvars)))


def _through_bodies(usage: Usage, eqn: JaxprEqn, operands: Views) -> None:
    """A view that cannot enter a body, or leave it, as a whole is used by `eqn` itself."""
    results = [var in usage.reached for var in eqn.outvars]
    usage.inner[eqn] = [_follow(body, operands, results) for body in bodies(eqn)]
    for var, view, *others in zip(eqn.outvars, *map(_returned, usage.inner[eqn]), strict=True):
        if view and all(other == view for other in others):
            usage.views[var] = view
    for inner in usage.inner[eqn]:
        usage.add_inner(eqn, inner)
        for var, i in inner.body.operands.items():
            view = operands[i]
            if view and var not in inner.views:
                kind = Kind.SCANNED if var in inner.body.scanned else Kind.OPAQUE
                usage.add(kind, view, eqn, var in inner.reached)
        outputs = inner.views_of(inner.body.jaxpr.outvars)
        flags = reached_outputs(inner.body, results, inner.reached)
        for var, view, is_reached in zip(eqn.outvars, outputs, flags, strict=True):
            if view and var not in usage.views:
                usage.add(Kind.OPAQUE, view, eqn, is_reached)


def _returned(usage: Usage) -> Views:
    """For each result of its equation, the view that a body returns there, if any."""
    body = usage.body
    lost = {*body.stacked, *(i for i, var in enumerate(body.carry) if var not in usage.views)}
    return [None if i in lost else x for i, x in enumerate(usage.views_of(body.jaxpr.outvars))]


def _keeps_shape(eqn: JaxprEqn) -> bool:
    shapes = [getattr(x.aval, "shape", None) for x in (*eqn.invars, *eqn.outvars)]
    return len(eqn.invars) == len(eqn.outvars) == 1 and shapes[0] == shapes[1]
