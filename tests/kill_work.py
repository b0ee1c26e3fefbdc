"""What the children of `test_kill.py` do."""

import os
import resource
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import jaxopt_suite as js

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


class Reporter(js.callbacks.Callback):
    def __init__(self, send, pause):
        self.send, self.pause = send, pause

    def on_epoch_start(self, run):
        self.send(run.step)
        time.sleep(self.pause)  # So that there are moments with no save in progress.


def train(send, folder, steps, pause):
    """Reports the step at the start of each epoch, and at last the state and the history."""
    warnings.simplefilter("error", js.checkpoint.CheckpointWarning)
    if folder:  # Each restart is then quick. The run that they are compared with compiles anew.
        jax.config.update("jax_compilation_cache_dir", str(folder.parent / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rng = np.random.RandomState(0)
    arrays = {"x": rng.randn(40, 128).astype("f"), "y": rng.randn(40, 64).astype("f")}
    plateau = js.callbacks.ReduceOnPlateau(patience=2, factor=0.9, min_delta=0.1)
    saving = {"checkpoint_dir": folder / "saved", "checkpoint_every": 13} if folder else {}
    state, history = js.fit(
        *setup(),
        js.batches(arrays, 8, seed=0),
        steps=steps,
        eval_data=js.batches(jax.tree.map(lambda x: x[:7], arrays), 8),
        log_dir=folder and folder / "logs",
        log_every=4,
        callbacks=[Reporter(send, pause), plateau],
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
