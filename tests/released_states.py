"""What each release stored in `tests/reference/releases`, whose README says how.

Each release runs this module, so it uses only public names, and newer ones only on request.
"""

import json
import pickle
import shutil
import sys
import tempfile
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


RUNS = {x.__name__: x for x in (every_wrapper, small_state, later_rules, later_wrappers, grown)}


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


def regression(params, batch, key):
    noise = 0 if key is None else 0.1 * jax.random.normal(key, batch.shape)
    return jnp.mean(((batch + noise) @ params["w"] - 1) ** 2)


TRAINER = js.Trainer(regression, js.accumulate(js.adam(0.1), 3))


class Epochs(js.callbacks.Callback):
    def init(self, state):
        return {"ended": 0}

    def on_epoch_end(self, run):
        run.memory["ended"] += 1

    def on_end(self, run):
        self.ended = run.memory["ended"]


def fit(folder, steps):
    """Step 8 is in the middle of an epoch, a window, a row of the history and a plateau."""
    data = np.cos(np.arange(60, dtype=np.float32) ** 2).reshape(20, 3)
    plateau = js.callbacks.ReduceOnPlateau(patience=2, factor=0.5, min_delta=9.0)
    state, history = js.fit(
        TRAINER,
        TRAINER.init({"w": jnp.zeros(3)}, key=jax.random.key(0)),
        js.batches(data, 4, seed=1),
        steps=steps,
        eval_data=[data[:4]],
        eval_every=3,
        log_every=3,
        checkpoint_dir=folder,
        keep=1,
        callbacks=[plateau, epochs := Epochs()],
        progress=False,
    )
    return {"w": state.params["w"].tolist(), "history": history, "epochs": epochs.ended}


def _signum(grad, slots, h):
    momentum = h.b1 * slots["momentum"] + grad
    return -h.learning_rate * jnp.sign(momentum) / h.step, {"momentum": momentum}


def signum(learning_rate, b1=0.5, **common):
    """A user's own rule."""
    hyperparams, slots = {"learning_rate": learning_rate, "b1": b1}, {"momentum": js.Slot()}
    return js.from_rule(_signum, name="signum", hyperparams=hyperparams, slots=slots, **common)


def optimizers():
    """Every rule, wrapper and schedule of the running release that has a config."""
    s, adam = js.schedules, js.adam(0.1)
    homes = {name: getattr(getattr(js, name), "__module__", "") for name in js.__all__}
    rules = [name for name, home in homes.items() if home.startswith("jaxopt_suite.optimizers.")]
    schedules = [
        s.constant(0.5),
        s.cosine(1.0, 4, 0.1, transition_begin=1),
        s.cosine_restarts(1.0, 2, period_factor=1.5),
        s.exponential(1.0, 2, 0.5, staircase=True, end_value=0.1),
        s.inverse_polynomial(1.0, 0.1, 0.5, 9),
        s.inverse_time(1.0, 1, 0.1),
        s.piecewise_constant([1, 3], [1.0, 0.1, 0.01]),
        s.polynomial(1.0, 0.0, 2, 3, cycle=True),
        s.strided(s.warmup(1.0, 9), 2, 1),
        s.transformer(16, 2),
        s.warmup(s.cosine(1.0, 9), 2, overlap=True),
        s.warmup_stable_decay(1.0, 1, 1, 4, shape="sqrt"),
    ]
    found = {
        **{name: getattr(js, name)(0.1) for name in rules},
        **{schedule.name: js.sgd(schedule) for schedule in schedules},
        "accumulate": js.accumulate(adam, 2),
        "all_reduce": js.all_reduce(js.sgd(0.1), "data", reduce="sum"),
        "average_weights": js.average_weights(adam, 0.5),
        "clip": js.clip(js.sgd(0.1), value=0.9, norm=2, global_norm=1, adaptive=0.5),
        "freeze": js.freeze(adam, "bias"),
        "larc": js.larc(js.sgd(0.1), eta=0.02, mode="scale"),
        "loss_scale": js.loss_scale(js.sgd(0.1), initial=4, period=2),
        "partition": js.partition({"bias": ("bias", js.sgd(0.1)), "rest": (True, adam)}),
        "skip_nonfinite": js.skip_nonfinite(adam),
        "a user's rule": signum(0.1, weight_decay=0.5),
        "torch": js.compat.torch.Adam(0.1, fused="auto"),
    }
    if hasattr(js, "skip_spikes"):
        found["skip_spikes"] = js.skip_spikes(adam, 4)
        found["muon"] = js.muon(0.1, matrices="kernel", ns_dtype="float32")
        found["soap"] = js.soap(0.1, matrices="kernel")
    return found


def four_steps(opt):
    """The weights that `opt` reaches, in one list. It runs within an axis named "data"."""
    params = {"bias": np.ones(3, "f"), "kernel": np.cos(np.arange(9, dtype="f")).reshape(3, 3)}

    def step(n, carry):
        params, state = carry
        return opt.apply(jax.tree.map(lambda w: jnp.sin(3 * w + n), params), state, params)

    def run(_):
        return jax.lax.fori_loop(0, 4, step, (params, opt.init(params)))[0]

    last = jax.jit(jax.vmap(run, axis_name="data"))(np.zeros(1))
    return [x for leaf in jax.tree.leaves(last) for x in np.ravel(leaf).tolist()]


def record_state(folder, name):
    trainer, state = start(name)
    state = train(trainer, state)
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(state)))
    (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(state))
    js.checkpoint.save(folder / name, state, opt=trainer.optimizer)
    np.savez_compressed(folder / f"{name}-stored.npz", **numbers(state))
    np.savez_compressed(folder / f"{name}-later.npz", **numbers(train(trainer, state)))


def record_fit(folder):
    fit(folder / "fit", 8)
    (folder / "fit" / "run-name").unlink()  # It holds the folder's path.
    with tempfile.TemporaryDirectory() as other:
        later = fit(shutil.copytree(folder / "fit", Path(other, "fit")), 20)
    (folder / "fit-later.json").write_text(json.dumps(later) + "\n")


def record_configs(folder):
    lines = (
        json.dumps({"name": name, "config": js.to_config(opt), "weights": four_steps(opt)}) + "\n"
        for name, opt in optimizers().items()
    )
    (folder / "configs.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    record_fit(folder)
    record_configs(folder)
    for name in sys.argv[2:]:
        record_state(folder, name)
