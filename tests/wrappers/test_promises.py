"""Sentences of docs/wrappers.md that no other test holds to."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.support import assert_close, assert_equal, train

SGD = js.sgd(1.0)
LAST = 2**31 - 1


def stepping_by(read):
    """An optax transformation whose update is `read(params, **extra)`."""

    def update(grads, state, params, **extra):
        return read(params, **extra), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: js.clip(SGD, norm=x),
        lambda x: js.accumulate(SGD, x),
        lambda x: js.loss_scale(SGD, initial=x),
        lambda x: js.larc(SGD, eta=x),
        lambda x: js.skip_spikes(SGD, sigmas=x),
    ],
)
def test_a_wrappers_arguments_cannot_be_traced_or_scheduled(wrap):
    with pytest.raises(TypeError, match="static"):
        jax.eval_shape(lambda x: wrap(x).init(0.0), 0.5)
    with pytest.raises(TypeError, match="number"):
        wrap(js.schedules.constant(0.5))


def test_frozen_leaves_count_in_the_norm_only_if_clip_is_outside():
    params, grads = {"frozen": 0.0, "w": 0.0}, {"frozen": 4.0, "w": 3.0}
    inside = js.freeze(js.clip(SGD, global_norm=1.0), "frozen")
    outside = js.clip(js.freeze(SGD, "frozen"), global_norm=1.0)
    assert_close([train(opt, params, [grads])[0]["w"] for opt in (inside, outside)], [-1, -0.6])


@pytest.mark.parametrize("weight", [float("inf"), float("nan")])
def test_a_python_weight_that_is_not_finite_is_an_error(weight):
    with pytest.raises(ValueError, match="weight must be in"):
        SGD.update(1.0, SGD.init(0.0), weight=weight)


def test_an_impossible_array_weight_is_no_skip_and_leaves_the_scale_alone():
    opt = js.loss_scale(SGD, initial=8, period=1)
    for weight in np.float32([-1, np.nan, np.inf]):
        w, state = train(opt, 0.0, [np.nan], weight=jnp.array(weight))
        assert (w, js.skipped_count(state), js.current_loss_scale(state)) == (0, 0, 8)


def test_an_optax_transformation_gets_float32_and_is_rounded_to_nearest():
    seen = []

    def update(grads, state, params):
        seen.append((grads.dtype, state.dtype))
        return -grads, state

    opt = js.skip_nonfinite(optax.GradientTransformation(jnp.zeros_like, update))
    w, grads = jnp.ones(2, jnp.bfloat16), np.array([0.001, 0.003], jnp.bfloat16)
    assert_equal(train(opt, w, [grads] * 4)[0], np.array([1, 1 - 4 * 2**-8]))
    assert {*seen} == {(jnp.dtype("float32"),) * 2}


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda w, grad, **_: grad, 2),
        (lambda w, other, **_: other, 5),
        (lambda w, value_fn, **_: value_fn(w), 50),
        (lambda w, grad_fn, **_: grad_fn(w), 500),
    ],
    ids=["grad", "other", "value_fn", "grad_fn"],
)
def test_a_window_combines_grad_and_passes_on_its_last_calls_other_arguments(read, expected):
    opt, w = js.accumulate(stepping_by(read), 2), 0.0
    state = opt.init(w)
    for x, weight in ((1.0, 3), (5.0, 1)):
        functions = dict(value_fn=lambda w, x=x: w + 10 * x, grad_fn=lambda w, x=x: w + 100 * x)
        w, state = opt.apply(x, state, w, weight=weight, grad=x, other=x, **functions)
    assert w == expected


@pytest.mark.parametrize(("reduce", "expected"), [("mean", [2, 2]), ("sum", [8, 7])])
def test_devices_combine_grad_and_weigh_value_unless_they_sum(reduce, expected):
    reader = stepping_by(lambda w, grad, value, **_: [grad[0], value])
    opt, w = js.all_reduce(reader, "i", reduce=reduce), [0.0, 0.0]

    def step(x, weight):
        value = x if reduce == "mean" else 7.0
        return opt.apply([x, x], opt.init(w), w, weight=weight, grad=[x, x], value=value)[0]

    result = jax.vmap(step, axis_name="i")(np.float32([1, 5, np.nan]), np.array([3, 1, 0]))
    assert_close(result, [np.full(3, x) for x in expected])


def test_a_group_gets_grad_and_the_functions_for_its_own_leaves():
    def read(params, grad, value, value_fn, grad_fn):
        assert params["b"] is grad["b"] is None
        moved = {"a": params["a"] + 1, "b": None}
        assert grad_fn(moved)["b"] is None
        return {
            "a": jnp.stack([grad["a"][0], value, value_fn(moved), grad_fn(moved)["a"][0]]),
            "b": None,
        }

    def loss(params):
        return params["a"][0] ** 2 * params["b"]

    opt = js.partition({"a": ("a", stepping_by(read)), "b": (True, SGD)})
    params, grad = (
        {"a": np.float32([1, 0, 0, 0]), "b": 3.0},
        {"a": np.float32([6, 0, 0, 0]), "b": 1.0},
    )
    extra = dict(grad=grad, value=3.0, value_fn=loss, grad_fn=jax.grad(loss))
    assert opt.update(grad, opt.init(params), params, **extra)[0]["a"].tolist() == [6, 3, 12, 12]


def test_ours_goes_inside_lookahead_and_after_dpsgd():
    opt, pair = optax.lookahead(SGD, 1, 0.5), optax.LookaheadParams(jnp.zeros(()), jnp.zeros(()))
    assert jax.jit(opt.update)(4.0, opt.init(pair), pair)[0].slow == -2

    opt = optax.chain(optax.contrib.differentially_private_aggregate(1.0, 0.0, 0), SGD)
    w, per_example = np.zeros(2, np.float32), np.float32([[3, 4], [0, 0.4]])
    assert_close(jax.jit(opt.update)(per_example, opt.init(w), w)[0], np.array([-0.3, -0.6]))


def test_a_schedule_stays_at_its_value_when_the_count_stops():
    opt = js.sgd(lambda step: jnp.where(step == LAST, 2.0, 1.0))
    w, state = train(opt, 0.0, [1.0] * 4, js.set_step_count(opt.init(0.0), LAST - 1))
    assert (w, js.hyperparams(state)["learning_rate"]) == (-7, 2)


@pytest.mark.parametrize("make", [js.adagrad, js.ftrl])
def test_a_sum_of_squares_counts_a_huge_gradient_as_its_limit(make):
    w, state = train(js.skip_nonfinite(make(0.1)), 1.0, [1e30] * 8)
    assert js.slots(state)["sum_of_squares"] == 8 * (2.0**56) ** 2
    assert np.isfinite(w)


def test_sgld_treats_a_huge_entry_as_9e18():
    _, state = train(js.sgld(0.1, decay=0.5), 1.0, [1e30])
    assert_close(js.slots(state)["second_moment"], 9.22e18**2 / 2, rtol=0.01)


def test_a_frozen_leafs_average_comes_from_a_train_state():
    opt, params = js.freeze(js.average_weights(SGD, 0.5), "b"), {"a": 1.0, "b": 3.0}
    state = opt.init(params)
    assert js.averaged_params(state) == {"a": 1, "b": None}
    held = js.TrainState({"a": 9.0, "b": 3.0}, state, None, None, 0)
    assert js.averaged_params(held) == params
