"""What large states and long histories cost to save and restore."""

import gc
import os
import threading
import time
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks import checkpoints
from jaxopt_suite import checkpoint
from jaxopt_suite.checkpoint import saving, together
from jaxopt_suite.checkpoint.contents import Contents
from jaxopt_suite.checkpoint.stores import Folder, open_store, parts
from jaxopt_suite.loop import history_files
from tests.children import children, last_words
from tests.fit_support import WHOLE, On, fit


def peaks(send, folder):
    send(checkpoints.peaks(folder, megabytes=400))


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="it reads Linux's counts")
def test_memory_peaks_at_little_more_than_one_copy(tmp_path):
    with children(1, peaks, tmp_path) as group:
        (found,) = last_words(group)
    assert found["save"] < 0.3
    assert 0.9 < found["restore"] < 1.3
    assert found["fit"] < 1.3


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("in_background", [False, True])
def test_an_accelerators_arrays_leave_no_copy_on_the_host(in_background, tmp_path, monkeypatch):
    """Like any array of an accelerator's, a CPU's int4 is copied for NumPy, and JAX keeps that."""
    monkeypatch.setattr(parts, "_is_on_accelerator", lambda x: isinstance(x, jax.Array))
    monkeypatch.setattr(parts, "FILE_BYTES", 2**17)
    values = (np.arange(2**23) % 7).astype(jnp.int4)
    pieces = [values[: 2**22].reshape(2, -1), *np.split(values[2**22 :], 32)]

    def save(folder, state):
        with saving.claimed(open_store(folder), 1, in_background=in_background) as writer:
            writer.save(Contents(0, {"state": state}, None))

    def traced(work):
        tracemalloc.start()
        work()
        gc.collect(0)
        left_and_peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return left_and_peak

    read = jax.device_put(values)
    if traced(lambda: np.asarray(read))[0] < values.size:
        pytest.skip("this JAX keeps its host copies where tracemalloc does not see them")
    save(tmp_path / "to compile", jax.device_put(pieces))
    state = jax.device_put(pieces)
    left, peak = traced(lambda: save(tmp_path, state))
    assert left < 0.05 * values.size
    assert peak > values.size if in_background else peak < 0.3 * values.size
    restored = checkpoint.restore(tmp_path, [np.zeros_like(x) for x in pieces])
    assert b"".join(x.tobytes() for x in restored) == values.tobytes()


def traffic(send, folder):
    touched = {"read": set(), "write": set()}

    def noting(name, call):
        return lambda store, file, *data: touched[name].add(file) or call(store, file, *data)

    for name in touched:
        setattr(Folder, name, noting(name, getattr(Folder, name)))
    together._BYTES_AT_ONCE = 64  # The list of a process's files takes several exchanges.
    split = NamedSharding(js.parallel.data_mesh(), P("data"))
    make = jax.jit(lambda: jnp.arange(4096.0).reshape(64, 64), out_shardings=split)
    state = {"params": {"frozen": make(), "trained": -make()}}
    for step in (1, 2):
        checkpoint.save(folder, state, opt=js.freeze(js.sgd(1.0), "frozen"), step=step)
    restored = checkpoint.restore(folder, state)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, restored, state))
    send(
        {
            name: {Path(x).name for x in files if x.endswith(".bin")}
            for name, files in touched.items()
        }
    )


@pytest.mark.slow
@pytest.mark.cpu
def test_of_two_processes_neither_reads_the_others_bytes(tmp_path):
    with children(2, traffic, tmp_path) as group:
        first, second = last_words(group)
    for own in (first, second):
        assert len(own["write"]) == 2
        assert own["read"] == own["write"]
    assert not first["write"] & second["write"]
    whole = np.arange(4096.0).reshape(64, 64)
    np.testing.assert_array_equal(checkpoint.restore_params(tmp_path)["trained"], -whole)


def on_nfs(send, folder):
    """Once a process has not found a file it never will, and the second is slow to write."""
    absent, read, write, may_write = set(), Folder.read, Folder.write, threading.Event()

    def caching(store, name):
        if not (store.path / name).exists():
            absent.add(store.path / name)
        if store.path / name in absent:
            raise FileNotFoundError(name)
        return read(store, name)

    def slow(store, name, data):
        if jax.process_index() and name.endswith(".bin"):
            may_write.wait()
        write(store, name, data)

    def is_saved(name):
        may_write.set()
        time.sleep(0.1)
        return together.on_first(lambda: bool(checkpoint.steps(folder / name)))

    def run(name, **options):
        saving = {"checkpoint_dir": folder / name, "checkpoint_every": 40, "progress": False}
        state, data = trainer.init(np.zeros((256, 256), "f")), [np.ones(2, "f")] * 79
        state = state._replace(batches_seen=state.batches_seen + 39)
        return js.fit(trainer, state, data, log_every=1, **saving, **options)[1]

    class UntilSaved:
        def __iter__(self):
            yield np.ones(2, "f")
            while not is_saved("evaluating") and len(waits) < 100:
                waits.append(1)
                yield np.ones(2, "f")

    Folder.read, Folder.write, waits = caching, slow, []
    mesh = js.parallel.data_mesh()
    trainer = js.Trainer(
        lambda w, x: w.sum() * x.mean(), js.sgd(1.0), mesh=mesh, shard="parameters"
    )
    until_saved = On(log=lambda run, _: run.step > 41 and is_saved("training") and run.stop())
    last_step = run("training", callbacks=[until_saved])["train"]["step"][-1]
    may_write.clear()
    run("evaluating", steps=42, eval_data=UntilSaved(), eval_every=41)
    send((last_step, len(waits)))


def diverge(send, folder):
    """The weights overflow in the step after a save, before the processes have spoken of it."""
    options = {"checkpoint_dir": folder, "checkpoint_every": 1, "progress": False}
    with pytest.raises(FloatingPointError):
        js.fit(lambda w, _: (w * 1e30, {"loss": 0.0}), jnp.ones(2), [np.ones(2)] * 3, **options)
    send(checkpoint.steps(folder))


@pytest.mark.slow
@pytest.mark.cpu
def test_two_processes_that_diverge_finish_their_last_save(tmp_path):
    with children(2, diverge, tmp_path) as group:
        assert last_words(group) == [[1], [1]]


@pytest.mark.slow
@pytest.mark.cpu
def test_two_processes_finish_a_save_as_they_train_or_evaluate(tmp_path):
    with children(2, on_nfs, tmp_path) as group:
        (last_step, batches_evaluated), _ = last_words(group)
    assert 42 < last_step < 79
    assert 0 < batches_evaluated < 100
    assert np.unique(checkpoint.restore_params(tmp_path / "training", step=40)) == [-1]


def mend_shards(send, folder):
    values = np.arange(4096, dtype="f").reshape(64, 64)

    def state(*axes):
        sharding = NamedSharding(js.parallel.data_mesh(), P(*axes))
        return {"params": [jax.make_array_from_callback((64, 64), sharding, values.__getitem__)]}

    checkpoint.save(folder, state("data"), opt=js.freeze(js.sgd(1.0), True))
    (own,) = folder.glob(f"shared/*-{jax.process_index()}-0.bin")
    own.write_bytes(b"")
    (restored,) = checkpoint.restore(folder, state(None, "data"))["params"]
    send(all(np.array_equal(x.data, values[x.index]) for x in restored.addressable_shards))


@pytest.mark.slow
@pytest.mark.cpu
def test_two_processes_mend_frozen_weights_from_another_layout(tmp_path):
    with children(2, mend_shards, tmp_path) as group:
        assert last_words(group) == [True, True]
    np.testing.assert_array_equal(checkpoint.restore_params(tmp_path)["0"].ravel(), np.arange(4096))


@pytest.mark.cpu
@pytest.mark.parametrize("saved", [P(), P("data"), P(None, None, "data")])
@pytest.mark.parametrize("wanted", [P(), P(None, "data")])
def test_arrays_cut_into_many_files_come_back_in_any_layout(saved, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "FILE_BYTES", 40)
    x, mesh = np.arange(384, dtype=np.float32).reshape(4, 8, 12), js.parallel.data_mesh()
    checkpoint.save(tmp_path, jax.device_put(x, NamedSharding(mesh, saved)))
    assert max(path.stat().st_size for path in tmp_path.glob("*/*.bin")) <= 40
    like = jax.device_put(0 * x, NamedSharding(mesh, wanted))
    np.testing.assert_array_equal(checkpoint.restore(tmp_path, like), x)


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(history_files, "_ROWS", 5)
    monkeypatch.setattr(history_files, "_MERGED", 3)


@pytest.mark.usefixtures("short_segments")
def test_a_save_writes_only_the_historys_new_rows(tmp_path, monkeypatch):
    written, write = [], Folder.write

    def measure(store, name, data):
        if name.endswith(".incomplete") and not (store.path / name.partition(".")[0]).exists():
            written.append(0)
        if written:
            written[-1] += len(data)
        write(store, name, data)

    monkeypatch.setattr(Folder, "write", measure)
    for steps in (65, 165):
        _, history = fit(WHOLE, steps=steps, log_every=1, checkpoint_dir=tmp_path, keep=1)
    assert history == fit(WHOLE, steps=165, log_every=1)[1]
    assert checkpoint.metadata(tmp_path)["history"] == history
    assert len(written) == 33
    assert np.median(written[-9:]) < 1.2 * np.median(written[:9])
    assert len(os.listdir(tmp_path / "shared")) == 3  # 33 is 1020 in base 3.


@pytest.mark.usefixtures("short_segments")
def test_old_rows_that_a_callback_edits_are_saved_as_edited(tmp_path):
    def edit(run):
        run.history["train"]["loss"][run.epoch] = -1.0

    _, history = fit(
        WHOLE, epochs=6, log_every=1, checkpoint_dir=tmp_path, callbacks=[On(epoch_end=edit)]
    )
    assert checkpoint.metadata(tmp_path)["history"] == history


@pytest.mark.usefixtures("short_segments")
def test_a_file_of_the_history_that_is_damaged_in_mid_run_is_written_again(tmp_path):
    def harm(run):
        if run.epoch == 3:
            first = min(tmp_path.glob("step_00000005/shared/*.json"))
            first.write_bytes(first.read_bytes()[::-1])

    options = {"log_every": 1, "checkpoint_dir": tmp_path, "callbacks": [On(epoch_start=harm)]}
    _, history = fit(WHOLE, steps=12, **options)
    assert checkpoint.metadata(tmp_path)["history"] == history
