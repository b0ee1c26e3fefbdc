"""Where the examples and the weights of a data-parallel step lie, at each of its operations.

The data axes split the batch, and under FSDP the weights too. Both splits are followed through the
differentiated loss, in which a `custom_vjp` has become the operations of its rules. The compiler is
free to choose other splits, so only speed may depend on what is found here.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var, primitives
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays.specs import axes_of, size_of
from jaxopt_suite.autodiff.dimensions import moved, shape_of, summed
from jaxopt_suite.autodiff.flow import Flow, Question
from jaxopt_suite.autodiff.jaxprs import Body, name_of, scan_operands
from jaxopt_suite.autodiff.rebuilding import can_rebuild
from jaxopt_suite.autodiff.uses import Kind, analyse
from jaxopt_suite.autodiff.views import View

Dimensions = dict[int, tuple[Hashable, ...]]
"""The dimensions that a data axis splits, each with all of its mesh axes."""


@dataclasses.dataclass(frozen=True)
class Split:
    """How the data axes split one value.

    Attributes:
        is_data: Whether it depends on the batch, other than through scalars.
        examples: The dimensions that run over examples.
        weights: If there are none of those, the positions of the split weights that it is made of.
        stored: The dimensions along which it is split as those weights are.
        lost_by: If it holds examples that no dimension runs over, the operation that mixed them.
    """

    is_data: bool = False
    examples: Dimensions = dataclasses.field(default_factory=dict)
    weights: frozenset[int] = frozenset()
    stored: Dimensions = dataclasses.field(default_factory=dict)
    lost_by: JaxprEqn | None = None


@dataclasses.dataclass
class Splits(Question[Split]):
    """The analysis, for a mesh whose `axes` split the batch."""

    mesh: AbstractMesh
    axes: tuple[Hashable, ...]
    nothing = Split()

    def of_batch(self) -> Split:
        return Split(True, {0: self.axes})

    def of_weight(self, position: int, spec: P) -> Split:
        return Split(weights=frozenset([position]), stored=self._dimensions(spec, {}))

    def enters(self, eqn: JaxprEqn, operands: Sequence[Split]) -> bool:
        return can_rebuild(eqn)

    def through(self, eqn: JaxprEqn, operands: Sequence[Split]) -> list[Split]:
        known = {i: x for i, x in enumerate(operands) if x != self.nothing}
        if name_of(eqn) == "optimization_barrier":
            return list(operands)
        if known and name_of(eqn) == "sharding_constraint":
            return [self._constrained(operands[0], eqn.params["sharding"])]
        return [self._result(eqn, known, i) for i in range(len(eqn.outvars))]

    def either(self, first: Split, second: Split) -> Split:
        is_data, examples = first.is_data or second.is_data, second.examples | first.examples
        if examples:
            return Split(is_data, examples)
        weights, stored = first.weights | second.weights, first.stored or second.stored
        return Split(is_data, {}, weights, stored, first.lost_by or second.lost_by)

    def inside(self, eqn: JaxprEqn, body: Body, operands: Sequence[Split]) -> dict[Var, Split]:
        inputs = super().inside(eqn, body, operands)
        for var in body.scanned:
            inputs[var] = _shifted(inputs[var], -1)
        if eqn.primitive is primitives.scan_p and any(x.examples for x in operands):
            for var in _shared_weights(eqn, body, operands):  # These are gathered before the loop.
                inputs[var] = Split(inputs[var].is_data)
        return inputs

    def outside(self, eqn: JaxprEqn, operands: Sequence[Split], inner: Flow[Split]) -> list[Split]:
        results = enumerate(super().outside(eqn, operands, inner))
        return [_shifted(x, 1) if i in inner.body.stacked else x for i, x in results]

    def _result(self, eqn: JaxprEqn, operands: dict[int, Split], index: int) -> Split:
        result = eqn.outvars[index]
        shape = shape_of(result)
        if not operands or math.prod(shape) <= 1 or not _takes_constraints(result):
            return self.nothing

        def followed(field: str) -> Dimensions:
            found: Dimensions = {}
            for i, operand in operands.items():
                new = moved(eqn, i, index) if getattr(operand, field) else {}
                found = {new[j]: x for j, x in getattr(operand, field).items() if j in new} | found
            return {j: x for j, x in found.items() if shape[j] >= size_of(self.mesh, x)}

        is_data = any(x.is_data for x in operands.values())
        if any(x.examples for x in operands.values()):
            examples, is_reduced = followed("examples"), summed(eqn) or "axes" in eqn.params
            return Split(is_data, examples, lost_by=None if examples or is_reduced else eqn)
        weights = frozenset().union(*(x.weights for x in operands.values()))
        return Split(is_data, {}, weights, followed("stored"), lost_by(operands.values()))

    def _constrained(self, split: Split, sharding: Any) -> Split:
        """A layout that the user asks for takes the place of the one that a value had."""
        if not isinstance(sharding, NamedSharding):
            return Split(split.is_data)
        if split.examples:
            return Split(split.is_data, self._dimensions(sharding.spec, split.examples))
        stored = self._dimensions(sharding.spec, split.stored)
        if split.weights and stored:
            return Split(split.is_data, weights=split.weights, stored=stored)
        return Split(split.is_data)

    def _dimensions(self, spec: P, before: Dimensions) -> Dimensions:
        named = {i: axes_of(x) for i, x in enumerate(spec) if x is not P.UNCONSTRAINED}
        split = {i: axes for i, axes in named.items() if set(axes) & set(self.axes)}
        return split or {i: x for i, x in before.items() if i < len(spec) and i not in named}


def lost_by(splits: Iterable[Split]) -> JaxprEqn | None:
    return next((x.lost_by for x in splits if x.lost_by), None)


def _shared_weights(eqn: JaxprEqn, body: Body, operands: Sequence[Split]) -> list[Var]:
    """The inputs of a scan's body that are split weights, of which each iteration needs all."""
    consts, _, _ = scan_operands(eqn, body.jaxpr.invars)
    shared = {i: var for i, var in enumerate(consts) if operands[i].weights}
    if not shared:
        return []
    views = [View(i) if i in shared else None for i in range(len(operands))]
    for kind, view, path, _ in analyse(body.jaxpr, views, has_loss=False).uses:
        may_be_a_stack = len(shape_of(consts[view.weight])) > 2 and not summed(path[-1])
        if kind is not Kind.OPAQUE or may_be_a_stack:
            shared.pop(view.weight, None)
    return [*shared.values()]


def _shifted(split: Split, by: int) -> Split:
    examples, stored = (
        {i + by: axes for i, axes in dimensions.items() if i + by >= 0}
        for dimensions in (split.examples, split.stored)
    )
    return dataclasses.replace(split, examples=examples, stored=stored)


def _takes_constraints(var: Var) -> bool:
    """A mutable reference takes none, nor does an array that the user shards by Explicit axes."""
    return isinstance(var.aval, ShapedArray) and not var.aval.sharding.mesh.explicit_axes
