"""Traps that give silently wrong numbers elsewhere, each with the right value."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.sampling import covering, rotating
from tests.support import KINDS, RULES, assert_close, assert_equal, compilations, train, types

ZERO, ONE = jnp.zeros(()), jnp.ones(())
either_sgd = pytest.mark.parametrize("sgd", [js.sgd, optax.sgd], ids=["ours", "optax"])


def repeat(opt, params, grads, steps, state=None):
    def step(carry, _):
        return opt.apply(grads, carry[1], carry[0]), None

    return jax.lax.scan(step, (params, opt.init(params) if state is None else state), length=steps)[
        0
    ]


@either_sgd
def test_accumulation_weighs_by_tokens(sgd):
    opt = js.accumulate(sgd(1.0), 2)
    w, state = train(opt, ZERO, [ONE], weight=8)
    assert_close(train(opt, w, [10 * ONE], state, weight=2)[0], -2.8)


@either_sgd
def test_an_inf_poisons_only_its_own_window(sgd):
    opt = js.accumulate(js.skip_nonfinite(sgd(1.0)), 2)
    assert train(opt, ZERO, [ONE * jnp.inf] + [ONE] * 7)[0] == -3


@either_sgd
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mean_of_many_16_bit_gradients(sgd, dtype):
    steps = 512 if dtype == "bfloat16" else 4096
    assert (
        repeat(js.accumulate(sgd(1.0), steps), ZERO.astype(dtype), ONE.astype(dtype), steps)[0]
        == -1
    )


@either_sgd
def test_flush_keeps_a_short_window(sgd):
    opt = js.accumulate(sgd(1.0), 4)
    w, state = train(opt, ZERO, [ONE] * 5)
    assert train(opt, w, [ONE], state, flush=True)[0] == -2


def test_the_rule_runs_once_per_window():
    runs = []

    def rule(grad, slots, h):
        jax.debug.callback(runs.append, h.step)
        return -grad, slots

    opt = js.accumulate(js.from_rule(rule, name="counted", hyperparams={"learning_rate": 1}), 4)
    _, state = train(opt, ZERO, [ONE] * 8)
    jax.effects_barrier()
    assert runs == [1, 2]
    assert js.step_count(state) == 2


@pytest.mark.halved
@either_sgd
@pytest.mark.parametrize("limit", ["global_norm", "norm"])
@pytest.mark.parametrize(
    "grad",
    [
        np.float16([300, 400]),
        np.float32([3e19, 4e19]),
        np.float32([6e36, 8e36]),
        jnp.bfloat16([3 * 2.0**70, 4 * 2.0**70]),
    ],
)
def test_clipping_does_not_overflow(sgd, limit, grad):
    opt = js.skip_nonfinite(js.clip(sgd(1.0), **{limit: 1.0}))
    assert_close(train(opt, jnp.zeros(2), [grad])[0], np.array([-0.6, -0.8]), rtol=1e-6)


def test_clipping_does_not_underflow():
    opt = js.clip(js.sgd(1e30), global_norm=1e-30)
    assert_close(train(opt, jnp.zeros(2), [np.float32([3e-25, 4e-25])])[0], np.array([-0.6, -0.8]))


def test_norm_of_many_bfloat16_leaves():
    """In whatever order it is summed, bfloat16 cannot hold 297."""
    grads = [np.asarray(x, jnp.bfloat16) for x in [16] + [1] * 41]
    opt = js.clip(js.sgd(1.0), global_norm=1.0)
    updates, _ = opt.update(grads, opt.init(optax.tree.cast(grads, float)))
    assert_close(-1 / updates[1], np.sqrt(297))


@pytest.mark.halved
@either_sgd
@pytest.mark.parametrize("mode", ["dynamic", "logmax"])
def test_the_loss_scale_rests_at_its_minimum(sgd, mode):
    opt = js.loss_scale(sgd(1.0), mode=mode)
    w, state = repeat(opt, ZERO, ONE * jnp.nan, 200)
    assert (w, js.current_loss_scale(state), js.skipped_count(state)) == (0, 1, 200)
    assert train(opt, w, [js.scale_loss(0.5, state)], state)[0] == -0.5


@pytest.mark.halved
@covering(
    guard=[js.skip_nonfinite, js.loss_scale], make=[*map(RULES.get, KINDS), optax.adamw], strength=1
)
def test_a_nan_step_changes_nothing(guard, make):
    opt = guard(make(0.1, weight_decay=0.1))
    w, state = train(opt, jnp.ones(2), [jnp.ones(2)])
    after, later = train(opt, w, [jnp.array([1, jnp.nan])] * 20, state)
    assert_equal((after, later.inner), (w, state.inner))


@pytest.mark.parametrize("opt", [js.adam(1e-3), js.skip_nonfinite(optax.adam(1e-3))])
def test_adam_on_float16_weights(opt):
    w = jnp.zeros(2, jnp.float16)
    assert_close(
        train(opt, w, [jnp.float16([0, 4e-3])])[0], np.array([0, -1e-3]), rtol=1e-3, atol=0
    )


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(RULES, 9))
def test_a_zero_gradient_on_float16_weights_is_harmless(name):
    w = jnp.zeros(2, jnp.float16)
    assert_equal(train(RULES[name](1e-3), w, [w, w])[0], w)


def test_adjustable_hyperparameters_with_bfloat16_weights():
    opt, w = js.adam(0.5), jnp.zeros(1, jnp.bfloat16)
    state = js.set_hyperparams(opt.init(w), learning_rate=1e-3, b2=0.999)
    assert js.hyperparams(state)["b2"] == np.float32(0.999)
    assert_close(train(opt, w, [w + 1], state)[0], np.array([-1e-3]), rtol=2**-8)


@pytest.mark.parametrize("inner", [js.adam(0.01), optax.adam(0.01), optax.sgd(0.01, 0.9)])
def test_float32_gradients_do_not_change_the_state_of_bfloat16_weights(inner):
    opt, w, grad = js.clip(inner, norm=7), jnp.ones(2, jnp.bfloat16), jnp.ones(2)
    start = opt.init(w)
    with compilations() as compiled:
        _, state = train(opt, w, [grad] * 3, start)
    assert len(compiled) == 1
    assert types(state) == types(start) == types(repeat(opt, w, grad, 2)[1])


def test_setting_a_scheduled_rate_is_an_error():
    state = js.adam(optax.constant_schedule(0.1)).init(ONE)
    with pytest.raises(ValueError, match="learning_rate follows a schedule"):
        js.set_hyperparams(state, learning_rate=0.5)


@pytest.mark.halved
@pytest.mark.parametrize("make", rotating([*map(RULES.get, KINDS), optax.adamw], 4))
def test_a_frozen_leaf_never_changes(make):
    opt, params = (
        js.freeze(make(0.1, weight_decay=0.5), "frozen"),
        {"frozen": jnp.ones(7), "free": jnp.ones(2)},
    )
    _, state = opt.update(params, opt.init(params), params)
    updates, state = opt.update(params, state, params)
    assert_equal(updates["frozen"], np.zeros(7))
    assert (updates["free"] != 0).all()
    assert_equal(opt.apply(params, state, params)[0]["frozen"], np.ones(7))
    assert all(x.shape != (7,) for x in jax.tree.leaves(state))


@pytest.mark.halved
@either_sgd
def test_an_integer_leaf_is_untouched_by_wrappers(sgd):
    opt = js.loss_scale(
        js.average_weights(js.accumulate(js.clip(sgd(1.0), global_norm=1), 1), 0), initial=1
    )
    params = {"n": jnp.int32(2**24 + 1), "w": ZERO, "key": jax.random.key(0)}
    grads = {"n": jnp.float32(100), "w": ONE / 2, "key": None}
    updates, _ = opt.update(grads, opt.init(params), params)
    applied, state = train(opt, params, [grads])
    for new in (applied, js.apply_updates(params, updates), js.averaged_params(state)):
        assert (new["n"], new["w"], new["key"]) == (2**24 + 1, -0.5, params["key"])


@pytest.mark.parametrize("leaf", [jax.nn.relu, "relu", np.array(["relu"])])
def test_a_leaf_that_is_no_array_is_named(leaf):
    opt, good, bad = js.adam(0.1), {"layer": [ONE, None]}, {"layer": [ONE, leaf]}
    as_a_weight = (lambda: opt.init(bad), lambda: opt.update(good, opt.init(good), bad))
    for call in (
        *(() if callable(leaf) else as_a_weight),  # An optimizer passes over a model's functions.
        lambda: opt.apply(bad, opt.init(good), good),
        lambda: js.Trainer(lambda p, b: 0.0, opt).init(bad),
    ):
        with pytest.raises(TypeError, match=r"'layer/1' is a \w+, not an array"):
            call()
