"""Checkpoints of each format version, which every later release must open. Never write them again.

`checkpoint-v1` and `checkpoint-v3/run` are what `run(steps=3, ...)` saved. Each gradient is
`GRADIENT`, so what they should hold can be worked out by hand. `checkpoint-v2` and
`checkpoint-v3/frozen` hold `adapted()`, split over four devices.
"""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from tests.support import assert_close, wide

REFERENCE = Path(__file__).parents[1] / "reference"
FOLDER = REFERENCE / "checkpoint-v1"
RUNS = pytest.mark.parametrize("folder", [FOLDER, REFERENCE / "checkpoint-v3/run"], ids=["1", "3"])
GRADIENT = np.tile(np.float32([1, -0.5, 0.25, 2]), (64, 16))


def trainer():
    def loss(params, batch):
        return jnp.sum(params["w"] * GRADIENT) * batch.mean()

    adam = js.adam(2**-10, b1=0.5, b2=0.75, state_dtype="int8")
    return js.Trainer(loss, js.loss_scale(js.accumulate(adam, 2), initial=8))


def first(trainer):
    return trainer.init({"w": jnp.ones((64, 64), jnp.bfloat16)})


def run(**arguments):
    data, ours = js.batches(np.ones(5, np.float32), 1, seed=0), trainer()
    callbacks = [js.callbacks.EarlyStopping()]
    return js.fit(ours, first(ours), data, eval_data=data, callbacks=callbacks, **arguments)


def test_version_1_opens():
    state = js.checkpoint.restore(FOLDER, first(trainer()), opt=trainer().optimizer)
    assert (state.batches_seen, js.step_count(state), js.current_loss_scale(state)) == (3, 1, 8)
    moments = {"momentum": {"w": GRADIENT / 2}, "second_moment": {"w": GRADIENT**2 / 4}}
    # Random rounding leaves a few values one code away, and the rest where they belong.
    assert_close(js.slots(state), moments, rtol=2**-3)
    assert_close(*jax.tree.map(lambda x: np.median(x, 0), (js.slots(state), moments)), rtol=1e-3)
    assert js.from_config(js.checkpoint.metadata(FOLDER)["optimizer"]) == trainer().optimizer


def test_a_run_goes_on_from_version_1(tmp_path):
    state, history = run(steps=6, checkpoint_dir=shutil.copytree(FOLDER, tmp_path / "saved"))
    assert (history["train"]["step"], history["train"]["epoch"]) == ([5, 6], [1, 2])
    # Three updates of 2**-10, the first of which only the saved residual holds.
    assert js.step_count(state) == 3
    assert np.all(wide(state.params["w"])[GRADIENT > 0] == 1 - 2**-8)
    state = js.checkpoint.restore(FOLDER, first(trainer()))
    residual = state.opt_state.inner.inner.residual["w"]
    assert np.all(np.sign(residual) == -np.sign(GRADIENT))
