"""Any iterable of batches as a stream of epochs, whose position can be saved and restored."""

import collections
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.interrupts import Halt
from jaxopt_suite.loop.loaders import END, Loader, fingerprint

_ONE_SHOT = (
    "fit: the data is an iterator, such as a generator, which can be read only once, {}. Pass "
    "something that can be iterated again, such as js.batches(...), a list or a dataset."
)


class DataStream:
    """An endless stream of batches, which passes over the data again and again.

    An epoch is one pass or, with `steps_per_epoch`, that many batches wherever the passes end.

    Args:
        guard: Calls each read. If it raises, the position stays as it was.

    Attributes:
        epoch: How many epochs are complete.
        in_epoch: How many batches of the current one were taken.
        bookmark: The loader's bookmark after the last batch taken.
    """

    def __init__(
        self,
        loader: Loader,
        steps_per_epoch: int | None,
        guard: Callable[[Callable[[], Any]], Any],
        *,
        resumable: bool,
    ) -> None:
        self._loader, self._steps_per_epoch = loader, steps_per_epoch
        self._guard, self._resumable = guard, resumable
        self.one_shot, self.in_memory = loader.one_shot, loader.in_memory
        self.epoch = self.in_epoch = self._pass = self._in_pass = 0
        self.bookmark: Any = None
        self._is_behind = True  # Whether `catch_up` has still to move the loader.
        self._is_open = False  # Whether the loader stands in the current pass.
        self._ahead = collections.deque[tuple[PyTree, Any]]()  # Each with its bookmark.
        self._halt: Halt | None = None  # What ended the reading, after the batches that are ahead.
        self._last: PyTree = None  # The last batch taken.

    def epoch_length(self) -> int | None:
        """The number of batches in an epoch, if it is known beforehand."""
        return self._steps_per_epoch or self._loader.length()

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
        kind = kind_of(batches[0]) if limit > 1 else None
        try:
            while len(batches) < limit and self._has(len(batches)):
                if kind_of(batch := self._ahead[len(batches)][0]) != kind:
                    break
                batches.append(batch)
        except Halt:  # It is raised again once these have been taken.
            pass
        return batches

    def advance(self, count: int) -> None:
        """Take that many of the upcoming batches."""
        if self._resumable and self._pass == self._in_pass == 0:
            self._loader.checksums["first"] = fingerprint(self._ahead[0][0])
        for _ in range(count):
            self._last, self.bookmark = self._ahead.popleft()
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

    def skip(self, steps: int, *, were_read: bool) -> None:
        """Set a new stream to where so many steps were taken; see `Loader.locate`."""
        if (place := self._loader.locate(steps, were_read=were_read)) is not None:
            self._pass, self._in_pass = place
        elif not self._replay(steps):
            self._is_behind = False
            return
        length = self._steps_per_epoch
        self.epoch, self.in_epoch = divmod(steps, length) if length else (self._pass, self._in_pass)

    def _replay(self, steps: int) -> bool:
        """Take that many batches. True if a pass of known length is left to `catch_up`."""
        for left in range(steps, 0, -1):
            if self._in_pass and self._pass_is_over():
                self._next_pass()
            if self._in_pass == 0 and left < (self._loader.length() or 0):
                self._in_pass, self.bookmark = left, None
                return True
            self.advance(len(self.upcoming(1)))
            self.end_epoch()
        return False

    def position(self) -> dict[str, Any]:
        """Where the stream stands, as JSON-ready data that is the same in every process."""
        return {
            "epoch": self.epoch,
            "in_epoch": self.in_epoch,
            "lap": self._pass,  # Checkpoints of format 1 call a pass a lap.
            "in_lap": self._in_pass,
            "batches": self._loader.settings(),
        }

    def checksums(self) -> dict[str, int]:
        """The fingerprints by which a resumed run tells whether this process's data has changed."""
        last = {} if self._last is None else {"last": fingerprint(self._last)}
        return self._loader.checksums | last

    def seek(self, position: Mapping[str, Any], bookmark: Any, checksums: Any) -> None:
        """Set a new stream to a saved position. The data itself is left alone until `catch_up`."""
        self.bookmark, self._loader.checksums = bookmark, dict(checksums or {})
        self.epoch, self.in_epoch = position["epoch"], position["in_epoch"]
        self._pass, self._in_pass = position["lap"], position["in_lap"]
        old, new = position["batches"], self._loader.settings()
        if old and new and old != new:
            done = self._in_pass * old["batch_size"]
            self._in_pass = min(done, new["examples"]) // new["batch_size"]
            self._loader.checksums.pop("last", None)
            warnings.warn(
                f"fit: the checkpoint's data was {old}, and is now {new}. The run goes on from "
                f"example {self._in_pass * new['batch_size']} of the current pass.",
                stacklevel=2,
            )

    def catch_up(self) -> None:
        """Bring the loader to the stream's position."""
        if not self._is_behind:
            return
        if self.bookmark is None or not self._loader.restore(self.bookmark):
            self.bookmark = None
            if self._in_pass:
                self._loader.skip(self._pass, self._in_pass)
        elif not self._in_pass:  # Finish the last pass, whose end may seed the next one.
            self._loader.read()
        self._is_open = self._in_pass > 0

    def _next_pass(self) -> None:
        if not self.one_shot:  # An iterator keeps its count, so a longer one can resume from it.
            self._pass, self._in_pass = self._pass + 1, 0
            self._is_open = False
            self._ahead.clear()

    def _has(self, index: int) -> bool:
        return self.in_epoch + index != self._steps_per_epoch and not self._pass_is_over(index)

    def _pass_is_over(self, index: int = 0) -> bool:
        """Whether the pass ends after `index` more batches, which have been read already."""
        if index == len(self._ahead):
            if self._halt is not None:
                raise self._halt
            try:
                self._ahead.append(self._guard(self._read))
            except Halt as halt:
                self._halt = halt
                raise
        return self._ahead[index][0] is END

    def _read(self) -> tuple[Any, Any]:
        if not self._is_open:
            self._loader.start(self._pass)
            self._is_open = True
        batch = self._loader.read()
        return batch, self._loader.bookmark() if self._resumable and batch is not END else None

    def _refuse(self) -> None:
        if self._pass == self._in_pass == 0:
            raise ValueError("fit: data holds no batches")
        raise ValueError(_ONE_SHOT.format("and it ran out before the end of the run"))


def kind_of(batch: PyTree) -> Hashable:
    """What batches must have in common to share a program."""
    leaves, structure = jax.tree.flatten(batch)
    types = [(type(x), getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves]
    return structure, *types
