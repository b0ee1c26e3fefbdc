"""An error in a callback or a batch loses no step."""

import concurrent.futures
import contextlib
import shutil
import signal
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.loop import history_files, interrupts, recorder
from tests import places
from tests.fit_support import TRAINER, WHOLE, On, bits, calls_of, fit
from tests.sampling import rotating

DATA = WHOLE * 2


class Counting(js.callbacks.Callback):
    """Changes the state and its memory at each event, and so shows one that is lost or repeated."""

    def init(self, state):
        return {"events": 0}

    def count(self, run, *_):
        run.memory["events"] += 1
        run.state = js.set_hyperparams(run.state, learning_rate=0.1 / run.memory["events"])

    on_epoch_start = on_log = on_eval = on_epoch_end = count


def outcome(data=DATA, *more, **arguments):
    options = {"epochs": 2, "eval_data": WHOLE, "log_every": 2, "callbacks": [Counting(), *more]}
    state, history = fit(data, **options, **arguments)
    return bits(state), history


@pytest.fixture(params=[1, 4])
def saving(request, tmp_path):
    return {"checkpoint_dir": tmp_path, "checkpoint_every": 99, "steps_per_call": request.param}


@pytest.mark.halved
@pytest.mark.parametrize("event", ["epoch_start", "log", "eval", "epoch_end"])
def test_a_callback_that_raises(event, saving):
    def fail(run, *_):
        if run.step == 10:
            raise KeyError("broken")

    with pytest.raises(KeyError, match="broken"):
        outcome(DATA, On(**{event: fail}), **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [10]
    assert outcome(**saving) == outcome()


@pytest.mark.halved
@pytest.mark.parametrize(
    "bad",
    [
        jax.tree.map(lambda x: x[:0], WHOLE[0]),
        WHOLE[0] | {"x": np.ones((4, 3), np.float32)},
        WHOLE[0] | {"x": "text"},
        {"x": WHOLE[0]["x"]},
    ],
    ids=["empty", "misshapen", "text", "incomplete"],
)
def test_a_batch_that_cannot_be_used(bad, saving):
    with pytest.raises((ValueError, TypeError, KeyError)):
        outcome([*DATA[:7], bad, *DATA[8:]], **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [7]
    assert outcome(**saving) == outcome()


def test_if_the_save_fails_too_the_first_error_is_the_one_raised(tmp_path):
    def ruin(run, _):
        for lease in tmp_path.glob(".lease-*"):
            lease.unlink()
        raise KeyError("broken")

    with pytest.raises(KeyError, match=r"(?s)broken.*could not save step 2 first.*lost its lease"):
        outcome(DATA, On(log=ruin), checkpoint_dir=tmp_path)


def test_an_iterator_whose_position_cannot_be_read(saving):
    class Data:
        read = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.read += 1
            return WHOLE[0]

        def get_state(self):
            return 1 / (8 - self.read)

        def set_state(self, state): ...

    with pytest.raises(ZeroDivisionError):
        fit(Data(), steps=20, **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [7]


def test_a_callback_that_raises_keyboard_interrupt(saving):
    def interrupt(run):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(DATA, callbacks=[On(epoch_end=interrupt)], **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [len(DATA)]


@pytest.mark.parametrize("name", ["SIGUSR1", *rotating(["SIGUSR2", "SIGHUP", "SIGXCPU"], 1)])
def test_a_schedulers_warning_saves_and_exits(name, tmp_path):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)  # `nohup` ignores one.

    def warn(run, _):
        assert signal.getsignal(number) != signal.SIG_DFL  # Or it would kill the tests.
        signal.raise_signal(number)

    with pytest.raises(SystemExit, match=str(128 + number)):
        fit(DATA, callbacks=[On(log=warn)], log_every=3, checkpoint_dir=tmp_path)
    assert js.checkpoint.steps(tmp_path) == [3]
    assert signal.signal(number, before) == signal.SIG_DFL


def test_a_signal_that_the_program_handles_is_left_to_it(tmp_path):
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    warn = On(log=lambda *_: signal.raise_signal(signal.SIGUSR1))
    state, _ = fit(DATA, callbacks=[warn], log_every=5, checkpoint_dir=tmp_path)
    signal.signal(signal.SIGUSR1, before)
    assert (heard, state.batches_seen) == ([True, True], 10)


def test_a_hangup_that_nohup_ignores_stays_ignored(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    hang_up = On(log=lambda *_: signal.raise_signal(signal.SIGHUP))
    state, _ = fit(DATA, steps=2, callbacks=[hang_up], log_every=1, checkpoint_dir=tmp_path)
    assert (signal.signal(signal.SIGHUP, before), state.batches_seen) == (signal.SIG_IGN, 2)


def test_a_run_in_a_thread_saves_without_handling_signals(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(fit, DATA, steps=1, checkpoint_dir=tmp_path).result()
    assert js.checkpoint.steps(tmp_path) == [1]


@pytest.mark.parametrize("event", rotating(["log", "eval"], 1))
def test_after_sigterm_a_long_callback_is_cut_short_and_redone(event, tmp_path, monkeypatch):
    monkeypatch.setattr(interrupts, "_GRACE_SECONDS", 0.05)

    def upload(run, _):
        if run.step == 10:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(30)
            pytest.fail("it was not cut short")

    with pytest.raises(SystemExit, match="143"):
        outcome(DATA, On(**{event: upload}), checkpoint_dir=tmp_path)
    assert js.checkpoint.steps(tmp_path) == [10]
    assert outcome(checkpoint_dir=tmp_path) == outcome()


def test_slow_calls_are_shortened_and_not_queued_up(tmp_path, monkeypatch):
    clock, as_table, queued = SimpleNamespace(seconds=0.0), recorder.as_table, []
    monkeypatch.setattr(recorder, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    lengths = calls_of(TRAINER, monkeypatch)

    def a_second_for_each_step(metrics, count, is_stacked):
        clock.seconds += count
        queued.append(len(lengths) - len(queued))
        return as_table(metrics, count, is_stacked)

    monkeypatch.setattr(recorder, "as_table", a_second_for_each_step)
    fit(DATA * 2, checkpoint_dir=tmp_path, steps_per_call=4)
    assert (lengths, max(queued)) == ([4, 4, *[2] * 6], 2)


def test_a_metric_that_changes_shape(saving):
    trainer = js.Trainer(lambda w, x: js.Loss(w * x.sum(), metrics={"x": x[0]}), js.sgd(0.1))
    data = [np.ones((2, 2 if i == 5 else 3), np.float32) for i in range(8)]
    with pytest.raises(ValueError, match="the metric 'x' had shape"):
        js.fit(trainer, trainer.init(0.0), data, progress=False, **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [8]


@pytest.mark.slow
def test_logs_that_fail(saving, monkeypatch):
    monkeypatch.setenv("JAXOPT_SUITE_RETRIES", "0")
    with contextlib.closing(places.S3()) as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        outage = On(start=lambda run: setattr(s3, "failure", lambda *_: 503))
        with pytest.raises(OSError, match="cannot write logs in s3://bucket/logs"):
            fit(DATA, log_dir="s3://bucket/logs", callbacks=[outage], **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [len(DATA)]


def test_a_damaged_file_of_the_history_costs_only_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(history_files, "_ROWS", 4)
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "log_every": 1}
    fit(DATA, steps=6, **saving)
    (segment,) = tmp_path.glob("shared/*.json")
    segment.write_text("{}")
    with pytest.warns(js.checkpoint.CheckpointWarning, match="lost its older rows"):
        state, history = fit(DATA, steps=8, **saving)
    assert history["train"]["step"] == [5, 6, 7, 8]
    assert bits(state) == bits(fit(DATA, steps=8)[0])


@pytest.mark.parametrize("by_a_callback", [False, True])
def test_a_callback_does_not_replace_what_its_run_never_saved(by_a_callback, tmp_path):
    snapshot = On(epoch_end=lambda run: js.checkpoint.save(tmp_path / "snapshots", run.state))
    if by_a_callback:
        fit(DATA, epochs=2, callbacks=[snapshot], checkpoint_dir=tmp_path / "another run")
    else:
        js.checkpoint.save(tmp_path / "snapshots", {"n": 1}, step=2 * len(DATA))
        fit(DATA, steps=1, checkpoint_dir=tmp_path)
    with pytest.raises(js.checkpoint.CheckpointError, match="holds the later step"):
        fit(DATA, callbacks=[snapshot], checkpoint_dir=tmp_path)
    assert js.checkpoint.steps(tmp_path / "snapshots")[-1] == 2 * len(DATA)


def test_a_loader_may_read_the_state():
    runs, seen = [], []

    def data():
        for batch in WHOLE:
            seen.append(bits(runs[0].state))
            yield batch

    fit(data(), callbacks=[On(start=runs.append)])
    assert seen[:3] == [bits(fit(WHOLE, steps=n)[0]) for n in range(3)]


def test_the_best_step_has_the_weights_that_were_evaluated(saving):
    def spoil(run):
        run.state = run.state._replace(
            params=jax.tree.map(lambda x: x + run.epoch, run.state.params)
        )

    options = {
        "eval_data": WHOLE,
        "callbacks": [On(epoch_end=spoil)],
        "keep_best": "loss",
        "keep": 1,
    }
    folder = saving["checkpoint_dir"]
    state, history = fit(DATA, epochs=3, **options, **saving)
    assert np.argmin(history["eval"]["loss"]) == 0
    assert bits(js.checkpoint.restore(folder, state, step="best")) == bits(fit(DATA)[0])
    shutil.rmtree(folder / f"step_{3 * len(DATA):08d}")  # As after a crash between the two saves.
    resumed, again = fit(DATA, epochs=3, **options, **saving)
    assert (bits(resumed), again) == (bits(state), history)


def test_a_profile_that_cannot_be_written_or_is_never_reached(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        fit(DATA, steps=1, callbacks=[js.callbacks.Profile(tmp_path / "file/profile")])
    with pytest.warns(UserWarning, match="ended at step 2, so Profile.* has written nothing"):
        fit(DATA, steps=2, callbacks=[js.callbacks.Profile(tmp_path)])
