"""Deferring SIGTERM and Ctrl-C until a checkpoint is saved."""

import contextlib
import ctypes
import itertools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import jax
from jax.experimental import multihost_utils

T = TypeVar("T")

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_polls = itertools.count()


class Halt(BaseException):
    """The run must save and end, for the error that is its `__cause__` or else for a signal.

    It is no `Exception`, since it may be raised inside a loader that would catch one.
    """


class Interrupts:
    """A context in which a signal is only noted, unless it finds the run waiting for data.

    A second Ctrl-C acts at once.

    Attributes:
        received: The signal that this process has received, or 0.
        holding: Whether the context is open and enabled, so that a failure can be saved first.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._enabled, self._interruptible = enabled, False
        self._previous: dict[int, tuple[Any, int | None]] = {}
        self._asks_jax = enabled and jax.distributed.is_initialized()
        self.received, self.holding = 0, False

    def __enter__(self) -> "Interrupts":
        if self._enabled and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    in_c = _get_handler(number)
                    self._previous[number] = signal.signal(number, self._note), in_c
        self.holding = self._enabled
        self.poll()  # JAX reports a signal one call after it has noticed it.
        self.poll()
        return self

    def __exit__(self, *_: object) -> None:
        self.holding = False
        for number, (handler, in_c) in self._previous.items():
            signal.signal(number, handler)
            if _get_handler(number) != in_c:  # Python knows nothing of JAX's handler.
                _set_handler(number, in_c)

    def poll(self) -> None:
        """Learn of a SIGTERM that the handler of `jax.distributed` took before this one was set."""
        if self._asks_jax:
            with contextlib.suppress(RuntimeError):  # JAX's handler is switched off.
                if multihost_utils.reached_preemption_sync_point(next(_polls)):
                    self.received = signal.SIGTERM

    def reading(self, read: Callable[[], T]) -> T:
        """`read()`, which a signal cuts short. That, or its failure, raises `Halt`.

        A signal reaches a loader's workers too, and the loader then raises, or ends early as if all
        were well. So whatever is read after a signal is discarded.
        """
        if not self.holding:
            return read()
        outer, self._interruptible = self._interruptible, True
        try:
            if not self.received:
                result = read()
        except Halt:
            raise
        except BaseException as error:
            if self.holding:
                raise Halt from error
            raise
        finally:
            self._interruptible = outer and not self.received
        if self.received:
            raise Halt
        return result

    def deliver(self, number: int) -> None:
        """Exit as the signal would have made the program do, but unwinding the stack."""
        if callable(handler := self._previous.get(number, (None,))[0]):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, _: FrameType | None) -> None:
        # Only Ctrl-C escalates, because launchers often send SIGTERM twice.
        again, self.received = self.received == number == signal.SIGINT, number
        if again:
            self.__exit__()
            signal.raise_signal(number)
        elif self._interruptible:
            self._interruptible = False
            raise Halt


def _forget_handlers() -> None:
    """A loader's forked worker ends at SIGTERM, and leaves Ctrl-C to the run."""
    handlers: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: lambda *_: None}
    for number, handler in handlers.items():
        if isinstance(getattr(signal.getsignal(number), "__self__", None), Interrupts):
            signal.signal(number, handler)


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_handlers)
