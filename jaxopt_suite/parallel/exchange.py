"""The all-gather of host arrays through which processes exchange every value."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite.parallel.meshes import compiled, data_mesh


def allgather(x: np.ndarray, mesh: Mesh | None = None) -> np.ndarray:
    """Every process's `x`, stacked. It waits for the devices, and for the other processes."""
    return start_allgather(x, mesh)()


def start_allgather(x: np.ndarray, mesh: Mesh | None = None) -> Callable[[], np.ndarray]:
    """Start `allgather`, and return a function that waits for its result."""
    sharding, gather, leaders = _gatherer(mesh)
    copies = np.broadcast_to(x, (len(sharding.addressable_devices), *x.shape))
    shape = (sharding.num_devices, *x.shape)
    # By default all devices take part, and the user may have set a mesh that has other ones.
    with jax.set_mesh(sharding.mesh) if mesh is None else contextlib.nullcontext():
        by_device = gather(jax.make_array_from_process_local_data(sharding, copies, shape))
    return lambda: np.asarray(by_device)[leaders]


@functools.cache
def _gatherer(mesh: Mesh | None) -> tuple[Any, Any, np.ndarray]:
    """A sharding with a row per device, a program that gathers it, and each process's first row."""
    mesh = data_mesh() if mesh is None else mesh
    _, leaders = np.unique([d.process_index for d in mesh.devices.flat], return_index=True)
    return NamedSharding(mesh, P(mesh.axis_names)), compiled(lambda x: x, mesh, P()), leaders
