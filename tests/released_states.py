"""The runs whose states are kept in `tests/reference/states-v1`.

The release that brought each kind of state wrote its files, as
`python -m tests.released_states FOLDER NAME...`. Every later release must open them, so never
write them again. This module uses only public names for that reason.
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


def later_rules():
    names = "adabelief adamaxw adan ademamix nadamw radam schedule_free_adamw yogi"
    rules = {name: getattr(js, name)(0.1) for name in names.split()}
    rules["muon"] = js.muon(0.1, matrices=True, ns_dtype="float32")
    rules["soap"] = js.soap(0.1, matrices=True, precondition_frequency=3)
    rules["adafactor"] = js.adafactor(0.1, min_dim_size_to_factor=2)
    rules["rowwise"] = js.adagrad(0.1, rowwise=True)
    opt = js.partition({name: (f"^{name}$", rule) for name, rule in rules.items()})
    return opt, {name: jnp.ones((3, 3)) for name in rules}


def later_wrappers():
    inner = js.skip_spikes(js.freeze(js.adam(0.1, fused="auto"), "b"), window=4)
    inner = js.constrain(inner, optax.projections.projection_non_negative)
    opt = js.accumulate(js.average_weights(inner, 0.5, debias=True), 2)
    return opt, {"w": jnp.ones((4, 4)), "b": jnp.ones(4)}


def grown():
    return js.adam(0.1), {"w": jnp.ones((4, 4))}


FIRST = {run.__name__: run for run in (every_wrapper, small_state)}
RUNS = FIRST | {run.__name__: run for run in (later_rules, later_wrappers, grown)}


def start(name):
    def loss(params, batch, key):
        return sum(jnp.sum(w * jax.random.normal(key, w.shape)) for w in params.values()) * batch[0]

    opt, params = RUNS[name]()
    trainer = js.Trainer(loss, opt)
    state = trainer.init(params, key=jax.random.key(0))
    if name == "grown":
        state = js.resize_state(trainer.optimizer, train(trainer, state), {"w": jnp.ones((6, 4))})
    return trainer, state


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
    for name in sys.argv[2:]:
        trainer, state = start(name)
        state = train(trainer, state)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(state)))
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(state))
        js.checkpoint.save(folder / name, state, opt=trainer.optimizer)
        np.savez_compressed(folder / f"{name}-stored.npz", **numbers(state))
        np.savez_compressed(folder / f"{name}-later.npz", **numbers(train(trainer, state)))
