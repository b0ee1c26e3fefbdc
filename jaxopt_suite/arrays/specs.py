"""Reading a `PartitionSpec`."""

import math
from collections.abc import Collection, Hashable
from typing import Any

from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P


def axes_of(entry: Any) -> tuple[Hashable, ...]:
    """The mesh axes that one entry of a `PartitionSpec` names."""
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def size_of(mesh: Mesh | AbstractMesh, axes: Collection[Hashable]) -> int:
    """Into how many parts these axes split an array."""
    return math.prod(mesh.shape[axis] for axis in axes)


def restricted(spec: P, axes: Collection[Hashable]) -> P:
    """`spec`, replicated over all mesh axes but `axes`."""
    return P(*(tuple(a for a in axes_of(entry) if a in axes) or None for entry in spec))
