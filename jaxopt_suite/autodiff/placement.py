"""Making the arrays that we add to a computation fit its mesh."""

from collections.abc import Set
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of the enclosing `shard_map` over which a value of this type differs."""
    return aval.manual_axis_type.varying


def vary(x: jax.Array, axes: Set[Any]) -> jax.Array:
    """`x`, typed as differing over `axes`."""
    missing = axes - varying_axes(jax.typeof(x))
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def collect(x: jax.Array, axes: Set[Any]) -> jax.Array:
    """Every device's `x` along `axes`, end to end and the same on all of them."""
    if not axes:
        return x
    return lax.all_gather(vary(x, axes), tuple(sorted(axes, key=str)), tiled=True, to="invarying")


def unsharded(x: jax.Array) -> jax.Array:
    """`x` with no explicit sharding in its type, and on the current mesh if there is one."""
    sharding, current = jax.typeof(x).sharding, jax.sharding.get_abstract_mesh()
    mesh = sharding.mesh if current.empty else current
    if sharding.mesh.empty or (sharding.mesh == mesh and not any(sharding.spec)):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
