"""What a `Trainer` measures: diagnostics, sums and predictions, on batches of any form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from tests.fit_support import logged
from tests.sampling import covering
from tests.support import assert_close, assert_equal
from tests.test_errors import raises

RNG = np.random.default_rng(0)
LAYOUTS = [
    pytest.param(lambda: {}, id="whole"),
    pytest.param(lambda: dict(microbatches=3), id="parts"),
    pytest.param(lambda: dict(mesh=js.parallel.data_mesh()), id="mesh", marks=pytest.mark.cpu),
    pytest.param(
        lambda: dict(mesh=js.parallel.data_mesh(), microbatches=2, per_device=True),
        id="per_device",
        marks=pytest.mark.cpu,
    ),
]
DEEP = {"layers": RNG.normal(size=(3, 2, 2)), "head": RNG.normal(size=(3, 2)), "old": np.ones(2)}
DEEP = {name: x.astype("f4") for name, x in DEEP.items()}
X = RNG.normal(size=(17, 2)).astype("f4")


def deep_loss(params, x):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    x, _ = jax.jit(lambda x, ws: jax.lax.scan(layer, x, ws))(x * params["old"], params["layers"])
    return jnp.mean((x @ params["head"].T) ** 2)


deep_gradient = jax.jit(jax.grad(deep_loss))


@pytest.mark.halved
@pytest.mark.parametrize("layout", LAYOUTS)
def test_diagnostics(layout):
    opt = js.loss_scale(js.freeze(js.clip(js.sgd(0.5), value=0.01), "old"))
    trainer = js.Trainer(deep_loss, opt, diagnostics=True, **layout())
    _, metrics = trainer.step(trainer.init(DEEP), X)
    grads, expected = deep_gradient(DEEP, X), {}
    for name, axes in {"layers": (1, 2), "head": None}.items():
        update = -0.5 * np.clip(grads[name], -0.01, 0.01)
        parts = {"grad": grads[name], "update": update, "weight": DEEP[name] + update}
        expected |= {f"{k}_norm/{name}": np.linalg.norm(x, axis=axes) for k, x in parts.items()}
    assert_close({name: x for name, x in metrics.items() if "/" in name}, expected)


def test_stacked_names_the_leaves_that_have_layers():
    trainer = js.Trainer(deep_loss, js.sgd(0.5), diagnostics=True, stacked="head")
    _, metrics = trainer.step(trainer.init(DEEP), X)
    assert (metrics["grad_norm/head"].shape, metrics["grad_norm/layers"].shape) == ((3,), ())
    with raises("stacked= only shapes the metrics of diagnostics=True"):
        js.Trainer(deep_loss, js.sgd(0.5), stacked="head")


def test_the_logs_show_which_layer_spiked(tmp_path):
    def loss(params, sizes):
        return jax.lax.scan(
            lambda s, x: (s + x[0].sum() * x[1], None), 0.0, (params["w"], sizes[0])
        )[0]

    batches = [np.float32([[1, 1 + i % 2, 1]]) for i in range(8)]
    batches[6][0, 2] = 500
    trainer = js.Trainer(loss, js.skip_spikes(js.sgd(0.0), 8), diagnostics=True)
    state = trainer.init({"w": np.zeros((3, 1), "f4")})
    _, history = js.fit(trainer, state, batches, log_dir=tmp_path, log_every=4, progress=False)
    assert history["train"]["grad_norm/w"] == [[1, 2, 1], [1, 2, 500]]
    assert history["train"]["spike"] == [0, 1]
    assert logged(tmp_path)["train/grad_norm/w/2"] == [(4, 1), (8, 500)]


def counting_loss(w, batch):
    x, real = batch
    sums = {
        "positive": ((x > 0) & real[:, None]).sum(0),
        "large": 2**24 * real.sum() + 1 * real.sum(),
    }
    return js.Loss(w * x.mean(), weight=real.sum(), sums=sums | {"total": (x[:, 0] * real).sum()})


@pytest.mark.halved
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sums_are_exact(layout):
    real = np.arange(17) >= 6
    expected = {"positive": (X[real] > 0).sum(0), "large": 11 * (2**24 + 1)}
    trainer = js.Trainer(counting_loss, js.sgd(0.0), **layout())
    state, metrics = trainer.step(trainer.init(1.0), (X, real))
    assert_equal({name: metrics[name] for name in expected}, expected)
    assert_close(metrics["total"], X[real, 0].sum())
    metrics = trainer.evaluate(state, [(X, real)] * 20)
    assert_equal(
        {name: metrics[name] for name in expected}, {k: 20 * x for k, x in expected.items()}
    )


def test_a_row_of_the_history_adds_sums_up():
    trainer = js.Trainer(lambda w, x: js.Loss(w, sums={"examples": len(x)}), js.sgd(0.0))
    _, history = js.fit(trainer, trainer.init(1.0), js.batches(X, 3), log_every=4, progress=False)
    assert history["train"]["examples"] == [12, 5]


@pytest.mark.halved
@pytest.mark.parametrize("layout", LAYOUTS)
def test_predict_keeps_the_order(layout):
    trainer = js.Trainer(lambda w, x, key: w, js.average_weights(js.sgd(1.0), 0.5), **layout())
    state, _ = trainer.step(trainer.init(3.0, key=jax.random.key(0)), X)

    def fn(w, x, key):
        return {"scaled": w * x, "sign": x[:, 0] > 0, "key": key}

    for averaged, w in ((False, 2), (True, 2.5)):
        outputs = trainer.predict(state, js.batches(X, 11), fn, averaged=averaged)
        assert_equal(outputs, fn(w, X, None))


@pytest.mark.parametrize(
    ("batches", "fn", "message"),
    [
        ([X], lambda w, x: {"y": x.sum(0)}, "the output 'y' has shape (2,), but needs a leading"),
        ([X, X[:, :1]], lambda w, x: x, "has the shapes [(1,), (2,)] in different batches"),
        ([], abs, "predict: there are no batches"),
        (X, abs, "for one, pass [batch]"),
        ([X], None, "predict's fn must be a function"),
    ],
)
def test_predicts_errors(batches, fn, message):
    trainer = js.Trainer(lambda w, x: w, js.sgd(1.0))
    with raises(message):
        trainer.predict(trainer.init(1.0), batches, fn)


RAGGED = {"inside": X, "edge": X[:3], "viscosity": 0.5, "source": None}


def ragged_loss(w, batch):
    if batch is None:
        return w
    return w * batch["viscosity"] * (batch["inside"].mean() + batch["edge"].mean())


@pytest.mark.halved
@covering(batch=[None, RAGGED, RAGGED | {"edge": X}], devices=[0, 1], strength=1)
def test_a_batch_that_need_not_be_split_may_have_any_form(batch, devices, tmp_path):
    mesh = js.parallel.data_mesh(jax.devices()[:1]) if devices else None
    trainer = js.Trainer(ragged_loss, js.sgd(1.0), mesh=mesh)
    trainer.place(batch)
    options = dict(eval_data=[batch], checkpoint_dir=tmp_path, progress=False)
    js.fit(trainer, trainer.init(1.0), [batch] * 3, steps=2, **options)
    state, history = js.fit(trainer, trainer.init(1.0), [batch] * 3, **options)
    assert_close(state.params, expected := 1 - 3 * ragged_loss(1, batch))
    assert_close(history["eval"]["loss"][-1], ragged_loss(expected, batch))


@pytest.mark.parametrize("layout", LAYOUTS[1:3])
def test_splitting_one_names_the_leaf(layout):
    trainer = js.Trainer(ragged_loss, js.sgd(1.0), **layout())
    with raises("'edge' has 3 examples but 'inside' has 17, so the batch cannot be split"):
        trainer.step(trainer.init(1.0), RAGGED)
    with raises("the batch's leaf 'viscosity' is a scalar"):
        trainer.step(trainer.init(1.0), RAGGED | {"edge": X})
