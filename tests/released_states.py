"""The runs whose states are kept in `tests/reference/states-v1`.

Commit e4293f2 wrote those files, as `python -m tests.released_states FOLDER`. Every later release
must open them, so never write them again. This module uses only public names for that reason.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxopt_suite as js

STEPS = 5  # Before the state is stored, and again after. It leaves a window of 2 half full.


def every_wrapper():
    groups = {"ours": ("w", js.adam(js.schedules.cosine(0.1, 9))), "optax": (True, optax.adam(0.1))}
    inner = js.skip_nonfinite(js.clip(js.partition(groups), global_norm=1.0))
    opt = js.loss_scale(js.accumulate(js.average_weights(inner, 0.5), 2), mode="logmax")
    return opt, {"w": jnp.ones((4, 4)), "b": jnp.ones(4)}


def small_state():
    return js.adamw(2**-10, state_dtype="int8"), {"w": jnp.ones((64, 64), jnp.bfloat16)}


RUNS = {run.__name__: run for run in (every_wrapper, small_state)}


def start(name):
    def loss(params, batch, key):
        return sum(jnp.sum(w * jax.random.normal(key, w.shape)) for w in params.values()) * batch[0]

    opt, params = RUNS[name]()
    trainer = js.Trainer(loss, opt)
    return trainer, trainer.init(params, key=jax.random.key(0))


def train(trainer, state):
    for _ in range(STEPS):
        state, _ = trainer.step(state, np.ones(1, np.float32))
    return state


def numbers(state):
    """The weights and the decoded slots, by name."""
    leaves = jax.tree.leaves_with_path({"params": state.params, **js.slots(state)})
    return {jax.tree_util.keystr(path): np.float32(x) for path, x in leaves}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in RUNS:
        trainer, state = start(name)
        state = train(trainer, state)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(state)))
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(state))
        np.savez_compressed(folder / f"{name}-stored.npz", **numbers(state))
        np.savez_compressed(folder / f"{name}-later.npz", **numbers(train(trainer, state)))
