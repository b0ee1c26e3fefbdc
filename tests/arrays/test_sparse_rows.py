"""`SparseRows` as a value."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from jaxopt_suite.arrays.sparse import coalesce
from tests.sparse_support import SHAPE, random_rows, random_table, summed, touched_by
from tests.support import assert_close, assert_equal


@pytest.mark.halved
@pytest.mark.parametrize("shape", [(11,), SHAPE, (11, 2, 3)])
def test_repeats_are_summed_and_padding_is_ignored(shape):
    rng = np.random.default_rng(0)
    for _ in range(10):
        rows, table = random_rows(rng, shape=shape), random_table(rng, shape)
        assert_close(rows.to_dense(), summed(rows))
        assert_close(table + rows, table + summed(rows))

        merged = coalesce(rows)
        real = np.asarray(merged.indices) < shape[0]
        assert_equal(merged.indices[real], touched_by(rows))
        assert not np.asarray(merged.values)[~real].any()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_indices_of_any_integer_dtype(dtype):
    rows = js.SparseRows(np.array([[0, 3], [3, 100]], dtype), np.ones((2, 2)), (4,))
    assert rows.to_dense().tolist() == [1, 0, 0, 2]


def test_a_64_bit_index_does_not_wrap_onto_a_row():
    assert js.SparseRows(np.array([2**32 + 1]), [1.0], (2,)).to_dense().tolist() == [0, 0]


@pytest.mark.halved
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("indices", [[], [-1, 5]])
def test_no_rows_at_all(indices, dtype):
    rows = js.SparseRows(indices, jnp.ones((len(indices), 2), dtype), (5, 2))
    opt, table = js.clip(js.adamw(0.1), global_norm=1.0), jnp.ones((5, 2), dtype)
    assert_equal(opt.apply(rows, opt.init(table), table)[0], table)


def test_16_bit_repeats_are_summed_in_float32():
    rows = js.SparseRows(np.zeros(512, int), jnp.ones(512, jnp.bfloat16), (2,))
    assert rows.to_dense().dtype == jnp.bfloat16
    assert rows.to_dense().tolist() == [512, 0]


def test_a_batch_of_gradients_under_vmap():
    rng = np.random.default_rng(1)
    parts = [random_rows(rng) for _ in range(3)]
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *parts)
    assert_close(jax.vmap(js.SparseRows.to_dense)(stacked), np.stack([*map(summed, parts)]))
    for misuse in (js.SparseRows.to_dense, lambda rows: rows * 2, lambda rows: parts[0] + rows):
        with pytest.raises(ValueError, match=r"a stack of \(3,\) gradients"):
            misuse(stacked)


def test_arithmetic():
    rng = np.random.default_rng(2)
    a, b, table = random_rows(rng), random_rows(rng), random_table(rng)
    rows = (a * 2 + np.float32(-3) * b + jnp.asarray(0.5) * a) / 4
    assert_close(rows.to_dense(), (2.5 * summed(a) - 3 * summed(b)) / 4)
    assert_close(a + table, table + summed(a))
    with pytest.raises(TypeError, match="only by a scalar"):
        a * np.ones(SHAPE[1])
    with pytest.raises(ValueError, match=r"\(11, 4\) table to rows of \(12, 4\)"):
        a + random_rows(rng, shape=(12, 4))


@pytest.mark.cpu
def test_rows_pass_through_transformations_and_to_the_host():
    rows, mesh = js.SparseRows([0, 1, 1, 2], np.arange(4.0), (3,)), js.parallel.data_mesh()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    def doubled_twice(rows):
        def double(rows, _):
            return jax.lax.cond(rows.indices[0] > 1, lambda: rows, lambda: rows * 2), None

        return jax.lax.scan(double, rows, length=2)[0]

    copy = pickle.loads(pickle.dumps(jax.device_get(doubled_twice(rows))))
    assert copy.to_dense().tolist() == [0, 12, 3]


@pytest.mark.cpu
@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data")])
def test_on_an_explicit_mesh(spec):
    rng, mesh = np.random.default_rng(3), jax.make_mesh((2,), ("data",))
    rows, table = random_rows(rng, shape=(10, 4)), random_table(rng, (10, 4))
    split = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("data")))
    placed = jax.device_put(table, jax.NamedSharding(mesh, spec))
    added, alone = jax.jit(lambda table, rows: (table + rows, rows.to_dense()))(placed, split)
    assert_close((added, alone), (table + summed(rows), summed(rows)))
    assert jax.typeof(added) == jax.typeof(placed)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0.5], [1.0], (3,)), TypeError, "indices must be integers"),
        (([0], [1.0], (3, 2)), ValueError, r"need values of shape \(1, 2\)"),
        (([0], [1.0], ()), ValueError, "a table with rows"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        js.SparseRows(*arguments)


def test_rows_of_another_table_are_an_error():
    rows, table = js.SparseRows([0], [1.0], (3,)), {"t": jnp.zeros(4)}
    with pytest.raises(ValueError, match=r"\(3,\) table to shape \(4,\)"):
        table["t"] + rows
    with pytest.raises(ValueError, match=r"'t' has shape \(3,\)"):
        js.sgd(1.0).apply({"t": rows}, js.sgd(1.0).init(table), table)


STOCK = [
    optax.scale(-1),
    optax.scale_by_schedule(lambda step: 2),
    optax.clip(1),
    optax.clip_by_global_norm(1.0),
]


@pytest.mark.parametrize("stock", STOCK)
@pytest.mark.parametrize("order", [1, -1])
def test_a_stock_transformation_in_an_optax_chain_is_an_error(stock, order):
    opt, table = optax.chain(*[stock, js.sgd(1.0)][::order]), jnp.zeros(4)
    with pytest.raises(TypeError, match="SparseRows: no arithmetic leaf by leaf"):
        jax.eval_shape(opt.update, js.SparseRows([3], [1.0], (4,)), opt.init(table))


@pytest.mark.cpu
@pytest.mark.parametrize(
    "fn", [lambda x: x + x, jnp.negative, jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")]
)
def test_arithmetic_on_every_leaf_is_an_error(fn):
    stacked = jax.tree.map(lambda x: x[None], js.SparseRows([1], [1.0], (4,)))
    with pytest.raises(TypeError, match="SparseRows: no arithmetic leaf by leaf"):
        jax.tree.map(fn, stacked)


def test_subtraction():
    rows, table = js.SparseRows([2, 0, 2], [1.0, 5.0, 2.0], (3,)), jnp.ones(3)
    assert jax.tree.map(lambda w, g: w - 2 * g, [table], [rows])[0].tolist() == [-9, 1, -5]
    assert (rows - table).tolist() == [4, -1, 2]
    assert (-rows - rows).to_dense().tolist() == [-10, 0, -6]
