"""Stopping a run in every gentle way, and taking it up again."""

import os
import shutil
import signal

import grain
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxopt_suite as js
from tests.fit_support import (
    DATA,
    POISON,
    TRAINER,
    WHOLE,
    CrashError,
    On,
    bits,
    by_hand,
    crash_at,
    fit,
    fresh,
    logged,
    loss_fn,
    uninterrupted,
)
from tests.support import compilations

CheckpointWarning = js.checkpoint.CheckpointWarning


def resumable(folder, steps=14, **arguments):
    state, history = fit(
        steps=steps,
        eval_data=WHOLE,
        log_every=4,
        checkpoint_dir=folder / "saved",
        log_dir=folder / "logs",
        **arguments,
    )
    return bits(state), history


def assert_logs_are(folder, history):
    accumulator = EventAccumulator(str(folder / "logs")).Reload()
    for table in ("train", "eval"):
        rows = list(zip(history[table]["step"], np.float32(history[table]["loss"]), strict=True))
        assert logged(folder / "logs")[f"{table}/loss"] == rows
        assert [(e.step, e.value) for e in accumulator.Scalars(f"{table}/loss")] == rows


def test_after_crashes_the_state_the_history_and_the_logs_are_those_of_one_run(tmp_path):
    for step in (4, 8):  # Before any checkpoint, and after one in mid-window and mid-epoch.
        with pytest.raises(CrashError):
            resumable(tmp_path, checkpoint_every=5, callbacks=[crash_at(step)])
    assert js.checkpoint.steps(tmp_path / "saved") == [5]
    expected = uninterrupted(14)
    assert resumable(tmp_path, checkpoint_every=5) == expected
    assert_logs_are(tmp_path, expected[1])
    with compilations() as events:
        assert resumable(tmp_path, checkpoint_every=5) == expected
    assert not events
    assert_logs_are(tmp_path, expected[1])
    assert js.checkpoint.steps(tmp_path / "saved") == [5, 10, 14]
    assert bits(js.checkpoint.restore(tmp_path / "saved", fresh())) == expected[0]


def test_a_run_that_is_made_longer_is_the_longer_run(tmp_path):
    for steps in (3, 6):
        resumable(tmp_path, steps)
    assert resumable(tmp_path, keep=None) == uninterrupted(14)
    assert_logs_are(tmp_path, uninterrupted(14)[1])
    assert js.checkpoint.steps(tmp_path / "saved") == [3, 6, 12, 14]


def test_another_runs_logs_are_left_alone(tmp_path):
    for name in "ab":
        fit(steps=1, checkpoint_dir=tmp_path / name, log_dir=tmp_path / "logs")
    assert len(logged(tmp_path / "logs")["train/loss"]) == 2


@pytest.mark.halved
@pytest.mark.parametrize("make", [lambda: DATA, lambda: WHOLE, lambda: iter(WHOLE * 3)])
def test_a_checkpoint_from_save_is_taken_up_too(make, tmp_path):
    js.checkpoint.save(tmp_path / "saved", fit(make(), steps=7)[0])
    assert resumable(tmp_path, data=make())[0] == bits(fit(make(), steps=14)[0])


@pytest.mark.halved
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda: WHOLE, {}),
        (lambda: WHOLE, {"steps_per_epoch": 3}),
        (lambda: (batch for batch in WHOLE * 3), {}),
    ],
)
def test_other_data_is_skipped_forward(make, arguments, tmp_path):
    fit(make(), steps=7, checkpoint_dir=tmp_path, **arguments)
    state, history = fit(make(), steps=9, checkpoint_dir=tmp_path, **arguments)
    assert bits(state) == bits(by_hand((WHOLE * 2)[:9])[0])
    assert history == fit(make(), steps=9, **arguments)[1]


@pytest.mark.halved
@pytest.mark.parametrize("kind", ["dataset", "iterator", "loader"])
def test_grain_resumes_from_its_position_without_reading_again(kind, tmp_path):
    reads = []

    class Source:
        def __len__(self):
            return 5

        def __getitem__(self, i):
            reads.append(i)
            return WHOLE[i]

        def __repr__(self):
            return "Source()"

    def make():
        serial = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        if kind == "loader":
            sampler = grain.samplers.IndexSampler(5, shuffle=True, seed=3)
            return grain.DataLoader(data_source=Source(), sampler=sampler, read_options=serial)
        dataset = grain.MapDataset.source(Source()).shuffle(3).repeat().to_iter_dataset(serial)
        return dataset if kind == "dataset" else iter(dataset)

    fit(make(), steps=9, checkpoint_dir=tmp_path)
    reads.clear()
    state, _ = fit(make(), steps=12, checkpoint_dir=tmp_path)
    assert 4 <= len(reads) <= 5  # With the checkpoint's last batch, and perhaps one ahead.
    assert bits(state) == bits(fit(make(), steps=12)[0])


def test_the_stock_callbacks_resume(tmp_path):
    def run(patience=4, **arguments):
        callbacks = [
            js.callbacks.ReduceOnPlateau(patience=2, factor=0.5, min_delta=99),
            js.callbacks.EarlyStopping(patience=patience, min_delta=99, restore_best=True),
        ]
        state, history = fit(WHOLE, eval_data=WHOLE, callbacks=callbacks, **arguments)
        return bits(state), history

    expected = run(epochs=9)
    assert expected[1]["train"]["learning_rate"] == pytest.approx([0.05] * 3 + [0.025] * 2)
    run(steps=17, checkpoint_dir=tmp_path, checkpoint_every=99)
    for _ in range(2):
        assert run(epochs=9, checkpoint_dir=tmp_path, checkpoint_every=99) == expected
    assert bits(js.checkpoint.restore_params(tmp_path)) == expected[0].params
    assert run(patience=5, epochs=9, checkpoint_dir=tmp_path)[1]["eval"]["step"][-1] == 30
    with pytest.warns(CheckpointWarning, match="memory of the callback EarlyStopping.* is dropped"):
        fit(WHOLE, epochs=6, checkpoint_dir=tmp_path)


@pytest.mark.parametrize(("resumable", "steps"), [(False, 5), (True, 10)])
def test_a_stop_is_remembered_unless_it_is_resumable(resumable, steps, tmp_path):
    stop = On(epoch_end=lambda run: run.stop(resumable=resumable))
    for _ in range(2):
        state, _ = fit(WHOLE, epochs=3, checkpoint_dir=tmp_path, callbacks=[stop])
    assert state.batches_seen == steps
    assert fit(WHOLE, epochs=3, checkpoint_dir=tmp_path)[0].batches_seen == 15


def test_a_stop_at_the_start_of_an_epoch_is_remembered(tmp_path):
    once = iter([False, True, False, False])
    stop = On(epoch_start=lambda run: next(once) and run.stop())
    for _ in range(2):
        assert fit(WHOLE, epochs=3, checkpoint_dir=tmp_path, callbacks=[stop])[0].batches_seen == 5


def test_a_callback_that_starts_the_state_afresh_does_not_move_the_run(tmp_path):
    def run(steps, **arguments):
        restart = On(epoch_end=lambda run: setattr(run, "state", fresh()))
        state, history = fit(WHOLE, steps=steps, callbacks=[restart], **arguments)
        assert state.batches_seen == steps
        return bits(state), history

    run(7, checkpoint_dir=tmp_path)
    assert run(9, checkpoint_dir=tmp_path) == run(9)


def test_a_memory_of_another_form_starts_anew(tmp_path):
    def run(epochs, restore_best):
        stopper = js.callbacks.EarlyStopping(restore_best=restore_best, min_delta=99)
        return fit(
            WHOLE, epochs=epochs, eval_data=WHOLE, checkpoint_dir=tmp_path, callbacks=[stopper]
        )

    run(2, restore_best=False)
    with pytest.warns(CheckpointWarning, match=r"EarlyStopping\(min loss\) has another form"):
        state, _ = run(4, restore_best=True)
    assert bits(state.params) == bits(by_hand(WHOLE * 3)[0].params)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_then_exits(number, error, tmp_path):
    def send(run, _):
        if run.step == 8:
            os.kill(os.getpid(), number)

    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, default)  # A test that runs in the background ignores Ctrl-C.
    try:
        with pytest.raises(error) as raised:
            resumable(tmp_path, checkpoint_every=99, callbacks=[On(log=send)])
    finally:
        assert signal.signal(number, before) == default
    assert getattr(raised.value, "code", 143) == 143
    assert js.checkpoint.steps(tmp_path / "saved") == [8]
    assert resumable(tmp_path, checkpoint_every=99) == uninterrupted(14)


def test_nonfinite_steps_do_not_push_out_the_last_good_checkpoint(tmp_path):
    data = [WHOLE[0], POISON, WHOLE[1], *[POISON] * 20]
    with pytest.raises(FloatingPointError, match="last 8 steps"):
        fit(data, checkpoint_dir=tmp_path, checkpoint_every=2, keep=1, max_nonfinite=8)
    assert js.checkpoint.steps(tmp_path) == [3]


def test_weights_that_overflowed_are_not_saved_but_a_mask_is(tmp_path):
    trainer = js.Trainer(lambda p, x: p["w"] * x.sum(), js.sgd(1e30))
    state = trainer.init({"mask": -jnp.inf, "w": 0.0})
    data = [np.float32([1e-5]), np.float32([1e10])]
    with pytest.raises(FloatingPointError, match=r"by step 2 the weights.*first at 'w'"):
        js.fit(trainer, state, data, checkpoint_dir=tmp_path, checkpoint_every=1, progress=False)
    assert js.checkpoint.steps(tmp_path) == [1]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    resumable(tmp_path)
    os.truncate(tmp_path / "saved/step_00000014/arrays-0-0.bin", 9)
    with pytest.warns(CheckpointWarning, match="00014 is damaged.*resumes from step_00000012"):
        assert resumable(tmp_path) == uninterrupted(14)
    assert_logs_are(tmp_path, uninterrupted(14)[1])
    assert js.checkpoint.steps(tmp_path / "saved") == [6, 12, 14]
    assert (tmp_path / "saved/step_00000014.damaged").exists()
    assert (tmp_path / "saved/step_00000014/arrays-0-0.bin").stat().st_size == 9

    for path in tmp_path.glob("saved/*/manifest.json"):
        path.unlink()
    for _ in range(2):
        with pytest.raises(js.checkpoint.DamagedCheckpointError, match="will not start again"):
            resumable(tmp_path)


def test_a_checkpoint_of_another_model_is_an_error(tmp_path):
    js.checkpoint.save(tmp_path, TRAINER.init({"v": 1.0}))
    with pytest.raises(js.checkpoint.CheckpointError, match="no leaf 'params/b'"):
        fit(checkpoint_dir=tmp_path)


def test_fit_reports_a_changed_option(tmp_path):
    fit(steps=1, checkpoint_dir=tmp_path)
    changed = js.Trainer(loss_fn, js.accumulate(js.adam(0.05, nesterov=True), 2))
    with pytest.warns(CheckpointWarning, match="nesterov was False and is now True"):
        fit(trainer=changed, steps=1, checkpoint_dir=tmp_path)


def test_by_default_every_thousandth_step_is_saved(tmp_path):
    state = fresh()
    state = state._replace(batches_seen=state.batches_seen + 998)
    js.fit(TRAINER, state, DATA, steps=1002, checkpoint_dir=tmp_path, progress=False)
    assert js.checkpoint.steps(tmp_path) == [1000, 1002]


def test_an_earlier_step_goes_on_in_a_new_directory(tmp_path):
    fit(WHOLE, steps=2, checkpoint_every=1, checkpoint_dir=tmp_path / "old")
    shutil.copytree(tmp_path / "old/step_00000001", tmp_path / "new/step_00000001")
    starts = []
    look = On(start=lambda run: starts.append(run.step))
    state, _ = fit(WHOLE, steps=3, checkpoint_dir=tmp_path / "new", callbacks=[look])
    assert (starts, bits(state)) == ([1], bits(by_hand(WHOLE[:3])[0]))
