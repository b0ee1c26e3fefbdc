"""Every wrapper with sparse gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.sampling import rotating
from tests.sparse_support import SHAPE, random_rows, random_table, summed, touched_by
from tests.support import assert_close, assert_equal, train

SGD = js.sgd(0.5)  # For which lazy and dense steps are the same.
MOMENTUM = js.sgd(0.5, 0.9, lazy=False)

WRAPPED = {
    "clip value": js.clip(SGD, value=0.5),
    "clip norm": js.clip(SGD, norm=1.0),
    "clip global_norm": js.clip(SGD, global_norm=1.0),
    "clip adaptive": js.clip(SGD, adaptive=0.1),
    "accumulate": js.accumulate(js.clip(MOMENTUM, value=0.5, global_norm=1.0), 2),
    "nested accumulate": js.accumulate(js.accumulate(SGD, 2), 2),
    "skip_nonfinite": js.skip_nonfinite(SGD),
    "loss_scale": js.loss_scale(SGD, initial=4, period=2),
    "logmax": js.loss_scale(SGD, mode="logmax", initial=4),
    "larc": js.larc(MOMENTUM, eta=0.1),
    "average_weights": js.average_weights(SGD, 0.5),
    "partition": js.partition({"table": ("table", SGD), "rest": (True, js.adam(0.1))}),
    "freeze": js.clip(js.freeze(SGD, "table"), global_norm=1.0),
    "foreign": js.skip_nonfinite(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))),
    "foreign in accumulate": js.accumulate(optax.adamw(0.1), 2),
}


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(WRAPPED, 4))
def test_a_wrapper_sees_the_summed_rows(name):
    rng, opt = np.random.default_rng(0), WRAPPED[name]
    params = expected = {"table": random_table(rng), "bias": random_table(rng, 2)}
    state = dense_state = opt.init(params)
    for _ in range(4):
        grads = {"table": random_rows(rng), "bias": random_table(rng, 2)}
        dense = {**grads, "table": summed(grads["table"])}
        expected, dense_state = opt.apply(dense, dense_state, expected)
        updated = js.apply_updates(params, opt.update(grads, state, params)[0])
        params, state = opt.apply(grads, state, params)
        assert_close(params, expected, atol=1e-5)
        assert_close(updated, expected, atol=1e-5)
    assert js.skipped_count(state) == 0
    assert_close(js.current_loss_scale(state), js.current_loss_scale(dense_state))


def test_the_average_of_an_absent_row_keeps_moving():
    gradients = [js.SparseRows([row], [2.0], (2,)) for row in (0, 1)]
    _, state = train(js.average_weights(SGD, 0.5), jnp.zeros(2), gradients)
    assert js.averaged_params(state).tolist() == [-0.75, -0.5]


def test_the_norm_is_that_of_the_sum_not_of_the_entries():
    rows = js.SparseRows([0, 1, 0, 1], [100.0, 4.0, -97.0, 0.0], (3,))
    table, _ = train(js.clip(js.sgd(1.0), global_norm=1.0), jnp.zeros(3), [rows])
    assert_close(table, np.array([-0.6, -0.8, 0]))


@pytest.mark.parametrize("guard", [js.skip_nonfinite, js.loss_scale])
@pytest.mark.parametrize("values", [[np.nan, 1], [np.inf, -np.inf], [3e38, 3e38]])
def test_a_row_whose_sum_is_not_finite_skips_the_step(guard, values):
    opt, table = guard(js.adamw(0.1)), jnp.ones(3)
    after, state = train(opt, table, [js.SparseRows([1, 1], values, (3,))])
    assert_equal((after, state.inner), (table, opt.init(table).inner))
    assert js.skipped_count(state) == 1


@pytest.mark.parametrize("window", [1, 2])
def test_lazy_larc_weighs_the_touched_rows(window):
    rng = np.random.default_rng(1)
    table, rows = random_table(rng), random_rows(rng)
    opt = js.larc(js.sgd(1.0), eta=0.1, mode="scale")
    opt = opt if window == 1 else js.accumulate(opt, window)
    ratio = 0.1 * np.linalg.norm(table[touched_by(rows)]) / np.linalg.norm(summed(rows))
    assert_close(train(opt, table, [rows] * window)[0], table - ratio * summed(rows))


@pytest.mark.parametrize(("value", "weight"), [(np.nan, 1), (np.nan, 0), (1.0, 0)])
def test_a_dropped_gradient_touches_no_row_of_its_window(value, weight):
    opt, table = js.skip_nonfinite(js.accumulate(js.sgd(0.5, weight_decay=1.0), 4)), jnp.ones(3)
    table, state = train(opt, table, [js.SparseRows([0], [value], (3,))], weight=weight)
    table, _ = train(opt, table, [js.SparseRows([1], [1.0], (3,))], state, weight=1, flush=True)
    assert table.tolist() == [1, 0, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_dense_gradient_in_a_window_touches_every_row(order):
    window = [jnp.array([0.0, 2.0]), js.SparseRows([1], [2.0], (2,))][::order]
    table, _ = train(js.accumulate(js.sgd(0.5, weight_decay=1.0), 2), jnp.ones(2), window)
    assert table.tolist() == [0.5, -0.5]


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("window", [1, 2])
def test_all_reduce_is_lazy_over_the_rows_of_devices_with_weight(window):
    rng = np.random.default_rng(2)
    table, parts = random_table(rng), [random_rows(rng, [i, 4]) for i in range(4)]
    weights = np.array([1.0, 0.0, 2.0, 5.0], np.float32)
    opt = js.all_reduce(js.sgd(0.5, weight_decay=1.0), "devices")
    opt = opt if window == 1 else js.accumulate(opt, window)

    def step(rows, weight):
        return train(opt, table, [rows] * window, weight=weight)[0]

    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *parts)
    mean = np.average([*map(summed, parts)], axis=0, weights=weights)
    expected, touched = table.copy(), [0, 2, 3, 4]
    expected[touched] -= 0.5 * (mean + table)[touched]
    actual = jax.pmap(step, "devices")(stacked, weights)
    assert_close(actual, np.broadcast_to(expected, (4, *SHAPE)))
