"""Which values of a jaxpr the loss's gradient reaches.

The analysis is conservative: an operation that is not known here is assumed to pass a gradient
from any of its results to all of its operands.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from jaxopt_suite.autodiff.jaxprs import callee, jaxpr_and_consts, scan_operands


def reached_variables(jaxpr: Any, outputs: Sequence[bool]) -> set[Var]:
    """The variables that get a gradient when the flagged outputs do."""
    jaxpr, _ = jaxpr_and_consts(jaxpr)
    reached = _flagged(jaxpr.outvars, outputs)
    for eqn in reversed(jaxpr.eqns):
        results = [var in reached for var in eqn.outvars]
        reached |= _flagged(eqn.invars, reached_operands(eqn, results))
    return reached


def reached_operands(eqn: JaxprEqn, results: Sequence[bool]) -> list[bool]:
    """For each operand of `eqn`, whether it gets a gradient when the flagged results do."""
    # What is written to a mutable array can reach the loss without being an equation's result.
    mutates = any(isinstance(x.aval, jax.ref.AbstractRef) for x in (*eqn.invars, *eqn.outvars))
    if eqn.primitive is primitives.stop_gradient_p or not (any(results) or mutates):
        return [False] * len(eqn.invars)
    if (body := callee(eqn)) is not None:
        return _reached_inputs(body, results)
    if eqn.primitive is primitives.scan_p:
        outputs = reached_in_loop(eqn, results)
        consts, carry, xs = scan_operands(eqn, _reached_inputs(eqn.params["jaxpr"], outputs))
        return consts + outputs[: len(carry)] + xs
    if eqn.primitive is primitives.cond_p:
        branches = [_reached_inputs(branch, results) for branch in eqn.params["branches"]]
        return [False, *map(any, zip(*branches, strict=True))]
    return [True] * len(eqn.invars)


def reached_in_loop(scan: JaxprEqn, results: Sequence[bool]) -> list[bool]:
    """For each output of a `scan`'s body, whether it gets a gradient in some iteration."""
    outputs = list(results)
    while True:
        _, carry, _ = scan_operands(scan, _reached_inputs(scan.params["jaxpr"], outputs))
        more = [i for i, reached in enumerate(carry) if reached and not outputs[i]]
        if not more:
            return outputs
        for i in more:
            outputs[i] = True


def _reached_inputs(jaxpr: Any, outputs: Sequence[bool]) -> list[bool]:
    reached = reached_variables(jaxpr, outputs)
    return [var in reached for var in jaxpr_and_consts(jaxpr)[0].invars]


def _flagged(atoms: Sequence[Any], flags: Sequence[bool]) -> set[Var]:
    pairs = zip(atoms, flags, strict=True)
    return {x for x, flag in pairs if flag and isinstance(x, Var) and _has_gradient(x.aval)}


def _has_gradient(aval: Any) -> bool:
    return not isinstance(aval, jax.core.ShapedArray) or jnp.issubdtype(aval.dtype, jnp.inexact)
