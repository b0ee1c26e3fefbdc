"""Any iterable of batches as a stream of epochs, whose position can be saved and restored."""

import collections
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any

import jax

from jaxopt_suite.arrays.host import snapshot
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop import fingerprints
from jaxopt_suite.loop.batches import Batches
from jaxopt_suite.loop.interrupts import Halt
from jaxopt_suite.loop.iterator_state import decode, encode
from jaxopt_suite.loop.sources import length_of

_END = object()
_ONE_SHOT = (
    "fit: the data is an iterator, such as a generator, which can be read only once, {}. Pass "
    "something that can be iterated again, such as js.batches(...), a list or a dataset."
)
_MAYBE_READ = (
    "fit: the data is skipped forward by {} batches, to the checkpoint. If an earlier call has "
    "read them from this iterator, give both calls one generator, such as (batch for batch in "
    "iterator), which goes on where it stands."
)

_BATCHES_READ: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""How far `fit` has read each generator, which a later call must not skip forward again."""


class DataStream:
    """An endless stream of batches, which passes over the data again and again.

    An epoch is one pass or, with `steps_per_epoch`, that many batches wherever the passes end.

    Args:
        guard: Calls each read. If it raises, the position stays as it was.

    Attributes:
        epoch: How many epochs are complete.
        in_epoch: How many batches of the current one were taken.
        iterator_state: The iterator's `get_state()` after the last batch taken, as JSON data.
    """

    def __init__(
        self,
        data: Iterable[PyTree],
        steps_per_epoch: int | None,
        guard: Callable[[Callable[[], Any]], Any],
        *,
        resumable: bool,
    ) -> None:
        self._data, self._steps_per_epoch = data, steps_per_epoch
        self._guard, self._resumable = guard, resumable
        self.one_shot = isinstance(data, Iterator)
        self.epoch = self.in_epoch = self._pass = self._in_pass = 0
        self.iterator_state: Any = None
        self._iterator: Any = None
        self._ahead = collections.deque[tuple[PyTree, Any]]()  # Each with its iterator state.
        self._halt: Halt | None = None  # What ended the reading, after the batches that are ahead.
        self._last: PyTree = None  # The last batch taken.
        self._prints: dict[str, int] = {}  # The fingerprints of the "first" and "last" batches.
        self._behind = self._maybe_read = self._starts_later_pass = False

    def epoch_length(self) -> int | None:
        """The number of batches in an epoch, if it is known beforehand."""
        return self._steps_per_epoch or length_of(self._data)

    def check_epochs(self, epochs: int) -> None:
        if self.one_shot and epochs > 1 and self._steps_per_epoch is None:
            reason = f"so it cannot give {epochs} epochs unless you set steps_per_epoch"
            raise ValueError(_ONE_SHOT.format(reason))

    def upcoming(self, limit: int) -> list[PyTree]:
        """The next batch, and up to `limit` - 1 more of its shapes, its pass and its epoch."""
        if self._pass_is_over() and self._in_pass:
            self._next_pass()
        if self._pass_is_over():
            self._guard(self._refuse)
        batches = [self._ahead[0][0]]
        kind = _kind(batches[0]) if limit > 1 else None
        try:
            while len(batches) < limit and self._has(len(batches)):
                if _kind(batch := self._ahead[len(batches)][0]) != kind:
                    break
                batches.append(batch)
        except Halt:  # It is raised again once these have been taken.
            pass
        return batches

    def advance(self, count: int) -> None:
        """Take that many of the upcoming batches."""
        if self._resumable and self._pass == self._in_pass == 0:
            self._prints["first"] = fingerprints.fingerprint(self._ahead[0][0])
        for _ in range(count):
            self._last, self.iterator_state = self._ahead.popleft()
        self._in_pass += count
        self.in_epoch += count

    def peek(self, count: int) -> PyTree | None:
        """The batch after the next `count`, if it belongs to the same pass and epoch."""
        return self._ahead[count][0] if self._has(count) else None

    def end_epoch(self, *, peek: bool = True) -> bool:
        """Start the next epoch if this one is over. With `peek`, read ahead to find that out."""
        if self._steps_per_epoch is not None:
            over = self.in_epoch >= self._steps_per_epoch
        elif over := peek and min(self._in_pass, self.in_epoch) > 0 and self._pass_is_over():
            self._next_pass()
        if over:
            self.epoch, self.in_epoch = self.epoch + 1, 0
        return over

    def skip(self, count: int) -> None:
        """Advance a new stream to where `count` batches have been taken."""
        if isinstance(self._data, Batches):
            self._pass, self._in_pass = divmod(count, len(self._data))
        elif self.one_shot:  # Whoever trained on those batches has taken them from it already.
            self._in_pass = count
            self._iterator = self._data
        else:
            return self._replay(count)
        length = self.epoch_length()
        self.epoch, self.in_epoch = divmod(count, length) if length else (0, count)

    def _replay(self, count: int) -> None:
        """Take `count` batches, but leave an unfinished pass of known length to `catch_up`."""
        for left in range(count, 0, -1):
            if self._in_pass and self._pass_is_over():
                self._next_pass()
            if self._in_pass == 0 and left < (length_of(self._data) or 0):
                self._in_pass, self.in_epoch, self._behind = left, left, True
                if self._steps_per_epoch is not None:
                    self.epoch, self.in_epoch = divmod(count, self._steps_per_epoch)
                return
            self.advance(len(self.upcoming(1)))
            self.end_epoch()

    def position(self) -> dict[str, Any]:
        """Where the stream stands, as JSON-ready data that is the same in every process."""
        return {
            "epoch": self.epoch,
            "in_epoch": self.in_epoch,
            "lap": self._pass,  # Checkpoints of format 1 call a pass a lap.
            "in_lap": self._in_pass,
            "batches": self._batching(),
        }

    def checksums(self) -> dict[str, int]:
        """The fingerprints by which a resumed run tells whether this process's data has changed."""
        last = {} if self._last is None else {"last": fingerprints.fingerprint(self._last)}
        return self._prints | last

    def seek(
        self, position: Mapping[str, Any], iterator_state: Any, prints: Any, *, maybe_read: bool
    ) -> None:
        """Set a new stream to a saved position. The data itself is left alone until `catch_up`.

        `maybe_read` says that an earlier call may have read the data up to there already.
        """
        self.iterator_state, self._prints = iterator_state, dict(prints or {})
        self._behind, self._maybe_read = not isinstance(self._data, Batches), maybe_read
        self.epoch, self.in_epoch = position["epoch"], position["in_epoch"]
        self._pass, self._in_pass = position["lap"], position["in_lap"]
        old, new = position["batches"], self._batching()
        if isinstance(self._data, Batches) and old == new and self._in_pass:
            last = next(self._data.epoch(self._pass, start=self._in_pass - 1))
            fingerprints.check_last(last, self._prints.get("last"))
        elif old and new and old != new:
            done = self._in_pass * old["batch_size"]
            self._in_pass = min(done, new["examples"]) // new["batch_size"]
            warnings.warn(
                f"fit: the checkpoint's data was {old}, and is now {new}. The run goes on from "
                f"example {self._in_pass * new['batch_size']} of the current pass.",
                stacklevel=2,
            )

    def catch_up(self) -> None:
        """Bring the data to the stream's position."""
        if not self._behind:
            return
        state, self.iterator_state = self.iterator_state, None
        if self._in_pass == 0 and state is None:
            self._starts_later_pass = self._pass > 0 and "first" in self._prints
            return
        iterator = iter(self._data)
        if state is not None and _saves_position(iterator):
            self.iterator_state = state
            iterator.set_state(decode(state))  # type: ignore[attr-defined]
            if self._in_pass == 0:  # Finish the last pass, whose end may seed the next one.
                next(iterator, None)
                return
        else:
            if self._maybe_read and self.one_shot and not isinstance(self._data, GeneratorType):
                warnings.warn(_MAYBE_READ.format(self._in_pass), stacklevel=2)
            self._skip_forward(iterator)
        self._iterator = iterator

    def _skip_forward(self, iterator: Iterator[PyTree]) -> None:
        read = _BATCHES_READ.get(self._data, 0) if isinstance(self._data, GeneratorType) else 0
        for batch in itertools.islice(iterator, max(self._in_pass - read, 0)):
            if (read := read + 1) == self._in_pass:
                fingerprints.check_last(batch, self._prints.get("last"))
        self._note_read(read)
        saved = f"fit: the checkpoint was saved {self._in_pass} batches into the data"
        if read < self._in_pass:
            raise ValueError(f"{saved}, which now ends after {read}")
        if read > self._in_pass:
            raise ValueError(f"{saved}, but this generator has given {read}. Make it afresh.")

    def _note_read(self, count: int) -> None:
        if isinstance(self._data, GeneratorType):
            _BATCHES_READ[self._data] = count

    def _batching(self) -> dict[str, Any] | None:
        if not isinstance(self._data, Batches):
            return None
        names = ["examples", "batch_size", "seed"] + ["drop_remainder"] * self._data.drop_remainder
        return {name: getattr(self._data, name) for name in names}

    def _next_pass(self) -> None:
        if not self.one_shot:  # An iterator keeps its count, so a longer one can resume from it.
            self._pass, self._in_pass = self._pass + 1, 0
            self._iterator = None
            self._ahead.clear()

    def _has(self, index: int) -> bool:
        return self.in_epoch + index != self._steps_per_epoch and not self._pass_is_over(index)

    def _pass_is_over(self, index: int = 0) -> bool:
        """Whether the pass ends after `index` more batches, which have been read already."""
        if index == len(self._ahead):
            if self._halt is not None:
                raise self._halt
            try:
                self._ahead.append(self._guard(self._read_with_position))
            except Halt as halt:
                self._halt = halt
                raise
        return self._ahead[index][0] is _END

    def _read_with_position(self) -> tuple[Any, Any]:
        batch = self._read()
        saves = self._resumable and batch is not _END and _saves_position(self._iterator)
        return batch, encode(self._iterator.get_state()) if saves else None

    def _read(self) -> Any:
        if self._iterator is None:
            self._iterator = self._open_pass()
        if (batch := next(self._iterator, _END)) is _END or isinstance(self._data, Batches):
            return batch
        self._note_read(self._in_pass + len(self._ahead) + 1)
        return snapshot(batch)  # The loader may reuse its buffer.

    def _refuse(self) -> None:
        if self._pass == self._in_pass == 0:
            raise ValueError("fit: data holds no batches")
        raise ValueError(_ONE_SHOT.format("and it ran out before the end of the run"))

    def _open_pass(self) -> Iterator[PyTree]:
        if isinstance(self._data, Batches):
            return self._data.epoch(self._pass, start=self._in_pass)
        if self._starts_later_pass:
            self._starts_later_pass = False
            return fingerprints.open_later_pass(self._data, self._prints["first"])
        return iter(self._data)


def _kind(batch: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(batch)
    return structure, [
        (type(x), getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves
    ]


def _saves_position(iterator: Any) -> bool:
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
