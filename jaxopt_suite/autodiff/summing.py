"""Adding a gradient to a running sum without materialising the whole gradient.

The backward pass of scanned layers is a `scan` that stacks the layers' gradients, and adding that
stack to a sum needs memory for both. Here the `scan` carries the sum instead, and adds each layer's
gradient as it comes.

JAX's `vjp(...).with_refs` does so too, but adds a gradient just as it is. Ours must first be
widened and weighted, and dropped at weight 0, where it may be NaN.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun, primitives

from jaxopt_suite.arrays.platforms import stored_on_gpu
from jaxopt_suite.autodiff.jaxprs import bind, context_of, jaxpr_and_consts, scan_operands

Add = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""`(sum, term, weight) -> sum`, element by element."""


@dataclasses.dataclass(eq=False)
class _Node:
    """A variable of the inlined jaxpr: its value once computed, and the step that computes it."""

    value: Any = None
    step: "_Step | None" = None


@dataclasses.dataclass(eq=False)
class _Step:
    eqn: JaxprEqn
    operands: list[_Node]
    results: list[_Node]


@dataclasses.dataclass(frozen=True)
class _Stack:
    """A result that a `scan` stacks, and the casts and sharding constraints that follow."""

    position: int
    after: list[JaxprEqn]


def add_results(
    jaxpr: Any, args: Sequence[Any], sums: Sequence[jax.Array | None], add: Add
) -> list[Any]:
    """Run a jaxpr whose first result is a weight, and add its results to `sums` with that weight.

    A result whose sum is `None` is returned as it is.
    """
    steps: list[_Step] = []
    results = _inline(jaxpr, [*map(_Node, args)], steps)
    weight, stacks = results[0], _stacks(steps, results, sums)
    added: dict[int, jax.Array] = {}
    for step in steps:
        operands = [node.value for node in step.operands]
        if any(x is None for x in operands):  # This step only casts a stack that was summed.
            continue
        own = {i: stacks[node] for i, node in enumerate(step.results) if node in stacks}
        with context_of(step.eqn):
            if own and weight.value is not None:
                values, totals = _scan(step.eqn, operands, own, sums, add, weight.value)
                added |= totals
            else:
                values = bind(step.eqn, operands)
        for node, value in zip(step.results, values, strict=True):
            node.value = value
    return [
        added[i] if i in added else x.value if total is None else add(total, x.value, weight.value)
        for i, (x, total) in enumerate(zip(results, sums, strict=True))
    ]


def _inline(closed: Any, inputs: list[_Node], steps: list[_Step]) -> list[_Node]:
    """Append a jaxpr's steps, inlining each `jit` that contains a `scan`. Returns its results."""
    jaxpr, consts = jaxpr_and_consts(closed)
    nodes = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(_Node, consts), *inputs], strict=True)
    )

    def read(atoms: Sequence[Any]) -> list[_Node]:
        return [nodes[x] if isinstance(x, Var) else _Node(x.val) for x in atoms]

    for eqn in jaxpr.eqns:
        if _is_a_plain_jit(eqn) and _contains_scan(eqn):
            results = _inline(eqn.params["jaxpr"], read(eqn.invars), steps)
        else:
            steps.append(_Step(eqn, read(eqn.invars), []))
            results = steps[-1].results = [_Node(step=steps[-1]) for _ in eqn.outvars]
        nodes.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_a_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a `jit` with no sharding or layout, which inlining would lose."""
    if eqn.primitive is not primitives.jit_p:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings) and not any(layouts)


def _contains_scan(eqn: JaxprEqn) -> bool:
    if _is_a_plain_jit(eqn):
        return any(map(_contains_scan, jaxpr_and_consts(eqn.params["jaxpr"])[0].eqns))
    return eqn.primitive is primitives.scan_p


def _stacks(steps: list[_Step], results: list[_Node], sums: Sequence[Any]) -> dict[_Node, _Stack]:
    """The stacked results of scans that go to one of `sums`, and nowhere else."""
    uses = Counter([*results, *(node for step in steps for node in step.operands)])
    stacks = {}
    for position, node in enumerate(results):
        after: list[JaxprEqn] = []
        while uses[node] == 1 and node.step and _keeps_layers(node.step.eqn):
            after.insert(0, node.step.eqn)
            (node,) = node.step.operands
        step = node.step
        if sums[position] is not None and uses[node] == 1 and step and _is_stacked(node, step):
            stacks[node] = _Stack(position, after)
    return stacks


def _keeps_layers(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a cast, or a sharding constraint that leaves the layer axis unsharded."""
    if eqn.primitive.name == "sharding_constraint":
        return not any(getattr(eqn.params["sharding"], "spec", [True])[:1])
    return eqn.primitive is primitives.convert_element_type_p


def _is_stacked(node: _Node, step: _Step) -> bool:
    if step.eqn.primitive is not primitives.scan_p or not step.eqn.params["length"]:
        return False
    return step.results.index(node) >= len(scan_operands(step.eqn, step.operands)[1])


def _scan(
    eqn: JaxprEqn,
    operands: list[Any],
    stacks: dict[int, _Stack],
    sums: Sequence[Any],
    add: Add,
    weight: jax.Array,
) -> tuple[list[Any], dict[int, jax.Array]]:
    """The scan's results with `None` for `stacks`, and the sums that those were added to."""
    consts, init, xs = scan_operands(eqn, operands)
    body = jaxpr_as_fun(eqn.params["jaxpr"])

    def add_layer(stack: _Stack, total: jax.Array, layer: jax.Array, index: jax.Array) -> jax.Array:
        # A GPU would fold the sum into the matrix product, and copy its layer out and back.
        layer = stored_on_gpu(layer)[None]
        for later in stack.after:
            with context_of(later):
                (layer,) = bind(later, [layer])
        new = add(lax.dynamic_slice_in_dim(total, index, 1), layer, weight)
        return lax.dynamic_update_slice_in_dim(total, new, index, 0)

    def iteration(carry: Any, scanned: Any) -> tuple[Any, list[Any]]:
        (state, totals), (index, x) = carry, scanned
        results: list[Any] = list(body(*consts, *state, *x))
        for i, stack in stacks.items():
            total = add_layer(stack, totals[stack.position], results[i], index)
            totals, results[i] = {**totals, stack.position: total}, None
        return (results[: len(init)], totals), results[len(init) :]

    start = init, {stack.position: sums[stack.position] for stack in stacks.values()}
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (state, totals), ys = lax.scan(iteration, start, (jnp.arange(options["length"]), xs), **options)
    return state + ys, totals
