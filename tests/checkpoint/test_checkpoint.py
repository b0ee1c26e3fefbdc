"""Saving and restoring: the files, the devices and the errors."""

import asyncio
import hashlib
import json
import math
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxopt_suite as js
from tests.fit_support import TRAINER, WHOLE, bits, by_hand, fit, fresh
from tests.support import assert_close, compilations, types

checkpoint = js.checkpoint


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a state in mid-window, and that state."""
    folder, state = tmp_path_factory.mktemp("saved"), by_hand(WHOLE[:3])[0]
    assert checkpoint.save(folder, state, opt=TRAINER.optimizer, extra={"n": np.int32(2)}) == 3
    return folder, state


def test_a_state_comes_back_exactly_and_compiles_nothing(saved):
    folder, state = saved
    restored = checkpoint.restore(folder, like := fresh(), opt=TRAINER.optimizer)
    assert (bits(restored), types(restored)) == (bits(state), types(state))
    with compilations() as events:
        restored, _ = TRAINER.step(restored, WHOLE[3])
    assert not events
    assert bits(restored) == bits(by_hand(WHOLE[:4])[0])
    assert bits(like) == bits(fresh())


def test_like_needs_no_data(saved):
    folder, state = saved
    TRAINER.step(donated := fresh(), WHOLE[0])
    for like in (donated, jax.eval_shape(lambda: state)):
        assert bits(checkpoint.restore(folder, like)) == bits(state)
    with pytest.raises(ValueError, match="it was donated"):
        checkpoint.save(folder, donated)


def test_metadata(saved):
    found = checkpoint.metadata(saved[0])
    assert (found["version"], found["step"], found["extra"]) == (4, 3, {"n": 2})
    assert js.from_config(found["optimizer"]) == TRAINER.optimizer
    assert found["leaves"]["opt_state/slots/momentum/w"] == {"shape": (4,), "dtype": "float32"}


def test_any_pytree_of_arrays_and_numbers(tmp_path):
    def tree(n):
        return {
            "a.b/c é": [jnp.full(2, n, jnp.bfloat16), None, np.full((), 2**40 + n), np.float64(n)],
            "numbers": (n, n / 3, bool(n), n * 1j),
            "empty": jnp.zeros((0, 3)),
            "keys": (jax.random.split(jax.random.key(n)), jax.random.key(n, impl="rbg")),
            "complex": jnp.full(1, n * 1j),
            "nnx": nnx.State({"kernel": nnx.Param(jnp.full(1, n))}),
        }

    async def as_in_a_notebook():
        checkpoint.save(tmp_path, tree(7))
        return checkpoint.restore(tmp_path, tree(0))

    restored = asyncio.run(as_in_a_notebook())
    assert jax.tree.structure(restored) == jax.tree.structure(tree(7))
    for x, y in zip(jax.tree.leaves(restored), jax.tree.leaves(tree(7)), strict=True):
        assert (type(x), getattr(x, "dtype", None)) == (type(y), getattr(y, "dtype", None))
        assert np.all(x == y)
    assert "nnx/kernel" in checkpoint.metadata(tmp_path)["leaves"]


@pytest.mark.parametrize("tree", [{}, np.ones(2)])
def test_the_smallest_trees(tree, tmp_path):
    checkpoint.save(tmp_path, tree)
    assert bits(checkpoint.restore(tmp_path, jax.tree.map(np.zeros_like, tree))) == bits(tree)


@pytest.mark.cpu
def test_saved_on_four_devices_and_restored_on_two_and_one(tmp_path):
    def trainer(devices, shard):
        mesh = devices and js.parallel.data_mesh(jax.devices()[:devices])
        return js.Trainer(
            lambda w, x: jnp.mean(jnp.sin(x @ w)), js.adam(0.1), mesh=mesh or None, shard=shard
        )

    rng = np.random.RandomState(0)
    w, x = rng.randn(128, 128).astype("f") / 10, rng.randn(8, 128).astype("f")
    four = trainer(4, "parameters")
    state, _ = four.step(four.init(w), x)
    assert not state.params.is_fully_replicated
    checkpoint.save(tmp_path, state)
    expected = bits(state)
    after = jax.device_get(four.step(state, x)[1]["grad_norm"])
    for other in (trainer(2, "optimizer"), trainer(0, None)):
        restored = checkpoint.restore(tmp_path, like := other.init(w))
        assert bits(restored) == expected
        for ours, theirs in zip(jax.tree.leaves(restored), jax.tree.leaves(like), strict=True):
            assert (ours.sharding, ours.committed) == (theirs.sharding, theirs.committed)
        assert_close(other.step(restored, x)[1]["grad_norm"], after)


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("split", [False, True])
def test_a_save_in_the_background_is_not_hurt_by_donation(split, tmp_path):
    mesh = js.parallel.data_mesh() if split else None
    trainer = js.Trainer(
        lambda w, x: w.sum() * x.sum(),
        js.sgd(1.0),
        mesh=mesh,
        shard="parameters" if split else None,
    )
    state, data = trainer.init(np.zeros((1024, 1024), "f")), [np.ones(1, "f")]
    arguments = {"steps": 40, "checkpoint_every": 20, "progress": False}
    state, _ = js.fit(trainer, state, data, checkpoint_dir=tmp_path, **arguments)
    assert np.unique(checkpoint.restore_params(tmp_path, state.params, step=20)) == [-20]


def test_the_last_few_are_kept_and_a_step_can_be_saved_again(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert [checkpoint.save(tmp_path, n, keep=2) for n in range(3)] == [0, 1, 2]
    checkpoint.save(tmp_path, 9, step=2, keep=2)
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "notes.txt", "step_00000001", "step_00000002.1"
    ]  # fmt: skip
    assert (checkpoint.restore(tmp_path, 0), checkpoint.restore(tmp_path, 0, step=1)) == (9, 1)
    with pytest.raises(FileNotFoundError, match=r"no step 0; it has \[1, 2\]"):
        checkpoint.restore(tmp_path, 0, step=0)
    with pytest.raises(checkpoint.CheckpointError, match="holds the later step 2"):
        checkpoint.save(tmp_path, 0, step=1)
    with pytest.raises(FileNotFoundError, match="pass the folder above it"):
        checkpoint.restore(tmp_path / "step_00000001", 0)
    with pytest.raises(FileNotFoundError, match="there is no checkpoint in"):
        checkpoint.restore(tmp_path / "nowhere", 0)
    with pytest.raises(OSError, match=r"cannot save a checkpoint in .*notes\.txt: Not a dir"):
        checkpoint.save(tmp_path / "notes.txt", 0, step=0)


@pytest.mark.parametrize("keep", [2, None])
def test_a_damaged_revision_does_not_displace_a_sound_one(keep, tmp_path):
    checkpoint.save(tmp_path, 1, step=0)
    (tmp_path / "step_00000000.1").mkdir()
    checkpoint.save(tmp_path, 2, step=1, keep=keep)
    (tmp_path / "step_00000000.1").rmdir()
    assert checkpoint.restore(tmp_path, 0, step=0) == 1


def test_what_crashes_have_left_is_cleared(tmp_path):
    for name in (f".partial-{'0a' * 16}", "step_00000000", "step_00000007"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "arrays-0-5.bin").touch()
    for step in (0, 7):
        (tmp_path / f"step_0000000{step}.incomplete").touch()
    checkpoint.save(tmp_path, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["step_00000000"]
    assert not list(tmp_path.rglob("arrays-0-5.bin"))


@pytest.mark.halved
@pytest.mark.parametrize("name", ["my run/é 模型", "../a%20b#c?d|e [1]*:2"])
def test_relative_paths_spaces_and_other_characters(name, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for steps in (1, 2):
        arguments = {"checkpoint_dir": name, "log_dir": f"{name}/logs", "progress": False}
        js.fit(TRAINER, fresh(), WHOLE, steps=steps, **arguments)
    moved = Path(name).rename(tmp_path / "moved")
    assert bits(checkpoint.restore(moved, fresh())) == bits(by_hand(WHOLE[:2])[0])
    assert len(list(moved.glob("logs/events*"))) == 2


@pytest.mark.parametrize("harm", ["flip", "truncate", "empty", "delete"])
def test_damage_to_any_file_is_found(saved, harm, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    files, like = [p for p in tmp_path.rglob("*") if p.is_file()], fresh()
    assert len(files) == 3
    for path in files:
        sound = path.read_bytes()
        middle = len(sound) // 2
        flipped = sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :]
        path.write_bytes({"flip": flipped, "truncate": sound[:-1]}.get(harm, b""))
        if harm == "delete":
            path.unlink()
        with pytest.raises(checkpoint.DamagedCheckpointError, match="00003 is damaged"):
            checkpoint.restore(tmp_path, like)
        path.write_bytes(sound)


def test_the_checksums_are_plain_and_cannot_be_cut_short(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "step_00000003", tmp_path / "step_00000003")
    lines = (folder / "SHA256SUMS").read_text().splitlines(keepends=True)
    for digest, name in map(str.split, lines):
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest
    (folder / "SHA256SUMS").write_text("".join(lines[:-1]))
    with pytest.raises(checkpoint.DamagedCheckpointError):
        checkpoint.metadata(tmp_path)


def test_a_newer_format_is_refused_and_not_taken_for_damage(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    newer = shutil.copytree(tmp_path / "step_00000003", tmp_path / "step_00000004")
    (newer / "manifest.json").write_text(json.dumps({"version": 5}))
    with pytest.raises(checkpoint.CheckpointError, match=r"format version 5.*Upgrade"):
        js.fit(TRAINER, fresh(), WHOLE, checkpoint_dir=tmp_path)
    assert checkpoint.steps(tmp_path) == [3, 4]


def test_version_2_is_refused_and_not_taken_for_damage(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "step_00000003", tmp_path / "step_00000003")
    content = json.dumps(manifest(tmp_path) | {"version": 2}).encode()
    (folder / "manifest.json").write_bytes(content)
    (folder / "SHA256SUMS").write_text(f"{hashlib.sha256(content).hexdigest()}  manifest.json\n")
    with pytest.raises(checkpoint.CheckpointError, match="version 2, which no release wrote"):
        js.fit(TRAINER, fresh(), WHOLE, checkpoint_dir=tmp_path)
    assert checkpoint.steps(tmp_path) == [3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": np.ones(1, "f")}, "it has no leaf 'params/v'"),
        ({"w": np.ones(5, "f")}, r"'params/w' has shape \(4,\) there but \(5,\) here"),
        ({"b": None}, "no place for its 'params/b'"),
        ({"b": np.int32(0)}, "'params/b' is float32 there but int32 here"),
    ],
)
def test_a_leaf_that_does_not_fit_is_named(saved, change, message):
    like = fresh()
    with pytest.raises(checkpoint.CheckpointError, match=message):
        checkpoint.restore(saved[0], like._replace(params=like.params | change))


def test_what_cannot_be_saved_is_named_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match="'a/b' is a str"):
        checkpoint.save(tmp_path, {"a": {"b": "text"}})
    with pytest.raises(ValueError, match="same name, 'a/b'"):
        checkpoint.save(tmp_path, {"a": {"b": 1}, "a/b": 2})
    with pytest.raises(TypeError, match="extra must be JSON data, but it holds a set"):
        checkpoint.save(tmp_path, 1, extra={1})
    with pytest.raises(ValueError, match="keep must be"):
        checkpoint.save(tmp_path, 1, keep=0)
    assert not list(tmp_path.iterdir())


def test_the_weights_alone(saved):
    folder, state = saved
    assert bits(checkpoint.restore_params(folder)) == bits(state.params)
    w = state.params["w"]
    assert bits(checkpoint.restore_params(folder, {"w": jnp.zeros(4)})) == bits({"w": w})
    like = {"b": jnp.ones(2), "head": jnp.ones(1), "w": jnp.zeros(4, jnp.bfloat16)}
    with pytest.raises(
        checkpoint.CheckpointError, match=r"'b' has shape.*no weight 'head'.*strict"
    ):
        checkpoint.restore_params(folder, like)
    with pytest.warns(checkpoint.CheckpointWarning, match="(?s)'b'.*'head'.*converted.*'w'"):
        params = checkpoint.restore_params(folder, like, strict=False)
    assert bits(params) == bits(like | {"w": w.astype(jnp.bfloat16)})
    with pytest.raises(checkpoint.CheckpointError, match="no weight 'other'"):
        checkpoint.restore_params(folder, {"other": w}, strict=False)


def test_the_weights_alone_keep_their_keys_and_their_width(tmp_path):
    params = {"mlp/~/linear": {"w": np.float64([1 / 3])}, "mlp": np.int64([2**40])}
    checkpoint.save(tmp_path, {"params": params, "params/other": 0})
    assert bits(checkpoint.restore_params(tmp_path)) == bits(params)


def test_fit_records_the_optimizer_that_the_trainer_was_given(tmp_path):
    js.fit(TRAINER, fresh(), WHOLE, steps=1, checkpoint_dir=tmp_path, progress=False)
    config = checkpoint.metadata(tmp_path)["optimizer"]
    assert js.from_config(config) == js.accumulate(js.adam(0.05), 2)


def test_sparse_rows_are_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match="'g' is a SparseRows"):
        js.checkpoint.save(tmp_path, {"g": js.SparseRows([0], [1.0], (2,))})


def test_a_foreign_folder_with_a_steps_name_is_reported_as_damaged(tmp_path):
    (tmp_path / "step_00000002").mkdir()
    with pytest.raises(checkpoint.DamagedCheckpointError):
        checkpoint.restore(tmp_path, 0)


@pytest.mark.parametrize("call", [checkpoint.save, checkpoint.restore, checkpoint.restore_params])
def test_a_url_is_refused(call):
    with pytest.raises(ValueError, match="is a URL"):
        call("http://127.0.0.1:1/run", 0)


def manifest(folder):
    (path,) = folder.glob("step_*/manifest.json")
    return json.loads(path.read_text("utf-8"))


def test_the_manifest_holds_large_integers_empty_arrays_and_infinities(tmp_path):
    checkpoint.save(tmp_path, {"a/b": 2**70, "empty": np.zeros(0)}, extra=[math.inf])
    found = manifest(tmp_path)
    leaves = found["trees"]["state"]["leaves"]
    assert (found["format"], found["extra"]) == ("jaxopt_suite checkpoint", [math.inf])
    assert (int(leaves["a/b"]["integer"], 16), leaves["a/b"]["path"]) == (2**70, ["a/b"])
    assert leaves["a/b"]["array"] is leaves["empty"]["array"] is None


def test_fit_adds_its_history_and_its_position(tmp_path):
    _, history = fit(WHOLE[:4], checkpoint_dir=tmp_path)
    assert checkpoint.metadata(tmp_path)["history"] == history
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text("utf-8")
    (row,) = (line for line in page.splitlines() if line.startswith("| `loop` |"))
    assert manifest(tmp_path)["loop"].keys() == {*re.findall(r"`(\w+)`", row)} - {"loop", "fit"}
