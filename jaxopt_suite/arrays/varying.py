"""Under `shard_map`, a value's type says over which mesh axes it varies."""

from collections.abc import Hashable, Set
from typing import Any

import jax
from jax import lax


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The manual axes over which `x` may differ between devices; none outside `shard_map`."""
    return jax.typeof(x).manual_axis_type.varying


def vary(x: jax.Array, axes: Set[Hashable]) -> jax.Array:
    """`x`, typed as varying over `axes` too."""
    missing = axes - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def vary_like(x: jax.Array, like: Any) -> jax.Array:
    """`x`, typed as varying wherever `like` does, as the two branches of a `cond` must be."""
    return vary(x, varying_axes(like))


def unvarying(aval: Any) -> Any:
    """This type without its varying axes, for tracing code whose types are known to be right."""
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType())
