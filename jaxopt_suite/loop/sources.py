"""What `fit` accepts as data."""

import dataclasses
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.parallel.batches import are_arrays, are_named_sets, is_one_batch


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


def as_eval_data(data: Any, name: str = "eval_data") -> Any:
    """`data` as batches that can be iterated again, or as a dict of named sets of those."""
    if are_named_sets(data):
        return {key: as_eval_data(x, f"{name}[{key!r}]") for key, x in data.items()}
    if isinstance(data := as_batches(name, data), Iterator):
        raise TypeError(f"fit: {name} is an iterator, good for one evaluation; pass a list")
    return data


def length_of(data: Iterable[PyTree]) -> int | None:
    """The number of batches in a pass, if it is known beforehand."""
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):
        # A DataLoader over an iterable dataset defines `__len__`, but calling it raises.
        return None


def _is_inputs_and_labels(data: Any) -> bool:
    """Whether `data` looks like `[x, y]`: batches would all have one rank and kind of dtype."""
    if not (isinstance(data, list) and are_arrays(data)):
        return False
    return len({(x.ndim, x.dtype.kind) for x in data}) > 1


@dataclasses.dataclass(frozen=True)
class _Indexed:
    """A map-style dataset. Plain iteration would ignore its length, and index until an error."""

    data: Any

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[PyTree]:
        return (self.data[i] for i in range(len(self)))
