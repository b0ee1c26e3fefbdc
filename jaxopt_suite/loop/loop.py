"""The loop behind `fit`: what happens after each step, and in which order.

Everything that can change the state happens at steps that the arguments alone decide, and a
checkpoint comes after its step's logging, evaluation and callbacks. So neither saving nor stopping
alters a run. If reading data fails during those tasks, the checkpoint lists the ones still due.
"""

import collections
import contextlib
import itertools
import time
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from jaxopt_suite.checkpoint import together
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.callbacks import Run
from jaxopt_suite.loop.data_stream import DataStream
from jaxopt_suite.loop.history import History, Row, Window, append, as_row, has_trained, on_host
from jaxopt_suite.loop.hooks import Hooks
from jaxopt_suite.loop.interrupts import Interrupts, ReadError, signal_of
from jaxopt_suite.loop.logs import Logs, Mark
from jaxopt_suite.loop.nonfinite import diagnose, nonfinite_names
from jaxopt_suite.loop.options import FitOptions
from jaxopt_suite.loop.progress import Progress
from jaxopt_suite.loop.run_checkpoints import RunCheckpoints
from jaxopt_suite.parallel.batches import examples_in
from jaxopt_suite.parallel.meshes import is_local
from jaxopt_suite.step.mesh_batches import Part
from jaxopt_suite.step.state import TrainState
from jaxopt_suite.step.trainer import Metrics, Trainer
from jaxopt_suite.wrappers.skip_spikes import SkipSpikes

_AHEAD = 3
"""How many steps, with their batches, stay queued on the device behind the one being read."""

_BURST_SECONDS = 0.2
_LONGEST_BURST = 16

_Task = Literal["log", "eval", "epoch_end"]
"""The tasks that may follow a step. `"log"` also finds out whether the step ended an epoch."""


class _Pending(NamedTuple):
    """A step that was sent to the device, and whose metrics are still to be read."""

    step: int
    epoch: int
    batch: PyTree
    metrics: Metrics
    vote: jax.Array | None
    ends_row: bool = False


class Loop:
    """One call of `fit`."""

    def __init__(
        self,
        trainer: Trainer,
        state: TrainState,
        stream: DataStream,
        hooks: Hooks,
        interrupts: Interrupts,
        options: FitOptions,
    ) -> None:
        history: History = {
            name: {"step": [], "epoch": [], "loss": []} for name in ("train", "eval")
        }
        evaluates = options.eval_data is not None
        if isinstance(options.eval_data, Mapping):
            del history["eval"]["loss"]
        self._run = Run(
            trainer,
            state,
            int(state.batches_seen),
            0,
            history,
            evaluates,
            {},
            options.eval_averaged,
        )
        self._stream, self._options = stream, options
        self._hooks, self._interrupts = hooks, interrupts
        self._pending: collections.deque[_Pending] = collections.deque()
        self._burst, self._burst_time = 1, time.perf_counter()
        self._on_accelerator = jax.default_backend() != "cpu"  # A CPU has no transfer to hide.
        self._announced: Part | None = None
        self._window = Window()
        self._streak = 0  # Non-finite steps in a row.
        self._skips_spikes = stage_of("fit", trainer.optimizer).contains(SkipSpikes)
        self._agreed_signal = 0  # A signal that some process has received.
        self._save_due = False
        self._due: list[_Task] = []
        self._checkpoints: RunCheckpoints | None = None
        if (directory := options.checkpoint_dir) is not None:
            self._checkpoints = RunCheckpoints(directory, trainer.optimizer, options.keep)
        self._logs: Logs | None = None
        self._mark: Mark | None = None

    def run(self) -> tuple[TrainState, History]:
        run = self._run
        with contextlib.ExitStack() as stack:
            self._start(stack)
            with self._interrupts:
                failure = self._train()
            if number := self._interrupts.signal(signal_of(self._interrupts.vote())):
                self._progress.say(f"interrupted at step {run.step}; the same call resumes there")
                self._interrupts.deliver(number)
            if failure is not None:
                raise failure
            self._finish()
        return run.state, run.history

    def _start(self, stack: contextlib.ExitStack) -> None:
        run, options, leader = self._run, self._options, jax.process_index() == 0
        name = uuid.uuid4().hex[:12]
        if self._checkpoints is not None:
            name = stack.enter_context(self._checkpoints.claimed())
        resumed = self._resume()
        self._saved_step, self._saved_milestone = run.step, self._milestone()
        if self._checkpoints is not None:
            self._nonfinite_at_start = nonfinite_names(run.state.params)  # A mask may hold infs.
        if (eval_data := options.eval_data) is not None:
            known = () if isinstance(eval_data, Mapping) else ("loss",)
            self._hooks.check_monitors(known, lambda: self._measure(_first_batches(eval_data)))
        if run.step and not resumed and self._is_over():
            warnings.warn(
                f"fit: nothing to do, since steps and epochs are totals and this state has seen "
                f"{run.step} batches. Raise them, or start the count again with "
                "state._replace(batches_seen=0 * state.batches_seen).",
                stacklevel=4,
            )
        if (log_dir := options.log_dir) is not None:
            together.on_first(lambda: self._open_logs(log_dir, name, stack))
        self._progress = Progress(
            run.step,
            options.last_step(run.step, self._stream),
            options.epochs,
            shown=options.progress and leader,
        )
        stack.callback(self._progress.close)
        if resumed:
            self._progress.say(f"resumed from step {run.step} in {options.checkpoint_dir}")
        self._hooks.call("on_start", run)
        self._stream.catch_up()  # Only now, because a callback may have set the data's order.
        self._clock, self._examples, self._speed = time.perf_counter(), 0, 0.0

    def _open_logs(self, directory: Path, name: str, stack: contextlib.ExitStack) -> None:
        self._logs = Logs(directory, name, self._run.step, self._mark)
        stack.callback(self._logs.close)

    def _resume(self) -> bool:
        """Restore the newest checkpoint, if any, and advance the data to the state's step."""
        run, given_step, checkpoints = self._run, self._run.step, self._checkpoints
        saved = checkpoints.resume(run.state, self._hooks.memories) if checkpoints else None
        if saved is not None:
            run.state, run.step = saved.state, int(saved.state.batches_seen)
        if saved is not None and (loop := saved.loop) is not None:
            run.history, self._mark = loop["history"], loop["log_mark"]
            self._hooks.resume(saved.memories, loop["stopped_by"])
            if saved.loop_step == run.step:
                run.epoch, self._window = loop["epoch"], Window(**loop["window"])
                self._streak, self._due = loop["nonfinite"], loop["due"]
                position = loop["data"], saved.iterator_state, saved.fingerprints
                self._stream.seek(*position, maybe_read=given_step == run.step)
                return True
        self._stream.skip(run.step)
        run.epoch = self._stream.epoch + (self._stream.in_epoch > 0)
        return saved is not None

    def _train(self) -> BaseException | None:
        """Step until the run is over, and save. If the data failed, return its error."""
        failure = None
        try:
            self._do_what_is_due()
            while not self._is_over() and not self._interrupts.signal(self._agreed_signal):
                self._step()
            unsaved = self._milestone() != self._saved_milestone
        except ReadError as error:
            failure, unsaved = error.__cause__, self._run.step > self._saved_step
        self._read(leaving=0)
        if self._checkpoints is not None:
            if unsaved:
                self._save(self._checkpoints)
            self._checkpoints.wait()
        return failure

    def _milestone(self) -> tuple[object, ...]:
        """What a checkpoint records of the run's progress. It can change without a step."""
        return self._run.step, self._run.epoch, self._hooks.stopped_by, *self._due

    def _save_if_due(self, checkpoints: RunCheckpoints, ends_epoch: bool) -> None:
        checkpoints.poll()
        self._save_due |= self._options.saves_at(self._run.step, ends_epoch)
        if self._save_due and not self._is_over():
            self._read(leaving=0)
            if not self._streak:  # A diverging run must not push out its good checkpoints.
                self._save(checkpoints)

    def _save(self, checkpoints: RunCheckpoints) -> None:
        run = self._run
        found = nonfinite_names(run.state.params)
        if nonfinite := [name for name in found if name not in self._nonfinite_at_start]:
            raise FloatingPointError(
                f"fit: by step {run.step} the weights hold an inf or a NaN, first at "
                f"{nonfinite[0]!r}, so they are not saved. The learning rate may be too high."
            )
        loop = {
            "epoch": run.epoch,
            "data": self._stream.position(),
            "history": run.history,
            "window": self._window.saved(),
            "nonfinite": self._streak,
            "due": self._due,
            "stopped_by": self._hooks.stopped_by,
            "log_mark": self._mark if self._logs is None else self._logs.mark(),
        }
        own_data = self._stream.iterator_state, self._stream.checksums()
        checkpoints.save(run.step, run.state, self._hooks.memories, loop, *own_data)
        self._save_due, self._saved_step, self._saved_milestone = False, run.step, self._milestone()

    def _is_over(self) -> bool:
        return self._hooks.stopped or self._options.is_complete(self._run.step, self._stream)

    def _step(self) -> None:
        run, stream = self._run, self._stream
        if stream.end_epoch():  # Only a resumed run can find its epoch over before a step.
            self._close_step(ends_epoch=True)
            self._do_what_is_due()
            return
        if run.epoch <= stream.epoch:
            run.epoch = stream.epoch + 1
            self._hooks.call("on_epoch_start", run)
            if self._hooks.stopped:
                return
        batch = stream.take()
        run.state, metrics = run.trainer.step(run.state, self._placed(batch))
        run.step += 1
        if self._on_accelerator:
            jax.copy_to_host_async(metrics)
        self._pending.append(_Pending(run.step, run.epoch, batch, metrics, self._interrupts.vote()))
        self._due = ["log"]
        self._do_what_is_due()

    def _placed(self, batch: PyTree) -> Any:
        """`batch`, on its way to the devices. Several processes also start on the next one."""
        trainer = self._run.trainer
        if jax.process_count() == 1:
            return trainer.place(batch) if self._on_accelerator else batch
        is_last = self._run.step + 1 == self._options.steps
        batch = batch if self._announced is None else self._announced
        placed, self._announced = trainer._place_ahead(
            batch, lambda: None if is_last else self._stream.peek()
        )
        return placed

    def _do_what_is_due(self) -> None:
        """Run the tasks that follow a step. Those that a failed read prevents stay in `_due`."""
        run, stream = self._run, self._stream
        if not self._due:
            return
        if "log" in self._due:
            # After the last step, reading ahead would use up a batch of the caller's iterator.
            is_last = stream.one_shot and run.step == self._options.steps
            self._close_step(stream.end_epoch(peek=not is_last))
        if "eval" in self._due:
            self._evaluate()
        ends_epoch, self._due = "epoch_end" in self._due, []
        if ends_epoch:
            self._hooks.call("on_epoch_end", run)
        if self._checkpoints is not None:
            self._save_if_due(self._checkpoints, ends_epoch)

    def _close_step(self, ends_epoch: bool) -> None:
        """Log the last step if a row is due, and schedule any evaluation or epoch end."""
        run = self._run
        ends_row = ends_epoch or run.step % self._options.log_every == 0
        if ends_row and self._pending:
            self._pending[-1] = self._pending[-1]._replace(ends_row=True)
        elif ends_row and self._window.steps:
            self._log(run.step, run.epoch)
        if (ends_row and self._hooks.has_on_log) or (ends_epoch and self._hooks.memories):
            self._read(leaving=0)  # Callbacks see a history that is up to date.
        elif len(self._pending) >= _AHEAD + self._burst:
            self._read_burst()
        self._due = ["eval"] if self._options.evaluates_at(run.step, ends_epoch) else []
        if ends_epoch:
            self._due.append("epoch_end")

    def _read_burst(self) -> None:
        """Read several fast steps at once, since waking for each would slow training on a CPU."""
        self._pending[-_AHEAD - 1].metrics["loss"].block_until_ready()
        self._read(leaving=_AHEAD)
        if jax.process_count() == 1:  # Several processes must read each vote at the same step.
            before, self._burst_time = self._burst_time, time.perf_counter()
            fitting = self._burst * _BURST_SECONDS / max(self._burst_time - before, 1e-9)
            self._burst = max(1, min(int(fitting), _LONGEST_BURST))

    def _read(self, leaving: int) -> None:
        """Fetch and record the metrics of all but the last `leaving` pending steps."""
        while len(self._pending) > leaving:
            done = self._pending.popleft()
            metrics = on_host(done.metrics)
            self._window.add(metrics, self._run.trainer._combined)
            self._examples += _examples_in(done.batch)
            self._progress.advance()
            self._agreed_signal = self._agreed_signal or signal_of(done.vote)
            if has_trained(metrics):
                self._streak = 0
            elif metrics["skipped"] and not (self._skips_spikes and metrics["spike"]):
                self._streak += 1
            if done.ends_row:
                self._log(done.step, done.epoch)
            if (limit := self._options.max_nonfinite) is not None and self._streak >= limit:
                raise self._diverged(done, float(metrics["loss"]))

    def _log(self, step: int, epoch: int) -> None:
        row = {"step": step, "epoch": epoch, **self._window.row()}
        now, self._window = time.perf_counter(), Window()
        if not self._speed or now - self._clock > 5 * _BURST_SECONDS:  # Rows come in bursts too.
            self._speed = self._examples / (now - self._clock)
            self._clock, self._examples = now, 0
        self._progress.trained(row, self._speed)
        append(self._run.history["train"], row)
        combined = self._run.trainer._combined
        layers = {k: x for k, x in row.items() if isinstance(x, list) and combined.get(k) == "max"}
        each = {f"{name}/{i}": x for name, values in layers.items() for i, x in enumerate(values)}
        self._write_log("train", row | each | {"examples_per_second": self._speed})
        self._hooks.call("on_log", self._run, row)

    def _evaluate(self) -> None:
        run = self._run
        if self._options.eval_data is None or run.history["eval"]["step"][-1:] == [run.step]:
            return
        self._read(leaving=0)
        start = time.perf_counter()
        with self._interrupts.reading():
            metrics = self._measure(self._options.eval_data)
        first = {"loss": None} if "loss" in metrics else {}
        row = {"step": run.step, "epoch": run.epoch} | first | metrics
        append(run.history["eval"], row)
        try:
            self._hooks.evaluated(run, row)
        finally:
            self._progress.evaluated(row)
            self._write_log("eval", row)
        self._clock += time.perf_counter() - start

    def _measure(self, data: Any) -> Row:
        run = self._run
        options = {"averaged": True} if run.eval_averaged else {}  # A subclass may not take it.
        return as_row(run.trainer.evaluate(run.state, data, **options))

    def _write_log(self, table: str, row: Row) -> None:
        if self._logs is not None:
            self._logs.write(table, row)

    def _finish(self) -> None:
        """Log and evaluate the last step, if the regular intervals did not.

        This follows the last checkpoint, so that a run which is made longer later ends like one
        that was that long from the start.
        """
        run = self._run
        if self._window.steps:
            self._log(run.step, run.epoch)
        self._evaluate()
        self._hooks.call("on_end", run)

    def _diverged(self, last: _Pending, loss: float) -> FloatingPointError:
        run = self._run
        # With the count of that step, the loss function gets the keys that it got then.
        state = run.state._replace(batches_seen=run.state.batches_seen - (run.step - last.step + 1))
        return FloatingPointError(
            f"fit: the last {self._streak} steps, up to step {last.step}, were all non-finite "
            f"(max_nonfinite={self._options.max_nonfinite}). "
            + diagnose(run.trainer, state, last.batch, loss)
        )


def _examples_in(batch: PyTree) -> int:
    """The size of a batch over all processes, if their parts are as large as ours."""
    is_part = all(map(is_local, jax.tree.leaves(batch)))
    return examples_in(batch) * (jax.process_count() if is_part else 1)


def _first_batches(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: _first_batches(batches) for name, batches in data.items()}
    return itertools.islice(data, 1)
