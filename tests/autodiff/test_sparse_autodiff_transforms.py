"""Sparse gradients inside JAX's transformations, and on meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite import SparseRows
from jaxopt_suite.autodiff import value_and_grad
from tests.autodiff.test_sparse_autodiff import assert_close, compare, normal, score

pytestmark = pytest.mark.cpu

PARAMS = {"table": normal(8, 3), "kernel": normal(3, 2, seed=3)}
IDS = np.random.default_rng(0).integers(-10, 10, (4, 2, 3), np.int32)


def loss(params, ids):
    table = params["table"]
    first = ids.ravel()[0]
    scanned = lax.map(jax.checkpoint(lambda i: table[i]), ids)
    chosen = lax.cond(first > 0, lambda: table[first], lambda: table[first + 1] * 2)
    return score((scanned * chosen + table[2] + table[ids, :1]) @ params["kernel"])


def mean_loss(params, ids):
    return lax.pmean(loss(params, ids), "data") ** 2


def ours(fn):
    def gradient(params, ids):
        value, grads = value_and_grad(fn, sparse="table")(params, ids)
        assert isinstance(grads["table"], SparseRows)
        return value, grads | {"table": grads["table"].to_dense()}

    return gradient


def agree(transform, fn, *args):
    expected = jax.jit(transform(jax.value_and_grad(fn)))(*args)
    assert_close(jax.jit(transform(ours(fn)))(*args), expected)


def data_mesh():
    return Mesh(jax.devices(), ("data",))


def test_inside_scan():
    agree(lambda f: lambda params, ids: lax.map(lambda i: f(params, i), ids), loss, PARAMS, IDS)


def test_under_vmap_with_a_collective():
    agree(lambda f: jax.vmap(f, (None, 0), axis_name="data"), mean_loss, PARAMS, IDS)


def test_under_vmap_over_tables():
    stacked = jax.tree.map(lambda x: np.stack([x, -2 * x]), PARAMS)
    agree(lambda f: jax.vmap(f, (0, None)), loss, stacked, IDS[0])


def test_with_jit_disabled():
    def simple(params):
        return lax.map(lambda i: jnp.take(params["table"], i, axis=0), np.array([1, 1, 5])).sum()

    with jax.disable_jit():
        found = value_and_grad(simple, sparse="table")(PARAMS)
    assert_close(found, jax.jit(jax.value_and_grad(simple))(PARAMS))


@pytest.mark.halved
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_with_local_gradients(check_vma):
    def transform(f):
        def local(params, ids):
            params = lax.pcast(params, "data", to="varying")
            return jax.tree.map(lambda x: x[None], f(params, ids[0]))

        specs = dict(in_specs=(P(), P("data")), out_specs=P("data"))
        return jax.shard_map(local, mesh=data_mesh(), check_vma=check_vma, **specs)

    agree(transform, loss, PARAMS, IDS)


def test_inside_shard_map_a_shared_table_gets_every_devices_rows():
    def fn(params, ids):
        table = params["table"]
        return lax.pmean(score(lax.map(lambda i: table[i], ids[0]) * table[2]), "data")

    def transform(f):
        return jax.shard_map(f, mesh=data_mesh(), in_specs=(P(), P("data")), out_specs=P())

    agree(transform, fn, PARAMS, IDS)


def test_sharding_constraints():
    by_row = NamedSharding(data_mesh(), P("data"))

    def constrained(params, ids):
        table = lax.with_sharding_constraint(params["table"], by_row)
        return score(lax.with_sharding_constraint(table[ids], by_row))

    compare(constrained, PARAMS, jax.device_put(IDS, by_row))


def explicit_lookup(table, ids):
    return table.at[ids].get(out_sharding=P("data"))


def lookup_on_auto_axes(table, ids):
    @jax.sharding.auto_axes
    def scanned(table, ids):
        return lax.map(lambda i: lax.cond(i[0, 0] > 0, lambda: table[i], lambda: -table[i]), ids)

    return scanned(table, ids, out_sharding=P("data"))


@pytest.mark.parametrize(
    ("lookup", "table_spec"),
    [(explicit_lookup, P()), (explicit_lookup, P("data")), (lookup_on_auto_axes, P())],
)
def test_explicit_mesh(lookup, table_spec):
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        params = jax.device_put(PARAMS, {"table": table_spec, "kernel": P()})
        ids = jax.device_put(IDS, P("data"))
        compare(lambda p, i: score(lookup(p["table"], i) @ p["kernel"]), params, ids)
