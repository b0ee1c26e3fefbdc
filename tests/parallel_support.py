"""A small model, and checks of it that hold alike in one process and in several."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxopt_suite as js
from jaxopt_suite import parallel
from tests.support import assert_close, assert_equal, compilations

SHARDS = (None, "optimizer", "parameters")
LAYOUTS = dict(shard=SHARDS, per_device=(False, True), microbatches=(1, 2))
VOCABULARY = 40

_rng = np.random.default_rng(0)
PARAMS = {
    name: _rng.normal(size=shape).astype(np.float32)
    for name, shape in {"table": (VOCABULARY, 8), "kernel": (8, 3), "bias": (3,)}.items()
}

OPT = js.clip(
    js.partition(
        {
            "lamb": ("table", js.lamb(0.05, eps=1e-3)),
            "larc": ("bias", js.larc(js.sgd(0.5), eta=0.02)),
            "novograd": ("kernel", js.novograd(0.05)),
        }
    ),
    global_norm=0.5,
)


def make_batch(size, seed=0):
    """Sequences of 0 to 3 tokens. The first four have none, which leaves a device with nothing."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 4, size) * (np.arange(size) >= (4 if size > 4 else 0))
    return {
        "ids": rng.integers(0, VOCABULARY, (size, 3)),
        "targets": rng.normal(size=(size, 3, 3)).astype(np.float32),
        "mask": np.arange(3) < lengths[:, None],
    }


def loss_fn(params, batch):
    outputs = jnp.tanh(params["table"][batch["ids"]]) @ params["kernel"] + params["bias"]
    tokens = batch["mask"].sum()
    mean = jnp.sum(((outputs - batch["targets"]) ** 2).sum(-1) * batch["mask"]) / tokens
    return js.Loss(mean, weight=tokens)


@functools.cache
def by_hand(opt, sizes, sparse=None):
    """The weights after a batch of each size, and the last loss, on one device with no Trainer."""

    @jax.jit
    def step(params, state, batch):
        loss, grads = js.value_and_grad(lambda p: loss_fn(p, batch).value, sparse=sparse)(params)
        updates, state = opt.update(grads, state, params, weight=batch["mask"].sum())
        return js.apply_updates(params, updates), state, loss

    params, state = PARAMS, opt.init(PARAMS)
    for seed, size in enumerate(sizes):
        params, state, loss = step(params, state, make_batch(size, seed))
    return jax.device_get((params, loss))


def own(batch):
    """This process's part."""
    count, index = jax.process_count(), jax.process_index()
    return jax.tree.map(lambda x: np.array_split(x, count)[index], batch)


def fetched(tree, mesh):
    return jax.device_get(parallel.replicate(tree, mesh))


def share(tree):
    """The largest fraction of a tree's bytes that one device holds."""
    leaves = jax.tree.leaves(tree)
    held = sum(max(shard.data.nbytes for shard in x.addressable_shards) for x in leaves)
    return held / sum(x.nbytes for x in leaves)


def trained(trainer, sizes, params=PARAMS):
    """Like `by_hand`, but the whole state. A batch shape that was seen before must not compile."""
    state = trainer.init(params)
    for seed, size in enumerate(sizes):
        batch = own(make_batch(size, seed))
        with compilations() as compiled:
            state, metrics = trainer.step(state, trainer.place(batch) if seed % 2 else batch)
        assert size not in sizes[:seed] or not compiled
    return state, metrics["loss"]


def check_equals_one_device(mesh, shard, per_device, microbatches):
    options = dict(shard=shard, per_device=per_device, microbatches=microbatches)
    state, loss = trained(js.Trainer(loss_fn, OPT, mesh=mesh, **options), (19, 19, 19))
    assert_close(fetched((state.params, loss), mesh), by_hand(OPT, (19, 19, 19)))
    assert state.params["table"].is_fully_replicated == (shard != "parameters")
    assert js.slots(state)["momentum"]["table"].is_fully_replicated == (shard is None)


def check_an_inf_on_one_device_skips_on_all(mesh, per_device):
    opt = js.loss_scale(js.adamw(0.1), initial=64)
    trainer = js.Trainer(loss_fn, opt, mesh=mesh, shard="optimizer", per_device=per_device)
    batch = make_batch(8)
    batch["targets"][-1, 0, 0] = np.inf
    state = trainer.init(PARAMS)
    assert trainer.nonfinite_leaves(state, own(make_batch(8))) == []
    assert trainer.nonfinite_leaves(state, own(batch)) == ["bias", "kernel", "table"]
    state, metrics = trainer.step(state, own(batch))
    found = (
        state.params,
        js.current_loss_scale(state),
        js.skipped_count(state),
        metrics["skipped"],
    )
    for device in range(len(mesh.local_devices)):
        copy = jax.tree.map(lambda x, i=device: x.addressable_data(i), found)
        assert_equal(copy, (PARAMS, 32, 1, True))


def check_dropout_masks_differ(mesh, per_device):
    def dropped(weights, ids, key):  # Each example's mask lands in its own row of the gradient.
        return jnp.sum(weights[ids] * jax.random.bernoulli(key, 0.5, (len(ids), 64)))

    trainer = js.Trainer(dropped, js.sgd(1.0), mesh=mesh, per_device=per_device, microbatches=2)
    state = trainer.init(np.zeros((18, 64), np.float32), key=jax.random.key(0))
    for step in range(2):
        state, _ = trainer.step(state, own(np.arange(9) + 9 * step))
    assert len(np.unique(np.asarray(state.params) != 0, axis=0)) == 18


def check_batch_norm(mesh, per_device):
    """Statistics are global by default, and with an axis name also per device, at any weights."""
    rng = np.random.default_rng(1)
    x, counts = rng.normal(size=(8, 2)).astype(np.float32), np.array([1, 2, 5, 1, 1, 1, 9, 3])
    w = np.array([0.5, 2.0], np.float32)

    def normed(w, batch, model_state, across=lambda x: x):
        hidden, counts = jnp.tanh(batch[0] * w), batch[1]
        mean = across(hidden.mean(0))
        variance = across(((hidden - mean) ** 2).mean(0))
        errors = ((hidden - mean) / jnp.sqrt(variance) - 1).sum(1) ** 2
        new = {"variance": variance, "calls": model_state["calls"] + 1}
        return js.Loss(errors @ counts / counts.sum(), weight=counts.sum(), model_state=new)

    fn = functools.partial(normed, across=lambda x: lax.pmean(x, "data")) if per_device else normed
    trainer = js.Trainer(fn, optax.sgd(1.0), mesh=mesh, per_device=per_device)
    before = {"variance": np.ones(2, np.float32), "calls": 0}
    state, metrics = trainer.step(trainer.init(w, model_state=before), own((x, counts)))
    loss, grad = jax.jit(jax.value_and_grad(lambda w: normed(w, (x, counts), before).value))(w)
    assert_close(state.model_state, {"variance": np.tanh(x * w).var(0), "calls": 1})
    assert_close((state.params, metrics["loss"]), (w - grad, loss))


def check_memory(mesh, opt, shard, dtype):
    def make_params():
        shapes = {"table": (1001, 256), "kernel": (256, 100), "bias": (100,), "odd": (3, 5)}
        return {name: jnp.ones(shape, dtype) for name, shape in shapes.items()}

    state = js.Trainer(loss_fn, opt, mesh=mesh, shard=shard).init(make_params)
    limit = 1 / mesh.size + 0.02
    assert share(state.opt_state) <= limit
    assert share(state.params) <= limit if shard == "parameters" else share(state.params) == 1


def check_accessors(mesh):
    opt = js.average_weights(js.sgd(0.5, momentum=0.5), 0.5)
    trainer = js.Trainer(lambda w, x: (w * x).sum(1).mean(), opt, mesh=mesh, shard="parameters")
    batch = own(np.ones((4, 8), np.float32))
    state, _ = trainer.step(trainer.init(np.zeros(8, np.float32)), batch)
    state = js.set_step_count(js.set_hyperparams(state, learning_rate=0.25), 7)
    state = js.set_slots(state, momentum=np.arange(8.0))
    with compilations() as compiled:
        state, _ = trainer.step(state, batch)
    assert not compiled
    momentum = np.arange(8.0) / 2 + 1
    weights = -0.5 - 0.25 * momentum
    found = fetched((js.slots(state)["momentum"], state.params, js.averaged_params(state)), mesh)
    assert_close(found, (momentum, weights, (weights - 0.25) / 2))
    assert (int(js.step_count(state)), int(js.skipped_count(state))) == (8, 0)
    assert float(js.hyperparams(state)["learning_rate"]) == 0.25
    assert float(js.current_loss_scale(state)) == 1


def step_once(loss, opt, params, batch, *, init=None, **options):
    trainer = js.Trainer(loss, opt, **options)
    return trainer.step(trainer.init(params, **init or {}), batch)
