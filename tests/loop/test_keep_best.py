"""Keeping the best evaluated step."""

import json
import math
from pathlib import Path

import pytest

import jaxopt_suite as js
from jaxopt_suite import checkpoint
from jaxopt_suite.checkpoint.stores import checksums, open_store
from tests.fit_support import (
    WHOLE,
    CrashError,
    On,
    bits,
    by_hand,
    crash_at,
    fit,
    fresh,
    uninterrupted,
)

SCORES = {2: 1.0, 4: math.nan, 6: 5.0, 8: 5.0, 10: 2.0, 12: 3.0, 13: 9.0, 14: 4.0}


def run(folder, steps, *more, **arguments):
    scoring = On(eval=lambda run, row: row.update(score=SCORES[run.step]))
    usual = {"eval_every": 2, "checkpoint_every": 5, "keep": 1, "keep_best": ("score", "max")}
    options = {"checkpoint_dir": folder, "callbacks": [scoring, *more], "log_every": 1}
    return fit(WHOLE, steps=steps, eval_data=WHOLE, **usual | options | arguments)


def best(folder):
    return checkpoint.metadata(folder, step="best")["step"]


@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_the_first_best_step_is_saved_and_outlives_pruning(tmp_path, steps_per_call):
    run(tmp_path, 14, steps_per_call=steps_per_call)
    assert checkpoint.steps(tmp_path) == [6, 14]
    expected, _ = by_hand([*WHOLE, WHOLE[0]])
    assert bits(checkpoint.restore(tmp_path, fresh(), step="best")) == bits(expected)
    assert bits(checkpoint.restore_params(tmp_path, step="best")) == bits(expected.params)


@pytest.mark.halved
@pytest.mark.parametrize("crash", [3, 6, 7, 11])
def test_it_survives_a_restart(tmp_path, crash):
    with pytest.raises(CrashError):
        run(tmp_path, 14, crash_at(crash))
    run(tmp_path, 14)
    assert (best(tmp_path), checkpoint.steps(tmp_path)) == (6, [6, 14])


def test_the_last_step_can_be_the_best_and_stays_so_when_the_run_goes_on(tmp_path):
    run(tmp_path, 13)
    assert (best(tmp_path), checkpoint.steps(tmp_path)) == (13, [13])
    run(tmp_path, 14, keep_best=None)
    checkpoint.save(tmp_path, fresh(), step=15, keep=1)
    assert (best(tmp_path), checkpoint.steps(tmp_path)) == (13, [13, 14, 15])


@pytest.mark.halved
@pytest.mark.parametrize(("steps", "expected"), [(8, 6), (13, 13)])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_the_best_step_outlives_its_marker(damage, steps, expected, tmp_path):
    run(tmp_path, steps)
    (marker,) = tmp_path.glob("*.best")
    damage(marker)
    run(tmp_path, 14)
    assert (best(tmp_path), checkpoint.steps(tmp_path)) == (expected, [expected, 14])


@pytest.mark.halved
@pytest.mark.parametrize("is_emptied", [False, True])
def test_an_old_checkpoint_is_the_best_by_its_marker_alone(is_emptied, tmp_path):
    run(tmp_path, 8)
    (marker,) = tmp_path.glob("*.best")
    folder = open_store(marker.with_suffix(""))
    manifest = json.loads(folder.read("manifest.json"))
    del manifest["best"]
    checksums.write(folder, checksums.listed(folder), json.dumps(manifest).encode())
    marker.write_bytes(b"" if is_emptied else marker.read_bytes())
    run(tmp_path, 14)
    assert (best(tmp_path), checkpoint.steps(tmp_path)) == (6, [6, 14])


def test_a_loss_is_minimised_and_the_run_is_unchanged(tmp_path):
    state, history = fit(
        steps=14, eval_data=WHOLE, log_every=4, checkpoint_dir=tmp_path, keep_best="loss"
    )
    assert (bits(state), history) == uninterrupted(14)
    assert best(tmp_path) == min(zip(*map(history["eval"].get, ("loss", "step")), strict=True))[1]


def test_another_metric_starts_anew_and_spares_the_old_best(tmp_path):
    run(tmp_path, 8)
    with pytest.warns(checkpoint.CheckpointWarning, match="keep_best was.*starts anew"):
        run(tmp_path, 14, keep_best=("score", "min"))
    assert (best(tmp_path), checkpoint.steps(tmp_path)) == (10, [6, 10, 14])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep_best": "error"}, r"which way 'error' improves, as in \('error', 'max'\)"),
        ({"keep_best": ("loss", "up")}, "mode must be one of"),
        ({"keep_best": True}, "must be a metric"),
        ({"keep_best": "val_loss"}, "no scalar metric 'val_loss'"),
        ({"eval_data": None}, "needs eval_data and checkpoint_dir"),
        ({"checkpoint_dir": None}, "needs eval_data and checkpoint_dir"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**{"eval_data": WHOLE, "checkpoint_dir": tmp_path, "keep_best": "loss"} | arguments)
    assert checkpoint.steps(tmp_path) == []


def test_without_it_there_is_no_best_step(tmp_path):
    js.checkpoint.save(tmp_path, fresh())
    with pytest.raises(FileNotFoundError, match="no best step; fit marks one if given keep_best"):
        best(tmp_path)
    with pytest.raises(ValueError, match="a whole number or 'best'"):
        checkpoint.restore(tmp_path, fresh(), step="last")


@pytest.mark.halved
@pytest.mark.parametrize("name", ["run/best", "beside"])
def test_a_callbacks_own_checkpoints_go_back_with_the_run(tmp_path, name):
    saving = On(eval=lambda run, _: checkpoint.save(tmp_path / name, run.state, keep=1))
    options = {"keep_best": None, "checkpoint_every": 99}
    with pytest.raises(CrashError):
        run(tmp_path / "run", 14, saving, crash_at(9), **options)
    assert checkpoint.steps(tmp_path / name) == [8]
    state, _ = run(tmp_path / "run", 14, saving, **options)
    assert checkpoint.steps(tmp_path / name) == [14]
    assert bits(checkpoint.restore(tmp_path / name, fresh())) == bits(state)


def test_a_callback_never_replaces_another_runs_later_step(tmp_path):
    saving = On(eval=lambda run, _: checkpoint.save(tmp_path / "best", run.state))
    run(tmp_path / "first", 4, saving)
    with pytest.raises(checkpoint.CheckpointError, match="holds the later step 4"):
        run(tmp_path / "second", 4, saving)
