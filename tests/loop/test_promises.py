"""Sentences of docs/loop.md that no other test holds to."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.loop import progress
from tests.fit_support import ARRAYS, DATA, TRAINER, WHOLE, On, bits, by_hand, fit, fresh

ONE = [np.ones(1, np.float32)]


def counting(params, x, model_state):
    return js.Loss(params["a"] + params["b"], metrics={"x": x[0]}, model_state=model_state + 1)


GROUPS = js.partition({name: (name, js.sgd(1.0)) for name in "ab"})
COUNTER = js.Trainer(counting, js.loss_scale(GROUPS, initial=2, period=1, maximum=8))


def count(data=ONE, a=0.0, model_state=0.0, **arguments):
    """A run whose two weights fall by 1 in each step, while its model state rises by 1."""
    state = COUNTER.init({"a": a, "b": 0.0}, model_state=model_state)
    return js.fit(COUNTER, state, data, **{"progress": False, **arguments})


def test_by_default_every_thousandth_step_is_saved(tmp_path):
    state = fresh()
    state = state._replace(batches_seen=state.batches_seen + 998)
    js.fit(TRAINER, state, iter(WHOLE), steps=1002, checkpoint_dir=tmp_path, progress=False)
    assert js.checkpoint.steps(tmp_path) == [1000, 1002]


@pytest.mark.parametrize(("monitor", "reads"), [("loss", 4), ("x", 5)])
def test_eval_data_is_read_once_an_evaluation_and_to_check_a_metrics_name(monitor, reads):
    seen = []

    class Counted:
        def __iter__(self):
            return (seen.append(batch) or batch for batch in ONE * 2)

    count(
        epochs=2, eval_data=Counted(), callbacks=[js.callbacks.EarlyStopping(monitor, mode="max")]
    )
    assert len(seen) == reads


def test_a_trained_state_starts_on_other_data_once_its_count_is_reset():
    state, _ = fit(WHOLE, steps=2)
    state = state._replace(batches_seen=0 * state.batches_seen)
    state, history = js.fit(TRAINER, state, WHOLE, steps=2, progress=False)
    assert (history["train"]["step"], js.step_count(state)) == ([2], 2)


def test_a_row_has_the_loss_scale_of_its_last_step():
    assert count(ONE * 2)[1]["train"]["loss_scale"] == [4]


@pytest.mark.parametrize(
    ("data", "change"),
    [
        (js.batches(ARRAYS, 4, seed=2), "'seed': 1.*'seed': 2"),
        (js.batches(ARRAYS, 4, seed=1, drop_remainder=True), "drop_remainder"),
    ],
)
def test_batches_that_have_changed_are_reported(data, change, tmp_path):
    fit(DATA, steps=2, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match=change):
        fit(data, steps=2, checkpoint_dir=tmp_path)


def test_restore_best_returns_the_best_model_state_and_follows_mode():
    stopper = js.callbacks.EarlyStopping(mode="max", patience=2, restore_best=True)
    state, _ = count(epochs=9, eval_data=ONE, callbacks=[stopper])
    assert (state.batches_seen, state.params["a"], state.model_state) == (3, -1, 1)


def test_a_plateau_lowers_only_the_group_that_is_named():
    plateau = js.callbacks.ReduceOnPlateau(mode="max", patience=1, factor=0.5, group="b")
    state, _ = count(epochs=2, eval_data=ONE, callbacks=[plateau])
    assert [js.hyperparams(state, group=g)["learning_rate"] for g in "ab"] == [1, 0.5]


def test_memory_is_saved_under_the_callbacks_name_and_attributes_are_not(tmp_path):
    class First(js.callbacks.Callback):
        name, attribute = "tally", 0

        def init(self, state):
            return {"epochs": 0}

        def on_epoch_end(self, run):
            self.attribute += 1
            run.memory["epochs"] += 1
            self.seen = run.memory["epochs"], self.attribute

    class Renamed(First): ...

    count(epochs=1, checkpoint_dir=tmp_path, callbacks=[First()])
    count(epochs=2, checkpoint_dir=tmp_path, callbacks=[renamed := Renamed()])
    assert renamed.seen == (2, 1)


def test_divergence_names_a_nan_in_the_weights_and_the_model_state():
    with pytest.raises(FloatingPointError, match=r"in the weights, at 'a'.*in the model state"):
        count(a=np.nan, model_state=np.inf, max_nonfinite=1)


def test_an_earlier_step_goes_on_in_a_new_directory(tmp_path):
    fit(WHOLE, steps=2, checkpoint_every=1, checkpoint_dir=tmp_path / "old")
    shutil.copytree(tmp_path / "old/step_00000001", tmp_path / "new/step_00000001")
    starts = []
    look = On(start=lambda run: starts.append(run.step))
    state, _ = fit(WHOLE, steps=3, checkpoint_dir=tmp_path / "new", callbacks=[look])
    assert (starts, bits(state)) == ([1], bits(by_hand(WHOLE[:3])[0]))


def test_without_a_terminal_a_line_comes_at_most_every_ten_seconds(monkeypatch, capsys):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    tick = On(log=lambda run, _: setattr(clock, "seconds", 4 * run.step))
    count(ONE * 8, log_every=1, progress=True, callbacks=[tick])
    lines = capsys.readouterr().err
    assert re.findall(r"step (\d)", lines) == ["1", "4", "7", "8"]
    assert "scale 2" in lines


def test_a_loss_scale_of_1_is_not_shown(capsys):
    fit(WHOLE, steps=1, progress=True)
    assert re.search(r"rate 0.05, [\d,]+ examples/s", capsys.readouterr().err)
