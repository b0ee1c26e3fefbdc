"""Where the data is: one interface, with an adapter for each kind of loader."""

import contextlib
import itertools
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from jaxopt_suite.arrays.host import snapshot
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.batches import Batches
from jaxopt_suite.loop.iterator_state import decode, encode
from jaxopt_suite.loop.sources import length_of
from jaxopt_suite.parallel.processes import array_checksum

END = object()
"""What is read in place of a batch at the end of a pass."""

_ADVICE = (
    "Training goes on, but not as the unbroken run would have. Use js.batches or an iterator with "
    "get_state and set_state, or seed the order from run.epoch in a callback's on_start and "
    "on_epoch_start."
)


def loader_for(data: Iterable[PyTree]) -> "Loader":
    if isinstance(data, Batches):
        return _BatchesLoader(data)
    if hasattr(data, "state_dict") and hasattr(data, "load_state_dict"):
        return _StateDictIterator(data) if isinstance(data, Iterator) else _StateDictLoader(data)
    return _IteratorLoader(data) if isinstance(data, Iterator) else Loader(data)


class Loader:
    """The interface, and the adapter for any iterable.

    It uses an iterator's `get_state` and `set_state` if there are any, and otherwise reads again.

    Attributes:
        one_shot: Whether there is only one pass.
        in_memory: Whether reading runs none of the user's code.
        checksums: The fingerprints of the `"first"` and `"last"` batches that the run has taken.
    """

    def __init__(self, data: Any) -> None:
        self._data = data
        self._iterator: Any = None
        self.one_shot = isinstance(data, Iterator)
        self.in_memory = type(data) in (Batches, list, tuple)
        self.checksums: dict[str, int] = {}

    def length(self) -> int | None:
        """The number of batches in a pass, if it is known beforehand."""
        return length_of(self._data)

    def settings(self) -> dict[str, Any] | None:
        """What decides the order of the batches, as JSON data, if that is known."""
        return None

    def start(self, number: int) -> None:
        """Go to the start of that pass."""
        is_resumed = number > 0 and self._iterator is None and "first" in self.checksums
        self._iterator = iter(self._data)
        if is_resumed and self._starts_like_the_run():  # Then it should do so every time.
            self._iterator = iter(self._data)
            if not self._starts_like_the_run():
                _warn("the data reshuffles on each pass, and has lost its count of passes")

    def read(self) -> Any:
        """The next batch, as a copy since a loader may reuse its buffer, or `END`."""
        return snapshot(next(self._iterator, END))

    def bookmark(self) -> Any:
        """The loader's own record of where it stands, as JSON data, or `None`."""
        return encode(self._iterator.get_state()) if _has_state(self._iterator) else None

    def restore(self, bookmark: Any) -> bool:
        """Go to a `bookmark`, and say whether that was possible."""
        self._iterator = iter(self._data)
        if has_state := _has_state(self._iterator):
            self._iterator.set_state(decode(bookmark))
        return has_state

    def skip(self, number: int, count: int) -> None:
        """Go to where `count` batches, at least one, have been taken from that pass."""
        self._iterator = iter(self._data)
        self._read_on(0, count)

    def locate(self, steps: int, *, were_read: bool) -> tuple[int, int] | None:
        """The pass and the count in it after so many steps, or `None` if only reading can tell.

        `were_read` says that the caller took those steps, and so took their batches from `data`.
        """
        return None

    def _read_on(self, done: int, count: int) -> None:
        last = self.checksums.get("last")
        for batch in itertools.islice(self._iterator, count - done):
            done += 1
            if done == count and last is not None and fingerprint(batch) != last:
                _warn("the data, skipped forward to the checkpoint, gave other batches than before")
        if done < count:
            raise ValueError(
                f"fit: the checkpoint was saved {count} batches into the data, which now ends "
                f"after {done}"
            )

    def _starts_like_the_run(self) -> bool:
        head = [*itertools.islice(self._iterator, 1)]
        self._iterator = itertools.chain(head, self._iterator)
        return fingerprint(head) == self.checksums["first"]


class _BatchesLoader(Loader):
    """`js.batches`, which can start anywhere."""

    def settings(self) -> dict[str, Any]:
        names = ["examples", "batch_size", "seed"] + ["drop_remainder"] * self._data.drop_remainder
        return {name: getattr(self._data, name) for name in names}

    def start(self, number: int) -> None:
        self._iterator = self._data.epoch(number)

    def read(self) -> Any:
        return next(self._iterator, END)

    def skip(self, number: int, count: int) -> None:
        self._iterator = self._data.epoch(number, start=count - 1)
        self._read_on(count - 1, count)

    def locate(self, steps: int, *, were_read: bool) -> tuple[int, int]:
        return divmod(steps, len(self._data))


class _StateDictLoader(Loader):
    """A loader with `state_dict` and `load_state_dict`, as torchdata's and Hugging Face's are.

    Some keep only their epoch there. So the state is used once it has changed within a pass.
    """

    _has_position = False
    _previous: Any = None

    def start(self, number: int) -> None:
        super().start(number)
        self._previous = None

    def bookmark(self) -> Any:
        try:
            state = {"state_dict": encode(self._data.state_dict())}
        except (TypeError, NotImplementedError):  # With nothing to store, the data is read again.
            return None
        self._has_position |= self._previous not in (None, state)
        self._previous = state
        return state if self._has_position else None

    def restore(self, bookmark: Any) -> bool:
        if not (isinstance(bookmark, Mapping) and "state_dict" in bookmark):
            return super().restore(bookmark)
        self._data.load_state_dict(decode(bookmark["state_dict"]))
        self._iterator, self._has_position = iter(self._data), True
        return True


class _IteratorLoader(Loader):
    """An iterator. What it has given is counted, so that no later call skips it forward again."""

    def __init__(self, data: Iterator[PyTree]) -> None:
        super().__init__(data)
        self._given = _count_of(data)

    def read(self) -> Any:
        batch = super().read()
        self._given[0] += batch is not END
        return batch

    def skip(self, number: int, count: int) -> None:
        if (given := self._given[0]) > count:
            raise ValueError(
                f"fit: the checkpoint was saved {count} batches into the data, but this iterator "
                f"has given {given}. Make it afresh."
            )
        self._iterator = self._data if given else iter(self._data)
        self._read_on(given, count)
        self._given[0] = count

    def locate(self, steps: int, *, were_read: bool) -> tuple[int, int]:
        if were_read:
            self._given[0] = steps
        return 0, steps


class _StateDictIterator(_StateDictLoader, _IteratorLoader):
    """An iterator with `state_dict` and `load_state_dict`."""


_COUNTS: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
_LATEST: list[Any] = [None, None]


def _count_of(iterator: Iterator[PyTree]) -> list[int]:
    """A cell for the number of batches that calls of `fit` have read from `iterator`."""
    with contextlib.suppress(TypeError):
        return _COUNTS.setdefault(iterator, [0])
    if _LATEST[0] is not iterator:  # Python's own iterators take no weak reference, so keep one.
        _LATEST[:] = iterator, [0]
    return _LATEST[1]


def fingerprint(batch: PyTree) -> int:
    """A checksum of the part of a batch that this process holds."""
    sums = [
        array_checksum(x if getattr(x, "is_fully_addressable", True) else x.addressable_data(0))
        for x in jax.tree.leaves(snapshot(batch))
    ]
    return zlib.crc32(repr(sums).encode())


def _has_state(iterator: Any) -> bool:
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")


def _warn(finding: str) -> None:
    warnings.warn(f"fit: {finding}. {_ADVICE}", stacklevel=2)
