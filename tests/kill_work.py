"""What the children of `test_kill.py` do."""

import itertools
import math
import os
import resource
import signal
import threading
import time
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import jaxopt_suite as js
from jaxopt_suite.checkpoint import stores
from tests import places

NOBODY = 65534


def setup():
    """A trainer whose state has something of every kind, and its first state."""

    def loss_fn(params, batch, key, model_state):
        noise = 0 if key is None else 0.1 * jax.random.normal(key, batch["x"].shape)
        y = (batch["x"] + noise).astype(jnp.float16) @ params["w"]
        loss = jnp.mean((y.astype(jnp.float32) - batch["y"]) ** 2)
        return js.Loss(loss, model_state=0.9 * model_state + 0.1 * loss)

    opt = js.loss_scale(js.accumulate(js.adam(0.02), 4), period=7)
    spread = {"mesh": js.parallel.data_mesh(), "shard": "parameters"}
    trainer = js.Trainer(
        loss_fn, opt, compute_dtype=jnp.float16, **(spread if jax.process_count() > 1 else {})
    )
    params = {"w": np.full((128, 64), 0.01, np.float32)}
    return trainer, trainer.init(params, key=jax.random.key(0), model_state=np.float32(0))


class Plan(NamedTuple):
    """Where a run saves, and how it is to end early. No outcome depends on how fast it runs.

    Attributes:
        environment: For the storage client.
        compiled: A cache of compiled programs, so that each restart is quick.
        stalls_after: After so many steps it waits to be killed.
        dies_at: It kills itself at that change to a checkpoint's files, half-way if it can.
        terminated_after: After so many steps, the last process gets SIGTERM.
    """

    place: str
    environment: dict
    compiled: str
    stalls_after: float = math.inf
    dies_at: int | None = None
    terminated_after: float = math.inf


class Reporter(js.callbacks.Callback):
    def __init__(self, send, plan):
        self.send, self.plan = send, plan

    def on_start(self, run):
        self.first = run.step

    def on_epoch_start(self, run):
        self.send(run.step)
        if self.plan is None:
            return
        if run.step - self.first >= self.plan.stalls_after:
            threading.Event().wait()
        is_last = jax.process_index() == jax.process_count() - 1
        if run.step - self.first >= self.plan.terminated_after and is_last:
            os.kill(os.getpid(), signal.SIGTERM)
        if self.plan.stalls_after < math.inf:
            time.sleep(0.05)  # So that there are moments with no save in progress.


def die_at(number):
    changes = itertools.count(1)

    def fatal(change):
        def changing(store, name, *data):
            if "step_" in f"{store}/{name}" and next(changes) == number:
                if data and store.is_local:
                    change(store, name, data[0][: len(data[0]) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            change(store, name, *data)

        return changing

    for kind in (stores.Folder, stores.Bucket):
        kind.write, kind.remove = fatal(kind.write), fatal(kind.remove)


def train(send, steps, plan=None):
    """Reports the step at the start of each epoch, and at last the state and the history."""
    warnings.simplefilter("error", js.checkpoint.CheckpointWarning)
    saving = {}
    if plan is not None:
        os.environ.update(plan.environment)
        jax.config.update("jax_compilation_cache_dir", plan.compiled)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        folders = {"checkpoint_dir": f"{plan.place}/saved", "log_dir": f"{plan.place}/logs"}
        saving = {**folders, "checkpoint_every": 13, "keep": 2}
        if plan.dies_at and jax.process_index() == 0:
            die_at(plan.dies_at)
    rng = np.random.RandomState(0)
    arrays = {"x": rng.randn(40, 128).astype("f"), "y": rng.randn(40, 64).astype("f")}
    plateau = js.callbacks.ReduceOnPlateau(patience=2, factor=0.9, min_delta=0.1)
    with places.mounted():
        state, history = js.fit(
            *setup(),
            js.batches(arrays, 8, seed=0),
            steps=steps,
            eval_data=js.batches(jax.tree.map(lambda x: x[:7], arrays), 8),
            log_every=4,
            callbacks=[Reporter(send, plan), plateau],
            progress=False,
            **saving,
        )
    if jax.process_count() > 1:
        state = multihost_utils.process_allgather(state, tiled=True)
    send((jax.device_get(state), history))


def save_where_refused(send, folder, how):
    """Saves a step, makes the last process unable to write, and reports the errors after that."""
    trainer, state = setup()
    js.checkpoint.save(folder, state, keep=1)
    if jax.process_index() == jax.process_count() - 1:
        if how == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, resource.RLIM_INFINITY))
        else:
            folder.chmod(0o555)
            if os.getuid() == 0:  # Permissions do not bind root.
                os.seteuid(NOBODY)
    errors = []
    data = [{"x": np.ones((4, 128), "f"), "y": np.ones((4, 64), "f")}]
    for attempt in (
        lambda: js.checkpoint.save(folder, state, keep=1, step=1),
        lambda: js.fit(trainer, state, data, checkpoint_dir=folder, keep=1, progress=False),
    ):
        try:
            attempt()
        except OSError as error:
            errors.append(str(error))
    send(errors)
