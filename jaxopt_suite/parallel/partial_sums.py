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
from jaxopt_suite.parallel.meshes import Axes

ADDITIVE = {"add", "add_any", "sub", "neg", "conj", "real", "imag", "select_n", "reduce_sum"}
ADDITIVE |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "split"}
ADDITIVE |= {"stack", "unstack", "pad", "slice", "dynamic_slice", "dynamic_update_slice"}
ADDITIVE |= {"scatter-add", "convert_element_type", "copy", "sharding_constraint", "cumsum"}
"""The operations that are linear in all of their floating operands together."""

FACTORS = {"mul": (0, 1), "dot_general": (0, 1), "div": (0,)}
"""The operations that are linear in any one of these operands."""

# Padding breaks a promise about the indices, and a sharding names the mesh outside `shard_map`.
_FOR_A_SHARE = {"indices_are_sorted": False, "unique_indices": False, "out_sharding": None}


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


def is_partial(x: Any) -> bool:
    return isinstance(x, PartialSum)


def in_full(x: Any) -> Any:
    """`x`, which the devices add up if it is a partial sum."""
    return x.parts.sum(x.axis) if is_partial(x) else x


def can_contract(eqn: JaxprEqn, over: Axes) -> bool:
    """A `shard_map` over only some of the mesh's axes can crash XLA."""
    return not _needs_shard_map(eqn) or _count(over) == jax.sharding.get_abstract_mesh().size


def contracted(eqn: JaxprEqn, operands: Values, along: dict[int, int], over: Axes) -> PartialSum:
    """The result of `eqn`, which sums over these dimensions of these operands, device by device."""
    changes = {name: x for name, x in _FOR_A_SHARE.items() if name in eqn.params}
    count, axes = _count(over), [along.get(i, 0) for i in range(len(operands))]

    def shares(i: int, x: Any) -> jax.Array:
        if i not in along:  # What a scatter adds to.
            return PartialSum.of(x, over).parts
        before, (size, *after) = x.shape[: axes[i]], x.shape[axes[i] :]
        if size % count:
            x = jnp.pad(x, [(0, 0)] * len(before) + [(0, -size % count)] + [(0, 0)] * len(after))
        return x.reshape(*before, count, math.ceil(size / count), *after)

    def part(*own: jax.Array) -> jax.Array:
        return bind(eqn, own, **changes)[0]

    on_each = _under_shard_map if _needs_shard_map(eqn) else _under_vmap
    parts = on_each(part, axes, over, [shares(i, x) for i, x in enumerate(operands)])
    return PartialSum(parts, 0, over)


def _needs_shard_map(eqn: JaxprEqn) -> bool:
    """Under `vmap` a convolution becomes a grouped one, whose operands XLA would gather.

    All else runs under `vmap`, because `checkify` fails on a `shard_map`.
    """
    return name_of(eqn) == "conv_general_dilated"


def _under_vmap(fn: Callable[..., Any], axes: list[int], over: Axes, args: Values) -> jax.Array:
    """`fn` on each device's entry along these axes, with its results stacked."""
    split = [_by_device(x, axis, over) for x, axis in zip(args, axes, strict=True)]
    return _by_device(jax.vmap(fn, tuple(axes))(*split), 0, over)


def _under_shard_map(
    fn: Callable[..., Any], axes: list[int], over: Axes, args: Values
) -> jax.Array:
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
