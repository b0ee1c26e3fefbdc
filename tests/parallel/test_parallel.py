"""The helpers in `js.parallel`, and the figures of the device benchmark."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks import devices
from benchmarks.collectives import collectives
from jaxopt_suite import parallel
from jaxopt_suite.loop.interrupts import Interrupts
from jaxopt_suite.loop.team import Team
from jaxopt_suite.parallel.exchange import allgather
from tests.support import assert_equal, compilations

pytestmark = pytest.mark.cpu

MESH = parallel.data_mesh()


def test_data_mesh():
    assert (dict(MESH.shape), MESH.auto_axes) == ({"data": 4}, ("data",))
    assert parallel.data_mesh(jax.devices()[2:]).devices.tolist() == jax.devices()[2:]
    for wrong in (4, [], ["cpu"]):
        with pytest.raises(TypeError, match="expected a list of devices"):
            parallel.data_mesh(wrong)
    with pytest.raises(ValueError, match="appears twice"):
        parallel.data_mesh(jax.devices()[:1] * 2)


def test_shard_batch_and_replicate():
    batch = {"x": np.arange(16.0).reshape(8, 2), "y": jnp.arange(8), "z": None}
    sharded, whole = parallel.shard_batch(batch, MESH), parallel.replicate(batch, MESH)
    assert_equal((sharded, whole), (batch, batch))
    assert sharded["y"].addressable_data(3).tolist() == [6, 7]
    assert whole["y"].addressable_data(3).tolist() == [*range(8)]
    with pytest.raises(ValueError, match="10 examples does not divide among 4 devices"):
        parallel.shard_batch(np.ones(10), MESH)
    with pytest.raises(ValueError, match="needs an axis named 'data'"):
        parallel.shard_batch(batch, jax.make_mesh((4,), ("x",)))
    for place in (parallel.shard_batch, parallel.replicate):
        with pytest.raises(TypeError, match="an AbstractMesh has no devices"):
            place(batch, MESH.abstract_mesh)


@pytest.mark.parametrize("place", [parallel.shard_batch, parallel.replicate])
def test_donating_what_was_placed_leaves_the_original(place):
    donate = jax.jit(lambda tree: tree, donate_argnums=0)
    local = {"x": jnp.ones(4), "keys": jax.random.split(jax.random.key(0), 4)}
    for original in (local, place(local, MESH)):
        placed = place(original, MESH)
        donate(placed)
        assert all(x.is_deleted() for x in placed.values())
        assert not any(x.is_deleted() for x in original.values())


@pytest.mark.parametrize(
    ("shape", "held"),
    [
        ((50257, 768), (50257, 192)),
        ((8, 64), (2, 64)),
        ((4, 16, 32), (4, 4, 32)),
        ((3, 5), (3, 5)),
        ((0, 4), (0, 1)),
        ((), ()),
    ],
)
def test_a_leaf_is_split_along_a_dimension_that_divides(shape, held):
    trainer = js.Trainer(jnp.sum, js.adam(0.1), mesh=MESH, shard="parameters")
    state = trainer.init(jax.ShapeDtypeStruct(shape, jnp.float32))
    for x in (state.params, state.opt_state.inner.slots["momentum"]):
        assert x.sharding.shard_shape(shape) == held


@pytest.mark.parametrize("opt", [js.adagrad(0.1), optax.adagrad(0.1)])
def test_init_sharded(opt):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    params = {"a": np.ones((4, 6), np.float32), "b": np.ones((4, 6), np.float32), "n": 3}
    given = {**params, "a": jax.device_put(params["a"], NamedSharding(mesh, P("model")))}
    state = parallel.init_sharded(opt, given, mesh)
    assert_equal(state, opt.init(params))
    specs = [x.sharding.spec for x in jax.tree.leaves(state) if x.ndim]
    assert specs == [P(("model", "data"), None), P("data", None)]


@pytest.mark.parametrize(
    ("params", "mesh"),
    [(jax.ShapeDtypeStruct((8, 2), "float32"), MESH), (np.ones((8, 2)), MESH.abstract_mesh)],
)
def test_init_sharded_without_allocating(params, mesh):
    momentum = parallel.init_sharded(optax.trace(0.9), params, mesh).trace
    assert isinstance(momentum, jax.ShapeDtypeStruct)
    assert momentum.sharding.shard_shape(momentum.shape) == (2, 2)


@pytest.mark.parametrize(("rows", "extra"), [(50304, 0), (50257, 0.056)])
def test_8_bit_scales_split_with_the_rows(rows, extra):
    mesh = jax.sharding.AbstractMesh((8,), ("data",))
    table = jax.ShapeDtypeStruct((rows, 768), "float32")
    state = jax.tree.leaves(parallel.init_sharded(js.adam(0.1, state_dtype="int8"), table, mesh))
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in state)
    assert held <= (1 / 8 + extra + 1e-5) * sum(x.size * x.dtype.itemsize for x in state)


def test_a_slot_follows_its_own_weight_when_another_is_under_the_slots_name():
    per_column = js.Slot(axes=lambda shape: (len(shape) - 1,))
    opt = js.from_rule(
        lambda grad, param, slots, h: (grad, slots),
        name="columns",
        hyperparams={"learning_rate": 0.1},
        slots={"stats": per_column},
        reach="leaf",
    )
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    split = jax.device_put(np.ones((3, 2), np.float32), NamedSharding(mesh, P(None, "model")))
    params = {"w": split, "stats": {"w": np.ones(3, np.float32)}}
    state = parallel.init_sharded(opt, params, mesh)
    assert state.slots["stats"]["w"].sharding.spec == P("model")


@pytest.mark.parametrize(
    "mesh",
    [
        parallel.data_mesh(jax.devices()[::-1]),
        parallel.data_mesh(jax.devices()[:2]),
        jax.make_mesh((2, 2), ("data", "model")),
    ],
)
def test_processes_exchange_values_whatever_mesh_the_user_has_set(mesh, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)
        team = Team(None, interrupts := Interrupts(enabled=True), resumable=True)
    interrupts.received = 15
    with jax.set_mesh(mesh):
        assert allgather(np.arange(2)).tolist() == [[0, 1]]
        team.count(team.vote(None), None)
    assert team.signal == 15


def test_pmap_helpers():
    tree = {"w": np.arange(3.0), "n": 7, "key": jax.random.key(0), "none": None}
    copies = parallel.pmap.replicate(tree, axis_name="i")
    assert [shard.device for shard in copies["w"].addressable_shards] == jax.devices()
    assert_equal(copies["w"], np.tile(tree["w"], (4, 1)))
    first = parallel.pmap.unreplicate(copies)
    assert (first["key"], first["n"], first["none"]) == (tree["key"], 7, None)

    step = jax.pmap(lambda w, x: w + lax.psum(x.sum(), "i"), "i", donate_argnums=0)
    batch = parallel.pmap.split_batch(np.arange(8.0))
    assert batch.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    w = step(copies["w"], batch)
    with compilations() as compiled:
        w = step(w, batch)
    assert not compiled
    assert_equal(parallel.pmap.unreplicate(w), tree["w"] + 56)

    assert parallel.pmap.replicate(1.0, jax.devices()[:2]).shape == (2,)
    for helper in (parallel.pmap.replicate, parallel.pmap.split_batch):
        with pytest.raises(TypeError, match=r"got a mesh; pass list\(mesh.devices.flat\)"):
            helper(np.ones(4), MESH)
    with pytest.raises(ValueError, match="6 examples does not divide among 4"):
        parallel.pmap.split_batch(np.ones(6))
    with pytest.raises(ValueError, match="'n' is a scalar"):
        parallel.pmap.unreplicate({"n": 7})


def test_collectives_are_counted_through_loops():
    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def exchange(x):
        x = lax.fori_loop(0, 5, lambda _, x: jnp.sin(lax.psum(x, "data")), x)
        return lax.all_gather(x.astype(jnp.int32), "data", tiled=True)

    found = collectives(exchange.lower(np.ones(400, np.float32)).compile())
    sent = {c.kind: c.bytes_sent(4) for c in found}
    assert sent == {"all-reduce": 5 * 2 * 3 * 100, "all-gather": 3 * 400}


def test_sharding_the_optimizer_sends_no_more_than_replicating_it():
    shapes = {"embedding": (512, 64), "blocks": []}
    rows = [devices.compiled_row(shapes, 4, shard, True) for shard in (None, "optimizer")]
    size = 512 * 64 * 4
    assert [row["sent"] for row in rows] == pytest.approx([2 * 3 / 4 * size] * 2, rel=1e-3)
    assert [row["state"] for row in rows] == pytest.approx([2 * size, 2 * size / 4], rel=1e-3)
    assert len(list(devices.lines(json.loads(json.dumps(rows))))) == 6


def test_seven_billion_weights_lower_for_tpu_and_cuda_without_allocating():
    before = sum(x.nbytes for x in jax.live_arrays())
    row = devices.lowered_row("parameters", "float32", None)
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 10**6
    shapes = jax.tree.leaves(devices.LARGE_SHAPES, lambda x: isinstance(x, tuple))
    count = sum(map(math.prod, shapes))
    assert count == pytest.approx(6.74e9, rel=1e-3)
    assert row["lowered_for"] == ["tpu", "cuda"]
    assert (row["weights"], row["state"]) == pytest.approx((count * 4 / 64, count * 8 / 64))
