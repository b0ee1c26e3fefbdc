"""Huge and tiny values, and long runs: nothing overflows past a guard, stalls or sticks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from benchmarks import numpy_reference
from tests.support import RULES, assert_close, assert_equal, train

LAST = 2**31 - 1


def weighted(w, batch):
    return js.Loss((w * batch["slope"]).mean(), weight=batch["tokens"].sum())


@pytest.mark.parametrize(
    ("opt", "tokens", "slope"),
    [
        (js.accumulate(js.clip(js.adam(0.1), global_norm=1.0), 2), 8192, 1e35),
        (js.clip(js.accumulate(js.sgd(0.1), 2), value=np.inf), 8192, 1e35),
        (js.accumulate(js.accumulate(optax.sgd(0.1), 1), 2), 1, 3e38),
        (js.loss_scale(js.partition({"all": (True, js.accumulate(js.sgd(1), 2))})), 1e9, 1e30),
    ],
)
def test_a_gradient_that_would_overflow_a_window_is_skipped(opt, tokens, slope):
    trainer = js.Trainer(weighted, opt)
    state = trainer.init(0.0)
    for _ in range(2):
        batch = {"slope": np.float32([slope]), "tokens": np.float32([tokens])}
        state, metrics = trainer.step(state, batch)
        assert metrics["skipped"]
    assert (state.params, js.skipped_count(state)) == (0, 2)


def test_a_gradient_that_is_clipped_before_the_window_is_not_skipped():
    opt = js.skip_nonfinite(js.clip(js.accumulate(js.sgd(1.0), 2), global_norm=1.0))
    assert_close(train(opt, jnp.zeros(()), [jnp.float32(1e35)] * 2, weight=8192)[0], -1.0)


@pytest.mark.halved
@pytest.mark.parametrize("name", sorted(RULES.keys() - {"sgd", "sgld"}))
@pytest.mark.parametrize("size", [1e18, 1e30])
def test_a_huge_gradient_gives_the_step_of_float64(name, size):
    options = {"rmsprop": {"centered": True}, "lars": {"trust_coefficient": 1.0}}.get(name, {})
    start, grad = np.ones(1000, np.float32), np.full(1000, size, np.float32)
    actual, state = train(RULES[name](0.1, **options), start, [grad] * 3)
    reference, expected = numpy_reference.Rule(name, lambda _: 0.1, True, **options), {"w": 1.0}
    expected["w"] = start.astype(float)
    for _ in range(3):
        seen = np.minimum(grad, 2.0**63) if name == "radam" else grad  # It starts as SGD.
        reference.step(expected, {"w": seen.astype(float)}, {}, 1, False)
    assert_close(actual, expected["w"])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_novograd_goes_on_after_a_norm_whose_square_overflows():
    opt, w = js.novograd(10.0, b1=0.0), jnp.ones(10_000)
    w, state = opt.apply(jnp.full_like(w, 1e18), opt.init(w), w)
    assert_close(w, np.full(10_000, 0.9))
    v, expected = 1e40, 0.9
    for _ in range(80):  # v falls back into range, and then to the new gradient's square.
        w, state = opt.apply(jnp.ones_like(w), state, w)
        v = 0.25 * v + 0.75 * 1e4
        expected -= 10 / v**0.5
    assert_close(w, np.full(10_000, expected))
    assert_close(js.slots(state)["second_moment"], v)


@pytest.mark.parametrize("size", [1e-28, 1.0, 1e8, 1e37])
def test_a_rules_norm_neither_underflows_nor_overflows(size, each_platform):
    w, grad = jnp.full(4, 8.0), jnp.full(4, size)
    assert_close(train(js.lars(0.5, trust_coefficient=1.0), w, [grad])[0], np.full(4, 4.0))


def test_a_float16_slot_does_not_overflow():
    opt, w = js.skip_nonfinite(js.adam(0.1, mu_dtype="float16")), jnp.zeros(2)
    w, state = train(opt, w, [jnp.full(2, 1e7)] * 2)
    assert js.slots(state)["momentum"].tolist() == [65504] * 2
    assert ((w < -0.1) & (w >= -0.2)).all()


@pytest.mark.parametrize(("start", "end"), [(1.0, 1.002), (-1.0, -0.998), (1j, 1.002j)])
def test_a_slow_average_does_not_stall(start, end):
    opt, w = js.average_weights(js.sgd(0.0), 0.99999), jnp.array([end, start])

    def step(_, state):
        return opt.apply(jnp.zeros_like(w), state, w)[1]

    state = jax.lax.fori_loop(0, 300_000, step, opt.init(jnp.full(2, start)))
    average = js.averaged_params(state)
    assert_close(average[0], end + (start - end) * 0.99999**300_000, rtol=0, atol=2e-6)
    assert average[1] == start


@pytest.mark.parametrize("inner", [js.sgd(1.0), optax.sgd(1.0)])
def test_an_average_moves_on_after_the_count_stops(inner):
    opt, w = js.average_weights(inner, 0.5), jnp.zeros(())
    _, state = train(opt, w, [jnp.ones(())] * 3, js.set_step_count(opt.init(w), LAST - 1))
    assert (js.averaged_params(state), js.step_count(state)) == (-2.125, LAST)


def test_a_schedule_stays_at_its_value_when_the_count_stops():
    opt = js.sgd(lambda step: jnp.where(step == LAST, 2.0, 1.0))
    w, state = train(opt, 0.0, [1.0] * 4, js.set_step_count(opt.init(0.0), LAST - 1))
    assert (w, js.hyperparams(state)["learning_rate"]) == (-7, 2)


def test_noise_and_rounding_stay_random_after_the_count_stops():
    opt, w = js.sgld(1.0, decay=1.0), jnp.zeros(3)
    first, state = opt.update(w, js.set_step_count(opt.init(w), LAST))
    assert (opt.update(w, state)[0] != first).all()

    opt, w = js.sgd(2.0**-12, rounding="stochastic"), jnp.ones(1000, jnp.bfloat16)
    w, _ = train(opt, w, [jnp.ones(1000)] * 160, js.set_step_count(opt.init(w), LAST))
    assert np.std(np.float32(w)) < 0.02  # The same bits each step would move a few weights far.


def test_keys_stay_fresh_and_skips_stay_counted_after_their_counts_stop():
    trainer = js.Trainer(lambda w, x, key: w * x[0] + jax.random.normal(key), js.sgd(0.0))
    state = trainer.init(0.0, key=jax.random.key(0))
    opt_state = state.opt_state._replace(skipped=jnp.int32(LAST))
    state, losses = state._replace(batches_seen=jnp.int32(LAST), opt_state=opt_state), set()
    for _ in range(3):
        state, metrics = trainer.step(state, np.ones(1))
        losses.add(float(metrics["loss"]))
    assert len(losses) == 3
    assert js.skipped_count(trainer.step(state, np.full(1, np.nan))[0]) == LAST


def test_a_weight_may_exceed_32_bits():
    opt = js.accumulate(js.sgd(1.0), 2)
    w, state = opt.apply(jnp.float32(1), opt.init(0.0), 0.0, weight=2**31)
    assert opt.apply(jnp.float32(5), state, w, weight=np.int64(3 * 2**31))[0] == -4
    trainer = js.Trainer(lambda w, x: js.Loss(w * x[0], weight=2**31), js.sgd(1.0))
    assert_equal(trainer.step(trainer.init(0.0), np.ones(1))[0].params, -1.0)


def test_a_sum_of_huge_squares_stays_finite():
    opt, w = js.adagrad(1.0), jnp.zeros(1)
    w, _ = jax.lax.fori_loop(
        0, 10_000, lambda _, x: opt.apply(w + 1e30, x[1], x[0]), (w, opt.init(w))
    )
    assert_close(w[0], -np.sum(np.arange(1, 10_001) ** -0.5), rtol=1e-3)


@pytest.mark.parametrize("make", [js.adagrad, js.ftrl])
def test_a_sum_of_squares_counts_a_huge_gradient_as_its_limit(make):
    w, state = train(js.skip_nonfinite(make(0.1)), 1.0, [1e30] * 8)
    assert js.slots(state)["sum_of_squares"] == 8 * (2.0**56) ** 2
    assert np.isfinite(w)


def test_sgld_treats_a_huge_entry_as_9e18():
    _, state = train(js.sgld(0.1, decay=0.5), 1.0, [1e30])
    assert_close(js.slots(state)["second_moment"], 9.22e18**2 / 2, rtol=0.01)


def test_a_64_bit_integer_is_not_cut_short_by_a_trainer():
    large = np.array(5_000_000_000)
    trainer = js.Trainer(lambda w, x, model_state=None: js.Loss(w, metrics={"n": large}), js.sgd(1))
    assert trainer.step(trainer.init(0.0), np.ones(1))[1]["n"] == 5e9
    with pytest.raises(ValueError, match="'model_state/tokens' does not fit in int32"):
        trainer.init(0.0, model_state={"tokens": large})


@pytest.mark.parametrize("rule", [js.adam, js.rmsprop, js.adagrad])
def test_an_infinite_gradient_without_a_guard_is_not_hidden(rule):
    opt, w = rule(0.1), jnp.zeros(2)
    step = jax.jit(opt.apply, compiler_options={"xla_backend_optimization_level": 3})
    assert np.isnan(step(jnp.array([np.inf, 1.0]), opt.init(w), w)[0]).tolist() == [True, False]
