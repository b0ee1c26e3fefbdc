"""Which dimension of an operation's result each dimension of an operand becomes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxopt_suite.autodiff.jaxprs import name_of

# These change the lengths of dimensions, but move none.
_RESIZING = {
    "slice",
    "dynamic_slice",
    "dynamic_update_slice",
    "pad",
    "concatenate",
    "split",
    "tile",
}
_RESIZING |= {"select_and_scatter_add", "select_and_gather_add", "top_k", "approx_top_k"}


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def moved(eqn: JaxprEqn, operand: int, result: int) -> dict[int, int]:
    """The dimension of a result, by that of an operand. One that is reduced or lost has none.

    An operation that is not known here is taken to leave in place each dimension that keeps its
    length. That is a guess, on which only speed may depend.
    """
    name, params = name_of(eqn), eqn.params
    before, after = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[result])
    dimensions = range(len(before))
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name == "transpose":
        return _numbered(params["permutation"])
    if name == "reshape":
        return _reshaped(before, params["dimensions"] or dimensions, after)
    if name == "dot_general":
        return _multiplied(eqn, operand)
    if name == "conv_general_dilated":
        images, kernel, out = params["dimension_numbers"]
        if operand:
            return {kernel[0]: out[1]}
        return {i: j for i, j in zip(images, out, strict=True) if i != images[1]}
    if name == "gather":
        return _gathered(eqn, operand)
    if name.startswith("scatter") and operand:
        return _scattered(eqn, operand)
    if name == "stack":
        return dict(enumerate(_without(len(after), [params["axis"]])))
    if name == "unstack":
        return _numbered(_without(len(before), [params["axis"]]))
    if name in _RESIZING or name.startswith("reduce_window"):
        return {i: i for i in dimensions}
    if len(after) < len(before) and (removed := params.get("axes", params.get("dimensions"))):
        return _numbered(_without(len(before), removed))  # A reduction, or `squeeze`.
    return {i: i for i, (old, new) in enumerate(zip(before, after, strict=False)) if old == new}


def summed(eqn: JaxprEqn) -> list[dict[int, int]]:
    """Each dimension that `eqn` sums over, as its position in each operand that has it."""
    name, params = name_of(eqn), eqn.params
    if name == "reduce_sum":
        return [{0: i} for i in params["axes"]]
    if name == "dot_general":
        return [{0: i, 1: j} for i, j in zip(*params["dimension_numbers"][0], strict=True)]
    if name == "conv_general_dilated" and params["feature_group_count"] == 1:
        images, kernel, _ = params["dimension_numbers"]
        return [{0: images[1], 1: kernel[1]}]
    if name == "scatter-add":
        numbers = params["dimension_numbers"]
        entries = _without(len(shape_of(eqn.invars[2])), numbers.update_window_dims)
        batched = numbers.scatter_indices_batching_dims
        return [{1: i, 2: j} for i, j in enumerate(entries) if i not in batched]
    return []


def _reshaped(before: Sequence[int], order: Sequence[int], after: Sequence[int]) -> dict[int, int]:
    """A dimension becomes the one that starts where it does, so it is their outermost part."""
    starts = {math.prod(after[:j]): j for j in range(len(after)) if after[j] > 1}
    lengths = [before[i] for i in order]
    own = {i: math.prod(lengths[:position]) for position, i in enumerate(order)}
    return {i: starts[start] for i, start in own.items() if start in starts}


def _multiplied(eqn: JaxprEqn, operand: int) -> dict[int, int]:
    contracted, batched = eqn.params["dimension_numbers"]
    free = [
        _without(len(shape_of(x)), [*contracted[i], *batched[i]]) for i, x in enumerate(eqn.invars)
    ]
    start = len(batched[0]) + operand * len(free[0])
    return _numbered(batched[operand]) | _numbered(free[operand], start)


def _gathered(eqn: JaxprEqn, operand: int) -> dict[int, int]:
    numbers = eqn.params["dimension_numbers"]
    entries = _without(len(shape_of(eqn.outvars[0])), numbers.offset_dims)
    if operand:
        return dict(enumerate(entries))
    batched = numbers.operand_batching_dims
    window = _without(len(shape_of(eqn.invars[0])), [*numbers.collapsed_slice_dims, *batched])
    along = [entries[i] for i in numbers.start_indices_batching_dims]
    return dict(zip([*window, *batched], [*numbers.offset_dims, *along], strict=True))


def _scattered(eqn: JaxprEqn, operand: int) -> dict[int, int]:
    numbers = eqn.params["dimension_numbers"]
    batched, along = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    if operand == 1:
        return dict(zip(along, batched, strict=True))
    window = _without(len(shape_of(eqn.invars[0])), [*numbers.inserted_window_dims, *batched])
    entries = _without(len(shape_of(eqn.invars[2])), numbers.update_window_dims)
    own = [*numbers.update_window_dims, *(entries[i] for i in along)]
    return dict(zip(own, [*window, *batched], strict=True))


def _without(rank: int, dimensions: Sequence[int]) -> list[int]:
    return [i for i in range(rank) if i not in dimensions]


def _numbered(dimensions: Iterable[int], start: int = 0) -> dict[int, int]:
    return {old: new for new, old in enumerate(dimensions, start)}
