"""`js.parallel.pipeline`, against a Python loop over the stages."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.collectives import collectives
from tests.parallel_support import share
from tests.sampling import rotating
from tests.support import KINDS, RULES, assert_close, assert_equal

pytestmark = pytest.mark.cpu

WIDTH = 8
X = np.random.default_rng(1).normal(size=(12, WIDTH)).astype(np.float32)


def grid(data, stages, kind=AxisType.Auto):
    return jax.make_mesh((data, stages), ("data", "stage"), (kind, kind))


def layer(params, x):
    return x + jnp.tanh(x @ params["kernel"] + params["bias"])


def stack(stages):
    rng = np.random.default_rng(0)
    shapes = {"kernel": (stages, WIDTH, WIDTH), "bias": (stages, WIDTH)}
    return {name: rng.normal(size=shape).astype(np.float32) / 3 for name, shape in shapes.items()}


def in_turn(fn, params, x):
    for i in range(len(jax.tree.leaves(params)[0])):
        x = fn(jax.tree.map(lambda w, i=i: w[i], params), x)
    return x


def piped(mesh, microbatches=3, **options):
    return functools.partial(js.parallel.pipeline, mesh=mesh, microbatches=microbatches, **options)


def by_stage(params, mesh):
    return jax.device_put(params, NamedSharding(mesh, P("stage")))


def value_and_grads(run, fn, params, x):
    def loss(params, x):
        return jnp.sum(run(fn, params, x) * np.arange(len(x), dtype=np.float32)[:, None])

    return jax.jit(jax.value_and_grad(loss, (0, 1)))(params, x)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("data", "devices", "stages", "microbatches", "remat"),
    [(1, 4, 4, 6, True), (1, 4, 4, 1, False), (2, 2, 6, 3, True), (4, 1, 2, 3, False)],
)
def test_values_and_gradients(data, devices, stages, microbatches, remat):
    run = piped(grid(data, devices), microbatches, remat=remat)
    expected = value_and_grads(in_turn, layer, stack(stages), X)
    assert_close(value_and_grads(run, layer, stack(stages), X), expected, atol=1e-4)


@pytest.mark.halved
@pytest.mark.parametrize("current", [False, True])
def test_an_explicit_mesh(current):
    mesh = grid(2, 2, AxisType.Explicit)
    params, x = by_stage(stack(2), mesh), js.parallel.shard_batch(X, mesh)
    with jax.set_mesh(mesh if current else None):
        result = piped(mesh)(layer, params, x)
        found = value_and_grads(piped(mesh), layer, params, x)
    assert result.sharding.spec == P("data", None)
    assert_close(found, value_and_grads(in_turn, layer, stack(2), X), atol=1e-4)


@pytest.mark.halved
@pytest.mark.parametrize("remat", [False, True])
def test_idle_ticks_put_no_nan_into_any_gradient(remat):
    """Each stage is finite only on what the stage before it gives, not on zeros or on the input."""

    def loss(run, stages, x, shared):
        def stage(params, x):
            return (
                10 * params["level"]
                + 10
                + shared * params["gain"] * jnp.sqrt(x - 10 * params["level"])
            )

        return run(stage, stages, x).sum()

    arguments = {"level": jnp.arange(4.0), "gain": jnp.ones(4)}, jnp.arange(1.0, 7.0), 1.5
    runs = piped(grid(1, 4), remat=remat), in_turn
    found, expected = (
        jax.jit(jax.grad(functools.partial(loss, run), (0, 1, 2)))(*arguments) for run in runs
    )
    assert_close(found, expected)


@pytest.mark.halved
@pytest.mark.parametrize("form", ["by name", "by position"])
def test_each_stage_and_micro_batch_has_its_own_key(form):
    def by_name(column, x, *, key):
        return x.at[:, column].set(jax.random.uniform(key))

    fn = by_name if form == "by name" else lambda column, x, k: by_name(column, x, key=k)
    first, second = (
        piped(mesh, key=jax.random.key(0))(fn, jnp.arange(4), jnp.zeros((6, 4)))
        for mesh in (grid(1, 4), grid(2, 2))
    )
    assert len(np.unique(first)) == 12
    assert_equal((first, first[:3]), (second, first[3:]))


def test_a_module_as_the_stage_and_a_tree_as_the_input():
    keys = jax.random.split(jax.random.key(0), 2)
    stages = eqx.filter_vmap(lambda key: eqx.nn.MLP(WIDTH, WIDTH, 4, 1, key=key))(keys)

    def stage(mlp, x):
        return {**x, "hidden": jax.vmap(mlp)(x["hidden"]) * x["mask"][:, None]}

    x = expected = {"hidden": X, "mask": np.arange(12) % 2 == 0}
    for i in range(2):
        expected = stage(
            jax.tree.map(lambda w, i=i: w[i] if eqx.is_array(w) else w, stages), expected
        )
    assert_close(piped(grid(2, 2))(stage, stages, x), expected)


def test_the_backward_pass_keeps_no_copy_of_the_weights_from_each_tick():
    run, weights = piped(grid(2, 2), 12, remat=False), jnp.ones((4, 64, 64))

    def model(w):
        return run(lambda w, x: jnp.tanh(x @ w), w, jnp.ones((12, 64)))

    back = jax.eval_shape(lambda w: jax.vjp(model, w)[1], weights)
    assert sum(x.size for x in jax.tree.leaves(back)) < 3 * weights.size


@pytest.mark.halved
@pytest.mark.parametrize("shape", [(), (WIDTH,), (WIDTH, WIDTH)])
def test_a_weight_that_all_stages_share(shape):
    def loss(run, shared):
        return run(
            lambda w, x: jnp.dot(layer(w, x), jnp.atleast_1d(shared) * jnp.eye(WIDTH)), stack(2), X
        ).sum()

    grads = (
        jax.jit(jax.grad(functools.partial(loss, run)))(np.full(shape, 0.5, "f4"))
        for run in (piped(grid(2, 2)), in_turn)
    )
    assert_close(*grads, atol=1e-4)


def test_nnx_dropout_draws_anew_for_each_micro_batch_and_step():
    def make(key):
        return nnx.Dict(gain=nnx.Param(jnp.ones(())), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(key)))

    def masks(stages, x):
        y = piped(mesh)(lambda stage, x: stage["gain"] * stage["drop"](x), stages, x)
        return js.Loss(y.mean(), metrics={"y": y})

    trainer = js.Trainer(masks, js.sgd(0.0), mesh=(mesh := grid(2, 2)))
    state, rows = trainer.init(nnx.vmap(make)(jax.random.split(jax.random.key(0), 2))), []
    for _ in range(2):
        state, metrics = trainer.step(state, np.ones((6, 256)))
        rows.extend(metrics["y"])
    assert len(np.unique(rows, axis=0)) == 12
    assert 0.2 < np.mean(np.array(rows) > 0) < 0.3


def test_batch_statistics_are_refused_rather_than_lost():
    stages = nnx.vmap(lambda _: nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)))(jnp.arange(2))
    with pytest.raises(ValueError, match="as batch norm does"):
        piped(grid(2, 2))(lambda norm, x: norm(x), stages, X)


def test_second_derivatives():
    runs = piped(grid(2, 2)), in_turn
    hessians = (
        jax.hessian(lambda w, run=run: run(lambda w, x: jnp.sin(w * x), w, X).sum()) for run in runs
    )
    assert_close(*(jax.jit(hessian)(np.float32([0.5, 2.0])) for hessian in hessians))


def test_narrow_weights_gradients_are_summed_in_float32():
    ones = functools.partial(jnp.ones, dtype="bfloat16")
    run = piped(grid(2, 2), 512)
    grads = jax.grad(lambda w: run(jnp.multiply, w, ones(512)).astype(float).sum())(ones(2))
    assert_equal(grads, np.array([512, 512]))  # A bfloat16 sum of ones stops at 256.


@functools.cache
def trained(opt, mesh=None, steps=2, **options):
    run = in_turn if mesh is None else piped(mesh, 2)

    def loss(params, ids):
        return jnp.mean(run(layer, params["stages"], params["table"][ids]).astype(float) ** 2)

    trainer = js.Trainer(loss, opt, mesh=mesh, **options)
    state = trainer.init(
        {"table": X, "stages": stack(4) if mesh is None else by_stage(stack(4), mesh)}
    )
    for step in range(steps):
        state, metrics = trainer.step(state, np.arange(8) + step)
    assert not metrics["skipped"]
    return state


@pytest.mark.parametrize("name", rotating(KINDS, 1))
def test_every_kind_of_rule(name):
    options = {"matrices": "kernel", "stacked": "stages"} if name in ("muon", "soap") else {}
    opt = js.clip(RULES[name](0.01, **options), global_norm=1.0)
    assert_close(trained(opt, grid(2, 2)).params, trained(opt).params, atol=1e-5)


@pytest.mark.halved
@pytest.mark.parametrize(
    "options",
    rotating(
        [
            dict(shard="parameters"),
            dict(shard="optimizer", per_device=True),
            dict(microbatches=2, sparse="table"),
        ],
        2,
    ),
)
def test_with_the_trainers_options(options):
    opt, mesh = js.sgd(0.1), grid(2, 2, AxisType.Explicit)
    assert_close(trained(opt, mesh, **options).params, trained(opt).params)


def test_with_loss_scaling():
    opt = js.loss_scale(js.sgd(0.1), initial=256)
    found, expected = trained(opt, grid(2, 2), 1, compute_dtype="float16"), trained(opt, steps=1)
    assert_close(found.params, expected.params, atol=2e-3)


@pytest.mark.parametrize("devices", rotating([2, 4], 1))
def test_a_device_holds_only_its_own_stages(devices):
    mesh = jax.make_mesh((devices,), ("stage",), devices=jax.devices()[:devices])
    state = trained(js.adam(0.1), mesh, data_axis=None)
    held = state.params["stages"], [slot["stages"] for slot in js.slots(state).values()]
    assert share(held) == 1 / devices


def test_only_activations_travel_between_stages():
    mesh, wide = (
        grid(1, 4),
        jax.ShapeDtypeStruct(
            (4, 64, 64), "float32", sharding=NamedSharding(grid(1, 4), P("stage"))
        ),
    )
    trainer = js.Trainer(
        lambda w, x: piped(mesh)(lambda w, x: x @ w, w, x).mean(), js.adam(0.1), mesh=mesh
    )
    step = (
        jax.jit(trainer.step).lower(trainer.init(wide), trainer.place(np.ones((6, 64)))).compile()
    )
    in_loops = {(c.kind, c.size) for c in collectives(step) if c.repeats > 1}
    assert ("collective-permute", 2 * 64) in in_loops
    assert max(c.size for c in collectives(step)) <= 6 * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(stage_params=stack(3)), "3 stages do not divide among the 2 devices along 'stage'"),
        (dict(microbatches=5), "12 examples do not divide into 5 micro-batches"),
        (dict(microbatches=0), "microbatches must be"),
        (dict(axis="pipe"), r"no axis 'pipe'.*\('data', 'stage'\)"),
        (
            dict(stage_params={**stack(2), "bias": X}),
            r"per stage, but 'bias' has shape \(12, 8\) and",
        ),
        (dict(x=1.0), r"per example, but 'x' has shape \(\)"),
        (
            dict(stage_fn=lambda _, x: x[:, :2]),
            r"takes float32\[4, 8\] but returns float32\[4, 2\]",
        ),
        (dict(stage_fn=lambda _, x: x.astype("bfloat16")), r"returns bfloat16\[4, 8\]"),
        (dict(key=0), "key must come from"),
    ],
)
def test_mistakes(changes, message):
    given = dict(stage_fn=layer, stage_params=stack(2), x=X, mesh=grid(2, 2), microbatches=3)
    with pytest.raises((ValueError, TypeError), match=message):
        js.parallel.pipeline(**given | changes)
