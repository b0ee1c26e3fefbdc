"""Flax's FP8 layers, whose statistics get their next values in the place of gradients."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.linen import fp8_ops
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from tests.sampling import rotating

STATISTICS = fp8_ops.OVERWRITE_WITH_GRADIENT
DOT = functools.partial(fp8_ops.Fp8DirectDotGeneralOp, amax_history_length=4)
MODEL = nn.Dense(4, use_bias=False, dot_general_cls=DOT)
RATE = 2.0**-6


def batch(step, size=8):
    """Its examples count unequally, so that no two micro-batches have the same weight."""
    rng = np.random.default_rng(step)
    x, y = rng.normal(size=(2, size, 4)).astype(np.float32)
    return {"x": 3 * x, "y": y, "counts": np.arange(1, size + 1, dtype=np.float32) ** 2}


def loss_of(outputs, batch):
    errors = jnp.sum((outputs - batch["y"]) ** 2, 1)
    weight = batch["counts"].sum()
    return js.Loss(errors @ batch["counts"] / weight, weight=weight)


def loss_fn(variables, batch):
    return loss_of(MODEL.apply(variables, batch["x"]), batch)


@functools.cache
def start():
    return jax.device_get(jax.jit(MODEL.init)(jax.random.key(0), batch(0)["x"]))


@jax.jit
def gradient(variables, batch):
    return jax.grad(lambda x: loss_fn(x, batch).value)(variables)


@functools.cache
def by_flax(steps, size=8, rule=optax.sgd):
    state = TrainState.create(apply_fn=None, params=start(), tx=rule(RATE))
    step = jax.jit(lambda state, batch: state.apply_gradients(grads=gradient(state.params, batch)))
    for i in range(steps):
        state = step(state, batch(i, size))
    return jax.device_get(state.params)


def trained(trainer, steps, size=8, params=None):
    state = trainer.init(start() if params is None else params)
    for i in range(steps):
        state, _ = trainer.step(state, batch(i, size))
    return state


def assert_close(actual, expected, rtol=1e-5):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=rtol), actual, expected)


def layer(variables):
    return variables[STATISTICS]["Fp8DirectDotGeneralOp_0"]


def leaves(weight, history, name="output_grad_amax_history"):
    """A model or a gradient, of one weight and one history."""
    history = {name: np.array(history, np.float32)}
    return {"params": np.array([weight], np.float32), STATISTICS: history}


def values(tree):
    (history,) = tree[STATISTICS].values()
    return tree["params"].item(), history.tolist()


@pytest.mark.halved
@pytest.mark.parametrize("route", ["trainer", *rotating(["apply", "update"], 1)])
def test_a_model_follows_flaxs_train_state(route):
    opt, params = js.adam(RATE), start()
    state = opt.init(params)
    if route == "trainer":
        params = trained(js.Trainer(loss_fn, opt), 20).params
    for i in range(20 * (route != "trainer")):
        if route == "apply":
            params, state = opt.apply(gradient(params, batch(i)), state, params)
        else:
            updates, state = opt.update(gradient(params, batch(i)), state, params)
            params = optax.apply_updates(params, updates)
    assert_close(params, by_flax(20, rule=optax.adam), rtol=1e-4)
    assert not jax.tree.leaves(js.slots(state)["momentum"][STATISTICS])


def summed_over_devices(variables, batch):
    own = loss_fn(variables, batch)
    total, weight = jax.lax.psum((own.value * own.weight, own.weight), "data")
    return js.Loss(total / weight, weight=weight)


SPLITS = {
    "summed": {"mesh": True, "per_device": True, "loss_fn": summed_over_devices},
    "replicated": {"mesh": True},
    "optimizer": {"mesh": True, "shard": "optimizer", "microbatches": 2},
    "parameters": {"mesh": True, "shard": "parameters"},
    "per_device_parameters": {"mesh": True, "shard": "parameters", "per_device": True},
}
ALWAYS = {
    "microbatches": {"microbatches": 4},
    "per_device": {"mesh": True, "per_device": True, "microbatches": 2},
}


@pytest.mark.halved
@pytest.mark.parametrize("split", [*ALWAYS, *rotating(SPLITS, 1)])
def test_the_statistics_are_those_of_the_whole_batch(split):
    options = {"loss_fn": loss_fn} | (ALWAYS | SPLITS)[split]
    options = {**options, "mesh": js.parallel.data_mesh() if "mesh" in options else None}
    state = trained(js.Trainer(opt=js.sgd(RATE), **options), 4, size=9)
    assert_close(state.params, by_flax(4, size=9))


def test_output_gradients_are_quantised_alike_while_the_loss_scale_grows():
    opt = js.loss_scale(js.sgd(RATE), initial=1, growth=16, period=1)
    params = jax.device_get(trained(js.Trainer(loss_fn, opt), 4, size=9).params)
    for name in ("output_grad_amax_history", "output_grad_scale"):
        layer(params)[name] = layer(params)[name] / 16**4
    assert_close(params, by_flax(4, size=9))


def test_backing_off_leaves_the_statistics_and_cannot_make_gradients_underflow():
    opt, params = js.loss_scale(js.sgd(1.0), initial=2**20), leaves(0, [2**20, 0])
    state = opt.init(params)
    for _ in range(20):  # FP8 saturates, so only the statistics show the overflow.
        params, state = opt.apply(leaves(1, [np.inf, 2**20]), state, params)
    assert values(params) == (0, [2**20, 0])
    assert values(opt.apply(leaves(1, [1, 2**20]), state, params)[0]) == (-1, [1, 2**12])


def test_the_trainer_neither_casts_nor_measures_nor_averages_them():
    def loss(variables, batch):
        assert {x.dtype.name for x in layer(variables).values()} == {"float32"}
        return loss_fn(variables, batch)

    opt = js.average_weights(js.schedule_free_adamw(RATE), 0.5)
    trainer = js.Trainer(loss, opt, compute_dtype="bfloat16")
    state, metrics = trainer.step(trainer.init(start()), batch(0))
    grad = gradient(start(), batch(0))["params"]["kernel"]
    np.testing.assert_allclose(metrics["grad_norm"], np.linalg.norm(grad), rtol=0.05)
    kept = jax.device_get(layer(state.params))
    assert kept["input_amax_history"][0] == np.abs(batch(0)["x"]).max()
    assert_close([layer(js.averaged_params(state)), layer(js.eval_params(state))], [kept] * 2, 0)

    state, metrics = trainer.step(state, {**batch(1), "y": np.full((8, 4), np.nan, np.float32)})
    assert metrics["skipped"]
    assert_close(layer(state.params), kept, 0)


WRAPPED = {
    "decay": js.sgd(0.5, weight_decay=0.5),
    "clip": js.clip(js.sgd(1.0), global_norm=1.0),
    "optax": js.skip_nonfinite(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0, 0.9))),
    "loss_scale": js.loss_scale(js.sgd(2.0), initial=2),
    "partition": js.partition({"weights": ("^params", js.sgd(1.0))}),
    "constrain": js.constrain(js.sgd(1.0), lambda x: jax.tree.map(jnp.abs, x)),
    "mask": js.sgd(0.5, weight_decay=0.5, mask={"params": True}),
}


@pytest.mark.parametrize("name", rotating(WRAPPED, 3))
def test_wrappers_pass_them_on_untouched(name):
    opt, params = WRAPPED[name], leaves(2, [3, 1])
    assert values(opt.apply(leaves(1, [8, 3]), opt.init(params), params)[0]) == (1, [8, 3])


def test_a_frozen_layer_keeps_its_statistics_current_unless_they_are_picked_alone():
    params = leaves(2, [3, 1])
    for selector, expected in {".": (2, [8, 3]), STATISTICS: (1, [3, 1])}.items():
        opt = js.freeze(js.sgd(1.0), selector)
        assert values(opt.apply(leaves(1, [8, 3]), opt.init(params), params)[0]) == expected
        row = js.describe(opt, params).rows[f"{STATISTICS}/output_grad_amax_history"]
        assert (row.rule, row.state_bytes) == ("assigned" if selector == "." else "frozen", 0)


def test_a_layer_that_did_not_run_keeps_its_statistics():
    opt, params = js.sgd(1.0), leaves(2, [3, 1])
    assert values(opt.apply(leaves(1, [0, 0]), opt.init(params), params)[0]) == (1, [3, 1])


def test_an_update_needs_the_old_values_and_never_rounds_a_scale_to_zero():
    opt, params, grads = js.sgd(1.0), leaves(2, [1]), leaves(1, [1e-9])
    updates, _ = opt.update(grads, opt.init(params), params)
    assert 0 < values(optax.apply_updates(params, updates))[1][0] < 2e-7
    with pytest.raises(ValueError, match="FP8 statistics needs the weights"):
        opt.update(grads, opt.init(params))


def test_a_window_assigns_its_maximum_when_it_closes():
    opt, params = js.skip_nonfinite(js.accumulate(js.sgd(1.0), 2)), leaves(2, [3, 1])
    state, seen = opt.init(params), []
    for amax in (9, np.nan, 5, 2, 4):
        params, state = opt.apply(leaves(1, [amax, values(params)[1][0]]), state, params)
        seen.append(values(params))
    assert seen == [(2, [3, 1]), (2, [3, 1]), (1, [9, 3]), (1, [9, 3]), (0, [4, 9])]


def test_all_reduce_assigns_the_maximum_over_the_devices_that_count():
    opt, params = js.all_reduce(js.skip_nonfinite(js.sgd(1.0)), "data"), leaves(2, [3, 1])

    @jax.jit
    @jax.shard_map(mesh=js.parallel.data_mesh(), in_specs=P("data"), out_specs=P())
    def step(grads, weight):
        grads = jax.tree.map(lambda x: x[0], grads)
        return opt.apply(grads, opt.init(params), params, weight=weight[0])[0]

    grads = jax.tree.map(lambda *x: np.stack(x), *(leaves(1, [x, 3]) for x in (5, 7, np.nan, 6)))
    assert values(step(grads, np.array([2, 1, 0, 1]))) == (1, [7, 3])
    assert values(step(grads, np.ones(4, int))) == (2, [3, 1])


def twice(apply, variables, x):
    return apply(variables, apply(variables, x))


def looped(apply, variables, x):
    return jax.lax.scan(lambda x, _: (jax.checkpoint(apply)(variables, x), None), x, length=2)[0]


@functools.cache
def of_two_layers():
    """The next statistics of two layers that start alike, stacked."""

    def loss(pair):
        return loss_of(MODEL.apply(pair[1], MODEL.apply(pair[0], batch(0)["x"])), batch(0)).value

    return jax.tree.map(lambda *x: np.stack(x), *map(layer, jax.jit(jax.grad(loss))([start()] * 2)))


@pytest.mark.parametrize("run", rotating([twice, looped], 1))
def test_a_layer_that_runs_twice_gets_the_larger_statistics(run):
    trainer = js.Trainer(lambda v, b: loss_of(run(MODEL.apply, v, b["x"]), b), js.sgd(RATE))
    expected = jax.tree.map(lambda x: x.max(0), of_two_layers())
    assert_close(layer(trained(trainer, 1).params), expected)


def piped(stage_fn, stages, x):
    mesh = jax.make_mesh((2,), ("stage",), (AxisType.Auto,), devices=jax.devices()[:2])
    return js.parallel.pipeline(stage_fn, stages, x, mesh=mesh, microbatches=2)


@pytest.mark.parametrize(
    "run",
    [
        jax.vmap(jax.jit(MODEL.apply), (None, 0)),
        lambda variables, x: piped(lambda _, x: MODEL.apply(variables, x), jnp.ones(2), x),
    ],
    ids=["vmap", "closed over by a stage"],
)
def test_a_layer_whose_copies_would_be_summed_is_refused(run):
    with pytest.raises(ValueError, match="Call the layer on the whole batch"):
        trained(js.Trainer(lambda v, b: loss_of(run(v, b["x"]), b), js.sgd(RATE)), 1)


def test_a_pipelines_stages_get_the_statistics_of_the_whole_batch():
    def loss(stages):
        return loss_of(piped(MODEL.apply, stages, batch(0)["x"]), batch(0)).value

    grads = jax.jit(jax.grad(loss))(jax.tree.map(lambda x: np.stack([x, x]), start()))
    assert_close(layer(grads), of_two_layers())


def bridged():
    model = nnx.bridge.ToNNX(MODEL)
    for name, x in nnx.bridge.variables.linen_vars_to_nnx_attrs(start()).items():
        setattr(model, name, nnx.data(x))
    return jax.tree.map(jnp.array, model)


def test_nnxs_optimizer_assigns_them():
    model = bridged()
    grads = jax.tree.map(lambda x: jnp.full_like(x, 3), nnx.state(model))
    nnx.Optimizer(model, js.sgd(RATE), wrt=nnx.Variable).update(model, grads)
    assert model.Fp8DirectDotGeneralOp_0["input_scale"][...] == 3


def test_a_layer_in_an_nnx_module_follows_flax():
    trainer = js.Trainer(lambda model, b: loss_of(model(b["x"]), b), js.sgd(RATE))
    found = nnx.to_pure_dict(nnx.state(trained(trainer, 4, size=9, params=bridged()).params))
    assert_close(found["Fp8DirectDotGeneralOp_0"], layer(by_flax(4, size=9)))


@pytest.mark.parametrize("store", ["pickle", "to_bytes", "checkpoint"])
def test_a_state_with_moments_for_them_opens_and_trains_on(store, tmp_path):
    """Releases trained these leaves, so their state is that of a model with other names."""
    opt = js.average_weights(js.accumulate(optax.sgd(1.0, momentum=0.5), 1), 0.5)
    params, grads = leaves(2, [3, 1], "amax"), leaves(1, [8, 3], "amax")

    def renamed(tree, old, new):
        def swap(node):
            return {new if k == old else k: x for k, x in node.items()} if is_model(node) else node

        def is_model(node):
            return isinstance(node, dict) and old in node

        return jax.tree.map(swap, tree, is_leaf=is_model)

    plain = renamed(params, STATISTICS, "_")
    state = renamed(opt.apply(plain, opt.init(plain), plain)[1], "_", STATISTICS)
    if store == "pickle":
        state = pickle.loads(pickle.dumps(state))
    elif store == "to_bytes":
        state = serialization.from_bytes(opt.init(params), serialization.to_bytes(state))
    else:
        js.checkpoint.save(tmp_path, state, step=1)
        with pytest.warns(js.checkpoint.CheckpointWarning, match="dropped"):
            state = js.checkpoint.restore(tmp_path, opt.init(params))
    params, state = opt.apply(grads, state, params)
    assert values(params) == (2 - (1 + 0.5 * 2), [8, 3])
    assert jax.tree.structure(state) == jax.tree.structure(opt.init(params))
