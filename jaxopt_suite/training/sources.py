"""What `fit` accepts as data."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxopt_suite.core.tree import PyTree


def as_batches(name: str, data: Any) -> Iterable[PyTree]:
    """`data` as an iterable of batches. The arrays themselves are not one."""
    if is_one_batch(data) or _is_inputs_and_labels(data):
        raise TypeError(
            f"fit: {name} must be an iterable of batches, not the arrays themselves. Pass "
            "js.batches(arrays, batch_size), or a list of batches."
        )
    if isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        hint = "; call it first" if callable(data) else ""
        raise TypeError(f"fit: {name} must be an iterable of batches, got {data!r}{hint}")
    if isinstance(data, Sized) and not isinstance(data, Iterable):
        data = _Indexed(data)
    if length_of(data) == 0:
        raise ValueError(f"fit: {name} holds no batches")
    return data


def length_of(data: Iterable[PyTree]) -> int | None:
    """The number of batches in a pass, if it is known beforehand."""
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # A loader around a stream has `__len__` in vain.
        return None


def is_one_batch(data: Any) -> bool:
    """Whether `data` is an array, a tuple of arrays or a mapping, rather than several batches."""
    parts = data if isinstance(data, tuple) and data else (data,)
    return isinstance(data, Mapping) or _are_arrays(parts)


def _is_inputs_and_labels(data: Any) -> bool:
    """A list of arrays may be one of batches, but those are alike, as these seldom are."""
    if not (isinstance(data, list) and _are_arrays(data)):
        return False
    return len({(x.ndim, x.dtype.kind) for x in data}) > 1


def _are_arrays(parts: Iterable[Any]) -> bool:
    return all(isinstance(x, jax.Array | np.ndarray) for x in parts)


@dataclasses.dataclass(frozen=True)
class _Indexed:
    """Map-style data. Python itself would ignore its length, and index on until an error."""

    data: Any

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[PyTree]:
        return (self.data[i] for i in range(len(self)))
