"""Finding the weights whose first axis a model scans over."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var, primitives

from jaxopt_suite.autodiff.jaxprs import bodies, scan_operands
from jaxopt_suite.core.tree import PyTree, Tree


def scanned_leaves(fn: Callable[[PyTree], Any], params: PyTree) -> list[bool]:
    """For each leaf, whether `fn` passes it, or a cast of it, to a `scan` as the sequence."""
    tree = Tree(params)
    present = [i for i, x in enumerate(tree.leaves) if x is not None]
    found = set(_scanned(jax.make_jaxpr(fn)(params).jaxpr, present))
    return [i in found for i in range(len(tree.leaves))]


def _scanned(jaxpr: Jaxpr, arguments: Sequence[int | None]) -> Iterator[int | None]:
    """The leaves that are scanned, given the leaf that each argument stands for, if any."""
    leaves = dict(zip(jaxpr.invars, arguments, strict=True))
    for eqn in jaxpr.eqns:
        operands = [leaves.get(x) if isinstance(x, Var) else None for x in eqn.invars]
        if eqn.primitive is primitives.scan_p:
            yield from scan_operands(eqn, operands)[2]
        for body in bodies(eqn):
            if len(body.invars) == len(operands):
                yield from _scanned(body, operands)
        if len(operands) == len(eqn.outvars) == 1 and _shape(eqn.invars) == _shape(eqn.outvars):
            leaves[eqn.outvars[0]] = operands[0]


def _shape(only: Sequence[Any]) -> Any:
    return getattr(only[0].aval, "shape", None)
