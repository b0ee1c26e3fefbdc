"""Micro-batches of a model that scans its layers, whose gradients join the sum one by one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_suite as js
from tests.sampling import rotating
from tests.support import assert_close

rng = np.random.default_rng(0)
PARAMS = {
    "w": np.float32(rng.normal(size=(3, 8, 8)) / 3),
    "b": np.float32(rng.normal(size=(3, 8))),
    "head": np.float32(rng.normal(size=8)),
}
# With four micro-batches the second has no tokens, so that its mean and its gradient are NaN.
BATCH = {
    "x": np.float32(rng.normal(size=(16, 8))),
    "tokens": np.float32([1, 2, 3, 4, 0, 0, 0, 0, 5, 1, 1, 1, 2, 0, 7, 3]),
}


def layer(x, weights):
    w, b = weights
    return jnp.tanh(x @ w + b), None


def scanned(p, x, body=layer, **options):
    return lax.scan(body, x, (p["w"], p["b"]), **options)[0]


MODELS = {
    "plain": scanned,
    "jitted": jax.jit(scanned),
    "rematerialised": lambda p, x: scanned(p, x, jax.checkpoint(layer)),
    "reversed and unrolled": lambda p, x: scanned(p, x, reverse=True, unroll=2),
    "scanned twice": lambda p, x: scanned(p, scanned(p, x)),
    "with a penalty": lambda p, x: scanned(p, x) + jnp.mean(p["w"] ** 2),
    "with a shared layer": lambda p, x: scanned(p, x, lambda x, w: layer(x * p["head"], w)),
    "nested": lambda p, x: lax.scan(lambda x, _: (scanned(p, x), None), x, length=2)[0],
}


def loss_of(model):
    def loss(p, batch):
        error = (model(p, batch["x"].astype(p["w"].dtype)) @ p["head"]).astype("float32")
        total = batch["tokens"].sum()
        return js.Loss(error**2 @ batch["tokens"] / total, weight=total)

    return loss


@functools.cache
def gradient_of(model):
    return jax.jit(jax.grad(lambda p: loss_of(model)(p, BATCH).value))(PARAMS)


def check(model, microbatches=4, **options):
    """One step of size 1 takes off JAX's own gradient for the whole batch."""
    trainer = js.Trainer(loss_of(model), js.sgd(1.0), microbatches=microbatches, **options)
    state, _ = trainer.step(trainer.init(PARAMS), BATCH)
    assert_close(jax.tree.map(np.subtract, PARAMS, state.params), gradient_of(model), 0, 1e-5)


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(MODELS, 5))
def test_the_sum_is_the_whole_batchs_gradient(name):
    check(MODELS[name])


def test_with_a_remainder():
    check(scanned, microbatches=3)


@pytest.fixture(scope="module")
def weights_after_a_step_in_bfloat16():
    loss, total = loss_of(scanned), BATCH["tokens"].sum()

    @jax.jit
    def share(part):
        grad = jax.grad(lambda p: loss(optax.tree.cast(p, "bfloat16"), part).value)(PARAMS)
        return optax.tree.scale(part["tokens"].sum() / total, grad)

    shares = [share({name: x[i : i + 4] for name, x in BATCH.items()}) for i in (0, 8, 12)]
    return jax.tree.map(lambda w, *g: w - sum(map(np.asarray, g)), PARAMS, *shares)


@pytest.mark.halved
@pytest.mark.usefixtures("each_platform")
def test_with_a_compute_dtype(weights_after_a_step_in_bfloat16):
    trainer = js.Trainer(loss_of(scanned), js.sgd(1.0), microbatches=4, compute_dtype="bfloat16")
    state, _ = trainer.step(trainer.init(PARAMS), BATCH)
    assert_close(state.params, weights_after_a_step_in_bfloat16, 0, 1e-5)


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize(
    "options",
    rotating([{}, {"shard": "optimizer"}, {"shard": "parameters"}, {"per_device": True}], 2),
    ids=str,
)
def test_on_a_mesh(options):
    check(scanned, mesh=js.parallel.data_mesh(jax.devices()[:2]), **options)


@pytest.mark.cpu
def test_a_jitted_model_keeps_its_shardings():
    by_feature = jax.NamedSharding(js.parallel.data_mesh(jax.devices()[:2]), jax.P(None, "data"))
    model = jax.jit(scanned, out_shardings=by_feature)
    trainer = js.Trainer(loss_of(model), js.sgd(1.0), microbatches=4)
    assert '[{}, {"data"}]' in jax.jit(trainer.step).lower(trainer.init(PARAMS), BATCH).as_text()


@pytest.mark.cpu
@pytest.mark.parametrize("wrap", [lambda model: model, jax.jit], ids=["plain", "jitted"])
def test_no_second_gradient_is_held(wrap):
    params = {"w": jnp.zeros((32, 128, 128)), "b": jnp.zeros((32, 128)), "head": jnp.zeros(128)}
    trainer = js.Trainer(loss_of(wrap(MODELS["rematerialised"])), js.sgd(1.0), microbatches=4)
    step = jax.jit(trainer.step, donate_argnums=0)
    program = step.lower(trainer.init(params), BATCH | {"x": np.zeros((16, 128), "f4")}).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * params["w"].nbytes
