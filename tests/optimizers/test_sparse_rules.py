"""Every rule with sparse gradients: seeded random ids, with repeats and padding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from benchmarks import numpy_reference
from tests.sampling import covering, rotating
from tests.sparse_support import (
    SHAPE,
    TOUCHED,
    lazy_step,
    random_rows,
    random_table,
    summed,
    touched_by,
)
from tests.support import KINDS, RULES, assert_close, assert_equal, for_tables, train

STEPS = 8
VARIANTS = {name: (name, {}) for name in RULES} | {
    "nesterov": ("sgd", dict(momentum=0.9, nesterov=True, decay_mode="coupled")),
    "centered": ("rmsprop", dict(centered=True, momentum=0.9, decay_mode="before")),
    "scheduled nadam": ("nadam", dict(momentum_decay=4e-3)),
    "ftrl with l1": ("ftrl", dict(l1=0.5, l2=0.1)),
}
FREE = "schedule_free_adamw"  # It is never lazy.
some_kinds = pytest.mark.parametrize(
    "variant", rotating(sorted({*KINDS, "nesterov", "centered", "ftrl with l1"} - {FREE}), 4)
)


def make(variant, **more):
    name, options = VARIANTS[variant]
    return RULES[name](0.1, weight_decay=0.05, **for_tables(name), **options, **more)


@pytest.mark.halved
@some_kinds
def test_without_lazy_a_sparse_gradient_is_the_dense_one(variant):
    rng = np.random.default_rng(0)
    opt, table = make(variant, lazy=False), random_table(rng)
    gradients = [random_rows(rng) for _ in range(STEPS)]
    assert_close(train(opt, table, gradients), train(opt, table, map(summed, gradients)))


@pytest.mark.halved
@pytest.mark.parametrize("variant", rotating(sorted(VARIANTS.keys() - {FREE}), 5))
def test_a_lazy_step_is_a_dense_step_on_the_touched_rows(variant):
    rng = np.random.default_rng(1)
    opt, table = make(variant), random_table(rng)
    actual = expected = table, opt.init(table)
    for _ in range(STEPS):
        rows = random_rows(rng)
        before, actual = actual, opt.apply(rows, *actual[::-1])
        expected = lazy_step(opt, summed(rows), touched_by(rows), *expected[::-1])
        assert_close(actual, expected)
        absent = np.setdiff1d(range(SHAPE[0]), touched_by(rows))
        assert_equal(actual[0][absent], before[0][absent])


@pytest.mark.halved
@some_kinds
def test_accumulate_is_lazy_over_the_rows_of_its_window(variant):
    rng = np.random.default_rng(2)
    rule, table = make(variant), random_table(rng)
    opt = js.accumulate(rule, 2)
    state, expected = opt.init(table), (table, rule.init(table))
    for _ in range(STEPS // 2):
        touched = rng.choice(SHAPE[0], TOUCHED, replace=False)
        window = [random_rows(rng, touched[:2]), random_rows(rng, touched[1:])]
        table, state = train(opt, table, window, state)
        expected = lazy_step(rule, sum(map(summed, window)) / 2, touched, *expected[::-1])
        assert_close((table, state.inner), expected)


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(RULES, 13))
def test_lazy_steps_against_the_equations_in_numpy(name):
    rng = np.random.default_rng(3)
    table, gradients = random_table(rng), [random_rows(rng) for _ in range(20)]
    reference, expected = (
        numpy_reference.Rule(name, 0.1, name != FREE),
        {"table": table.astype(float)},
    )
    for rows in gradients:
        touched = {"table": np.isin(range(SHAPE[0]), rows.indices)}
        reference.step(expected, {"table": summed(rows).astype(float)}, touched, 1, False)
    actual, _ = train(RULES[name](0.1, **for_tables(name)), table, gradients)
    assert_close(actual - table, expected["table"] - table, rtol=1e-3, atol=2e-6)


@pytest.mark.halved
@pytest.mark.parametrize("window", [1, 2])
def test_the_schedule_free_average_of_an_absent_row_goes_on_moving(window):
    opt = js.schedule_free_adamw(0.5)
    opt = js.accumulate(opt, 2) if window == 2 else opt
    trainer = js.Trainer(lambda table, ids: table[ids].sum(), opt, sparse=True)
    state = trainer.init(jnp.zeros(2))
    for row in np.repeat([1, 0, 1, 1], window):
        state, _ = trainer.step(state, np.array([row]))
    z = -0.5 * np.sqrt(1 + 0.999)  # Row 0 stays there after the second of four updates.
    assert_close(js.eval_params(state)[0], 3 / 4 * z)


@pytest.mark.parametrize(("lazy", "expected"), [(True, -0.1), (False, -0.537)])
def test_a_row_touched_once_and_then_absent(lazy, expected):
    gradients = [js.SparseRows([row], [1.0], (2,)) for row in [0] + [1] * 20]
    table, _ = train(js.adam(0.1, lazy=lazy), jnp.zeros(2), gradients)
    assert table[0] == pytest.approx(expected, abs=5e-4)


@pytest.mark.halved
@pytest.mark.parametrize("shape", [(11, 4), (11, 2, 3), (11,)])
def test_rowwise_adagrad(shape):
    rng = np.random.default_rng(8)
    start, gradients = random_table(rng, shape), [random_rows(rng, None, shape) for _ in range(9)]
    expected, sums = start.astype(float), np.zeros(11)
    for grad in map(summed, gradients):
        for row in range(11):
            sums[row] += np.mean(grad[row] ** 2)
            expected[row] -= 0.1 * grad[row] / (np.sqrt(sums[row]) + 1e-7)
    opt = js.adagrad(0.1, 0.0, eps_in_sqrt=False, rowwise=True)
    for given in (gradients, map(summed, gradients)):
        table, state = train(opt, start, given)
        assert_close((table, js.slots(state)["sum_of_squares"]), (expected, sums))
    assert js.from_config(js.to_config(opt)) == opt != js.adagrad(0.1, 0.0, eps_in_sqrt=False)


def test_a_factored_table_changes_only_its_touched_rows_as_a_dense_step_would():
    rng = np.random.default_rng(9)
    opt, table, rows = js.adafactor(0.1, 4), random_table(rng), random_rows(rng)
    expected = np.array(train(opt, table, [summed(rows)])[0])
    assert_close(train(opt, table, [rows])[0], expected)
    assert_equal(np.flatnonzero((expected != table).any(1)), touched_by(rows))


def test_a_row_with_a_zero_gradient_is_touched():
    rows = js.SparseRows([0, 0], [1.0, -1.0], (2,))
    table, _ = train(js.sgd(0.5, weight_decay=1.0), jnp.ones(2), [rows])
    assert table.tolist() == [0.5, 1.0]


def test_lazy_sgld_adds_noise_to_the_touched_rows_only():
    rows = js.SparseRows([1, 3], jnp.zeros((2, 4)), (5, 4))
    table, _ = train(js.sgld(0.1, burnin=0), jnp.zeros((5, 4)), [rows] * 2)
    assert np.all(table != 0, axis=1).tolist() == [False, True, False, True, False]
    assert not np.allclose(table[1], table[3])


@pytest.mark.halved
@covering(
    apply_updates={"ours": js.apply_updates, "optax": optax.apply_updates},
    dtype=["float32", "bfloat16", "float16"],
    strength=1,
)
def test_update_then_apply_updates_is_apply(apply_updates, dtype):
    rng = np.random.default_rng(4)
    opt = js.skip_nonfinite(js.adamw(0.01))
    params = {"table": jnp.asarray(random_table(rng), dtype), "bias": jnp.ones(2)}
    state = opt.init(params)
    for bias in (1.0, np.nan, 2.0):
        grads = {"table": random_rows(rng), "bias": jnp.full(2, bias)}
        expected = opt.apply(grads, state, params)
        updates, state = opt.update(grads, state, params)
        assert isinstance(updates["table"], js.SparseRows)
        params = apply_updates(params, updates)
        assert params["table"].dtype == dtype
        assert_close((params, state), expected, rtol=1e-6)


def test_update_needs_no_weights():
    rows, opt = random_rows(np.random.default_rng(5)), js.sgd(0.5)
    updates, _ = opt.update(rows, opt.init(jnp.zeros(SHAPE)))
    assert_close(updates.to_dense(), -0.5 * summed(rows))


@pytest.mark.halved
@covering(dtype=["bfloat16", "float16"], rounding=["compensated", "stochastic"], strength=1)
def test_steps_too_small_for_a_16_bit_table_add_up(dtype, rounding):
    opt, table = js.adam(1e-4, rounding=rounding), jnp.ones((3, 256), dtype)
    rows = js.SparseRows([1, 3], jnp.ones((2, 256), dtype), table.shape)
    table, _ = jax.lax.fori_loop(
        0, 1000, lambda _, carry: opt.apply(rows, *carry[::-1]), (table, opt.init(table))
    )
    assert table.dtype == dtype
    assert_close(np.asarray(table, float).mean(1), np.array([1, 0.9, 1]), atol=5e-3)


@pytest.mark.halved
@covering(shape=[(64, 64), (4096,)], state_dtype=["bfloat16", "int8"], strength=1)
def test_small_state_follows_wide_state(state_dtype, shape):
    rng, error = np.random.default_rng(6), {"bfloat16": 0.01, "int8": 0.1}[state_dtype]
    touched = np.arange(1, 8)
    gradients = [js.SparseRows(touched, random_table(rng, (7, *shape[1:])), shape) for _ in "1234"]
    table, state = train(js.adam(0.1, state_dtype=state_dtype), jnp.zeros(shape), gradients)
    expected, _ = train(js.adam(0.1), jnp.zeros(shape), gradients)
    assert np.linalg.norm(table - expected) < error * np.linalg.norm(expected)
    for x in (table, *js.slots(state).values()):
        assert not np.delete(x, touched, axis=0).any()


def test_complex_table():
    rng = np.random.default_rng(7)
    real = random_rows(rng)
    rows = js.SparseRows(real.indices, real.values * (1 + 2j), SHAPE)
    opt, table = js.adam(0.1), (random_table(rng) * 1j).astype(np.complex64)
    expected = lazy_step(opt, summed(rows), touched_by(rows), opt.init(table), table)
    assert_close(train(opt, table, [rows]), expected)
