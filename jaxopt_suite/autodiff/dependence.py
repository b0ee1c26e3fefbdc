"""Which of a function's inputs each of its outputs may depend on.

The analysis is conservative: each result of an operation that is not known here depends on all of
its operands.
"""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, primitives

from jaxopt_suite.autodiff.flow import Flow, Question
from jaxopt_suite.autodiff.jaxprs import TRANSPARENT, Body, name_of

Sources = frozenset[int]


def sources(body: Body, operands: Sequence[Sources]) -> list[Sources]:
    """For each output, the union of the sources of the operands that it depends on."""
    inputs = dict(zip(body.jaxpr.invars, operands, strict=True))
    return _Dependence().follow(body, inputs).of(body.jaxpr.outvars)


class _Dependence(Question[Sources]):
    nothing = Sources()

    def enters(self, eqn: JaxprEqn, operands: Sequence[Sources]) -> bool:
        return name_of(eqn) in (*TRANSPARENT, "shard_map")

    def through(self, eqn: JaxprEqn, operands: Sequence[Sources]) -> list[Sources]:
        return [Sources().union(*operands)] * len(eqn.outvars)

    def either(self, first: Sources, second: Sources) -> Sources:
        return first | second

    def outside(
        self, eqn: JaxprEqn, operands: Sequence[Sources], inner: Flow[Sources]
    ) -> list[Sources]:
        choice = operands[0] if eqn.primitive is primitives.cond_p else Sources()
        return [choice | x for x in super().outside(eqn, operands, inner)]
