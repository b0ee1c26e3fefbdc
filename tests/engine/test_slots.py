"""Rules written outside the package, whose slots have shapes of their own."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.sampling import rotating
from tests.support import assert_close, assert_equal, train

rng = np.random.default_rng(0)
W = np.float32(rng.normal(size=(8, 12)))
GRADS = np.float32(rng.normal(size=(4, 8, 12)))


def _factored(grad, slots, h):
    rows, columns = slots["rows"] + (grad**2).sum(1), slots["columns"] + (grad**2).sum(0)
    scale = jnp.sqrt(jnp.outer(rows, columns) / rows.sum())
    return -h.learning_rate * grad / scale, {"rows": rows, "columns": columns}


def factored(learning_rate, reach="leaf", **common):
    slots = {
        name: js.Slot(1.0, "magnitude", axes=(i,)) for i, name in enumerate(["rows", "columns"])
    }
    return rule(_factored, learning_rate, slots, name="factored", reach=reach, **common)


def rule(fn, learning_rate, slots, name="own", **options):
    hyperparams = {"learning_rate": learning_rate}
    return js.from_rule(fn, name=name, hyperparams=hyperparams, slots=slots, **options)


def by_numpy(grads):
    w, seen = np.float64(W), np.zeros(W.shape)
    for grad in grads:
        seen += np.float64(grad) ** 2
        rows, columns = 1 + seen.sum(1, keepdims=True), 1 + seen.sum(0)
        w -= 0.1 * grad * np.sqrt(rows.sum() / rows / columns)
    return w


def rows_of(grad, indices):
    """A sparse gradient with those rows of `grad`, and its dense form."""
    dense = np.where(np.isin(np.arange(len(grad)), indices)[:, None], grad, 0)
    return js.SparseRows(np.array(indices), grad[indices], grad.shape), dense


@pytest.mark.usefixtures("each_platform")
def test_a_factored_rule_with_a_skipped_step():
    opt = js.skip_nonfinite(factored(0.1))
    assert_close(train(opt, W, [GRADS[0], np.nan * W, *GRADS[1:]])[0], by_numpy(GRADS))


@pytest.mark.halved
@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize("lazy", [True, False])
def test_a_rule_that_needs_the_whole_leaf_gets_it_from_a_sparse_gradient(lazy):
    sparse, dense = zip(*map(rows_of, GRADS, [[1, 5], [0, 5], [7, 2], [1, 3]]), strict=True)
    assert_close(train(factored(0.1, lazy=lazy), W, sparse)[0], by_numpy(dense))


@pytest.mark.parametrize(("lazy", "moved"), [(True, [1, 5]), (False, range(8))])
def test_its_norm_is_the_whole_leafs_and_lazy_still_spares_the_absent_rows(lazy, moved):
    opt = rule(lambda g, s, h: (g * 0 + h.norm(h.param), s), 1, {}, reach="leaf", lazy=lazy)
    expected = W.copy()
    expected[list(moved)] += np.linalg.norm(W)
    assert_close(train(opt, W, [rows_of(GRADS[0], [1, 5])[0]])[0], expected)


@pytest.mark.usefixtures("each_platform")
def test_a_slot_per_row_is_gathered_with_the_rows_and_stays_wide():
    def count(grad, slots, h):
        assert slots["n"].shape == (2,)
        return grad, {"n": slots["n"] + grad.sum(1)}

    opt = rule(count, 1, {"n": js.Slot(axes=(0,))}, state_dtype="int8", reach="row")
    table = jnp.ones((5000, 4))
    _, state = train(opt, table, [rows_of(np.float32(table) / 7, [3, 4999])[0]])
    assert_close(state.slots["n"], np.isin(np.arange(5000), [3, 4999]) * 4 / 7)


@pytest.mark.halved
@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize(
    ("state_dtype", "rtol"), rotating([(None, 1e-6), ("bfloat16", 0.02), ("int8", 0.2)], 1)
)
def test_first_values_from_the_weight_in_any_format(state_dtype, rtol):
    slots = {
        "start": js.Slot(lambda w: w),
        "gram": js.Slot(lambda w: 2 * jnp.eye(w.shape[1]), axes=(None, None)),
        "turned": js.Slot(3.0, axes=(-1, 0)),
    }
    doubling = rule(
        lambda g, s, h: (g, {name: 2 * x for name, x in s.items()}),
        *(1, slots),
        reach="leaf",
        state_dtype=state_dtype,
    )
    w = jnp.full((64, 128), 1.5)
    step = jax.jit(lambda w, state: doubling.apply(0 * w, state, w), donate_argnums=(0, 1))
    _, state = step(w, doubling.init(w))
    assert {x.dtype.name for x in state.slots.values()} == {state_dtype or "float32"}
    expected = dict(start=np.full((64, 128), 3), gram=4 * np.eye(128), turned=np.full((128, 64), 6))
    assert_close(js.slots(state), expected, rtol)


def test_configs_and_checkpoints(tmp_path):
    opt = js.clip(factored(0.1), value=100.0)
    w, state = train(opt, W, GRADS[:2])
    js.checkpoint.save(tmp_path, state, opt=opt)
    config = json.loads(json.dumps(js.checkpoint.metadata(tmp_path)["optimizer"]))
    again = js.from_config(config, custom={"factored": factored})
    assert again == opt
    state = js.checkpoint.restore(tmp_path, again.init(W), opt=again)
    assert_close(train(again, w, GRADS[2:], state)[0], by_numpy(GRADS))


@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_slot_is_sharded_like_the_axis_that_it_follows(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto, axis_type))
    trainer = js.Trainer(lambda w, g: jnp.sum(w * g.mean(0)), factored(0.1), mesh=mesh)
    state = trainer.init(jax.device_put(W, jax.NamedSharding(mesh, jax.P(None, "model"))))
    for grad in GRADS:
        state, _ = trainer.step(state, np.stack([grad, grad]))
    assert_close(state.params, by_numpy(GRADS))
    held = {name: x.addressable_shards[0].data.shape for name, x in js.slots(state).items()}
    assert held == {"rows": (8,), "columns": (6,)}


@pytest.mark.cpu
def test_a_transposed_slot_of_a_square_weight_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))
    w = jax.device_put(W[:, :8], jax.NamedSharding(mesh, jax.P(None, "model")))
    slots = {"turned": js.Slot(axes=(1, 0))}
    opt = rule(lambda g, s, h: (g, {"turned": s["turned"] + g.T}), 1, slots, reach="leaf")
    new, state = opt.apply(w, opt.init(w), w)
    assert_equal((new, state.slots["turned"]), (2 * W[:, :8], W[:, :8].T))


def test_a_state_made_for_a_smaller_table_is_refused():
    opt = rule(lambda g, s, h: (g, {"n": s["n"] + g.sum(1)}), 1, {"n": js.Slot(axes=(0,))})
    with pytest.raises(ValueError, match=r"slot 'n' of 'w' has the shape \(4,\).*for \(8,\)"):
        opt.apply({"w": rows_of(GRADS[0], [7])[0]}, opt.init({"w": W[:4]}), {"w": W})


def test_set_slots():
    state = js.set_slots(factored(0.1).init(W), columns=np.arange(12.0))
    assert_equal(js.slots(state), {"rows": np.ones(8), "columns": np.arange(12.0)})


@pytest.mark.parametrize(
    ("slot", "reach", "message"),
    [
        (js.Slot(axes=(1,)), "row", "Pass reach='leaf'"),
        (js.Slot(axes=()), "row", "Pass reach='leaf'"),
        (js.Slot(axes=(0,)), "element", "Pass reach='row'"),
        (js.Slot(axes=(2,)), "leaf", r"got \(2,\) for a weight of shape \(8, 12\)"),
        (js.Slot(axes=(0, -2)), "leaf", "distinct axes"),
        (js.Slot(axes=0), "leaf", "must be a tuple"),
        (js.Slot(axes=(None,)), "leaf", "needs a function as `initial`"),
        (
            js.Slot(lambda w: w.T),
            "leaf",
            r"gave the shape \(12, 8\), but `axes` calls for \(8, 12\)",
        ),
    ],
)
def test_a_wrong_declaration_names_the_slot_and_the_leaf(slot, reach, message):
    with pytest.raises(ValueError, match=f"own: the slot 's' of 'w': .*{message}"):
        rule(_factored, 0.1, {"s": slot}, reach=reach).init({"w": W})


def _scaled(grad, slots, h):
    return -h.learning_rate * h.rho * grad, slots


def test_a_users_hyperparameter_is_not_held_to_a_built_in_rules_range():
    opt = js.from_rule(_scaled, name="adadelta", hyperparams={"learning_rate": 1.0, "rho": 2.0})
    state = jax.jit(lambda s: js.set_hyperparams(s, rho=3.0))(opt.init(jnp.zeros(())))
    assert opt.update(jnp.ones(()), state)[0] == -3
    with pytest.raises(ValueError, match=r"rho must be in \[0, 1\]"):
        js.adadelta(1.0, rho=2.0)
    with pytest.raises(ValueError, match=r"rho must be in \[0, 1\]"):
        js.set_hyperparams(js.adadelta(1.0).init(jnp.zeros(())), rho=2.0)


def test_a_slot_made_from_the_weight_needs_its_values():
    slots = {"copy": js.Slot(jnp.copy)}
    opt = js.from_rule(_scaled, name="copying", hyperparams={"learning_rate": 1.0}, slots=slots)
    with pytest.raises(ValueError, match=r"use jax\.eval_shape"):
        opt.init(jax.ShapeDtypeStruct((3,), jnp.float32))


def _by_column(grad, slots, h):
    return -h.learning_rate * grad / jnp.linalg.norm(h.param, axis=0), slots


def _by_row(grad, slots, h):
    return -h.learning_rate * grad / jnp.linalg.norm(h.param, axis=1)[:, None] * h.norm(grad), slots


def test_a_rule_that_combines_rows_without_saying_so_gets_the_whole_leaf():
    table, rows = jnp.ones((4, 9)), js.SparseRows([1], jnp.ones((1, 9)), (4, 9))

    def first_row(rule, **reach):
        opt = js.from_rule(rule, name="mine", hyperparams={"learning_rate": 1.0}, **reach)
        return opt.apply(rows, opt.init(table), table)[0][1, 0]

    assert first_row(_by_column) == first_row(_by_column, reach="leaf") == 0.5
    assert first_row(_by_column, reach="row") == 0
    assert abs(first_row(_by_row)) < 1e-6


def test_a_thawed_slot_starts_from_the_restored_weight(tmp_path):
    hyperparams, slots = {"learning_rate": 1.0, "rho": 1.0}, {"copy": js.Slot(jnp.copy)}
    opt = js.from_rule(_scaled, name="copying", hyperparams=hyperparams, slots=slots)
    fives, ones = ({"a": jnp.full(2, x), "b": jnp.full(2, x)} for x in (5.0, 1.0))
    js.checkpoint.save(tmp_path, {"params": fives, "opt": js.freeze(opt, "b").init(fives)})
    with pytest.warns(js.checkpoint.CheckpointWarning, match="starting anew"):
        state = js.checkpoint.restore(tmp_path, {"params": ones, "opt": opt.init(ones)}, opt=opt)
    assert js.slots(state)["copy"]["b"].tolist() == [5, 5]


def test_new_rows_of_a_hidden_rule_count_anew_though_no_slot_has_the_tables_shape():
    def steps(grad, slots, h):
        return grad * h.step, slots

    opt = optax.chain(rule(steps, 1, {"n": js.Slot(axes=(0,))}))
    _, state = train(js.skip_nonfinite(opt), jnp.ones((1, 3)), [jnp.ones((1, 3))])
    state, table = state.inner.inner, jnp.ones((2, 3))
    assert opt.update(table, js.resize_state(opt, state, table))[0].tolist() == [[2] * 3, [1] * 3]
    with pytest.raises(ValueError, match="does not show which axis"):
        js.resize_state(opt, state, jnp.ones((3, 3)))
