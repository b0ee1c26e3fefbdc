"""Arrays as files of a few megabytes, each written and hashed by the process that holds its bytes.

A shard is cut into boxes, and boxes are packed into files as raw little-endian values. So a state
of many small leaves takes few requests, and a large one never needs much memory in flight.
"""

import concurrent.futures
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxopt_suite.arrays.dtypes import is_key

FILE_BYTES = 8 * 2**20

Box = tuple[tuple[int, int], ...]
"""Where a part of an array starts and stops along each axis."""

Record = tuple[str, int, Box]
"""A chunk of a file: the key of its array, its offset in bytes, and its box."""

T = TypeVar("T")


class Chunk(NamedTuple):
    key: str
    box: Box
    data: np.ndarray


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def own_files(arrays: Mapping[str, Any], *, copy: bool) -> list[list[Chunk]]:
    """The chunks that this process writes, by file. With `copy`, the arrays may then be donated.

    Arrays that every process will read are kept apart from shards, which only their owners will.
    """
    values = {key: jax.random.key_data(x) if is_key(x) else x for key, x in arrays.items()}
    shards = {key: _own_shards(x) for key, x in values.items()}
    jax.copy_to_host_async([data for found in shards.values() for _, data in found])
    whole, split = list[Chunk](), list[Chunk]()
    for key, found in shards.items():
        for box, data in found:
            is_whole = shape_of(box) == np.shape(values[key])
            (whole if is_whole else split).extend(_cut(Chunk(key, box, _on_host(data, copy))))
    return [*_packed(whole), *_packed(split)]


def joined(chunks: Sequence[Chunk]) -> tuple[bytes, list[Record]]:
    """A file's content, and its records."""
    raw = [np.ascontiguousarray(x.data).reshape(-1).view(np.uint8) for x in chunks]
    offsets = np.cumsum([0, *map(len, raw)]).tolist()
    records = [(x.key, offset, x.box) for x, offset in zip(chunks, offsets, strict=False)]
    return b"".join(x.data for x in raw), records


def fill(
    targets: Mapping[str, Mapping[Box, np.ndarray]],
    files: Mapping[str, Sequence[Record]],
    read: Callable[[str], bytes],
) -> None:
    """Fill each key's buffers, reading each file that overlaps any of them once."""

    def overlaps(name: str) -> Iterator[tuple[int, Box, Box, Box, np.ndarray]]:
        for key, offset, box in files[name]:
            for wanted, buffer in targets.get(key, {}).items():
                common = tuple(
                    (max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, wanted, strict=True)
                )
                if all(start < stop for start, stop in common):
                    yield offset, box, wanted, common, buffer

    def copy_from(name: str) -> None:
        content = read(name)
        for offset, box, wanted, common, buffer in overlaps(name):
            source = np.ndarray(shape_of(box), buffer.dtype, content, offset)
            buffer[_within(common, wanted)] = source[_within(common, box)]

    in_parallel(copy_from, [name for name in files if next(overlaps(name), None)])


def in_parallel(fn: Callable[[Any], T], files: Sequence[Any]) -> list[T]:
    """`fn` for each file, with few enough at a time that they are a small part of the whole."""
    pool = concurrent.futures.ThreadPoolExecutor(min(max(len(files) // 32, 4), 32))
    try:
        return list(pool.map(fn, files))
    finally:
        pool.shutdown(cancel_futures=True)


def _own_shards(x: Any) -> list[tuple[Box, Any]]:
    """Of what all processes hold, such as a host array, the first process's copy is stored."""
    if not isinstance(x, jax.Array):
        return [(tuple((0, n) for n in np.shape(x)), x)] * (jax.process_index() == 0)
    if x.is_fully_addressable and jax.process_index():
        return []
    return [(box_of(s.index, x.shape), s.data) for s in x.addressable_shards if s.replica_id == 0]


def _on_host(x: Any, copy: bool) -> np.ndarray:
    is_a_view = not isinstance(x, jax.Array) or next(iter(x.devices())).platform == "cpu"
    x = np.asarray(x)
    return x.astype(x.dtype.newbyteorder("="), copy=copy and is_a_view)


def _cut(chunk: Chunk, axis: int = 0) -> Iterator[Chunk]:
    key, box, data = chunk
    if data.nbytes <= FILE_BYTES:
        yield chunk
        return
    count = max(FILE_BYTES // (data.itemsize * math.prod(data.shape[axis + 1 :])), 1)
    start, stop = box[axis]
    for first in range(start, stop, count):
        part = (*box[:axis], (first, min(first + count, stop)), *box[axis + 1 :])
        yield from _cut(Chunk(key, part, data[_within(part, box)]), axis + 1)


def _packed(chunks: Iterable[Chunk]) -> list[list[Chunk]]:
    files: list[list[Chunk]] = []
    free_bytes = 0
    for chunk in chunks:
        if chunk.data.nbytes > free_bytes:
            files.append([])
            free_bytes = FILE_BYTES
        files[-1].append(chunk)
        free_bytes -= chunk.data.nbytes
    return files


def _within(inner: Box, outer: Box) -> Any:
    pairs = zip(inner, outer, strict=True)
    return (*(slice(start - origin, stop - origin) for (start, stop), (origin, _) in pairs), ...)
