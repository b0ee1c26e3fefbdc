"""Adding a gradient to a running sum without materialising the whole gradient.

The backward pass of scanned layers is a `scan` that stacks the layers' gradients, and adding that
stack to a sum needs memory for both. Here the `scan` carries the sum instead, and adds each layer's
gradient as it comes.

JAX's `vjp(...).with_refs` does so too, but adds a gradient just as it is. Ours must first be
widened and weighted, and dropped at weight 0, where it may be NaN.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun, primitives

from jaxopt_suite.arrays.platforms import stored_on_gpu
from jaxopt_suite.autodiff import jaxprs, rebuilding
from jaxopt_suite.autodiff.jaxprs import Body, Values, bodies

Add = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""`(sum, term, weight) -> sum`, element by element."""


class _Sum(NamedTuple):
    """The sum that a value goes to, and the casts and sharding constraints on the way there."""

    position: int
    total: jax.Array
    after: tuple[JaxprEqn, ...] = ()


def add_results(jaxpr: Any, args: Values, totals: Sequence[jax.Array | None], add: Add) -> Values:
    """Run a jaxpr whose first result is a weight, and add its results to `totals` with that weight.

    A result whose total is `None` is returned as it is.
    """
    main, weight = jaxprs.body_of(jaxpr), None

    def run(body: Body, args: Values, outputs: Sequence[_Sum | None]) -> Values:
        return jaxprs.evaluate(body, args, functools.partial(rule, _destinations(body, outputs)))

    def rule(sums: dict[Var, _Sum], eqn: JaxprEqn, operands: Values) -> Values:
        """A stack that has been added to its sum travels on as the new `_Sum`."""
        nonlocal weight
        own = [sums.get(var) for var in eqn.outvars]
        if any(isinstance(x, _Sum) for x in operands):  # Each layer has been through this cast.
            return operands
        if _is_a_plain_jit(eqn) and _contains_scan(eqn):
            results = run(bodies(eqn)[0], operands, own)
        elif weight is not None and _stacks(eqn, own):
            results = _scan(eqn, operands, _stacks(eqn, own), lambda x, y: add(x, y, weight))
        else:
            results = jaxprs.bind(eqn, operands)
        if main.jaxpr.outvars[0] in eqn.outvars:
            weight = results[eqn.outvars.index(main.jaxpr.outvars[0])]
        return results

    def finished(total: jax.Array | None, result: Any) -> Any:
        if isinstance(result, _Sum):
            return result.total
        return result if total is None else add(total, result, results[0])

    results = run(main, args, [None if x is None else _Sum(i, x) for i, x in enumerate(totals)])
    return [*map(finished, totals, results)]


def _destinations(body: Body, outputs: Sequence[_Sum | None]) -> dict[Any, _Sum]:
    """The variables that go to one of the sums for a jaxpr's outputs, and nowhere else."""
    jaxpr = body.jaxpr
    atoms = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
    reads = Counter(x for x in atoms if isinstance(x, Var))

    def is_read_once(x: Any) -> bool:
        return isinstance(x, Var) and reads[x] == 1

    sums = {x: to for x, to in zip(jaxpr.outvars, outputs, strict=True) if to and is_read_once(x)}
    for eqn in filter(_keeps_layers, reversed(jaxpr.eqns)):
        to = sums.get(eqn.outvars[0])
        if to and is_read_once(eqn.invars[0]):
            sums[eqn.invars[0]] = to._replace(after=(eqn, *to.after))
    return sums


def _is_a_plain_jit(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.jit_p and rebuilding.can_rebuild(eqn)


def _contains_scan(eqn: JaxprEqn) -> bool:
    if _is_a_plain_jit(eqn):
        return any(map(_contains_scan, eqn.params["jaxpr"].eqns))
    return eqn.primitive is primitives.scan_p


def _keeps_layers(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a cast, or a sharding constraint that leaves the layer axis unsharded."""
    if eqn.primitive.name == "sharding_constraint":
        return not any(getattr(eqn.params["sharding"], "spec", [True])[:1])
    return eqn.primitive is primitives.convert_element_type_p


def _stacks(eqn: JaxprEqn, sums: Sequence[_Sum | None]) -> dict[int, _Sum]:
    """By position, the sums of the results that `eqn` stacks, if it is a `scan`."""
    if eqn.primitive is not primitives.scan_p or not eqn.params["length"]:
        return {}
    stacked = bodies(eqn)[0].stacked
    return {i: to for i, to in enumerate(sums) if to and i in stacked}


def _scan(eqn: JaxprEqn, operands: Values, stacks: dict[int, _Sum], add: Any) -> Values:
    """The scan's results, with the new sums in the place of `stacks`."""
    consts, init, xs = jaxprs.scan_operands(eqn, operands)
    body = jaxpr_as_fun(eqn.params["jaxpr"])

    def iteration(carry: Any, scanned: Any) -> tuple[Any, Values]:
        (state, totals), (index, x) = carry, scanned
        results, new = list(body(*consts, *state, *x)), {}
        for i, (position, _, after) in stacks.items():
            # A GPU would fold the sum into the matrix product, and copy its layer out and back.
            layer = jaxprs.replay(after, stored_on_gpu(results[i])[None])
            layer = add(lax.dynamic_slice_in_dim(totals[position], index, 1), layer)
            new[position] = lax.dynamic_update_slice_in_dim(totals[position], layer, index, 0)
            results[i] = None
        return (results[: len(init)], new), results[len(init) :]

    start = init, {to.position: to.total for to in stacks.values()}
    indices = jnp.arange(eqn.params["length"])
    (state, totals), ys = rebuilding.scan(eqn, iteration, start, (indices, xs))
    added = {i: to._replace(total=totals[to.position]) for i, to in stacks.items()}
    return [added.get(i, x) for i, x in enumerate(state + ys)]
