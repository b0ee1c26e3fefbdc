"""Calling a run's callbacks, each with its own memory."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from jaxopt_suite.training.callbacks import Callback, Run
from jaxopt_suite.training.state import TrainState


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
            if not isinstance(callback, Callback):
                raise TypeError(
                    "fit: each callback must be an instance of a subclass of "
                    f"js.callbacks.Callback, got {callback!r}"
                )
            seen[name := callback.name] += 1
            self._callbacks[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self.memories = {name: c.init(state) for name, c in self._callbacks.items()}
        self.stopped = False
        self.stopped_by: str | None = None
        self.hears_logs = any(
            getattr(c.on_log, "__func__", None) is not Callback.on_log
            for c in self._callbacks.values()
        )

    def resume(self, memories: Mapping[str, Any], stopped_by: str | None) -> None:
        self.memories.update(memories)
        if stopped_by in self._callbacks:
            self.stopped, self.stopped_by = True, stopped_by

    def call(self, event: str, run: Run, *arguments: Any) -> None:
        for name, callback in self._callbacks.items():
            run.memory, run.stopping = self.memories[name], None
            result = getattr(callback, event)(run, *arguments)
            if isinstance(result, TrainState):
                raise TypeError(f"{name}.{event} returned a state; assign it to run.state instead")
            if not isinstance(run.state, TrainState):
                kind = type(run.state).__name__
                raise TypeError(f"{name}.{event} set run.state to a {kind}, not a TrainState")
            self.memories[name] = run.memory
            self.stopped |= run.stopping is not None
            if run.stopping == "for good":
                self.stopped_by = name
