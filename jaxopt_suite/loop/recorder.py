"""Reading the steps' metrics, some steps late, into the history, the bar and the logs."""

import collections
import contextlib
import time
from collections.abc import Iterator

import jax

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.callbacks import Run
from jaxopt_suite.loop.dispatch import Sent
from jaxopt_suite.loop.history import Row, Window, append, has_trained, of_each_step
from jaxopt_suite.loop.logs import Logs
from jaxopt_suite.loop.nonfinite import is_nonfinite
from jaxopt_suite.loop.options import FitOptions
from jaxopt_suite.loop.progress import Progress
from jaxopt_suite.loop.steppers import Stepper
from jaxopt_suite.parallel.batches import examples_in
from jaxopt_suite.parallel.meshes import is_local

_AHEAD = 3
"""How many calls, with their batches, stay queued on the device behind the one being read."""

_CALL_SECONDS = 0.03
"""How long a call of several steps should take. A signal waits for the calls that are queued."""

_BURST_SECONDS = 0.2
_LONGEST_BURST = 16  # Steps.


class Recorder:
    """The calls whose metrics are unread, and the row of the history that is being summed.

    Attributes:
        streak: How many of the last steps that were read were non-finite.
        pace: How many steps should share a call, to judge by the last ones, loading included.
        failure: Why a step's metrics did not fit. It is raised once the run can save.
    """

    def __init__(self, run: Run, stepper: Stepper, options: FitOptions) -> None:
        self._run, self._stepper, self._options = run, stepper, options
        self._pending = collections.deque[Sent]()
        self._row_ends: set[int] = set()
        self.pace, self._burst, self._last_read = 1, 1, time.perf_counter()
        self.window, self.streak = Window(), 0
        self.progress = Progress(0, None, None, shown=False)
        self.logs: Logs | None = None
        self.failure: Exception | None = None

    def start_clock(self) -> None:
        self._clock, self._examples, self._speed = time.perf_counter(), 0, 0.0
        self._is_timed = self._options.progress or self.logs is not None

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def add(self, sent: Sent) -> None:
        """Queue a call. Whether its last step ends a row is for `end_row` to say."""
        every, last = self._options.log_every, sent.start + len(sent.batches)
        self._pending.append(sent)
        self._row_ends.update(range(sent.start - sent.start % every + every, last, every))

    def end_row(self) -> bool:
        """End a row with the latest step, unless it would be empty."""
        if self._pending:
            self._row_ends.add(self._run.step)
        elif self.window.steps:
            self._log(self._run.step, self._run.epoch)
        else:
            return False
        return True

    def wait(self) -> None:
        jax.block_until_ready([sent.metrics for sent in self._pending])

    def keep_up(self) -> None:
        """Read several fast steps at once, since waking for each would slow training on a CPU."""
        if len(self._pending) >= _AHEAD + self._burst:
            jax.block_until_ready(self._pending[-_AHEAD - 1].metrics)
            self.read(leaving=_AHEAD)

    def read(self, leaving: int) -> None:
        """Fetch and record the metrics of all but the last `leaving` calls."""
        calls = len(self._pending) - leaving
        if calls <= 0:
            return
        steps = sum(self._record(self._pending.popleft()) for _ in range(calls))
        before, self._last_read = self._last_read, time.perf_counter()
        seconds = max(self._last_read - before, 1e-9)
        # Calls that ran during a pause look faster than they are, so the pace grows by degrees.
        self.pace = max(1, int(steps * min(_CALL_SECONDS / seconds, 4)))
        if jax.process_count() == 1:  # Several must notice a divergence at the same step.
            fitting = min(calls * _BURST_SECONDS / seconds, _LONGEST_BURST * calls / steps)
            self._burst = max(1, int(fitting))

    def _record(self, sent: Sent) -> int:
        """Record a call, and return its number of steps."""
        count, limit = len(sent.batches), self._options.max_nonfinite
        examples = _examples_in(sent.batches[0]) if self._is_timed else 0
        self.progress.advance(count)
        rows = of_each_step(sent.metrics, count, sent.is_stacked)
        for step, (batch, own) in enumerate(zip(sent.batches, rows, strict=True), sent.start + 1):
            try:
                self.window.add(own, self._stepper.reductions)
            except ValueError as error:
                self.failure = self.failure or error
            self._examples += examples
            if is_nonfinite(own):
                self.streak += 1
            elif has_trained(own):
                self.streak = 0
            if step in self._row_ends:
                self._row_ends.remove(step)
                self._log(step, sent.epoch)
            if limit is not None and self.streak >= limit:
                raise FloatingPointError(
                    f"fit: the last {self.streak} steps, up to step {step}, were all non-finite "
                    f"(max_nonfinite={limit}). "
                    + self._stepper.diagnose(self._run.state, batch, step, own)
                )
        return count

    def evaluated(self, row: Row) -> None:
        self.progress.evaluated(row)
        if self.logs is not None:
            self.logs.write("eval", row)

    def _log(self, step: int, epoch: int) -> None:
        row = {"step": step, "epoch": epoch, **self.window.row()}
        now, self.window = time.perf_counter(), Window()
        if not self._speed or now - self._clock > 5 * _BURST_SECONDS:  # Rows come in bursts too.
            self._speed = self._examples / (now - self._clock)
            self._clock, self._examples = now, 0
        self.progress.trained(row, self._speed)
        append(self._run.history["train"], row)
        if self.logs is not None:
            each = {  # A stacked leaf's diagnostics have a value for each layer.
                f"{name}/{i}": x
                for name, values in row.items()
                if isinstance(values, list) and self._stepper.reductions.get(name) == "max"
                for i, x in enumerate(values)
            }
            self.logs.write("train", row | each | {"examples_per_second": self._speed})


def _examples_in(batch: PyTree) -> int:
    """The size of a batch over all processes, if their parts are as large as ours."""
    count = jax.process_count()
    return examples_in(batch) * (
        count if count > 1 and all(map(is_local, jax.tree.leaves(batch))) else 1
    )
