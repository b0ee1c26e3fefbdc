"""Sentences of docs/checkpoints.md that no other test holds to."""

import json
import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.checkpoint import (
    CheckpointError,
    CheckpointWarning,
    DamagedCheckpointError,
    metadata,
    restore,
    restore_params,
    save,
)
from tests.fit_support import WHOLE, fit
from tests.support import assert_close, train

ADAM = js.adam(1.0, b1=0.5, b2=0.0)
ZEROS, ONES = (dict.fromkeys("abc", np.float32(x)) for x in (0, 1))


def manifest(folder):
    (path,) = folder.glob("step_*/manifest.json")
    return json.loads(path.read_text("utf-8"))


def test_merged_groups_take_the_count_of_the_largest_until_it_is_set(tmp_path):
    split = js.partition({"small": ("a", ADAM), "large": (True, ADAM)})
    state = js.set_step_count(split.init(ZEROS), 9, group="large")
    save(tmp_path / "split", js.set_step_count(state, 20, group="small"))
    with pytest.warns(CheckpointWarning, match="count"):
        assert js.step_count(restore(tmp_path / "split", ADAM.init(ZEROS))) == 9


def test_missed_updates_are_saved_by_name_and_reset_by_set_step_count(tmp_path):
    save(tmp_path, js.set_step_count(js.freeze(ADAM, "b").init(ZEROS), 3))
    with pytest.warns(CheckpointWarning, match="starting anew"):
        state = restore(tmp_path, ADAM.init(ZEROS))
    save(tmp_path, state)
    assert "slots/__missed__/b" in metadata(tmp_path)["leaves"]
    steps = [train(ADAM, ZEROS, [ONES], s)[0]["b"] for s in (state, js.set_step_count(state, 3))]
    assert_close(steps, [-1, -0.5 / (1 - 0.5**4)])


def test_one_warning_lists_a_dropped_count_of_skips_with_the_other_changes(tmp_path):
    save(tmp_path, js.skip_nonfinite(ADAM).init(ZEROS)._replace(skipped=jnp.int32(2)))
    with pytest.warns(CheckpointWarning, match="(?s)learning_rate was 1.*dropped.*skipped") as seen:
        restore(tmp_path, js.adam(0.5, b1=0.5, b2=0.0).init(ZEROS))
    assert len(seen) == 1


def test_without_opt_a_fixed_loss_scale_keeps_its_saved_value(tmp_path):
    old, new = (js.loss_scale(ADAM, mode="fixed", initial=n) for n in (4, 8))
    save(tmp_path, old.init(ZEROS), opt=old)
    assert js.current_loss_scale(restore(tmp_path, new.init(ZEROS))) == 4


def test_a_value_that_does_not_fit_the_dtype_is_named(tmp_path):
    save(tmp_path, {"large": np.float32([1e5]), "negative": np.int32([-1]), "n": np.int32([300])})
    for name, dtype in {"large": "float16", "negative": "uint32", "n": "int8"}.items():
        with pytest.raises(CheckpointError, match=f"'{name}'.*{dtype}"):
            restore_params(tmp_path, {name: np.zeros(1, dtype)})


def test_a_foreign_folder_with_a_steps_name_is_reported_as_damaged(tmp_path):
    (tmp_path / "step_00000002").mkdir()
    with pytest.raises(DamagedCheckpointError):
        restore(tmp_path, 0)


@pytest.mark.parametrize("call", [save, restore, restore_params])
def test_a_url_is_refused(call):
    with pytest.raises(ValueError, match="is a URL"):
        call("http://127.0.0.1:1/run", ZEROS)


def test_the_manifest_holds_large_integers_empty_arrays_and_infinities(tmp_path):
    save(tmp_path, {"a/b": 2**70, "empty": np.zeros(0)}, extra=[math.inf])
    found = manifest(tmp_path)
    leaves = found["trees"]["state"]["leaves"]
    assert (found["format"], found["extra"]) == ("jaxopt_suite checkpoint", [math.inf])
    assert (int(leaves["a/b"]["integer"], 16), leaves["a/b"]["path"]) == (2**70, ["a/b"])
    assert leaves["a/b"]["array"] is leaves["empty"]["array"] is None


def test_fit_adds_its_history_and_its_position(tmp_path):
    _, history = fit(WHOLE, checkpoint_dir=tmp_path)
    assert metadata(tmp_path)["history"] == history
    keys = "epoch data bookmarks fingerprints history window nonfinite due stopped_by log_mark"
    assert manifest(tmp_path)["loop"].keys() == {*keys.split(), "history_files"}
