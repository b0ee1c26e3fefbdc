"""Which values of a jaxpr the loss's gradient reaches.

The analysis is conservative: an operation that is not known here is assumed to pass a gradient
from any of its results to all of its operands.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from jaxopt_suite.autodiff.jaxprs import TRANSPARENT, Body, bodies, name_of


def reached_variables(body: Body, results: Sequence[bool]) -> set[Var]:
    """The variables that get a gradient, in some iteration, when the flagged results do."""
    reached = _differentiable(itertools.compress(body.jaxpr.outvars, results))
    for eqn in reversed(body.jaxpr.eqns):
        reached |= _differentiable(reached_operands(eqn, reached))
    outputs = reached_outputs(body, results, reached)
    if outputs != list(results):
        return reached_variables(body, outputs)
    # A loop of no iterations returns its carry as it is.
    return reached | _differentiable(itertools.compress(body.carry, outputs))


def reached_outputs(body: Body, results: Sequence[bool], reached: set[Var]) -> list[bool]:
    """For each output, whether its result gets a gradient, or the next iteration gives it one."""
    return [flag or var in reached for flag, var in itertools.zip_longest(results, body.carry)]


def reached_operands(eqn: JaxprEqn, reached: set[Var]) -> list[Any]:
    """The operands of `eqn` that get a gradient from those of its results that are `reached`."""
    results = [var in reached for var in eqn.outvars]
    # What is written to a mutable array can reach the loss without being an equation's result.
    mutates = any(isinstance(x.aval, jax.ref.AbstractRef) for x in (*eqn.invars, *eqn.outvars))
    if eqn.primitive is primitives.stop_gradient_p or not (any(results) or mutates):
        return []
    if name_of(eqn) not in TRANSPARENT:
        return list(eqn.invars)
    operands = []
    for body in bodies(eqn):
        inside = reached_variables(body, results)
        operands += [eqn.invars[i] for var, i in body.operands.items() if var in inside]
    return operands


def _differentiable(atoms: Iterable[Any]) -> set[Var]:
    return {x for x in atoms if isinstance(x, Var) and _has_gradient(x.aval)}


def _has_gradient(aval: Any) -> bool:
    return not isinstance(aval, jax.core.ShapedArray) or jnp.issubdtype(aval.dtype, jnp.inexact)
