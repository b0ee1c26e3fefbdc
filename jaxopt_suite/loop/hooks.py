"""Calling a run's callbacks, each with its own memory."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxopt_suite.loop.callbacks import Callback, Run, _Monitor
from jaxopt_suite.loop.history import Row
from jaxopt_suite.loop.memory import Form
from jaxopt_suite.step.state import TrainState

_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


class Hooks:
    """The callbacks, under names that are unique.

    Attributes:
        memories: Each one's `run.memory`.
        stopped: Whether one has asked to stop.
        stopped_by: The name of one that has ended the run for good.
    """

    def __init__(self, callbacks: Iterable[Callback], state: TrainState) -> None:
        if not isinstance(callbacks, Iterable):
            raise TypeError(f"fit: callbacks must be a list, got {callbacks!r}")
        self._callbacks: dict[str, Callback] = {}
        seen: collections.Counter[str] = collections.Counter()
        for callback in callbacks:
            _check(callback)
            seen[name := callback.name] += 1
            self._callbacks[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self.memories = {name: c.init(state) for name, c in self._callbacks.items()}
        self._forms = {name: Form(name, memory) for name, memory in self.memories.items()}
        self.stopped = False
        self.stopped_by: str | None = None
        self.hears_logs = any(_overrides(c, "on_log") for c in self._callbacks.values())

    def resume(self, memories: Mapping[str, Any], stopped_by: str | None) -> None:
        self.memories.update(memories)
        if stopped_by in self._callbacks:
            self.stopped, self.stopped_by = True, stopped_by

    def check_monitors(self, sample: Callable[[], Row]) -> None:
        """Fail before training if a watched metric is missing from a `sample` evaluation."""
        monitors = [c for c in self._callbacks.values() if isinstance(c, _Monitor)]
        metrics = None
        if any(c.monitor != "loss" for c in monitors):
            with contextlib.suppress(ValueError):  # The sample may have no weight.
                metrics = sample()
        if metrics is not None:
            for callback in monitors:
                callback._watched(metrics)

    def call(self, event: str, run: Run, *arguments: Any) -> None:
        for name, callback in self._callbacks.items():
            if not _overrides(callback, event):
                continue
            run.memory, run._stopping, count = self.memories[name], None, run.state.batches_seen
            result = getattr(callback, event)(run, *arguments)
            if isinstance(result, TrainState):
                raise TypeError(f"{name}.{event} returned a state; assign it to run.state instead")
            if not isinstance(run.state, TrainState):
                kind = type(run.state).__name__
                raise TypeError(f"{name}.{event} set run.state to a {kind}, not a TrainState")
            if run.state.batches_seen is not count:  # Resuming and the steps' keys depend on it.
                run.state = run.state._replace(batches_seen=0 * run.state.batches_seen + run.step)
            self._forms[name].check(event, run.memory)
            self.memories[name] = run.memory
            self.stopped |= run._stopping is not None
            if run._stopping == "for good":
                self.stopped_by = name


def _overrides(callback: Callback, event: str) -> bool:
    return getattr(getattr(callback, event), "__func__", None) is not getattr(Callback, event)


def _check(callback: Callback) -> None:
    if not isinstance(callback, Callback):
        raise TypeError(
            "fit: each callback must be an instance of a subclass of "
            f"js.callbacks.Callback, got {callback!r}"
        )
    for name in dir(kind := type(callback)):
        if name.startswith("on_") and name not in _EVENTS and callable(getattr(kind, name)):
            raise TypeError(
                f"fit: {kind.__name__}.{name} would never be called; the hooks are "
                f"{', '.join(_EVENTS)}. If it is a helper, rename it."
            )
