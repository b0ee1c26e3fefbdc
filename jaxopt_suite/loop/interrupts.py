"""Deferring SIGTERM and Ctrl-C until a checkpoint is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np

from jaxopt_suite.parallel.exchange import start_allgather


class ReadError(Exception):
    """Reading the data raised `__cause__`, or a signal may have cut the read short."""


class Interrupts:
    """A context in which a signal is only noted. A second Ctrl-C acts at once."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled, self._received = enabled, 0
        self._previous: dict[int, Any] = {}
        self._shared = enabled and jax.process_count() > 1
        self._holding = False

    def __enter__(self) -> "Interrupts":
        if self._enabled and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        self._holding = self._enabled
        return self

    def __exit__(self, *_: object) -> None:
        self._holding = False
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turn a failed read of the data into a `ReadError`, so that the run can save first.

        A signal reaches a loader's workers too, and the loader then raises, or ends early as if
        all were well. With several processes this does nothing, since none can stop alone.
        """
        try:
            yield
        except BaseException as error:
            if self._can_save() and (self._received or isinstance(error, Exception)):
                raise ReadError from error
            raise
        if self._can_save() and self._received:
            raise ReadError

    def vote(self) -> jax.Array | None:
        """Start gathering every process's signal. `signal_of` reads the result some steps later."""
        return start_allgather(np.array(self._received, np.int32)) if self._shared else None

    def signal(self, agreed: int) -> int:
        """The signal to stop for, or 0. Several processes use the one `agreed` by a vote."""
        return agreed if self._shared else self._received

    def deliver(self, number: int) -> None:
        """Exit as the signal would have made the program do, but unwinding the stack."""
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _can_save(self) -> bool:
        return self._holding and not self._shared

    def _note(self, number: int, _: FrameType | None) -> None:
        # Only Ctrl-C escalates, because launchers often send SIGTERM twice.
        again, self._received = self._received == number == signal.SIGINT, number
        if again:
            self.__exit__()
            signal.raise_signal(number)


def signal_of(vote: jax.Array | None) -> int:
    """The signal that some process had received at the time of `vote`, or 0."""
    return 0 if vote is None else int(np.asarray(vote).max())
