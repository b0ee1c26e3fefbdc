"""What each wrapper does beyond the conformance suite's trajectories."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import jaxopt_suite as js
from tests.platforms import PLATFORMS
from tests.sampling import covering
from tests.support import assert_close, assert_equal, train, types

NAN = float("nan")


def scales(opt, gradients, **extra):
    """The scale after each of these unscaled gradients."""
    state, seen = opt.init(0.0), []
    for grad in gradients:
        _, state = opt.update(js.scale_loss(grad, state), state, **extra)
        seen.append(float(js.current_loss_scale(state)))
    return seen


def test_dynamic_scale():
    opt = js.loss_scale(js.sgd(1.0), initial=8, period=2, growth=4, minimum=3, maximum=40)
    assert scales(opt, [1, NAN, 1, 1, 1, 1, NAN, NAN, NAN, NAN]) == [
        8,
        4,
        4,
        16,
        16,
        40,
        20,
        10,
        5,
        3,
    ]
    assert scales(opt, [NAN, 1, 1], weight=0) == [8, 8, 8]


def test_the_scale_never_becomes_infinite():
    opt = js.loss_scale(js.sgd(1.0), initial=2.0**126, period=1, maximum=float("inf"))
    assert scales(opt, [0.0] * 3) == [2.0**127] * 3


def test_fixed_scale():
    opt = js.loss_scale(js.sgd(1.0), mode="fixed", initial=128, period=1)
    w, state = train(opt, 0.0, [128.0, NAN, 64.0])
    assert (w, js.current_loss_scale(state), js.skipped_count(state)) == (-1.5, 128, 1)


def test_logmax_scale():
    gradients = list(np.random.default_rng(0).lognormal(-2, 0.5, 40))
    gradients[25], gradients[30] = NAN, 0.0
    expected, sums, t = [], np.zeros(3), 0
    decay = np.array([0.99, 0.999, 0.999])
    for grad in gradients:
        if grad != 0:  # A zero gradient says nothing about the range.
            x, t = 16 if np.isnan(grad) else np.log2(grad), t + 1
            sums = decay * sums + (1 - decay) * np.array([x, x, x * x])
        m, a, b = sums / (1 - decay**t)
        expected.append(np.clip(2 ** (16 - m - 3.09 * np.sqrt(max(b - a * a, 0))), 1, 2**24))
    np.testing.assert_allclose(
        scales(js.loss_scale(js.sgd(1.0), mode="logmax"), gradients), expected, 1e-4
    )


def test_scale_loss_does_not_overflow_float16():
    assert js.scale_loss(jnp.float16(4), js.loss_scale(js.sgd(1.0)).init(0.0)) == 2**17
    assert js.scale_loss(3.0, js.sgd(1.0).init(0.0)) == 3


def test_a_scale_inside_a_window_backs_off_at_once_and_the_window_survives():
    opt = js.skip_nonfinite(js.accumulate(js.loss_scale(js.sgd(1.0), initial=8), 2))
    w, state = train(opt, 0.0, [8 * 1.0, NAN, 4 * 3.0])
    assert (w, js.current_loss_scale(state), js.skipped_count(state)) == (-2, 4, 1)


def test_a_skipped_gradient_still_flushes():
    opt = js.skip_nonfinite(js.accumulate(js.sgd(1.0), 4))
    w, state = train(opt, 0.0, [1.0, 3.0])
    w, state = train(opt, w, [NAN], state, flush=True)
    assert (w, js.step_count(state), js.skipped_count(state)) == (-2, 1, 1)


def test_a_window_of_weight_zero_makes_no_update():
    opt = js.skip_nonfinite(js.accumulate(js.adamw(1.0, weight_decay=0.5), 2))
    w, state = train(opt, 1.0, [NAN] * 4, weight=0)
    assert (w, js.step_count(state), js.skipped_count(state)) == (1, 0, 0)


def test_the_largest_finite_gradients_are_not_skipped():
    w, state = train(
        js.skip_nonfinite(js.clip(js.sgd(1.0), value=1)), jnp.zeros(4), [jnp.full(4, 3e38)]
    )
    assert_equal(w, -np.ones(4))
    assert js.skipped_count(state) == 0


def test_value_clipping_does_not_hide_an_inf_from_a_guard_inside_it():
    w, state = train(js.clip(js.skip_nonfinite(js.sgd(1.0)), value=1), 0.0, [float("inf")])
    assert (w, js.skipped_count(state)) == (0, 1)


def test_value_clipping_clips_an_inf():
    assert train(js.clip(js.sgd(1.0), value=1), 0.0, [float("inf")])[0] == -1


def test_clip_adds_no_state():
    assert types(js.clip(js.adam(0.1), norm=1).init(1.0)) == types(js.adam(0.1).init(1.0))


FROZEN = js.freeze(js.sgd(1.0), "b")


@pytest.mark.parametrize(
    "opt",
    [
        js.clip(FROZEN, global_norm=1.0),
        js.clip(js.partition({"all": (True, FROZEN)}), global_norm=1.0),
        js.clip(
            js.partition({"b": ("b", optax.set_to_zero()), "a": (True, js.sgd(1.0))}), global_norm=1
        ),
        js.skip_spikes(js.larc(js.clip(FROZEN, global_norm=1.0), eta=1e9), window=4),
    ],
)
def test_the_wrappers_outside_leave_a_frozen_leaf_out(opt):
    gradients = [{"a": 0.5, "b": b} for b in (100.0, 100.0, 1e6, NAN)]
    assert train(opt, {"a": 9.0, "b": 1.0}, gradients)[0] == {"a": 9 - 4 * 0.5, "b": 1}


def test_a_stored_window_that_summed_a_frozen_leaf_trains_on(tmp_path):
    opt, params = js.accumulate(js.clip(FROZEN, global_norm=1.0), 2), {"a": 0.0, "b": 0.0}
    like, grads = opt.init(params), {"a": 0.5, "b": 100.0}
    _, old = train(js.accumulate(js.sgd(1.0), 2), params, [grads])
    js.checkpoint.save(tmp_path, old)
    with pytest.warns(js.checkpoint.CheckpointWarning, match="total/b"):
        restored = js.checkpoint.restore(tmp_path, like)
    for state in (restored, serialization.from_bytes(like, serialization.to_bytes(old))):
        assert train(opt, params, [grads], state)[0] == {"a": -0.5, "b": 0}


def test_a_step_leaves_the_average_of_a_frozen_leaf_alone():
    ones = {"a": 1.0, "b": 1.0}
    params, state = train(js.average_weights(js.sgd(1.0), 0.5), ones, [ones])
    _, state = train(js.average_weights(FROZEN, 0.5), params, [ones], state)
    assert js.averaged_params(state) == {"a": -0.25, "b": 0.5}


SCALED, LABELS = js.loss_scale(js.sgd(1.0)), {"a": "scaled", "b": "other"}
ON_A, ON_B = {"a": True, "b": False}, {"a": False, "b": True}


@pytest.mark.parametrize(
    "opt",
    [
        optax.chain(optax.clip_by_global_norm(1.0), SCALED),
        optax.chain(optax.adam(1.0), js.skip_nonfinite(SCALED)),
        optax.named_chain(("z", optax.clip(1.0)), ("a", SCALED)),
        optax.MultiSteps(optax.chain(optax.clip(1.0), SCALED), 2),
        optax.apply_if_finite(SCALED, 5),
        optax.chain(optax.masked(SCALED, ON_A), optax.masked(optax.sgd(1.0), ON_B)),
        optax.partition({"scaled": SCALED, "other": optax.sgd(1.0)}, LABELS),
    ],
)
def test_no_optax_transformation_may_see_scaled_gradients(opt):
    params = dict.fromkeys("ab", jnp.zeros(()))
    with pytest.raises(ValueError, match=r"js.loss_scale\(optax.chain"):
        js.scale_loss(1.0, {"opt": opt.init(params)})
    with pytest.raises(ValueError, match=r"js.loss_scale\(optax.chain"):
        js.Trainer(lambda p, x: 0.0, opt).init(params)


def test_a_loss_scale_may_lead_a_chain_or_lie_beside_a_frozen_group():
    params = dict.fromkeys("ab", jnp.zeros(()))
    for state in (
        optax.chain(SCALED, optax.scale(0.5)).init(params),
        optax.partition({"scaled": SCALED, "other": optax.set_to_zero()}, LABELS).init(params),
        optax.chain(optax.masked(SCALED, ON_A), optax.freeze(ON_B)).init(params),
        optax.chain(SCALED).init(params),
        (params, SCALED.init(params)),
    ):
        assert js.scale_loss(1.0, state) == 2**15


def test_a_fixed_scale_follows_the_code_after_one_step():
    old, new = (js.loss_scale(js.sgd(1.0), mode="fixed", initial=n) for n in (4, 8))
    w, state = train(new, 0.0, [4.0, 8.0], old.init(0.0))
    assert (w, js.current_loss_scale(state)) == (-2, 8)


def test_the_average_moves_only_with_the_weights():
    opt = js.skip_nonfinite(js.average_weights(js.accumulate(js.sgd(1.0), 2), 0.5))
    w, state = train(opt, jnp.bfloat16(4), [2.0, 2.0, NAN, 2.0, 2.0, 2.0])
    assert (w, js.averaged_params(state)) == (0, 1.5)
    assert js.averaged_params(state).dtype == jnp.float32


def test_the_first_group_that_matches_takes_a_leaf():
    opt = js.partition(
        {"z": ("a", js.sgd(1.0)), "y": ("^[ab]", js.sgd(2.0)), "x": (True, js.sgd(3.0))}
    )
    params = {"a": 0.0, "b": 0.0, "c": 0.0}
    assert train(opt, params, [dict.fromkeys(params, 1.0)])[0] == {"a": -1, "b": -2, "c": -3}
    assert js.partition({"a": (True, js.sgd(1)), "b": (True, js.sgd(2))}) != js.partition(
        {"b": (True, js.sgd(2)), "a": (True, js.sgd(1))}
    )


@pytest.mark.parametrize(
    "selector",
    [
        r"^enc/\d/w$",
        {"enc": [{"w": True, "b": False}], "head": False},
        lambda p: jax.tree.map(lambda x: x.ndim > 1, p),
    ],
)
def test_the_three_kinds_of_selector(selector):
    params = {
        "enc": [{"w": jnp.ones((1, 1)), "b": jnp.ones(1)}],
        "head": [jnp.ones(1), jnp.ones(1)],
    }
    new, _ = train(js.freeze(js.sgd(1.0), selector), params, [params])
    assert [x.item() for x in jax.tree.leaves(new)] == [0, 1, 0, 0]


def test_a_mask_may_match_only_leaves_of_another_group():
    opt = js.partition(
        {"a": ("a", js.sgd(1.0, weight_decay=1, mask="b")), "b": (True, js.sgd(1.0))}
    )
    assert train(opt, {"a": 1.0, "b": 1.0}, [{"a": 0.0, "b": 0.0}])[0] == {"a": 1, "b": 1}


def test_a_leaf_without_a_gradient_keeps_its_weight_and_state():
    opt, params = js.accumulate(js.adamw(0.1, weight_decay=1), 1), {"a": 1.0, "b": 1.0}
    before, state = train(opt, params, [params])
    after, later = train(opt, before, [{"a": None, "b": 1.0}], state)
    assert after["a"] == before["a"]
    assert after["b"] < before["b"]
    assert js.slots(later)["momentum"]["a"] == js.slots(state)["momentum"]["a"]


@pytest.mark.parametrize(
    "params", [{}, {"n": 3}, jnp.zeros((0, 2))], ids=["none", "integer", "empty"]
)
def test_nothing_to_train(params):
    opt = js.loss_scale(
        js.accumulate(js.clip(js.lamb(0.1), norm=1, global_norm=1), 1), mode="logmax"
    )
    new, state = train(opt, params, [params])
    assert_close(new, params)
    assert js.step_count(state) == 1


@pytest.mark.halved
@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("make", [js.adamw, optax.adamw])
def test_a_window_keeps_the_sum_of_a_leaf_whose_last_gradient_is_none(make, shape):
    params = dict.fromkeys(["early", "never"], jnp.ones(shape))
    opt = js.accumulate(make(0.25, weight_decay=1.0), 2)
    gradients = [{"early": jnp.ones(shape), "never": None}, dict.fromkeys(params)]
    expected = {"early": np.full(shape, 0.5), "never": np.ones(shape)}
    assert_close(train(opt, params, gradients)[0], expected)


@pytest.mark.parametrize("weight", [-1.0, np.nan, np.inf])
def test_an_impossible_weight_counts_as_none(weight):
    opt, w = js.accumulate(js.sgd(1.0), 2), jnp.zeros(1)
    w, state = opt.apply(jnp.ones(1), opt.init(w), w, weight=jnp.array(weight))
    assert opt.apply(jnp.full(1, 3.0), state, w, weight=2)[0] == -3


def test_a_guard_counts_an_impossible_array_weight_as_a_skip():
    opt = js.skip_nonfinite(js.sgd(1.0))
    for weight in np.float32([-1, np.nan, np.inf, 0]):
        w, state = train(opt, 0.0, [1.0], weight=jnp.array(weight))
        assert (w, js.skipped_count(state)) == (0, weight != 0)


@pytest.mark.halved
@covering(limit=["norm", "global_norm", "adaptive"], each_platform=PLATFORMS, strength=1)
@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_a_meta_gradient_survives_a_leaf_of_zeros(limit, scale, each_platform):
    opt, params = js.clip(js.sgd(0.5), **{limit: 100.0}), [jnp.ones(2), jnp.ones(2)]

    def after(grads):
        return sum(w.sum() for w in opt.apply(grads, opt.init(params), params)[0])

    assert_close(jax.grad(after)([jnp.zeros(2), jnp.full(2, scale)]), [np.full(2, -0.5)] * 2)


@pytest.mark.halved
@pytest.mark.usefixtures("each_platform")
def test_a_meta_gradient_survives_a_skipped_step():
    def after(rate):
        opt = js.skip_nonfinite(js.sgd(rate, momentum=0.5))
        return train(opt, jnp.ones(1), np.float32([[1], [np.nan], [2]]))[0].sum()

    assert_close(jax.grad(after)(0.1), -(1 + 2.5))


@pytest.mark.halved
@covering(library=[js, optax], rule=["adam", "lamb"], each_platform=PLATFORMS, strength=1)
def test_a_meta_gradient_survives_a_skip_while_the_moments_are_zero(library, rule, each_platform):
    good = np.float32([[1, -2], [3, 0.5]])

    def skipping(b2, w):
        opt = js.skip_nonfinite(getattr(library, rule)(0.1, b2=b2))
        return train(opt, w, [np.float32([np.nan, 1]), *good])[0].sum()

    def by_optax(b2, w):
        opt = getattr(optax, rule)(0.1, b2=b2)
        state = opt.init(w)
        for grad in good:
            update, state = opt.update(grad, state, w)
            w += update
        return w.sum()

    at = 0.9, jnp.array([1.0, 2.0])
    ours, theirs = (jax.jit(jax.grad(fn, (0, 1)))(*at) for fn in (skipping, by_optax))
    assert_close(ours, theirs, atol=1e-5)
