"""A sum over examples, of which each device keeps its own part until the whole is needed."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays.specs import restricted, size_of
from jaxopt_suite.autodiff.jaxprs import Values, bind, name_of
from jaxopt_suite.parallel.meshes import Axes, axes_in

ADDITIVE = {"add", "add_any", "sub", "neg", "conj", "real", "imag", "select_n", "reduce_sum"}
ADDITIVE |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "split"}
ADDITIVE |= {"stack", "unstack", "pad", "slice", "dynamic_slice", "dynamic_update_slice"}
ADDITIVE |= {"scatter-add", "convert_element_type", "copy", "sharding_constraint"}
"""The operations that are linear in all of their floating operands together."""

FACTORS = {"mul": (0, 1), "dot_general": (0, 1), "div": (0,)}
"""The operations that are linear in any one of these operands."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PartialSum:
    """The sum of `parts` along `axis`, which the mesh axes `over` split into single entries.

    So it takes as much of a device's memory as the sum would.
    """

    parts: jax.Array
    axis: int = dataclasses.field(metadata={"static": True})
    over: Axes = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, x: Any, over: Axes) -> "PartialSum":
        """`x`, with the devices' axis first. Of an array, the first device holds everything."""
        if isinstance(x, PartialSum):
            return cls(jnp.moveaxis(x.parts, x.axis, 0), 0, over)
        parts = lax.broadcast(x, (_count(over),))
        is_first = lax.broadcasted_iota(jnp.int32, parts.shape, 0) == 0
        return cls(
            _by_device(lax.select(is_first, parts, lax.full_like(parts, 0)), 0, over), 0, over
        )

    def stacked(self) -> "PartialSum":
        """This, after a scan has given `parts` a leading axis."""
        return dataclasses.replace(self, axis=self.axis + 1)

    def total(self, spec: P) -> jax.Array:
        return reduced(jnp.moveaxis(self.parts, self.axis, 0), spec, self.over)


def is_partial(x: Any) -> bool:
    return isinstance(x, PartialSum)


def reduced(stacked: jax.Array, spec: P, axes: Axes) -> jax.Array:
    """The sum of the devices' arrays, of which each gets the part that `spec` gives it."""
    if not _is_whole_mesh(axes) or not any(spec := restricted(spec, axes)):
        return stacked.sum(0)

    def own_part(x: jax.Array) -> jax.Array:
        x = x[0]
        for dimension, entry in enumerate(spec):
            if entry:
                x = lax.psum_scatter(x, entry, scatter_dimension=dimension, tiled=True)
        return lax.psum(x, tuple(axis for axis in axes if axis not in axes_in(spec)))

    return jax.shard_map(own_part, in_specs=P(axes), out_specs=spec)(stacked)


def can_contract(eqn: JaxprEqn, over: Axes) -> bool:
    """Under `vmap` a convolution becomes a grouped one, whose operands XLA would gather."""
    return _is_whole_mesh(over) or name_of(eqn) != "conv_general_dilated"


def contracted(eqn: JaxprEqn, operands: Values, along: dict[int, int], over: Axes) -> PartialSum:
    """The result of `eqn`, which sums over these dimensions of these operands, device by device."""
    promises = {x: False for x in ("indices_are_sorted", "unique_indices") if x in eqn.params}
    count, axes = _count(over), [along.get(i, 0) for i in range(len(operands))]

    def shares(i: int, x: Any) -> jax.Array:
        if i not in along:  # What a scatter adds to.
            return PartialSum.of(x, over).parts
        before, (size, *after) = x.shape[: axes[i]], x.shape[axes[i] :]
        if size % count:
            x = jnp.pad(x, [(0, 0)] * len(before) + [(0, -size % count)] + [(0, 0)] * len(after))
        return x.reshape(*before, count, math.ceil(size / count), *after)

    def part(*own: jax.Array) -> jax.Array:
        return bind(eqn, own, **promises)[0]

    return PartialSum(
        _on_each(part, axes, over, [*map(shares, range(len(axes)), operands)]), 0, over
    )


def _on_each(fn: Callable[..., Any], axes: list[int], over: Axes, args: Values) -> jax.Array:
    """Like `vmap`, along axes that have an entry for each device."""
    if not _is_whole_mesh(over):  # A `shard_map` over some of the axes can crash XLA.
        split = [_by_device(x, axis, over) for x, axis in zip(args, axes, strict=True)]
        return _by_device(jax.vmap(fn, tuple(axes))(*split), 0, over)

    def alone(*own: jax.Array) -> jax.Array:
        return fn(*map(jnp.squeeze, own, axes))[None]

    specs = tuple(P(*[None] * axis, over) for axis in axes)
    return jax.shard_map(alone, in_specs=specs, out_specs=P(over), check_vma=False)(*args)


def mapped(eqn: JaxprEqn, operands: list[Any]) -> list[PartialSum]:
    """The results of `eqn`, which is linear in those operands that are partial sums."""
    first = next(filter(is_partial, operands))
    if name_of(eqn) == "sharding_constraint":
        return [_constrained(first, eqn.params["sharding"])]
    axis = first.axis if len(operands) == 1 and name_of(eqn) == "convert_element_type" else 0
    in_axes = [x.axis if is_partial(x) else None for x in operands]
    on_each = jax.vmap(functools.partial(bind, eqn), (in_axes,), axis)
    results = on_each([x.parts if is_partial(x) else x for x in operands])
    return [PartialSum(x, axis, first.over) for x in results]


def _constrained(x: PartialSum, sharding: Any) -> PartialSum:
    """`x`, with each part sharded as its sum was to be over the mesh's other axes."""
    if not isinstance(sharding, jax.NamedSharding):
        return x
    others = set(sharding.mesh.axis_names) - set(x.over)
    pairs = zip(sharding.spec, restricted(sharding.spec, others), strict=True)
    spec = [old if old is P.UNCONSTRAINED else new for old, new in pairs] + [None] * x.parts.ndim
    spec.insert(x.axis, x.over)
    parts = lax.with_sharding_constraint(x.parts, P(*spec[: x.parts.ndim]))
    return dataclasses.replace(x, parts=parts)


def _by_device(x: jax.Array, axis: int, over: Axes) -> jax.Array:
    spec = (over if i == axis else P.UNCONSTRAINED for i in range(x.ndim))
    return lax.with_sharding_constraint(x, P(*spec))


def _count(over: Axes) -> int:
    return size_of(jax.sharding.get_abstract_mesh(), over)


def _is_whole_mesh(over: Axes) -> bool:
    return _count(over) == jax.sharding.get_abstract_mesh().size
