"""NNX and Equinox modules in `Trainer` and `fit`, against loops in each framework's own idiom."""

import functools
from contextlib import nullcontext

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxopt_suite as js
from tests.sampling import rotating
from tests.support import assert_close, assert_equal, compilations
from tests.test_errors import raises

RNG = np.random.default_rng(0)
BATCHES = [{k: RNG.normal(size=(8, 3)).astype("f4") for k in "xy"} for _ in range(4)]


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.last = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


def nnx_loss(model, batch):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


nnx_gradient = nnx.jit(nnx.grad(nnx_loss))


def values(model):
    """Every array of a module by name, with keys as their data."""
    leaves = jax.tree.leaves_with_path(eqx.filter(model, eqx.is_array))
    return {
        jax.tree_util.keystr(path): np.array(
            jax.random.key_data(x) if x.dtype.name[:3] == "key" else x
        )
        for path, x in leaves
    }


@functools.cache
def nnx_by_hand(make_model, parts=1):
    model = make_model()
    optimizer = nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        pieces = [{k: jnp.split(x, parts)[i] for k, x in batch.items()} for i in range(parts)]
        grads = [nnx.grad(nnx_loss)(model, piece) for piece in pieces]
        optimizer.update(model, jax.tree.map(lambda *xs: sum(xs) / parts, *grads))

    for batch in BATCHES:
        step(model, optimizer, batch)
    return model


def fitted(trainer, state, steps=4, **options):
    return js.fit(trainer, state, BATCHES, steps=steps, progress=False, **options)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("parts", "shard"),
    rotating([(1, None), (2, None), pytest.param(2, "parameters", marks=pytest.mark.cpu)], 2),
)
def test_nnx_matches_its_own_loop(parts, shard):
    mesh = shard and js.parallel.data_mesh()
    opt = js.adamw(0.1, weight_decay=0.1)
    trainer = js.Trainer(nnx_loss, opt, microbatches=parts, mesh=mesh, shard=shard)
    state, history = fitted(trainer, trainer.init(given := Net()), eval_data=BATCHES[:1])
    expected = nnx.clone(nnx_by_hand(Net, parts))
    assert isinstance(state.params, Net)
    assert_close(values(state.params), values(expected), atol=1e-5)
    assert_equal(values(given), values(Net()))
    assert len(jax.tree.leaves(js.slots(state)["momentum"])) == 5
    expected.eval()
    assert_close(history["eval"]["loss"][0], nnx.jit(nnx_loss)(expected, BATCHES[0]))
    assert not state.params.dropout.deterministic


PLAIN = js.Trainer(nnx_loss, js.sgd(0.1, momentum=0.5))


def with_frozen_norm():
    model = Net()
    model.norm.eval()
    return model


@pytest.mark.halved
@pytest.mark.parametrize("way", ["on", *rotating(["resumed", "another trainer"], 1)])
def test_a_sample_in_evaluation_mode_leaves_training_as_it_was(way, tmp_path):
    options = {"checkpoint_dir": tmp_path} if way == "resumed" else {}
    expected, _ = fitted(PLAIN, PLAIN.init(Net()))
    state, _ = fitted(PLAIN, PLAIN.init(Net()), 2, **options)
    state.params.eval()
    trainer = PLAIN if way != "another trainer" else js.Trainer(nnx_loss, PLAIN.optimizer)
    assert_equal(values(fitted(trainer, state, **options)[0]), values(expected))


def test_a_sample_from_a_model_with_only_dropout_is_undone_quietly():
    def loss(model, x):
        return model(x).mean()

    trainer, rngs = js.Trainer(loss, js.sgd(0.1)), nnx.Rngs(0)
    state = trainer.init(nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))
    state.params.eval()
    dropout = trainer.step(state, BATCHES[0]["x"])[0].params.layers[1]
    assert (dropout.deterministic, dropout.rngs.count[...]) == (False, 1)


def test_statistics_are_reestimated_in_the_training_mode():
    state = PLAIN.init(Net())
    state.params.eval()
    model = PLAIN.reestimate(state, BATCHES, averaged=False, steps=1).params
    assert_close(model.norm.mean[...], Net().first(BATCHES[0]["x"]).mean(0))


@pytest.mark.parametrize("before_init", [True, False])
@pytest.mark.parametrize("switches", [(), ("eval",), ("eval", "train")])
def test_a_frozen_layer_stays_frozen(before_init, switches):
    state = PLAIN.init(with_frozen_norm() if before_init else Net())
    state.params.norm.eval()
    state, _ = PLAIN.step(state, BATCHES[0])
    for switch in switches:
        getattr(state.params, switch)()
    with (
        pytest.warns(UserWarning, match="frozen stay so") if "train" in switches else nullcontext()
    ):
        model = PLAIN.step(state, BATCHES[0])[0].params
    assert (model.norm.mean[...].any(), model.dropout.rngs.count[...]) == (False, 2)


class Stateful(eqx.Module):
    layers: list
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    gain: float = 2.0

    def __init__(self, key, rate=0.5):
        first, last = jax.random.split(key)
        linear = eqx.nn.Linear(3, 4, use_bias=False, key=first)
        self.layers = [linear, jax.nn.tanh, eqx.nn.Linear(4, 3, key=last)]
        self.norm = eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="batch")
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, state, key):
        x, state = self.norm(self.layers[0](x), state)
        return self.gain * self.layers[2](self.dropout(self.layers[1](x), key=key)), state


def equinox_loss(model, batch, model_state):
    mapped = jax.vmap(model, (0, None, None), (0, None), axis_name="batch")
    y, model_state = mapped(batch["x"], model_state, jax.random.key(1))
    return js.Loss(jnp.mean((y - batch["y"]) ** 2), model_state=model_state)


def equinox_start(trainer, **options):
    model, state = eqx.nn.make_with_state(Stateful)(jax.random.key(0), **options)
    return trainer.init(model, model_state=state)


@functools.cache
def equinox_by_hand():
    model, model_state = eqx.nn.make_with_state(Stateful)(jax.random.key(0))
    opt = optax.adamw(0.1, weight_decay=0.1)
    opt_state = opt.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model, model_state, opt_state, batch):
        def loss(model):
            result = equinox_loss(model, batch, model_state)
            return result.value, result.model_state

        grads, model_state = eqx.filter_grad(loss, has_aux=True)(model)
        updates, opt_state = opt.update(grads, opt_state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), model_state, opt_state

    for batch in BATCHES:
        model, model_state, opt_state = step(model, model_state, opt_state, batch)
    return model, model_state


@pytest.mark.halved
@pytest.mark.parametrize("on_mesh", [False, pytest.param(True, marks=pytest.mark.cpu)])
def test_equinox_matches_its_own_loop(on_mesh):
    model, model_state = equinox_by_hand()
    mesh = js.parallel.data_mesh() if on_mesh else None
    trainer = js.Trainer(equinox_loss, js.adamw(0.1, weight_decay=0.1), mesh=mesh)
    state, history = fitted(trainer, equinox_start(trainer), eval_data=BATCHES[:1])
    assert (state.params.layers[1], state.params.gain) == (jax.nn.tanh, 2.0)
    assert_close(values((state.params, state.model_state)), values((model, model_state)), atol=1e-5)
    expected = eqx.filter_jit(equinox_loss)(eqx.nn.inference_mode(model), BATCHES[0], model_state)
    assert_close(history["eval"]["loss"][0], expected.value)
    trainer.step(equinox_start(trainer), BATCHES[0])
    with compilations() as events:
        trainer.step(state, BATCHES[0])
    assert not events


@pytest.mark.halved
@pytest.mark.parametrize("framework", ["nnx", "equinox"])
def test_resuming_gives_the_same_bits(framework, tmp_path):
    loss = nnx_loss if framework == "nnx" else equinox_loss
    trainer = js.Trainer(loss, js.average_weights(js.adamw(0.1), 0.5), microbatches=2)

    def run(steps, **options):
        state = trainer.init(Net()) if framework == "nnx" else equinox_start(trainer)
        best = js.callbacks.EarlyStopping(patience=9, restore_best=True)
        watched = dict(eval_data=BATCHES[:1], eval_every=1, eval_averaged=True, callbacks=[best])
        return fitted(trainer, state, steps, **watched, **options)

    run(2, checkpoint_dir=tmp_path)
    (resumed, history), (unbroken, expected) = run(4, checkpoint_dir=tmp_path), run(4)
    assert_equal(values(resumed), values(unbroken))
    assert history["eval"] == expected["eval"]
    weights = js.checkpoint.restore_params(tmp_path, resumed.params)
    assert type(weights) is type(resumed.params)


def test_a_changed_equinox_setting_is_reported(tmp_path):
    trainer = js.Trainer(equinox_loss, js.sgd(0.1))
    js.checkpoint.save(tmp_path, equinox_start(trainer))
    with pytest.warns(js.checkpoint.CheckpointWarning, match="dropout/p was 0.5 and is now 0.25"):
        js.checkpoint.restore(tmp_path, equinox_start(trainer, rate=0.25))


def test_an_equinox_model_trains_in_the_mode_that_the_state_holds():
    trainer = js.Trainer(equinox_loss, js.sgd(0.1))
    state = equinox_start(trainer)
    before, frozen = values(state.model_state), eqx.nn.inference_mode(state.params)
    assert not state.params.norm.inference
    state, _ = trainer.step(state._replace(params=frozen), BATCHES[0])
    assert_equal(values(state.model_state), before)


@functools.cache
def spike_skipping_trainer():
    def loss(model, batch):
        return js.Loss(nnx_loss(model, batch), weight=batch["weight"].sum())

    return js.Trainer(loss, js.skip_spikes(js.sgd(0.0), 4, 100), microbatches=2)


@pytest.mark.parametrize("fault", ["nan", "spike", "empty"])
def test_a_skipped_step_undoes_statistics_but_advances_streams(fault):
    trainer = spike_skipping_trainer()
    state = trainer.init(Net())
    for batch in BATCHES:
        state, _ = trainer.step(state, batch | {"weight": np.ones(8)})
    before = values(state.params)
    factor, weight = {"nan": (np.nan, 1), "spike": (1e6, 1), "empty": (1, 0)}[fault]
    bad = BATCHES[0] | {"y": BATCHES[0]["y"] * factor, "weight": np.full(8, weight, float)}
    state, metrics = trainer.step(state, bad)
    assert (metrics["skipped"], metrics["spike"]) == (fault != "empty", fault == "spike")
    assert_equal(values(state.params), before | {".dropout.rngs.count.value": 10})


@pytest.mark.cpu
def test_each_device_draws_its_own_mask():
    def loss(model, x):
        mask = model.dropout(jnp.ones(64)) > 0
        return js.Loss(model.last.bias.sum(), sums={"kept": mask})

    trainer = js.Trainer(loss, js.sgd(0.1), mesh=js.parallel.data_mesh(), per_device=True)
    state, first = trainer.step(trainer.init(Net()), np.ones(4))
    state, second = trainer.step(state, np.ones(4))
    assert set(first["kept"].tolist()) > {1, 2, 3}
    assert (first["kept"] != second["kept"]).any()
    assert state.params.dropout.rngs.key[...] == Net().dropout.rngs.key[...]


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.last = nnx.Linear(3, 3, rngs=rngs)
        self.a = self.b = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.b(self.last(self.a(self.first(x))))


@pytest.mark.halved
@pytest.mark.parametrize("lazily", [False, True])
def test_shared_variables_stay_shared(lazily):
    trainer = js.Trainer(nnx_loss, js.average_weights(js.adamw(0.1, weight_decay=0.1), 0.5))
    state, _ = fitted(trainer, trainer.init(Tied if lazily else Tied()))
    assert_close(values(state.params), values(nnx_by_hand(Tied)), atol=1e-5)
    average = js.averaged_params(state)
    assert_equal(values(average.first), values(average.last))
    assert len(jax.tree.leaves(js.slots(state)["momentum"])) == 2


def test_only_weights_are_cast():
    seen = {}

    def loss(model, batch):
        seen.update(jax.tree.map(lambda x: x.dtype.name, nnx.to_pure_dict(nnx.state(model.norm))))
        return nnx_loss(model, batch)

    trainer = js.Trainer(loss, js.sgd(0.1), compute_dtype="bfloat16", keep_dtype="norm/scale")
    trainer.step(trainer.init(Net()), BATCHES[0])
    assert seen == {"bias": "bfloat16", "mean": "float32", "scale": "float32", "var": "float32"}


def test_a_kept_weights_gradient_may_exceed_float16():
    opt = js.loss_scale(js.sgd(1.0), initial=1.0)
    trainer = js.Trainer(lambda w, _: 1e6 * w, opt, compute_dtype="float16", keep_dtype=True)
    assert trainer.step(trainer.init(0.0), None)[0].params == -1e6
    with raises("Trainer: keep_dtype 'rope' matches no leaf"):
        js.Trainer(nnx_loss, opt, keep_dtype="rope").init(Net())


def adapted():
    return nnx.LoRALinear(3, 3, lora_rank=2, rngs=nnx.Rngs(0))


@pytest.mark.halved
@pytest.mark.parametrize(
    "frozen",
    [
        nnx.Not(nnx.LoRAParam),
        (nnx.PathContains("kernel"), nnx.PathContains("bias")),
        lambda path, variable: path[0] != "lora",
    ],
)
def test_filters_select(frozen):
    opt = js.freeze(js.adamw(0.1, weight_decay=0.5, mask=nnx.LoRAParam), frozen)
    rows = js.describe(opt, adapted()).rows
    expected = {"bias": None, "kernel": None, "lora/lora_a": 0.5, "lora/lora_b": 0.5}
    assert {name: row.decay for name, row in rows.items()} == expected
    trainer = js.Trainer(nnx_loss, opt)
    state, _ = trainer.step(trainer.init(adapted()), BATCHES[0])
    model = adapted()
    nnx.Optimizer(model, opt, wrt=nnx.Param).update(model, nnx_gradient(model, BATCHES[0]))
    assert_close(values(state.params), values(model))
    changed = [k for k, x in values(model).items() if (x != values(adapted())[k]).any()]
    assert changed == [".lora.lora_a.value", ".lora.lora_b.value"]


def test_a_filter_that_picks_nothing():
    with raises("the NNX filter LoRAParam picks no leaf"):
        js.freeze(js.sgd(0.1), nnx.LoRAParam).init(nnx.state(Net()))


def test_statistics_for_the_averaged_weights():
    trainer = js.Trainer(nnx_loss, js.average_weights(js.sgd(0.1), 0.9))
    state, _ = fitted(trainer, trainer.init(Net()))
    state.params.eval()
    trainer.evaluate(state, BATCHES[:1], averaged=True)
    spoiled = BATCHES[1] | {"x": np.nan * BATCHES[1]["x"]}
    average = trainer.reestimate(state, [BATCHES[0], spoiled], steps=2).params
    hidden = BATCHES[0]["x"] @ np.array(js.averaged_params(state).first.kernel[...])
    assert_close((average.norm.mean[...], average.norm.var[...]), (hidden.mean(0), hidden.var(0)))
    assert_equal(values(average.last), values(js.averaged_params(state).last))
    with raises("the batches ran out after 4 of 500 steps"):
        trainer.reestimate(state, iter(BATCHES))


def test_ties_survive_nesting_but_not_rearranging():
    def linear(seed):
        return nnx.Linear(3, 3, rngs=nnx.Rngs(seed))

    def trained(model):
        return trainer.step(trainer.init(model), BATCHES[0])[0].params

    trainer = js.Trainer(nnx_loss, js.sgd(0.1))
    pair = trained(nnx.Sequential(*[linear(0)] * 2))
    first, second = trained(nnx.Sequential(linear(1), pair)).layers[1].layers
    assert_equal(values(first), values(second))
    first, second = trained(nnx.Sequential(linear(1), pair.layers[1])).layers
    assert (first.kernel[...] != second.kernel[...]).all()


def test_freezing_half_a_tie_is_refused():
    with raises("picks 'last/bias' but not 'first/bias', which is the same variable"):
        js.Trainer(nnx_loss, js.freeze(js.sgd(0.1), "last")).init(Tied())


def test_streams_beside_a_module_and_in_evaluation():
    def noise(params, x):
        return params["rngs"].normal(x.shape) + 0 * params["w"]

    trainer = js.Trainer(lambda *args: noise(*args).mean(), js.sgd(0.1), microbatches=2)
    state, x = trainer.init({"w": 0.0, "rngs": nnx.Rngs(0)}), np.ones(3)
    state, first = trainer.step(state, x)
    state, second = trainer.step(state, x)
    assert first["loss"] != second["loss"]
    assert len(set(trainer.predict(state, [x, x], noise))) == 6
    assert trainer.evaluate(state, [x]) != trainer.evaluate(state, [x, x])


def test_a_mask_need_only_cover_the_params():
    mask = jax.tree.map(lambda x: x.ndim > 1, nnx.state(Net(), nnx.Param))
    rows = js.describe(js.adamw(0.1, mask=mask), Net()).rows
    assert [name for name, row in rows.items() if row.decay] == ["first/kernel", "last/kernel"]


def test_variables_that_cannot_be_meant():
    def loss(model, _):
        model.total.set_value(model.total[...] + 0.5)
        return model.w[...]

    trainer = js.Trainer(loss, js.sgd(0.1))
    with raises("this model has no weights"):
        trainer.init(nnx.Dict(w=jnp.ones(())))
    with raises("floats for the model's variable 'total', which began as int32"):
        trainer.step(trainer.init(nnx.Dict(w=nnx.Param(1.0), total=nnx.Variable(0))), None)


def test_what_the_loss_adds_or_writes_into_a_param_is_discarded():
    def loss(model, _):
        value = model.w[...]
        model.seen = nnx.Intermediate(value)
        model.w[...] = 100.0
        return value

    trainer = js.Trainer(loss, js.sgd(0.25))
    state, _ = trainer.step(trainer.init(nnx.Dict(w=nnx.Param(jnp.ones(())))), None)
    assert jax.tree.leaves(state.params) == [0.75]


def test_statistics_for_schedule_free_weights():
    trainer = js.Trainer(
        lambda w, _, model_state: js.Loss(w, model_state=w), js.schedule_free_adamw(0.5)
    )
    state = trainer.init(0.0, model_state=0.0)
    for _ in range(2):
        state, _ = trainer.step(state, None)
    final = trainer.reestimate(state, [None], averaged=False, steps=1)
    assert_close((final.params, js.eval_params(final), final.model_state), (-0.75,) * 3)
