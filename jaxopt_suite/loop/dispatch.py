"""Sending the next batches to the devices, one or several to a call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.callbacks import Run
from jaxopt_suite.loop.data_stream import DataStream
from jaxopt_suite.loop.interrupts import Halt
from jaxopt_suite.loop.options import FitOptions
from jaxopt_suite.loop.team import Team
from jaxopt_suite.parallel import processes
from jaxopt_suite.step.packing import PackedMetrics
from jaxopt_suite.step.running import Running
from jaxopt_suite.step.state import TrainState
from jaxopt_suite.step.trainer import Metrics, Trainer


class Sent(NamedTuple):
    """Steps that were sent to the device, and whose metrics are still to be read.

    Attributes:
        start: How many steps came before them.
        metrics: They are packed, unless a subclass's own `step` gave them.
    """

    start: int
    epoch: int
    batches: list[PyTree]
    metrics: PackedMetrics | Metrics


_STATE = vars(Run)["state"]


class LiveRun(Run):
    """A `Run` whose state is up to date whenever it is read, even from a loader."""

    settle: Callable[[], None] = staticmethod(lambda: None)

    @property
    def state(self) -> TrainState:
        self.settle()
        return _STATE.__get__(self)

    @state.setter
    def state(self, state: TrainState) -> None:
        self.settle()
        _STATE.__set__(self, state)


class Dispatcher:
    """Takes a batch from the stream only once its step is under way, so a bad one loses nothing.

    It holds the state from one step to the next, and gives it back when `run.state` is used.
    """

    def __init__(self, run: LiveRun, stream: DataStream, team: Team, options: FitOptions) -> None:
        self._run, self._stream, self._team, self._options = run, stream, team, options
        self._several = jax.process_count() > 1
        self._on_accelerator = jax.default_backend() != "cpu"  # A CPU has no transfer to hide.
        self._next: Any = None  # With several processes, the next batch, already on its way.
        self._halt: Halt | None = None
        self._vote: jax.Array | None = None
        self._running: Running | None = None
        run.settle = self._settle
        self._has_own_step = getattr(run.trainer.step, "__func__", None) is not Trainer.step
        if self._has_own_step and options.steps_per_call > 1:
            raise ValueError(
                "fit: steps_per_call would bypass this trainer's own step; leave it at 1"
            )

    def _settle(self) -> None:
        """Bring `run.state` up to date. The next step goes on from whatever it then is."""
        running, self._running = self._running, None
        if running is not None:
            self._run.state = running.state()

    def send(self, limit: int) -> Sent:
        """Start at least one step and at most `limit`. Call `confirm` once they are recorded."""
        run = self._run
        if self._several:
            batches, given = self._agreed(limit)
        else:
            given = batches = self._stream.upcoming(limit)
        metrics = self._team.alike(lambda: self._call(given))
        self._stream.advance(len(batches))
        start, run.step = run.step, run.step + len(batches)
        if self._on_accelerator:
            jax.copy_to_host_async(metrics)
        return Sent(start, run.epoch, batches, metrics)

    def confirm(self) -> None:
        """Raise `Halt` if any process has failed to read the batch after these."""
        self._team.count(self._vote, self._halt)

    def _call(self, batches: list[Any]) -> Any:
        run, room = self._run, self._options.steps_per_call
        if self._on_accelerator and room == 1:
            batches = [run.trainer.place(batches[0])]
        if self._has_own_step:
            run.state, metrics = run.trainer.step(run.state, batches[0])
            return metrics
        self._running = self._running or run.trainer._running(run.state, room)
        return self._running.step(batches)

    def _agreed(self, limit: int) -> tuple[list[PyTree], list[Any]]:
        """The batches that all processes will train on, as they were read and as they are given.

        The next batch is read now, and the exchanges about it enter the devices' queues before this
        step. So the next step need not wait for this one.
        """
        trainer, stream, team = self._run.trainer, self._stream, self._team

        def read() -> list[PyTree]:
            batches = stream.upcoming(limit)
            self._next = trainer.place(batches[0])
            return batches

        batches = team.attempt(read) if self._next is None else stream.upcoming(1)
        current, self._next, self._halt = self._next, None, None
        if is_stacked := self._options.steps_per_call > 1:
            started = processes.announce("fit's calls", None, len(batches), trainer.mesh)
            batches = batches[: min(processes.announced("fit's calls", started, trainer.mesh))]
        is_last = self._run.step + len(batches) == self._options.steps

        def following() -> Any:
            try:
                batch = None if is_last and stream.one_shot else stream.peek(len(batches))
                if batch is not None and not is_last and not is_stacked:
                    self._next = team.alike(lambda: trainer.place(batch))
            except Halt as halt:
                self._halt = halt
            return self._next

        if is_stacked:
            following()
        else:
            current, announced = team.alike(lambda: trainer._place_ahead(current, following))
            self._next = announced or self._next
        self._vote = team.vote(self._halt)
        return batches, batches if is_stacked else [current]
