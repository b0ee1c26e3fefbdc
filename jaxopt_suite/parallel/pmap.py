"""Helpers for `jax.pmap`, whose arrays have a leading axis with one entry per local device."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite.core.tree import PyTree, check_arrays, leaves_with_paths, show
from jaxopt_suite.parallel.batches import batch_size, check_divides
from jaxopt_suite.parallel.meshes import AXIS, data_mesh

__all__ = ["replicate", "split_batch", "unreplicate"]


def replicate(
    tree: PyTree, devices: Sequence[Any] | None = None, *, axis_name: Hashable = AXIS
) -> PyTree:
    """A copy of `tree` on each of `devices`, by default this process's, along a new leading axis.

    Give the `axis_name` of your `pmap`: its results carry that name, so if the names differ, the
    `pmap` compiles again at the second step.

    Example:
        >>> js.parallel.pmap.replicate({"w": jnp.ones(3)})["w"].shape
        (4, 3)
    """
    check_arrays(tree, "pmap.replicate")
    mesh = Mesh(
        data_mesh(jax.local_devices() if devices is None else devices).devices, (axis_name,)
    )
    sharding = NamedSharding(mesh, P(axis_name))

    def copies(x: Any) -> jax.Array:
        one = jnp.asarray(x)[None]
        shards = [jax.device_put(one, device, may_alias=False) for device in mesh.devices]
        shape = (mesh.size, *one.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return jax.tree.map(copies, tree)


def unreplicate(tree: PyTree) -> PyTree:
    """The first device's entry of each leaf. Nothing moves between devices."""
    for path, x in leaves_with_paths(tree):
        if x is not None and not np.ndim(x):
            raise ValueError(
                f"pmap.unreplicate: the leaf {show(path)!r} is a scalar, so it has no device axis"
            )

    def first(x: Any) -> Any:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            shard = min(x.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            if shard.data.shape[1:] == x.shape[1:]:
                return shard.data[0]
        return x[0]

    return jax.tree.map(first, tree)


def split_batch(batch: PyTree, devices: Sequence[Any] | None = None) -> PyTree:
    """`batch`, reshaped to `(devices, examples per device, ...)`. Its size must divide."""
    count = jax.local_device_count() if devices is None else data_mesh(devices).size
    size = batch_size(batch)
    check_divides("pmap.split_batch", size, count)
    return jax.tree.map(lambda x: x.reshape(count, size // count, *x.shape[1:]), batch)
