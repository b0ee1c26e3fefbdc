"""The loop behind `fit`: what happens after each step, and in which order.

Everything that can change the state happens at steps that the arguments alone decide, and a
checkpoint comes after all that its step brings. So neither saving nor stopping alters a run.
"""

import collections
import contextlib
import dataclasses
import time
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.training.callbacks import Run
from jaxopt_suite.training.checkpoint import together
from jaxopt_suite.training.feed import Feed
from jaxopt_suite.training.history import History, Row, Window, append, on_host
from jaxopt_suite.training.hooks import Hooks
from jaxopt_suite.training.interrupts import Interrupts
from jaxopt_suite.training.logs import Logs, Mark
from jaxopt_suite.training.nonfinite import diagnose, nonfinite_names
from jaxopt_suite.training.progress import Progress
from jaxopt_suite.training.state import TrainState
from jaxopt_suite.training.store import Store
from jaxopt_suite.training.trainer import Metrics, Trainer

_AHEAD = 3
"""How many steps, each with its batch placed, wait on the device behind the one being read."""

_BURST_SECONDS = 0.2
_LONGEST_BURST = 16
_LONGEST_UNSAVED = 1000


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of `fit`, checked."""

    steps: int | None
    epochs: int | None
    eval_data: Iterable[PyTree] | None
    eval_every: int | None
    checkpoint_dir: Path | None
    checkpoint_every: int | None
    keep: int | None
    log_dir: Path | None
    log_every: int
    max_nonfinite: int | None
    progress: bool


class _Pending(NamedTuple):
    """A step that was sent to the device, and whose metrics are still to be read."""

    step: int
    epoch: int
    batch: PyTree
    metrics: Metrics
    vote: jax.Array | None
    ends_row: bool


class Loop:
    """One call of `fit`."""

    def __init__(
        self, trainer: Trainer, state: TrainState, feed: Feed, hooks: Hooks, plan: Plan
    ) -> None:
        history: History = {
            name: {"step": [], "epoch": [], "loss": []} for name in ("train", "eval")
        }
        evaluates = plan.eval_data is not None
        self._run = Run(trainer, state, int(state.batches_seen), 0, history, evaluates, {})
        self._feed, self._hooks, self._plan = feed, hooks, plan
        self._pending: collections.deque[_Pending] = collections.deque()
        self._burst, self._burst_time = 1, time.perf_counter()
        self._off_host = jax.default_backend() != "cpu"  # Else there is no transfer to hide.
        self._window = Window()
        self._streak = 0  # Non-finite steps in a row.
        self._voted = 0  # A signal that some process has received.
        self._save_due = False
        self._interrupts = Interrupts(enabled=plan.checkpoint_dir is not None)
        self._store: Store | None = None
        if plan.checkpoint_dir is not None:
            self._store = Store(plan.checkpoint_dir, trainer.optimizer, plan.keep)
        self._logs: Logs | None = None
        self._mark: Mark | None = None

    def run(self) -> tuple[TrainState, History]:
        run = self._run
        with contextlib.ExitStack() as stack:
            self._start(stack)
            with self._interrupts:
                while not self._is_over() and not self._interrupts.signal(self._voted):
                    self._step()
                self._read(leaving=0)
                if self._store is not None:
                    if run.step > self._saved_step:
                        self._save(self._store)
                    self._store.wait()
            if number := self._interrupts.signal(int(self._interrupts.vote() or 0)):
                self._progress.say(f"interrupted at step {run.step}; the same call resumes there")
                self._interrupts.deliver(number)
            self._finish()
        return run.state, run.history

    def _start(self, stack: contextlib.ExitStack) -> None:
        run, plan, leader = self._run, self._plan, jax.process_index() == 0
        name = uuid.uuid4().hex[:12] if self._store is None else self._store.claim()
        resumed = self._resume()
        self._saved_step = run.step
        if self._store is not None:
            stack.callback(self._store.close)
            self._infinite = nonfinite_names(run.state.params)  # A mask, say.
        if run.step and not resumed and self._is_over():
            warnings.warn(
                f"fit: nothing to do, since steps and epochs are totals and this state has seen "
                f"{run.step} batches. Raise them, or start the count again with "
                "state._replace(batches_seen=0 * state.batches_seen).",
                stacklevel=4,
            )
        if (log_dir := plan.log_dir) is not None:
            together.on_first(lambda: self._open_logs(log_dir, name, stack))
        self._progress = Progress(
            run.step, self._last_step(), plan.epochs, shown=plan.progress and leader
        )
        stack.callback(self._progress.close)
        if resumed:
            self._progress.say(f"resumed from step {run.step} in {plan.checkpoint_dir}")
        self._hooks.call("on_start", run)
        self._clock, self._examples, self._speed = time.perf_counter(), 0, 0.0

    def _open_logs(self, directory: Path, name: str, stack: contextlib.ExitStack) -> None:
        self._logs = Logs(directory, name, self._run.step, self._mark)
        stack.callback(self._logs.close)

    def _resume(self) -> bool:
        """Take up the newest checkpoint if there is one, and put the data where the state is."""
        run = self._run
        saved = self._store.resume(run.state, self._hooks.memories) if self._store else None
        if saved is not None:
            run.state, run.step = saved.state, int(saved.state.batches_seen)
        if saved is None or saved.loop is None:
            self._feed.skip(run.step)
            run.epoch = self._feed.epoch + (self._feed.in_epoch > 0)
            return saved is not None
        loop = saved.loop
        run.epoch, run.history, self._window = (
            loop["epoch"],
            loop["history"],
            Window(loop["window"]),
        )
        self._streak, self._mark = loop["nonfinite"], loop["log_mark"]
        self._hooks.resume(saved.memories, loop["stopped_by"])
        self._feed.seek(loop["data"], saved.bookmark)
        return True

    def _save_if_due(self, store: Store, ends_epoch: bool) -> None:
        store.poll()
        every = self._plan.checkpoint_every
        self._save_due |= self._run.step % (every or _LONGEST_UNSAVED) == 0
        self._save_due |= ends_epoch and every is None
        if self._save_due and not self._is_over():
            self._read(leaving=0)
            if not self._streak:  # Or a failing run would push out the checkpoints from before.
                self._save(store)

    def _save(self, store: Store) -> None:
        run = self._run
        if spoilt := [x for x in nonfinite_names(run.state.params) if x not in self._infinite]:
            raise FloatingPointError(
                f"fit: by step {run.step} the weights hold an inf or a NaN, first at "
                f"{spoilt[0]!r}, so they are not saved. The learning rate may be too high."
            )
        loop = {
            "epoch": run.epoch,
            "data": self._feed.position(),
            "history": run.history,
            "window": self._window.saved(),
            "nonfinite": self._streak,
            "stopped_by": self._hooks.stopped_by,
            "log_mark": self._mark if self._logs is None else self._logs.mark(),
        }
        store.save(run.step, run.state, self._hooks.memories, loop, self._feed.bookmark())
        self._save_due, self._saved_step = False, run.step

    def _last_step(self) -> int | None:
        plan, feed, limits = self._plan, self._feed, []
        if plan.steps is not None:
            limits.append(plan.steps)
        if plan.epochs is not None and (length := feed.epoch_length()):
            limits.append(self._run.step + (plan.epochs - feed.epoch) * length - feed.in_epoch)
        return max(min(limits), self._run.step) if limits else None

    def _is_over(self) -> bool:
        plan = self._plan
        return (
            self._hooks.stopped
            or (plan.steps is not None and self._run.step >= plan.steps)
            or (plan.epochs is not None and self._feed.epoch >= plan.epochs)
        )

    def _step(self) -> None:
        run, feed, plan = self._run, self._feed, self._plan
        if feed.end_epoch():  # Only a resumed run can find its epoch over before a step.
            self._hooks.call("on_epoch_end", run)
            return
        if run.epoch <= feed.epoch:
            run.epoch = feed.epoch + 1
            self._hooks.call("on_epoch_start", run)
            if self._hooks.stopped:
                return
        batch = feed.take()
        placed = run.trainer.place(batch) if self._off_host else batch
        run.state, metrics = run.trainer.step(run.state, placed)
        run.step += 1
        if self._off_host:
            jax.copy_to_host_async(metrics)
        # After the last step, a peek would cost an iterator a batch that its owner may want.
        ends_epoch = feed.end_epoch(peek=not (feed.one_shot and run.step == plan.steps))
        ends_row = ends_epoch or run.step % plan.log_every == 0
        vote = self._interrupts.vote()
        self._pending.append(_Pending(run.step, run.epoch, batch, metrics, vote, ends_row))
        if (ends_row and self._hooks.hears_logs) or (ends_epoch and self._hooks.memories):
            self._read(leaving=0)  # Callbacks see a history that is up to date.
        elif len(self._pending) >= _AHEAD + self._burst:
            self._read_burst()

        if run.evaluates and (run.step % plan.eval_every == 0 if plan.eval_every else ends_epoch):
            self._evaluate()
        if ends_epoch:
            self._hooks.call("on_epoch_end", run)
        if self._store is not None:
            self._save_if_due(self._store, ends_epoch)

    def _read_burst(self) -> None:
        """Read several quick steps in one go: waking for each would take time from a CPU's."""
        self._pending[-_AHEAD - 1].metrics["loss"].block_until_ready()
        self._read(leaving=_AHEAD)
        if jax.process_count() == 1:  # Several must read each vote at the same step.
            before, self._burst_time = self._burst_time, time.perf_counter()
            fitting = self._burst * _BURST_SECONDS / max(self._burst_time - before, 1e-9)
            self._burst = max(1, min(int(fitting), _LONGEST_BURST))

    def _read(self, leaving: int) -> None:
        """Take in the metrics of all but the last `leaving` steps."""
        while len(self._pending) > leaving:
            done = self._pending.popleft()
            metrics = on_host(done.metrics)
            self._window.add(metrics)
            self._examples += _examples_in(done.batch)
            self._progress.advance()
            if done.vote is not None:
                self._voted = self._voted or int(done.vote)
            self._streak = self._streak + 1 if metrics["skipped"] else 0
            if done.ends_row:
                self._log(done.step, done.epoch)
            if self._plan.max_nonfinite is not None and self._streak >= self._plan.max_nonfinite:
                raise self._diverged(done, float(metrics["loss"]))

    def _log(self, step: int, epoch: int) -> None:
        row = {"step": step, "epoch": epoch, **self._window.row()}
        now, self._window = time.perf_counter(), Window()
        if not self._speed or now - self._clock > 5 * _BURST_SECONDS:  # Rows come in bursts too.
            self._speed = self._examples / (now - self._clock)
            self._clock, self._examples = now, 0
        self._progress.trained(row, self._speed)
        self._record("train", row, examples_per_second=self._speed)
        if self._hooks.hears_logs:
            self._hooks.call("on_log", self._run, row)

    def _evaluate(self) -> None:
        run = self._run
        assert self._plan.eval_data is not None
        self._read(leaving=0)
        start = time.perf_counter()
        metrics = on_host(run.trainer.evaluate(run.state, self._plan.eval_data))
        self._clock += time.perf_counter() - start
        row = {"step": run.step, "epoch": run.epoch, "loss": None}
        row |= {name: x.tolist() for name, x in metrics.items()}
        self._progress.evaluated(row)
        self._record("eval", row)
        self._hooks.call("on_eval", run, row)

    def _record(self, table: str, row: Row, **only_logged: float) -> None:
        append(self._run.history[table], row)
        if self._logs is not None:
            self._logs.write(table, row | only_logged)

    def _finish(self) -> None:
        """Log and evaluate a last step that no schedule did.

        This follows the last checkpoint, so that a run which is made longer later ends like one
        that was that long from the start.
        """
        run = self._run
        if self._window.steps:
            self._log(run.step, run.epoch)
        if run.evaluates and run.history["eval"]["step"][-1:] != [run.step]:
            self._evaluate()
        self._hooks.call("on_end", run)

    def _diverged(self, last: _Pending, loss: float) -> FloatingPointError:
        run = self._run
        # With the count of that step, the loss function gets the keys that it got then.
        state = run.state._replace(batches_seen=run.state.batches_seen - (run.step - last.step + 1))
        return FloatingPointError(
            f"fit: the last {self._streak} steps, up to step {last.step}, were all non-finite "
            f"(max_nonfinite={self._plan.max_nonfinite}). "
            + diagnose(run.trainer, state, last.batch, loss)
        )


def _examples_in(batch: PyTree) -> int:
    """The size of a batch over all processes, if their parts are as large as ours."""
    leaf = jax.tree.leaves(batch)[0]
    return len(leaf) * (jax.process_count() if getattr(leaf, "is_fully_addressable", True) else 1)
