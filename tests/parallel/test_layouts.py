"""Keeping the user's layout, choosing our own, and data axes of any name and number."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.collectives import collectives
from jaxopt_suite import parallel
from tests.parallel_support import PARAMS, SHARDS, by_hand, loss_fn, make_batch, trained
from tests.platforms import code_for
from tests.sampling import covering, rotating
from tests.support import assert_close, assert_equal, compilations

pytestmark = pytest.mark.cpu

MESH = parallel.data_mesh()
SGD = js.sgd(0.1, momentum=0.9)


def auto_mesh(**sizes):
    return jax.make_mesh((*sizes.values(),), (*sizes,), (AxisType.Auto,) * len(sizes))


def specs(tree):
    return jax.tree.map(lambda x: x.sharding.spec, tree)


def layout(mesh, shapes, opt=SGD, **options):
    """The specs of the weights and of the momentum, for weights given as `(shape, spec)`."""

    def described(shape, spec=()):
        return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec)))

    params = {name: described(*x) for name, x in shapes.items()}
    state = js.Trainer(loss_fn, opt, mesh=mesh, **options).init(params)
    return specs((state.params, state.opt_state.inner.slots["momentum"]))


@pytest.mark.halved
@covering(shard=SHARDS, per_device=[False, True], strength=1)
def test_a_split_over_the_data_axis_is_kept_and_the_state_follows(shard, per_device):
    table = jax.device_put(PARAMS["table"], NamedSharding(MESH, P(None, "data")))
    trainer = js.Trainer(loss_fn, SGD, mesh=MESH, shard=shard, per_device=per_device)
    state, loss = trained(trainer, (8, 8), {**PARAMS, "table": table})
    assert_close((state.params, loss), by_hand(SGD, (8, 8)))
    weights, momentum = specs((state.params, js.slots(state)["momentum"]))
    assert weights["table"] == momentum["table"] == P(None, "data")
    assert weights["kernel"] == P("data" if shard == "parameters" else None, None)
    assert momentum["kernel"] == P(shard and "data", None)


@pytest.mark.parametrize("how", ["constraint", "jit", "device_put"])
def test_a_function_may_split_its_weights_over_the_data_axis(how):
    columns = NamedSharding(MESH, P(None, "data"))
    make = {
        "constraint": lambda: lax.with_sharding_constraint(jnp.ones((8, 4)), columns.spec),
        "jit": jax.jit(lambda: jnp.ones((8, 4)), out_shardings=columns),
        "device_put": jax.jit(lambda: jax.device_put(jnp.ones((8, 4)), columns)),
    }[how]
    state = js.Trainer(loss_fn, SGD, mesh=MESH, shard="parameters").init(make)
    assert state.params.sharding.spec == columns.spec


def test_init_sharded_follows_a_split_over_the_data_axis():
    w = jax.device_put(np.ones((8, 4), np.float32), NamedSharding(MESH, P(None, "data")))
    assert parallel.init_sharded(optax.adam(0.1), w, MESH)[0].nu.sharding.spec == P(None, "data")


def test_evaluating_an_average_does_not_pass_for_a_layout_of_the_users():
    trainer = js.Trainer(loss_fn, js.average_weights(SGD, 0.5), mesh=MESH, shard="optimizer")
    state, _ = trained(trainer, (8,))
    trainer.evaluate(state, [make_batch(8)], averaged=True)
    with compilations() as compiled:
        state, _ = trainer.step(jax.device_get(state), make_batch(8))
    assert state.params["table"].is_fully_replicated
    assert not compiled


def test_a_scanned_axis_is_split_only_if_no_other_divides():
    shapes = {
        "kernel": ((64, 8, 8),),
        "last": ((64, 7, 8),),
        "none": ((64, 7, 7),),
        "scale": ((64, 128),),
        "matrix": ((32, 128),),
        "table": ((96, 8, 8),),
    }
    expected = {
        "kernel": P(None, "data", None),
        "last": P(None, None, "data"),
        "none": P("data", None, None),
        "scale": P(None, "data"),
        "matrix": P("data", None),
        "table": P("data", None, None),
    }
    assert layout(MESH, shapes, shard="parameters", sparse="table") == (expected, expected)


def test_layers_are_gathered_one_at_a_time():
    def scanned(layers, x):
        def layer(x, w):
            return jnp.tanh(x @ w["kernel"] + w["bias"]), None

        return lax.scan(jax.checkpoint(layer), x, layers)[0].mean()

    layers = {"kernel": jnp.ones((16, 8, 8)), "bias": jnp.ones((16, 8))}
    layers = jax.tree.map(lambda x: jnp.tile(x, (1, *[4] * (x.ndim - 1))), layers)
    trainer = js.Trainer(scanned, SGD, mesh=MESH, shard="parameters")
    step = jax.jit(trainer.step).lower(trainer.init(layers), trainer.place(np.ones((512, 32))))
    gathers = [c for c in collectives(step.compile()) if c.kind == "all-gather"]
    assert gathers
    assert all(c.repeats == 16 and 16 not in c.shape for c in gathers)


@pytest.mark.parametrize(
    ("shard_axis", "entry"), [(None, "fsdp"), ("replica", "replica"), (("replica", "fsdp"),) * 2]
)
def test_which_of_several_data_axes_split_the_state(shard_axis, entry):
    mesh = AbstractMesh((2, 4, 2), ("replica", "fsdp", "model"))
    shapes = {"free": ((16, 4), (None, "model")), "own": ((16, 4), (None, "replica"))}
    axes = dict(data_axis=("replica", "fsdp"), shard_axis=shard_axis)
    expected = {"free": P(entry, "model"), "own": P(None, "replica")}
    assert layout(mesh, shapes, shard="parameters", **axes) == (expected, expected)
    state = parallel.init_sharded(SGD, jax.ShapeDtypeStruct((16,), "float32"), mesh, **axes)
    assert state.slots["momentum"].sharding.spec == P(entry)


@pytest.mark.parametrize("sparse", rotating([None, "table"], 1, "sparse"))
@pytest.mark.parametrize("per_device", rotating([False, True], 1))
def test_several_data_axes(per_device, sparse):
    options = dict(data_axis=("replica", "fsdp"), shard="parameters", per_device=per_device)
    trainer = js.Trainer(loss_fn, SGD, mesh=auto_mesh(fsdp=2, replica=2), sparse=sparse, **options)
    state, loss = trained(trainer, (8, 7))
    assert_close((state.params, loss), by_hand(SGD, (8, 7), sparse))


def test_a_loss_on_each_device_sees_every_data_axis():
    axes, x = ("replica", "fsdp"), np.arange(8.0) ** 2

    def spread(w, x):
        return w * lax.pmean(jnp.mean((x - lax.pmean(x.mean(), axes)) ** 2), axes)

    options = dict(mesh=auto_mesh(replica=2, fsdp=2), data_axis=axes, per_device=True)
    trainer = js.Trainer(spread, js.sgd(1.0), **options)
    for batch in (x, x[:7]):
        assert_close(trainer.step(trainer.init(0.0), batch)[0].params, -batch.var())
    assert_close(
        trainer.predict(trainer.init(1.0), [x], lambda w, x: x - lax.pmean(x.mean(), axes)),
        x - x.mean(),
    )


def test_the_helpers_take_other_names():
    mesh = parallel.data_mesh(data_axis="batch")
    assert parallel.shard_batch(np.ones(8), mesh, data_axis="batch").sharding.spec == P("batch")
    mesh = parallel.data_mesh(data_axis=("replica", "fsdp"))
    assert dict(mesh.shape) == {"replica": 1, "fsdp": 4}
    x = parallel.shard_batch(np.arange(8), auto_mesh(a=2, b=2), data_axis=["b", "a"])
    assert x.sharding.spec == P(("b", "a"))


@pytest.mark.halved
@covering(eager=[False, True], made_by_a_function=[False, True], strength=1)
def test_the_sharding_of_nnx_variables(eager, made_by_a_function):
    mesh = auto_mesh(data=2, model=2)

    def make():
        def param(**metadata):
            return nnx.Param(jnp.ones((4, 4)), eager_sharding=eager, **metadata)

        return nnx.Dict(
            plain=param(out_sharding=("model", "data")),
            logical=param(out_sharding=("embed", None), sharding_rules=(("embed", "data"),)),
            zero=param(out_sharding=(None, "model"), optimizer_sharding=("data", "model")),
        )

    trainer = js.Trainer(lambda model, x: sum(jax.tree.leaves(model)).sum(), SGD, mesh=mesh)
    with jax.set_mesh(mesh):
        state = trainer.init(make if made_by_a_function else make())
    state, _ = trainer.step(state, np.ones(2))
    found = jax.tree.leaves(specs((state.params, js.slots(state))))
    shared = [P("data", None), P("model", "data")]
    assert found == [*shared, P(None, "model"), *shared, P("data", "model")]
    assert_close(jax.tree.leaves(state.params), [np.full((4, 4), 0.9)] * 3)


def test_the_names_of_a_linen_weight():
    state = js.Trainer(loss_fn, SGD, mesh=MESH).init(
        {"w": linen.Partitioned(jnp.ones((4, 4)), (None, "data"))}
    )
    assert jax.tree.leaves(specs((state.params, js.slots(state)))) == [P(None, "data")] * 2


def test_an_nnx_variable_may_name_an_axis_that_this_mesh_lacks():
    w = nnx.Param(jnp.ones((4, 4)), out_sharding=("model", "data"), eager_sharding=False)
    state = js.Trainer(loss_fn, SGD, mesh=MESH).init(nnx.Dict(w=w))
    assert jax.tree.leaves(specs(state.params)) == [P(None, "data")]


@pytest.mark.halved
@covering(
    opt=[
        js.adam(0.1, state_dtype="int8"),
        js.adagrad(0.1, rowwise=True),
        js.sgld(0.1),
        js.compat.torch.NAdam(lr=0.1, lazy=True),
    ],
    platform=["cpu", "cuda", "tpu"],
    strength=1,
)
def test_each_device_updates_its_own_rows_with_no_exchange_of_state(opt, platform):
    table = jnp.asarray(np.random.default_rng(0).normal(size=(4096, 8)), jnp.bfloat16)
    batches = [np.array([0, 1023, 1024, 4095, 7, 7, 3000, 2]), np.full(8, 1024), np.arange(8)]
    results = []
    for options in ({}, dict(mesh=MESH, shard="parameters")):
        trainer = js.Trainer(
            lambda w, ids: jnp.mean(w[ids].astype(float)), opt, sparse=True, **options
        )
        with code_for(platform):
            state = trainer.init(table)
            step = jax.jit(trainer.step).lower(state, trainer.place(batches[0])).compile()
        for ids in batches:
            state, _ = step(state, trainer.place(ids))
        results.append((state.params, js.slots(state)))
    assert_close(*results)
    assert sum(c.size for c in collectives(step) if c.size > 8) <= 2 * 8 * 8  # Rows, and gradients.


def test_a_rule_with_a_norm_sees_the_rows_of_all_devices():
    opt = js.lamb(0.1, eps=1e-3)
    trainer = js.Trainer(loss_fn, opt, mesh=MESH, shard="parameters", sparse="table")
    state, loss = trained(trainer, (8, 8))
    assert_close((state.params, loss), by_hand(opt, (8, 8), "table"))


@pytest.mark.halved
def test_a_split_table_is_untouched_by_a_skipped_step(each_platform):
    trainer = js.Trainer(
        lambda w, x: w[jnp.arange(8)].sum() * x.sum(),
        SGD,
        mesh=MESH,
        shard="parameters",
        sparse=True,
    )
    state, metrics = trainer.step(trainer.init(np.ones((16, 2))), np.full(4, np.inf))
    assert_equal((state.params, metrics["skipped"]), (np.ones((16, 2)), True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(data_axis="batch"), r"axis named 'batch'.*\('data',\).*data_axis="),
        (dict(data_axis=("data", "data")), "distinct names"),
        (dict(data_axis=0), "name of an axis"),
        (dict(data_axis=None, shard="optimizer"), "shard='optimizer' needs a data_axis"),
        (dict(shard="optimizer", shard_axis="model"), "among the data axes"),
        (dict(shard_axis="data"), "only says where shard= splits"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        js.Trainer(loss_fn, SGD, mesh=MESH, **options)


@pytest.mark.slow
def test_on_eight_devices_each_layout_gives_the_update_of_one():
    command = [sys.executable, "-m", "tests.eight_devices"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("equals one device") == 7
