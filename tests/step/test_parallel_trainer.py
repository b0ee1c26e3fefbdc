"""`Trainer` on a mesh of four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.collectives import collectives
from jaxopt_suite import parallel
from tests import parallel_support as checks
from tests.parallel_support import PARAMS, SHARDS, by_hand, loss_fn, make_batch, step_once, trained
from tests.sampling import covering, rotating
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.cpu

MESH = parallel.data_mesh()
SGD = js.sgd(0.1, momentum=0.9)
BOTH_MODES = pytest.mark.parametrize("per_device", [False, True])


def exchanged(trainer, params, batch):
    state = trainer.init(jax.eval_shape(lambda: params))
    return collectives(jax.jit(trainer.step).lower(state, trainer.place(batch)).compile())


@pytest.mark.halved
@covering(**checks.LAYOUTS)
def test_equals_one_device(shard, per_device, microbatches):
    checks.check_equals_one_device(MESH, shard, per_device, microbatches)


@pytest.mark.halved
@BOTH_MODES
def test_an_inf_on_one_device_skips_on_all(per_device):
    checks.check_an_inf_on_one_device_skips_on_all(MESH, per_device)


@pytest.mark.halved
@BOTH_MODES
def test_dropout_masks_differ(per_device):
    checks.check_dropout_masks_differ(MESH, per_device)


@pytest.mark.halved
@BOTH_MODES
def test_batch_norm(per_device):
    checks.check_batch_norm(MESH, per_device)


def test_accessors():
    checks.check_accessors(MESH)


@pytest.mark.parametrize(
    ("opt", "shard", "dtype"),
    [
        (js.adam(0.1), "optimizer", "float32"),
        (js.adam(0.1, state_dtype="int8"), "parameters", "bfloat16"),
        (js.accumulate(js.average_weights(js.sgd(0.1), 0.9), 2), "optimizer", "float32"),
        (optax.MultiSteps(optax.adamw(0.1), 2), "parameters", "float32"),
    ],
)
def test_each_device_holds_its_share(opt, shard, dtype):
    checks.check_memory(MESH, opt, shard, dtype)


@pytest.mark.halved
@BOTH_MODES
def test_batches_that_do_not_divide_give_the_exact_mean(per_device):
    def pulled(w, x):
        return jnp.mean((w - x) ** 2) / 2

    for microbatches, size in [(1, 10), (4, 10), (1, 1)]:
        options = dict(mesh=MESH, per_device=per_device, microbatches=microbatches)
        trainer, x = js.Trainer(pulled, js.sgd(1.0), **options), np.arange(1.0, size + 1) ** 2
        assert_close(trainer.step(trainer.init(0.0), x)[0].params, x.mean())


def test_a_remainder_weighs_as_the_shares_do_when_the_loss_sums_over_devices():
    def pulled(w, x):
        total, count = lax.psum((jnp.sum((w - x) ** 2) / 2, (x > 0).sum()), "data")
        return js.Loss(total / count, weight=count)

    trainer, x = js.Trainer(pulled, js.sgd(1.0), mesh=MESH, per_device=True), np.arange(1.0, 11)
    state = trainer.init(0.0)
    assert_close(trainer.evaluate(state, [x[:9], x[9:]])["loss"], np.mean(x**2) / 2)
    assert_close(trainer.step(state, x)[0].params, x.mean())


def test_per_device_model_states_are_averaged_by_weight():
    def tracked(w, x, model_state):
        new = {**model_state, "mean": x.sum() / (x > 0).sum(), "calls": model_state["calls"] + 1}
        return js.Loss(w * new["mean"], weight=(x > 0).sum(), model_state=new)

    trainer = js.Trainer(tracked, js.sgd(1.0), mesh=MESH, per_device=True)
    before = {"mean": 0.0, "calls": 0, "fixed": np.array([0.1, np.inf], np.float32)}
    state = trainer.init(0.0, model_state=before)
    state, _ = trainer.step(state, np.array([0.0, 0, 1, 0, 2, 3, 0, 10]))
    assert_equal(state.model_state, {**before, "mean": 4.0, "calls": 1})
    state, metrics = trainer.step(state, np.zeros(8))
    assert_equal((state.params, state.model_state["mean"], metrics["skipped"]), (-4, 4, False))


@pytest.mark.halved
@pytest.mark.parametrize("shard", SHARDS)
def test_per_device_reduces_once_in_float32_outside_the_loop(shard):
    options = dict(mesh=MESH, shard=shard, per_device=True, compute_dtype="bfloat16")
    trainer = js.Trainer(loss_fn, SGD, microbatches=3, **options)
    found = exchanged(trainer, PARAMS, make_batch(24))
    assert {c.repeats for c in found} == {1}
    reduced = [c for c in found if "reduce" in c.kind and c.size > 1]
    assert {c.dtype for c in reduced} == {"f32"}
    whole = [c.size * (4 if c.kind == "reduce-scatter" else 1) for c in reduced]
    assert sorted(whole) == sorted(x.size for x in PARAMS.values())


def test_by_default_the_gradient_is_reduced_once_too():
    found = exchanged(js.Trainer(loss_fn, SGD, mesh=MESH, microbatches=3), PARAMS, make_batch(24))
    assert [c.repeats for c in found if c.size == PARAMS["kernel"].size] == [1]


@pytest.mark.halved
@covering(shard=rotating(SHARDS, 2), per_device=[False, True], strength=1)
def test_devices_exchange_rows_not_tables(shard, per_device):
    options = dict(mesh=MESH, shard=shard, per_device=per_device, microbatches=2, sparse="table")
    trainer = js.Trainer(loss_fn, SGD, **options)
    params = {**PARAMS, "table": np.pad(PARAMS["table"], [(0, 4000), (0, 0)])}
    state = trainer.init(params)
    step = jax.jit(trainer.step).lower(state, trainer.place(make_batch(19))).compile()
    assert max(c.size for c in collectives(step)) <= 19 * 3 * 8
    for seed in range(2):
        state, _ = step(state, trainer.place(make_batch(19, seed)))
    result = jax.device_get(state.params)
    result["table"] = result["table"][: checks.VOCABULARY]
    assert_close(result, by_hand(SGD, (19, 19), "table")[0])


@pytest.mark.halved
@pytest.mark.parametrize(
    ("opt", "sparse"),
    [
        (js.accumulate(js.adam(0.1, eps=1e-3), 2), "table"),
        (optax.adafactor(0.1, min_dim_size_to_factor=8), None),
    ],
)
def test_other_kinds_of_state(opt, sparse):
    trainer = js.Trainer(loss_fn, opt, mesh=MESH, shard="optimizer", sparse=sparse)
    state, loss = trained(trainer, (8,) * 4)
    assert_close((state.params, loss), by_hand(opt, (8,) * 4, sparse))


@pytest.mark.cpu_code
def test_small_state_and_residuals_are_updated_where_they_lie():
    opt = js.adam(0.01, state_dtype="int8")
    w = jnp.asarray(np.random.default_rng(0).normal(size=(64, 128)), jnp.bfloat16)
    x, results = np.ones(4, np.float32), []
    for options in ({}, dict(mesh=MESH, shard="parameters")):
        trainer = js.Trainer(lambda w, x: jnp.sum(w * w) * x.mean(), opt, **options)
        state = trainer.init(w)
        step = jax.jit(trainer.step).lower(state, trainer.place(x)).compile()
        for _ in range(3):
            state, _ = step(state, trainer.place(x))
        results.append((state.params, js.slots(state)))
    assert_close(*results)
    assert max(c.size for c in collectives(step)) == 1


@pytest.mark.halved
@pytest.mark.parametrize(
    ("types", "shard", "per_device"),
    [
        ((AxisType.Auto, AxisType.Auto), None, False),
        ((AxisType.Auto, AxisType.Auto), "parameters", True),
        ((AxisType.Explicit, AxisType.Explicit), "optimizer", True),
        ((AxisType.Explicit, AxisType.Auto), "parameters", False),
    ],
)
def test_the_sharding_over_further_axes_is_kept(types, shard, per_device):
    mesh = jax.make_mesh((2, 2), ("model", "data"), types)
    table = jax.device_put(PARAMS["table"], NamedSharding(mesh, P(None, "model")))
    trainer = js.Trainer(loss_fn, SGD, mesh=mesh, shard=shard, per_device=per_device)
    state, loss = trained(trainer, (19, 19), {**PARAMS, "table": table})
    assert_close((state.params, loss), by_hand(SGD, (19, 19)))
    assert state.params["table"].sharding.spec == P(
        "data" if shard == "parameters" else None, "model"
    )
    assert js.slots(state)["momentum"]["table"].sharding.spec == P(shard and "data", "model")
    assert_equal(table, PARAMS["table"])


@pytest.mark.halved
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_function_makes_the_weights_already_sharded(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    constrain = lax.with_sharding_constraint if kind == AxisType.Auto else jax.sharding.reshard

    def make_params():
        return constrain(jax.random.normal(jax.random.key(0), (6, 4)), P(None, "model"))

    trainer = js.Trainer(lambda w, x: w.sum() * x.mean(), SGD, mesh=mesh, shard="parameters")
    state = trainer.init(make_params)
    assert_close(state.params, jax.random.normal(jax.random.key(0), (6, 4)))
    # Under the caller's jit, or on the host, the weights no longer show their sharding.
    traced, _ = jax.jit(trainer.step)(state, np.ones(2))
    restored, _ = trainer.step(jax.device_get(state), np.ones(2))
    assert [s.params.sharding.spec for s in (state, traced, restored)] == [P("data", "model")] * 3


def test_a_weight_made_by_a_function_is_never_whole_on_one_device():
    seen = []

    def make_params():
        w = jax.random.normal(jax.random.key(0), (8, 4))
        jax.debug.inspect_array_sharding(w, callback=lambda s: seen.append(s.shard_shape((8, 4))))
        return w

    js.Trainer(loss_fn, SGD, mesh=MESH, shard="parameters").init(make_params)
    assert seen == [(2, 4)]


@pytest.mark.halved
@BOTH_MODES
def test_an_explicit_mesh_that_is_current(per_device):
    nn = pytest.importorskip("flax.linen")
    mesh, embed, ids = jax.make_mesh((4,), ("data",)), nn.Embed(8, 2), np.arange(9) % 8

    def summed(params, ids, key):
        return embed.apply(params, ids).sum(1).mean()

    with jax.set_mesh(mesh):
        options = dict(mesh=mesh, shard="parameters", per_device=per_device)
        trainer = js.Trainer(summed, js.sgd(9.0), **options)
        state = trainer.init({"params": {"embedding": jnp.zeros((8, 2))}}, key=jax.random.key(0))
        state, _ = trainer.step(state, jnp.asarray(ids))
        state = js.set_hyperparams(state, learning_rate=18.0)
        state, _ = trainer.step(state, ids)
        loss = trainer.evaluate(state, [parallel.shard_batch(ids[:4], mesh)])["loss"]
    assert_close(state.params["params"]["embedding"], -3.0 * np.array([[2, 2]] + [[1, 1]] * 7))
    assert_close(loss, -7.5)


@BOTH_MODES
def test_closing_over_an_array_on_an_explicit_mesh_is_an_error_that_gives_the_fix(per_device):
    def loss_after_a_step(fixed):
        trainer = js.Trainer(lambda w, x: (w * fixed).sum(), SGD, mesh=mesh, per_device=per_device)
        return trainer.step(trainer.init(2.0), np.ones(4))[1]["loss"]

    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",))):
        with pytest.raises((ValueError, NotImplementedError), match=r"jax.device_get\(array\)"):
            loss_after_a_step(jnp.ones(3))
        assert loss_after_a_step(jax.device_get(jnp.ones(3))) == 6


def test_no_form_of_the_state_or_the_batch_compiles_again(caplog):
    trainer = js.Trainer(loss_fn, SGD, mesh=MESH, shard="parameters", microbatches=2)
    batch = make_batch(8)
    forms = [batch, jax.device_put(batch, jax.devices()[1]), parallel.shard_batch(batch, MESH)]
    placed = [trainer.place(form) for form in forms]
    first, _ = trainer.step(trainer.init(PARAMS), batch)
    saved = jax.tree.map(np.array, first)
    states = [saved, jax.device_put(saved), parallel.replicate(saved, MESH)]
    with jax.log_compiles():
        expected, _ = trainer.step(first, batch)
        for state, form in zip(states, placed, strict=True):
            assert_equal(trainer.step(state, form)[0], expected)
        trainer.step(trainer.init(PARAMS), make_batch(16))
    assert caplog.text.count("Compiling jit(_step)") == 1  # Only the new batch shape.
    assert first.params["table"].is_deleted()


def test_init_leaves_the_callers_arrays_usable():
    w = parallel.replicate(np.ones(4, np.float32), MESH)
    trainer = js.Trainer(lambda w, x: w.sum() * x.mean(), js.average_weights(SGD, 0.5), mesh=MESH)
    trainer.step(trainer.init(w), np.ones(4))
    assert_equal(w, np.ones(4))


@BOTH_MODES
def test_evaluate(per_device):
    trainer = js.Trainer(loss_fn, SGD, mesh=MESH, shard="parameters", per_device=per_device)
    batches = [make_batch(9), make_batch(3, seed=1)]
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    result = trainer.evaluate(trainer.init(PARAMS), [batches[0], trainer.place(batches[1])])
    assert_close(result, {"loss": jax.jit(loss_fn)(PARAMS, whole).value})


def test_mistakes():
    with pytest.raises(ValueError, match=r"needs an axis named 'data'.*\('batch',\)"):
        js.Trainer(loss_fn, SGD, mesh=jax.make_mesh((4,), ("batch",)))
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh"):
        js.Trainer(loss_fn, SGD, mesh=jax.devices())
    with pytest.raises(ValueError, match="shard='optimizer' needs a mesh"):
        js.Trainer(loss_fn, SGD, shard="optimizer")
    with pytest.raises(ValueError, match="per_device=True needs a mesh"):
        js.Trainer(loss_fn, SGD, per_device=True)
    with pytest.raises(ValueError, match="one of None, 'optimizer', 'parameters', got 'weights'"):
        js.Trainer(loss_fn, SGD, mesh=MESH, shard="weights")
    trainer = js.Trainer(loss_fn, SGD, mesh=MESH)
    assert trainer.mesh is MESH
    with pytest.raises(AttributeError):
        trainer.mesh = None
    with pytest.raises(ValueError, match="'x' has 8 examples but 'y' has 4"):
        trainer.place({"x": np.ones(8), "y": np.ones(4)})


def test_a_state_from_a_checkpoint_does_not_compile_again(tmp_path, caplog):
    trainer = js.Trainer(loss_fn, SGD, mesh=MESH, shard="parameters")
    state, _ = trained(trainer, (8,))
    js.checkpoint.save(tmp_path, state)
    restored = js.checkpoint.restore(tmp_path, trainer.init(jax.eval_shape(lambda: PARAMS)))
    assert checks.share(restored.params["table"]) == 1 / 4
    with jax.log_compiles():
        assert_equal(*(trainer.step(s, make_batch(8)) for s in (restored, state)))
    assert "jit(_step)" not in caplog.text


@pytest.mark.parametrize("per_device", rotating([False, True], 1))
def test_every_kind_of_leaf(per_device):
    params = {"z": np.arange(4) * (1 + 1j), "ids": np.arange(4), "none": None, "frozen": np.ones(4)}

    def pulled(params, batch, model_state):
        errors = jnp.abs(params["z"] * params["frozen"] - batch["x"][:, None]) ** 2
        new = {"key": jax.random.split(model_state["key"])[0]}
        return js.Loss(errors.mean(), metrics={"each": errors.mean(0)}, model_state=new)

    results, batch = [], {"x": np.arange(8.0), "none": None}
    for options in ({}, dict(mesh=MESH, shard="parameters", per_device=per_device)):
        opt = js.freeze(js.loss_scale(js.adam(0.1), initial=4), "frozen")
        trainer = js.Trainer(pulled, opt, compute_dtype="float16", microbatches=2, **options)
        state = trainer.init(params, model_state={"key": jax.random.key(0)})
        state, metrics = trainer.step(state, batch)
        results.append((state.params, jax.random.key_data(state.model_state["key"]), metrics))
    assert_close(*results)


def test_per_device_integers_come_from_the_device_with_the_largest_weight():
    def loss(w, x, model_state):
        return js.Loss(w, weight=x.sum(), model_state=lax.axis_index("data"))

    options = dict(mesh=MESH, per_device=True, init={"model_state": 0})
    state, _ = step_once(loss, js.sgd(1.0), 0.0, np.float32([1, 2, 9, 3]), **options)
    assert state.model_state == 2


def test_per_device_a_micro_batch_that_does_not_divide_is_seen_whole():
    def loss(w, x):
        return js.Loss(w, metrics={"examples": len(x), "devices": lax.axis_size("data")})

    _, metrics = step_once(loss, js.sgd(1.0), 0.0, np.ones(6), mesh=MESH, per_device=True)
    assert_close((metrics["examples"], metrics["devices"]), (6, 1))


@pytest.mark.parametrize(("per_device", "axis"), [(False, "data"), (True, "model")])
def test_the_axes_that_a_sharding_constraint_may_name(per_device, axis):
    def loss(w, x):
        return (w * lax.with_sharding_constraint(x, P(None, axis))).mean()

    options = dict(mesh=jax.make_mesh((2, 2), ("data", "model")), per_device=per_device)
    state, _ = step_once(loss, js.sgd(1.0), 0.0, np.arange(8.0).reshape(4, 2), **options)
    assert_close(state.params, -3.5)


def test_a_mesh_draws_the_mask_that_one_device_would():
    def loss(w, x, key):
        return (w * x * jax.random.normal(key, x.shape)).mean()

    init = {"key": jax.random.key(0)}
    alone, _ = step_once(loss, js.sgd(1.0), 0.0, np.arange(6.0), init=init)
    split, _ = step_once(loss, js.sgd(1.0), 0.0, np.arange(6.0), init=init, mesh=MESH)
    assert_close(split.params, alone.params)
