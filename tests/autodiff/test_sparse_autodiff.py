"""Sparse gradients equal `jax.grad`'s, however a model looks its rows up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxopt_suite import SparseRows
from jaxopt_suite.autodiff import value_and_grad
from tests.compiler import FULL
from tests.sampling import covering, rotating

ROWS = 7
IDS = np.array([[1, 5, 1], [-2, 9, -30]], np.int32)
VALID = np.array([4, 0, 4], np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def score(x):
    """A loss that gives each element of `x`, even a NaN, its own gradient."""
    x = jnp.nan_to_num(x.astype(jnp.float32), nan=0.5)
    return jnp.sum(jnp.sin(x) * normal(*x.shape, seed=1))


def densify(grads):
    """Sum sparse rows with NumPy alone."""

    def leaf(grad):
        if not isinstance(grad, SparseRows):
            return grad
        table, indices = np.zeros(grad.shape, grad.dtype), np.asarray(grad.indices)
        real = (indices >= 0) & (indices < len(table))
        np.add.at(table, indices[real], np.asarray(grad.values)[real])
        return table

    return jax.tree.map(leaf, grads, is_leaf=lambda x: isinstance(x, SparseRows))


def assert_close(actual, expected):
    def check(a, b):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)

    jax.tree.map(check, densify(actual), expected)


def compare(fn, params, *args, sparse="table", **options):
    """Check against JAX, in one compilation, and return the sparse gradients."""
    ours = value_and_grad(fn, sparse=sparse, **options)
    theirs = jax.value_and_grad(fn, **options)
    actual, expected = jax.jit(lambda *args: (ours(*args), theirs(*args)))(params, *args)
    assert_close(actual, expected)
    return actual[1]


def compare_lookup(lookup, ids=IDS, shape=(ROWS, 3)):
    def loss(params, ids):
        return score(lookup(params["table"], ids) * params["scale"])

    rows = compare(loss, {"table": normal(*shape), "scale": np.float32(0.7)}, ids)["table"]
    assert isinstance(rows, SparseRows)
    return rows


def touched(rows):
    return {i for i in rows.indices.tolist() if 0 <= i < rows.shape[0]}


def recurrent(table, ids, **options):
    def step(hidden, i):
        return jnp.tanh(hidden + table[i].sum(0)), hidden

    last, earlier = lax.scan(step, jnp.zeros(3), ids, **options)
    return last + earlier


def nested_scans(table, ids):
    return lax.map(lambda row: recurrent(table, row[:, None], reverse=True) + table[row], ids)


def delayed_carry(table, ids):
    """The rows reach the result only two iterations after they are read."""
    zero = jnp.zeros((3, 3))
    (_, _, out), _ = lax.scan(
        lambda carry, i: ((table[i], carry[0], carry[1] + carry[2]), None),
        (zero, zero, zero),
        jnp.concatenate([ids, ids]),
    )
    return out


def table_in_carry(table, ids):
    step = jax.checkpoint(lambda table, i: (table, table[i]))
    table, rows = lax.scan(step, table, ids)
    return rows + table[ids]


def switch_in_scan(table, ids):
    branches = [lambda i: table[i], lambda i: jnp.ones(3), lambda i: table[i + 1] * table[0]]
    return lax.map(lambda i: lax.switch(i % 3, branches, i), ids.ravel())


def through_mutable_array(table, ids):
    ref = jax.new_ref(jnp.zeros((2, 3, 3)))
    ref[...] = table[ids]
    return ref[...]


LOOKUPS = {
    "index": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "take_clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "take_wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "take_fill": lambda t, i: jnp.take(t, i, axis=0, mode="fill", fill_value=2.0),
    "no_wrapping": lambda t, i: t.at[i].get(wrap_negative_indices=False),
    "along_axis_rows": lambda t, i: jnp.take_along_axis(t, i.reshape(-1, 1), axis=0),
    "along_axis_elements": lambda t, i: jnp.take_along_axis(t, i, axis=0),
    "one_column": lambda t, i: t[i, 1],
    "some_columns": lambda t, i: t[i, 1:],
    "elements": lambda t, i: t[i, i[::-1] - 1],
    "elements_clipped": lambda t, i: t.at[i, i[::-1] - 1].get(mode="clip"),
    "scalar_ids": lambda t, i: t[i[0, 1]] + t[i[1, 0]] * t[i[1, 1]] + t[i[1, 2]],
    "static_ids": lambda t, i: t[2] * t[-1] + t[1:4] + t[5, 1],
    "strided": lambda t, i: t[::2][:3] * t[1::2] + t[2::3, 1:].sum(),
    "strided_not_taken": lambda t, i: lax.cond(i[0, 0] < 0, lambda: t[::2], lambda: t[:4]),
    "every_row": lambda t, i: t[jnp.arange(ROWS)] * lax.dynamic_slice_in_dim(t, i[0, 0], ROWS),
    "dynamic_slice": lambda t, i: lax.dynamic_slice(t, (i[1, 1], i[0, 0]), (3, 2)),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda j: t[j]))(i),
    "vmap_of_windows": lambda t, i: jax.vmap(lambda j: lax.dynamic_slice_in_dim(t, j, 2))(i[1]),
    "no_ids": lambda t, i: t[i[:0]],
    "twice": lambda t, i: t[i] * t[i[0] + 1],
    "copied_and_named": lambda t, i: checkpoint_name(jnp.array(t), "table")[i],
    "nested_jit": lambda t, i: jax.jit(lambda t: jax.jit(lambda: t[i])() * t[i + 1])(t),
    "one_jit_twice": lambda t, i: jnp.take(t, i, axis=0) * jnp.take(t, i + 1, axis=0),
    "checkpoint": lambda t, i: jax.checkpoint(lambda t: jnp.sin(t[i]))(t),
    "scan": recurrent,
    "scan_reversed": lambda t, i: recurrent(t, i, reverse=True, unroll=True),
    "scan_empty": lambda t, i: recurrent(t, i[:0]),
    "nested_scans": nested_scans,
    "delayed_carry": delayed_carry,
    "table_in_carry": table_in_carry,
    "fori_loop": lambda t, i: lax.fori_loop(0, 3, lambda j, x: x * t[i[0, j]], jnp.ones(3)),
    "switch_in_scan": switch_in_scan,
    "scan_in_cond": lambda t, i: lax.cond(i[0, 0] > 0, recurrent, lambda t, i: t[i[:, 0]], t, i),
    "cond_returns_table": lambda t, i: lax.cond(i[0, 0] > 0, lambda: t, lambda: t)[i],
    "stopped_dense_use": lambda t, i: t[i] @ lax.stop_gradient(t).T,
    "stopped_later": lambda t, i: t[i] * lax.stop_gradient(jnp.linalg.norm(t)),
    "nearest_row": lambda t, i: t[jnp.argmax(t @ jnp.ones(3))],
    "shape_and_dtype": lambda t, i: t[i] + jnp.ones_like(t).sum(0) * len(t),
    "dead_code": lambda t, i: (t @ t.T, jax.jit(lambda: (t[i], t * 2))()[0])[1],
    "mutable_array": through_mutable_array,
}


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(LOOKUPS, 24))
def test_lookup_matches_dense_gradient(name):
    compare_lookup(LOOKUPS[name])


@covering(shape=[(ROWS,), (ROWS, 2, 3), (1, 3)], name=["take", "vmap"], strength=1)
def test_tables_of_any_rank(name, shape):
    compare_lookup(LOOKUPS[name], shape=shape)


@pytest.mark.halved
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32])
def test_ids_of_any_integer_dtype(dtype):
    def lookup(table, ids):
        return sum(jnp.take(table, ids, axis=0, mode=mode) for mode in ("clip", "fill"))

    ids = np.array([0, 100, 100, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    compare_lookup(lookup, ids, shape=(120, 2))
    compare_lookup(LOOKUPS["index"], ids, shape=(120, 2))


def test_narrow_ids_in_a_table_that_they_cannot_span():
    """JAX's own gradient is no yardstick here: without fusion emitters, XLA drops row 255."""
    ids, expected = np.array([255, 3], np.uint8), np.zeros((300, 2), np.float32)
    expected[ids] = 1
    differentiate = value_and_grad(lambda w, ids: jnp.take(w, ids, axis=0).sum(), sparse=True)
    assert_close(jax.jit(differentiate)(expected, ids)[1], expected)


def test_64_bit_ids_do_not_wrap_onto_a_row():
    with jax.enable_x64():
        rows = compare_lookup(LOOKUPS["take"], np.array([2**32 + 1, 3]))
    assert touched(rows) == {3}


@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
def test_random_ids_with_repeats_and_padding(mode):
    def loss(params, ids):
        rows = params["table"].at[ids].get(mode=mode, fill_value=0)
        return score(rows * params["other_table"][ids[0]])

    ours, theirs = jax.jit(value_and_grad(loss, sparse="table")), jax.jit(jax.grad(loss))
    to_dense = jax.jit(SparseRows.to_dense)
    for seed in range(30):
        params = {"table": normal(ROWS, 3, seed=seed), "other_table": normal(5, 3, seed=seed + 1)}
        ids = np.random.default_rng(seed).integers(-2 * ROWS, 2 * ROWS, (4, 5), np.int32)
        grads = {name: to_dense(rows) for name, rows in ours(params, ids)[1].items()}
        assert_close(grads, theirs(params, ids))


@pytest.mark.parametrize(
    ("lookup", "expected"),
    [
        (lambda t, i: t[i], {0, 4}),
        (lambda t, i: t[i] * lax.stop_gradient(t)[i + 1] * lax.stop_gradient(t[i + 2]), {0, 4}),
        (lambda t, i: (t[i + 1], t[i])[1], {0, 4}),
        (lambda t, i: lax.cond(i[0] < 0, lambda: t[i], lambda: t[i + 1]), {1, 5}),
        (lambda t, i: t[1::3], {1, 4}),
        (lambda t, i: jnp.ones(3), set()),
    ],
    ids=["plain", "stopped", "dead", "branch_not_taken", "strided", "unused"],
)
def test_only_rows_with_a_gradient_are_listed(lookup, expected):
    """A lazy optimizer moves every listed row, even on a zero gradient."""
    assert touched(compare_lookup(lookup, VALID)) == expected


def half(table):
    return table.astype(jnp.float16)


CASTS = {
    "cast": lambda t, i: half(t)[i],
    "chain": lambda t, i: half(t.astype(jnp.bfloat16)).astype(jnp.float32)[i],
    "out_of_jit": lambda t, i: jnp.take(jax.jit(half)(t), i, axis=0),
    "out_of_checkpoint": lambda t, i: jax.checkpoint(half)(t)[i],
    "into_checkpoint": lambda t, i: jax.checkpoint(lambda t: jnp.sin(t[i]))(half(t)),
    "into_scan": lambda t, i: (lambda t: lax.map(lambda j: t[j], i))(half(t)),
    "into_cond": lambda t, i: lax.cond(i[0] > 0, lambda t: t[i], lambda t: -t[i], half(t)),
    "also_stopped": lambda t, i: half(t)[i] + lax.stop_gradient(half(t))[i + 1],
}


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(CASTS, 4))
def test_casts_apply_to_the_rows(name):
    def loss(table, ids):
        return jnp.sum(CASTS[name](table, ids) * np.float16([1, 2, 4]))

    # Eagerly, since a compiler may keep more precision than the casts ask for.
    table, ids = jnp.asarray(normal(ROWS, 3)), jnp.array([4, 0, 9])
    assert_close(
        value_and_grad(loss, sparse=True)(table, ids), jax.value_and_grad(loss)(table, ids)
    )


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("name", ["take", *rotating(CASTS, 3, "compiled")])
def test_no_table_sized_temporary(name):
    lookup = (LOOKUPS | CASTS)[name]
    step = jax.jit(value_and_grad(lambda t, i: jnp.sum(lookup(t, i) ** 2), sparse=True))
    table = jax.ShapeDtypeStruct((1_000_000, 64), jnp.float32)
    memory = step.lower(table, np.zeros(4096, np.int32)).compile(FULL).memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 8e6  # The table has 256e6.


def test_fill_value_has_the_precision_of_the_cast():
    def loss(table):
        return jnp.take(table.astype(jnp.float32), np.array([9]), fill_value=0.1).sum()

    value, rows = value_and_grad(loss, sparse=True)(jnp.ones(ROWS, jnp.bfloat16))
    assert value == np.float32(0.1)
    assert rows.dtype == jnp.bfloat16


def test_strict_promotion():
    gradient = value_and_grad(lambda t: jnp.take(half(t), VALID, axis=0).sum(), sparse=True)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        _, rows = jax.jit(gradient)(normal(ROWS, 3))
    assert densify(rows)[:, 0].tolist() == [1, 0, 0, 0, 2, 0, 0]


def test_complex_table():
    table = normal(ROWS, 3) + 1j * normal(ROWS, 3, seed=2)
    compare(lambda t, i: score(jnp.abs(t[i] + 1j)), table, IDS, sparse=True)


def test_checkpoint_still_rematerialises():
    def sines(policy):
        def loss(table):
            inner = jax.checkpoint(lambda t: jnp.sin(jnp.sin(t[VALID])), policy=policy)
            return inner(table).sum()

        ours, theirs = value_and_grad(loss, sparse=True), jax.value_and_grad(loss)
        return [str(jax.make_jaxpr(f)(normal(ROWS, 3))).count("= sin ") for f in (ours, theirs)]

    assert sines(None) == [3, 3]
    assert sines(jax.checkpoint_policies.everything_saveable) == [2, 2]


def test_uses_that_only_feed_aux():
    def loss(params, ids):
        table = params["table"]
        step = jax.jit(lambda carry, i: ((carry[0] + score(table[i]), table.sum()), table[i + 1]))
        (value, checksum), others = lax.scan(step, (0.0, 0.0), ids)
        return value, (checksum, others, half(table), table[ids] @ table.T)

    assert touched(compare(loss, {"table": normal(ROWS, 3)}, VALID, has_aux=True)["table"]) == {
        0,
        4,
    }


def test_the_rest_of_the_model_is_untouched():
    @jax.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    @jax.custom_jvp
    def straight_through(x):
        return jnp.round(x)

    straight_through.defjvp(lambda x, dx: (jnp.round(x[0]), dx[0]))

    def loss(params, ids, key):
        power = lax.while_loop(lambda x: x < ids[0], lambda x: 2 * x, 1.0)
        rows = straight_through(reverse_gradient(params["table"][ids]) @ params["kernel"])
        return score(jax.nn.relu(rows) * jax.random.uniform(key, rows.shape) * power)

    compare(loss, {"table": normal(ROWS, 3), "kernel": normal(3, 2)}, VALID, jax.random.key(0))


def test_effects_happen_once():
    seen = []

    def loss(table):
        def step(i):
            jax.debug.callback(lambda i, table: seen.append(int(i)), i, table, ordered=True)
            return table[i]

        return lax.map(step, VALID).sum()

    value_and_grad(loss, sparse=True)(jnp.ones((ROWS, 3)))
    jax.effects_barrier()
    assert seen == VALID.tolist()


def test_second_derivatives():
    def loss(table):
        return score(table[VALID] * lax.stop_gradient(table)[VALID + 1])

    def ours(table):
        return score(value_and_grad(loss, sparse=True)(table)[1].to_dense())

    table = normal(ROWS, 3)
    expected = jax.jit(jax.grad(lambda table: score(jax.grad(loss)(table))))(table)
    assert_close(jax.jit(jax.grad(ours))(table), expected)


def test_linen_embed():
    nn = pytest.importorskip("flax.linen")
    model = nn.Sequential([nn.remat(nn.Embed)(ROWS, 3), nn.Dense(2)])
    params = jax.jit(model.init)(jax.random.key(0), IDS)
    grads = compare(lambda p, i: score(model.apply(p, i)), params, VALID, sparse="embedding")
    assert touched(grads["params"]["layers_0"]["embedding"]) == {0, 4}


@pytest.mark.parametrize("shape", [(1,), (2, 3)])
def test_linen_embed_of_one_row(shape):
    model, ids = pytest.importorskip("flax.linen").Embed(1, 3), np.zeros(shape, np.int32)
    params = {"params": {"embedding": normal(1, 3)}}
    grads = compare(lambda p, i: score(model.apply(p, i)), params, ids, sparse="embedding")
    assert touched(grads["params"]["embedding"]) == {0}


def test_a_slice_that_jax_drops_is_an_error_that_gives_the_fix():
    with pytest.raises(ValueError, match=r"write table\[jnp.arange\(n\)\]"):
        value_and_grad(lambda table: score(table[:ROWS]), sparse=True)(normal(ROWS, 3))


@pytest.mark.cpu
def test_linen_embed_in_float16_never_casts_its_table():
    model = pytest.importorskip("flax.linen").Embed(1_000_000, 64, dtype=jnp.float16)
    ids = np.zeros(4096, np.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), ids)
    step = value_and_grad(lambda p, i: jnp.sum(model.apply(p, i) ** 2), sparse="embedding")
    assert jax.jit(step).lower(params, ids).compile(FULL).memory_analysis().temp_size_in_bytes < 8e6


def test_nnx_embed():
    nnx = pytest.importorskip("flax.nnx")
    graph, state = nnx.split(nnx.Embed(ROWS, 3, rngs=nnx.Rngs(0)))

    def loss(state, ids):
        scanned = nnx.scan(lambda model, i: model(i), in_axes=(None, 0), out_axes=0)
        model = nnx.merge(graph, state)
        return score(model(ids) * scanned(model, ids))

    grads = compare(loss, state, VALID, sparse="embedding$")
    assert touched(grads["embedding"].get_value()) == {0, 4}


def test_equinox_embedding():
    eqx = pytest.importorskip("equinox")

    def loss(model, ids):
        return score(jax.vmap(jax.vmap(model))(ids) * eqx.filter_jit(model)(ids[0, 0]))

    grads = compare(
        loss, eqx.nn.Embedding(weight=jnp.asarray(normal(ROWS, 3))), IDS, sparse="weight"
    )
    assert isinstance(grads.weight, SparseRows)


@jax.custom_jvp
def opaque_lookup(table):
    return table[VALID]


opaque_lookup.defjvp(lambda x, dx: (x[0][VALID], 2 * dx[0][VALID]))


def stored_whole(table):
    ref = jax.new_ref(jnp.zeros_like(table))
    ref[...] = table
    return ref[...]


@pytest.mark.parametrize(
    ("use", "operation"),
    [
        (lambda t: jnp.einsum("bd,rd->br", t[VALID], t), "dot_general"),
        (lambda t: jax.jit(lambda t: half(t).T)(t), "transpose"),
        (lambda t: (2 * t)[VALID], "mul"),
        (lambda t: t[:, VALID], "gather"),
        (lambda t: t[:, :1], "slice"),
        (lambda t: jax.vmap(lambda row, i: row[i])(t, np.zeros(ROWS, int)), "gather"),
        (lambda t: lax.map(jnp.sum, t), "scan"),
        (lambda t: lax.map(lambda i: jnp.tanh(t)[i], VALID), "tanh"),
        (lambda t: lax.scan(lambda c, i: (t, c[i]), jnp.zeros_like(t), VALID)[1], "scan"),
        (lambda t: lax.scan(lambda c, i: (jnp.ones_like(c), c[i]), t, VALID)[1], "scan"),
        (lambda t: lax.cond(t[0, 0] > 0, lambda: t, lambda: jnp.ones_like(t))[VALID], "cond"),
        (lambda t: lax.while_loop(lambda x: x < 1, lambda x: x + t[0, 0], 0.0), "while"),
        (lambda t: jax.vmap(lambda i: lax.cond(i, lambda: t[i], lambda: -t[i]))(VALID), "broad.*"),
        (opaque_lookup, "custom_jvp_call"),
        (stored_whole, "swap"),
    ],
)
def test_other_uses_are_errors(use, operation):
    gradient = value_and_grad(lambda p: use(p["encoder"]["table"]).sum(), sparse="table")
    with pytest.raises(ValueError, match=f"'encoder/table' cannot .* `{operation}` at .*test_sp"):
        gradient({"encoder": {"table": normal(ROWS, 3)}})


@pytest.mark.parametrize("sparse", [None, False, "table"])
def test_untrained_leaves_and_python_values_pass_through(sparse):
    def loss(params, mode, *, power):
        value = params["table"][params["table_ids"]].sum() * params["scale"] ** power
        return value, {"mode": mode, "twice": 2 * value, "nothing": None}

    params = {"table": jnp.ones((ROWS, 3)), "table_ids": VALID, "scale": 2.0}
    untrained = {"on": True, "key": jax.random.key(0), "gap": None}
    gradient = value_and_grad(loss, sparse=sparse, has_aux=True)
    (value, aux), grads = gradient(params | untrained, "train", power=2)
    assert (value, aux) == (36, {"mode": "train", "twice": 72, "nothing": None})
    assert isinstance(grads["table"], SparseRows) == (sparse == "table")
    assert densify(grads.pop("table"))[:, 0].tolist() == [4, 0, 0, 0, 8, 0, 0]
    assert grads == {"scale": 36, "table_ids": None, "on": None, "key": None, "gap": None}


def test_constant_loss():
    value, rows = value_and_grad(lambda table: 1.5, sparse=True)(normal(ROWS, 3))
    assert value == 1.5
    assert rows.values.shape == (0, 3)


@pytest.mark.parametrize("sparse", [None, True])
@pytest.mark.parametrize(
    ("fn", "has_aux", "message"),
    [
        (lambda t: t[0], False, r"real floating scalar, got an array of shape \(3,\)"),
        (lambda t: t.argmax(), False, "real floating scalar, got .* int32"),
        (lambda t: (t[0, 0], 1), False, "pass has_aux=True"),
        (lambda t: t[0, 0], True, r"must return a pair \(loss, aux\)"),
    ],
)
def test_bad_losses(fn, has_aux, message, sparse):
    with pytest.raises(TypeError, match=message):
        value_and_grad(fn, sparse=sparse, has_aux=has_aux)(jnp.ones((ROWS, 3)))


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function"):
        value_and_grad("loss")
    with pytest.raises(ValueError, match="'tabel' matches no leaf"):
        value_and_grad(score, sparse="tabel")({"table": normal(ROWS, 3)})
    with pytest.raises(ValueError, match="'scale', which is a scalar"):
        value_and_grad(score, sparse="scale")({"scale": 1.0})
    with pytest.raises(TypeError, match="'activation' is a function"):
        value_and_grad(score)({"activation": score})


@pytest.mark.parametrize(
    ("use", "expected"),
    [(lambda t: (t @ t.T).sum(), [2, 4]), (lambda t: lax.map(jnp.sum, 3 * t).sum(), [3, 3])],
)
def test_a_table_of_one_row_may_be_used_in_any_way(use, expected):
    _, rows = jax.jit(value_and_grad(use, sparse=True))(np.float32([[1, 2]]))
    assert (rows.indices.tolist(), rows.values.tolist()) == ([0], [expected])


@pytest.mark.cpu
def test_a_lookup_inside_a_shard_map_is_an_error():
    lookup = jax.shard_map(
        lambda t: t[1], mesh=jax.make_mesh((2,), ("data",)), in_specs=jax.P(), out_specs=jax.P()
    )
    with pytest.raises(ValueError, match="shard_map"):
        jax.eval_shape(value_and_grad(lookup, sparse=True), np.ones(3, np.float32))
