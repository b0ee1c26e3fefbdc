"""Reading the steps' metrics, some steps late, into the history, the bar and the logs."""

import collections
import contextlib
import time
from collections.abc import Iterator

import jax

from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.callbacks import Run
from jaxopt_suite.loop.dispatch import Sent
from jaxopt_suite.loop.history import Row, Window, append, has_trained, of_each_step
from jaxopt_suite.loop.logs import Logs
from jaxopt_suite.loop.nonfinite import diagnose
from jaxopt_suite.loop.options import FitOptions
from jaxopt_suite.loop.progress import Progress
from jaxopt_suite.parallel.batches import examples_in
from jaxopt_suite.parallel.meshes import is_local
from jaxopt_suite.wrappers.skip_spikes import SkipSpikes

_AHEAD = 3
"""How many calls, with their batches, stay queued on the device behind the one being read."""

_BURST_SECONDS = 0.2
_LONGEST_BURST = 16


class Recorder:
    """The calls whose metrics are unread, and the row of the history that is being summed.

    Attributes:
        streak: How many of the last steps that were read were non-finite.
        failure: Why a step's metrics did not fit. It is raised once the run can save.
    """

    def __init__(self, run: Run, options: FitOptions) -> None:
        self._run, self._options = run, options
        self._pending = collections.deque[Sent]()
        self._row_ends: set[int] = set()
        self._burst, self._burst_time = 1, time.perf_counter()
        self._skips_spikes = stage_of("fit", run.trainer.optimizer).contains(SkipSpikes)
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

    def say(self, text: str) -> None:
        self.progress.say(text)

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
        if len(self._pending) < _AHEAD + self._burst:
            return
        jax.tree.leaves(self._pending[-_AHEAD - 1].metrics)[0].block_until_ready()
        self.read(leaving=_AHEAD)
        # Several processes must notice a divergence at the same step.
        if jax.process_count() == self._options.steps_per_call == 1:
            before, self._burst_time = self._burst_time, time.perf_counter()
            fitting = self._burst * _BURST_SECONDS / max(self._burst_time - before, 1e-9)
            self._burst = max(1, min(int(fitting), _LONGEST_BURST))

    def read(self, leaving: int) -> None:
        """Fetch and record the metrics of all but the last `leaving` calls."""
        combined, limit = self._run.trainer._combined, self._options.max_nonfinite
        while len(self._pending) > leaving:
            start, epoch, batches, metrics = self._pending.popleft()
            examples = _examples_in(batches[0]) if self._is_timed else 0
            self.progress.advance(len(batches))
            for step, own in enumerate(of_each_step(metrics, len(batches)), start + 1):
                try:
                    self.window.add(own, combined)
                except ValueError as error:
                    self.failure = self.failure or error
                self._examples += examples
                if has_trained(own):
                    self.streak = 0
                elif own["skipped"] and not (self._skips_spikes and own["spike"]):
                    self.streak += 1
                if step in self._row_ends:
                    self._row_ends.remove(step)
                    self._log(step, epoch)
                if limit is not None and self.streak >= limit:
                    raise self._diverged(step, batches[step - start - 1], own["loss"])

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
            combined = self._run.trainer._combined
            layers = {
                k: x for k, x in row.items() if isinstance(x, list) and combined.get(k) == "max"
            }
            each = {
                f"{name}/{i}": x for name, values in layers.items() for i, x in enumerate(values)
            }
            self.logs.write("train", row | each | {"examples_per_second": self._speed})

    def _diverged(self, step: int, batch: PyTree, loss: float) -> FloatingPointError:
        run = self._run
        # With the count of that step, the loss function gets the keys that it got then.
        state = run.state._replace(batches_seen=run.state.batches_seen - (run.step - step + 1))
        return FloatingPointError(
            f"fit: the last {self.streak} steps, up to step {step}, were all non-finite "
            f"(max_nonfinite={self._options.max_nonfinite}). "
            + diagnose(run.trainer, state, batch, loss)
        )


def _examples_in(batch: PyTree) -> int:
    """The size of a batch over all processes, if their parts are as large as ours."""
    count = jax.process_count()
    return examples_in(batch) * (
        count if count > 1 and all(map(is_local, jax.tree.leaves(batch))) else 1
    )
