"""Assembling a global batch from the parts that several processes hold.

Processes that launched programs of different shapes would hang or crash. So each first tells the
others what it holds, in a message of fixed size, and all then take the same path.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxopt_suite.arrays.dtypes import is_key
from jaxopt_suite.arrays.specs import size_of
from jaxopt_suite.core.tree import PyTree, leaves_with_paths, show
from jaxopt_suite.parallel.exchange import allgather, start_allgather
from jaxopt_suite.parallel.meshes import AnyMesh, Axes, is_local

FINISHED = -1
"""The size that a process announces when it has no more batches."""

NOT_YET = -2
"""The size that a process announces if it will tell its real one later, through `part_sizes`."""

Announced = Callable[[], list[int]]
"""Waits for the sizes that the processes have announced."""


class OutOfStepError(RuntimeError):
    """The processes are making different calls."""


def spans_processes(mesh: AnyMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.is_multi_process


@functools.cache
def local_shards(mesh: Mesh, axes: Axes) -> int | None:
    """How many shards of a batch each process holds; `None` if unequal, or if any is shared."""
    devices = np.moveaxis(mesh.devices, [*map(mesh.axis_names.index, axes)], range(len(axes)))
    rows = devices.reshape(size_of(mesh, axes), -1)
    owners = [{device.process_index for device in row} for row in rows]
    is_shared = any(len(owner) > 1 for owner in owners)
    counts = {owners.count(owner) for owner in owners}
    return None if is_shared or len(counts) > 1 else counts.pop()


def part_sizes(purpose: str, part: PyTree, size: int, mesh: Any) -> list[int]:
    """Each process's number of examples. It raises if their calls or their leaves differ."""
    return announce(purpose, part, size, mesh)()


def announce(purpose: str, part: PyTree, size: int, mesh: Any) -> Announced:
    """Start the exchange of `part_sizes`, without waiting for it."""
    message = np.array([size, _checksum(purpose), _checksum(_kind(part))], np.int32)
    wait = start_allgather(message, mesh)

    def sizes() -> list[int]:
        found, purposes, kinds = wait().T
        _check_in_step(purpose, purposes)
        if NOT_YET in found:
            return part_sizes(purpose, part, size, mesh)
        _check_alike(purpose, part, kinds)
        return found.tolist()

    return sizes


def _kind(part: PyTree) -> dict[str, str]:
    return {
        show(path): f"{jax.dtypes.canonicalize_dtype(x.dtype)}{list(x.shape[1:])}"
        for path, x in leaves_with_paths(part)
        if x is not None
    }


def _check_in_step(purpose: str, purposes: np.ndarray) -> None:
    if len(set(purposes)) > 1:
        raise OutOfStepError(
            f"{purpose}: the processes are out of step, for another is making a different call. "
            "Each must make the same calls in the same order, so each needs as many batches."
        )


def _check_alike(purpose: str, part: PyTree, kinds: np.ndarray) -> None:
    if len(set(kinds)) > 1 and _checksum({}) in kinds:
        raise ValueError(
            f"{purpose}: one process has batches, but another process has no batches at all"
        )
    if len(set(kinds)) > 1:
        raise ValueError(
            f"{purpose}: the processes' parts of the batch may differ only in length, but they "
            f"differ in their leaves, dtypes or other dimensions. In process {jax.process_index()} "
            f"one example is {_kind(part)}. Pad every process's sequences to the same length."
        )


def check_same(owner: str, tree: PyTree, mesh: Any) -> None:
    """Raise if a leaf of which each process has its own copy differs between them."""
    leaves = leaves_with_paths(tree) if spans_processes(mesh) else []
    local = {show(path): x for path, x in leaves if x is not None and is_local(x)}
    if not local:
        return
    sums = allgather(np.array([*map(array_checksum, local.values())], np.int32), mesh)
    for name, found in zip(local, sums.T, strict=True):
        if len(set(found)) > 1:
            raise ValueError(
                f"{owner}: the leaf {name!r} differs between the processes. Each must make it in "
                "the same way, from the same seed."
            )


def joined(part: PyTree, sizes: list[int], mesh: Mesh) -> PyTree:
    """All the parts, concatenated in process order, as NumPy arrays in every process."""

    def join(x: Any) -> np.ndarray:
        padded = np.zeros((max(sizes), *x.shape[1:]), x.dtype)
        padded[: len(x)] = x
        parts = zip(allgather(padded, mesh), sizes, strict=True)
        return np.concatenate([rows[: max(size, 0)] for rows, size in parts])

    return jax.tree.map(join, part)


def array_checksum(x: Any) -> int:
    if is_key(x):
        x = jax.random.key_data(x)
    return zlib.crc32(np.asarray(x).tobytes()) >> 1


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode()) >> 1
