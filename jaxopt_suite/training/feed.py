"""Any iterable of batches as a stream of epochs, whose position can be saved and found again."""

import base64
import copy
import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.training.batches import Batches

_END = object()
_ONE_SHOT = (
    "fit: the data is an iterator, such as a generator, which can be read only once, {}. Pass "
    "something that can be iterated again, such as js.batches(...), a list or a dataset."
)


def check_iterable(name: str, data: Any) -> None:
    """Raise if `data` is not an iterable of batches, as the arrays themselves are not."""
    parts = data if isinstance(data, tuple) and data else [data]
    if isinstance(data, Mapping) or all(isinstance(x, jax.Array | np.ndarray) for x in parts):
        raise TypeError(
            f"fit: {name} must be an iterable of batches, not the arrays themselves. Pass "
            "js.batches(arrays, batch_size), or a list of batches."
        )
    if isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        hint = "; call it first" if callable(data) else ""
        raise TypeError(f"fit: {name} must be an iterable of batches, got {data!r}{hint}")


class Feed:
    """Batches without end. A lap is one pass over the data.

    An epoch is one lap or, with `steps_per_epoch`, that many batches wherever the laps end.

    Attributes:
        epoch: How many epochs are complete.
        in_epoch: How many batches of the current one were taken.
    """

    def __init__(
        self, data: Iterable[PyTree], steps_per_epoch: int | None, *, resumable: bool
    ) -> None:
        check_iterable("data", data)
        self._data, self._steps_per_epoch, self._resumable = data, steps_per_epoch, resumable
        self.one_shot = isinstance(data, Iterator)
        self.epoch = self.in_epoch = self._lap = self._in_lap = 0
        self._iterator: Any = None
        self._ahead: list[PyTree] = []
        self._bookmark: Any = None  # The iterator's own state after the last batch taken.

    def epoch_length(self) -> int | None:
        """The number of batches in an epoch, if it is known beforehand."""
        if self._steps_per_epoch is not None or not isinstance(self._data, Sized):
            return self._steps_per_epoch
        try:
            return len(self._data)
        except TypeError:  # A loader around a stream has `__len__`, but no length.
            return None

    def check_epochs(self, epochs: int) -> None:
        if self.one_shot and epochs > 1 and self._steps_per_epoch is None:
            reason = f"so it cannot give {epochs} epochs unless you set steps_per_epoch"
            raise ValueError(_ONE_SHOT.format(reason))

    def take(self) -> PyTree:
        if self._lap_is_over() and self._in_lap:
            self._next_lap()
        if self._lap_is_over():
            if self._lap == 0:
                raise ValueError("fit: the data holds no batches")
            raise ValueError(_ONE_SHOT.format("and it ran out before the end of the run"))
        if self._resumable and _saves_position(self._iterator):
            self._bookmark = copy.deepcopy(self._iterator.get_state())
        self._in_lap += 1
        self.in_epoch += 1
        return self._ahead.pop()

    def end_epoch(self, *, peek: bool = True) -> bool:
        """Move on to the next epoch if this one is over, which may take a `peek` to tell."""
        if self._steps_per_epoch is not None:
            over = self.in_epoch >= self._steps_per_epoch
        elif over := peek and self._in_lap > 0 and self._lap_is_over():
            self._next_lap()
        if over:
            self.epoch, self.in_epoch = self.epoch + 1, 0
        return over

    def skip(self, count: int) -> None:
        """Go from the start to where `count` batches have been taken."""
        if isinstance(self._data, Batches):
            self._lap, self._in_lap = divmod(count, len(self._data))
        elif self.one_shot:  # Whoever trained on those batches has taken them from it already.
            self._in_lap = count
            self._iterator = self._data
        else:
            for _ in range(count):
                self.take()
                self.end_epoch()
            return
        length = self.epoch_length()
        self.epoch, self.in_epoch = divmod(count, length) if length else (0, count)

    def position(self) -> dict[str, Any]:
        """Where the feed stands, as JSON-ready data that is the same in every process."""
        return {
            "epoch": self.epoch,
            "in_epoch": self.in_epoch,
            "lap": self._lap,
            "in_lap": self._in_lap,
            "batches": self._recipe(),
        }

    def bookmark(self) -> dict[str, Any] | None:
        """This process's iterator's own state, if it has one, as JSON-ready data."""
        if isinstance(self._bookmark, bytes):
            return {"bytes": base64.b64encode(self._bookmark).decode()}
        try:
            text = json.dumps(self._bookmark, default=np.generic.item)
        except TypeError as error:
            raise TypeError(
                f"fit: the data's get_state() must give bytes or JSON data, got {self._bookmark!r}"
            ) from error
        return None if self._bookmark is None else {"json": json.loads(text)}

    def seek(self, position: Mapping[str, Any], bookmark: Mapping[str, Any] | None) -> None:
        """Go from the start to a saved position."""
        self.epoch, self.in_epoch = position["epoch"], position["in_epoch"]
        self._lap, self._in_lap = position["lap"], position["in_lap"]
        if (old := position["batches"]) and (new := self._recipe()) and old != new:
            done = self._in_lap * old["batch_size"]
            self._in_lap = min(done, new["examples"]) // new["batch_size"]
            warnings.warn(
                f"fit: the checkpoint's data was {old}, and is now {new}. The run goes on from "
                f"example {self._in_lap * new['batch_size']} of the current pass.",
                stacklevel=2,
            )
        if self._in_lap == 0 or isinstance(self._data, Batches):
            return
        self._iterator = iter(self._data)
        if bookmark is not None and _saves_position(self._iterator):
            raw = "bytes" in bookmark
            self._bookmark = base64.b64decode(bookmark["bytes"]) if raw else bookmark["json"]
            self._iterator.set_state(copy.deepcopy(self._bookmark))
        elif (n := sum(1 for _ in itertools.islice(self._iterator, self._in_lap))) < self._in_lap:
            raise ValueError(
                f"fit: the checkpoint was saved {self._in_lap} batches into the data, which now "
                f"ends after {n}"
            )

    def _recipe(self) -> dict[str, Any] | None:
        if not isinstance(self._data, Batches):
            return None
        return {name: getattr(self._data, name) for name in ("examples", "batch_size", "seed")}

    def _next_lap(self) -> None:
        self._lap, self._in_lap = self._lap + 1, 0
        self._iterator, self._ahead, self._bookmark = None, [], None

    def _lap_is_over(self) -> bool:
        if self._iterator is None:
            if isinstance(self._data, Batches):
                self._iterator = self._data.epoch(self._lap, start=self._in_lap)
            else:  # A generator that was made afresh for a resumed run must not get a second lap.
                self._iterator = iter(() if self.one_shot and self._lap else self._data)
        if not self._ahead:
            self._ahead.append(next(self._iterator, _END))
        return self._ahead[0] is _END


def _saves_position(iterator: Any) -> bool:
    return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
