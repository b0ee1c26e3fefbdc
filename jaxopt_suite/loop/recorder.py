"""Reading the steps' metrics, some steps late, into the history, the bar and the logs."""

import collections
import contextlib
import time
from collections.abc import Iterator

import jax

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.callbacks import Run
from jaxopt_suite.loop.dispatch import Sent
from jaxopt_suite.loop.history import Row, Table, Window, append, as_table, outcomes
from jaxopt_suite.loop.logs import Logs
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
        pending = self._pending
        if len(pending) > _AHEAD and pending[-_AHEAD].start - pending[0].start >= self._burst:
            jax.block_until_ready(pending[-_AHEAD - 1].metrics)
            self.read(leaving=_AHEAD)

    def read(self, leaving: int) -> None:
        """Fetch and record the metrics of all but the last `leaving` calls."""
        steps = 0
        while len(self._pending) > leaving:
            steps += len(self._pending[0].batches)
            self._record(self._pending.popleft())
        if not steps:
            return
        before, self._last_read = self._last_read, time.perf_counter()
        per_second = steps / max(self._last_read - before, 1e-9)
        # Calls that ran during a pause look faster than they are, so the pace grows by degrees.
        self.pace = max(1, min(int(per_second * _CALL_SECONDS), 4 * steps))
        if jax.process_count() == 1:  # Several must notice a divergence at the same step.
            self._burst = min(int(per_second * _BURST_SECONDS), _LONGEST_BURST)

    def _record(self, sent: Sent) -> None:
        count, limit = len(sent.batches), self._options.max_nonfinite
        examples = _examples_in(sent.batches[0]) if self._is_timed else 0
        self.progress.advance(count)
        table = as_table(sent.metrics, count, sent.is_stacked)
        trained, nonfinite = outcomes(table, count)
        added = 0
        for i, step in enumerate(range(sent.start + 1, sent.start + count + 1)):
            self._examples += examples
            if step in self._row_ends or i == count - 1:
                part, added = slice(added, i + 1), i + 1
                self._add({name: x[part] for name, x in table.items()}, trained[part])
            if step in self._row_ends:
                self._row_ends.remove(step)
                self._log(step, sent.epoch)
            if nonfinite[i]:
                self.streak += 1
            elif trained[i]:
                self.streak = 0
            if limit is not None and self.streak >= limit:
                metrics = {name: x[i] for name, x in table.items()}
                raise FloatingPointError(
                    f"fit: the last {self.streak} steps, up to step {step}, were all non-finite "
                    f"(max_nonfinite={limit}). "
                    + self._stepper.diagnose(self._run.state, sent.batches[i], step, metrics)
                )

    def _add(self, steps: Table, trained: list[bool]) -> None:
        try:
            self.window.add(steps, trained, self._stepper.reductions)
        except ValueError as error:
            self.failure = self.failure or error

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
