"""Small state and 16-bit weights still learn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.sampling import rotating
from tests.support import assert_equal, train, wide

SHAPE = (64, 64)  # The smallest leaf that is compressed.
LARGE = (256, 256)  # The smallest that is updated in a loop of its own.
SMALLEST = dict(state_dtype="int8", rounding="stochastic")

each_format = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


@functools.partial(jax.jit, static_argnums=0)
def repeat(opt, steps, grads, params, state):
    """The weights and the state after so many steps with one gradient."""
    return jax.lax.fori_loop(0, steps, lambda _, c: opt.apply(grads, c[1], c[0]), (params, state))


def noise(count, shape=SHAPE, dtype=jnp.bfloat16):
    return list(np.random.default_rng(0).standard_normal((count, *shape)).astype(dtype))


@pytest.mark.parametrize("state_dtype", rotating([None, "bfloat16", "int8"], 1))
def test_a_slow_average_does_not_stick(state_dtype):
    opt, w = js.adam(1e-3, state_dtype=state_dtype), jnp.ones(SHAPE, jnp.bfloat16)
    sizes = np.linspace(1, 0.1, 64)  # Equal values would each be their block's exact maximum.
    carry, means = (w, opt.init(w)), []
    for gradient in (1.0, 0.01):
        carry = repeat(opt, 5000, jnp.broadcast_to(gradient * sizes, SHAPE), *carry)
        means.append(np.mean(js.slots(carry[1])["second_moment"] / sizes**2))
    np.testing.assert_allclose(means, [0.993, 0.0068], rtol=0.03)


@pytest.mark.halved
@pytest.mark.parametrize("state_dtype", rotating([None, "int8"], 1))
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("rounding", "expected"), [("compensated", 0.9), ("stochastic", 0.9), ("nearest", 1.0)]
)
def test_updates_smaller_than_a_step_add_up(state_dtype, dtype, rounding, expected):
    opt, w = js.adam(1e-4, state_dtype=state_dtype, rounding=rounding), jnp.ones(SHAPE, dtype)
    w, _ = repeat(opt, 1000, w, w, opt.init(w))
    assert wide(w).mean() == pytest.approx(expected, abs=0.002)
    assert wide(w).std() < (0.025 if rounding == "stochastic" else 1e-9)  # √(0.1 / 256) at most.


@each_format
def test_small_gradients_move_as_far_as_in_float32(state_dtype):
    grads = np.full((2, *SHAPE), [[[1e-7]], [[1e-3]]], np.float32)
    grads[1, :, 0] = 1
    opt, w = js.adam(1e-3, state_dtype=state_dtype), jnp.zeros(grads.shape)
    w, _ = repeat(opt, 50, grads, w, opt.init(w))
    np.testing.assert_allclose([w[0].mean(), w[1, :, 1:].mean()], [-0.05 / 1.1, -0.05], rtol=0.02)


def badly_scaled_loss(opt, dtype):
    """Noisy descent on a bowl whose gradients span three decades inside every block."""
    curvature = jnp.broadcast_to(jnp.logspace(0, -3, 64), SHAPE)
    target = jax.random.normal(jax.random.key(0), SHAPE)

    def step(carry, key):
        w, state = carry
        grads = curvature * (w - target + jax.random.uniform(key, SHAPE, minval=-2, maxval=2))
        return opt.apply(grads.astype(dtype), state, w), None

    w = jnp.zeros(SHAPE, dtype)
    (w, _), _ = jax.lax.scan(step, (w, opt.init(w)), jax.random.split(jax.random.key(1), 2000))
    squares = np.asarray((w - target) ** 2)
    return np.array([np.mean(curvature * squares), squares[:, -8:].mean()])


def test_a_badly_scaled_noisy_problem():
    """The second loss is that of the flattest directions alone, which the first would hide."""
    adam = functools.partial(js.adam, js.schedules.cosine(0.03, 2000))
    reference = badly_scaled_loss(adam(), jnp.float32)
    assert np.all(reference < 0.01)
    assert np.all(badly_scaled_loss(adam(state_dtype="int8"), jnp.float32) < 1.5 * reference)
    assert np.all(badly_scaled_loss(adam(**SMALLEST), jnp.bfloat16) < 1.5 * reference)


@pytest.mark.halved
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_compensation_is_as_good_as_a_float32_master_copy(dtype):
    w, *gradients = noise(21, LARGE, dtype)
    opt = js.adamw(1e-4, weight_decay=0.1)
    master, _ = train(opt, np.float32(w), np.float32(gradients))
    rounded, _ = train(opt, w, gradients)
    error = np.abs(wide(rounded) - master)
    assert np.all(error <= np.abs(wide(np.asarray(master).astype(dtype)) - master) + 1e-5)


# Compiled for a CPU, the TPU's two programs differ in one of this leaf's 65,536 codes, by one.
A_LARGE_LEAF = pytest.param(jnp.bfloat16, LARGE, marks=pytest.mark.cpu_code)


@pytest.mark.halved
@pytest.mark.parametrize("rounding", ["compensated", "stochastic", "nearest"])
@pytest.mark.parametrize(("dtype", "shape"), rotating([A_LARGE_LEAF, (jnp.float16, SHAPE)], 1))
def test_update_then_optax_apply_updates_is_apply(rounding, dtype, shape):
    opt = js.adamw(1e-3, state_dtype="int8", rounding=rounding)
    start, *gradients = noise(4, shape, dtype)
    w, state = start, opt.init(start)
    for grads in gradients:
        updates, state = opt.update(grads, state, w)
        w = optax.apply_updates(w, updates)
    assert_equal((w, state), train(opt, start, gradients))


def test_runs_repeat_and_resume_and_leaves_round_independently():
    opt = js.adam(1e-3, **SMALLEST)
    start, *gradients = ({"a": x, "b": x} for x in noise(5))
    whole = train(opt, start, gradients)
    w, state = jax.device_get(train(opt, start, gradients[:2]))
    assert_equal(train(js.adam(1e-3, **SMALLEST), w, gradients[2:], state), whole)
    assert np.mean(whole[0]["a"] != whole[0]["b"]) > 0.2


@pytest.mark.cpu
def test_replicas_agree():
    opt = js.adam(1e-3, **SMALLEST)
    w, grads = noise(2, LARGE)
    replicas = js.parallel.pmap.replicate((grads, opt.init(w), w))
    results = jax.device_get(jax.pmap(opt.apply)(*replicas))
    for i in range(1, 4):
        assert_equal(*(jax.tree.map(lambda x, k=k: x[k], results) for k in (i, 0)))


@each_format
@pytest.mark.parametrize("intruder", [np.nan, np.inf, 1e-42])
def test_a_strange_gradient_never_corrupts_its_neighbours(state_dtype, intruder):
    opt = js.skip_nonfinite(js.adam(1e-3, state_dtype=state_dtype))
    w, *gradients = noise(3, dtype=np.float32)
    for grads in gradients:
        grads[0, 7] = grads[1] = 0  # The intruder's place, and a whole block of zeros.
    before = train(opt, w, gradients[:1])
    clean = opt.apply(gradients[1], before[1], before[0])
    gradients[1][0, 7] = intruder
    after = opt.apply(gradients[1], before[1], before[0])

    expected = clean if np.isfinite(intruder) else before
    compared = [np.array([p, *js.slots(s).values()]) for p, s in (after, expected)]
    np.testing.assert_array_equal(*compared)
    np.testing.assert_array_equal(compared[0][:, 1], [w[1], 0 * w[1], 0 * w[1]])


def test_after_a_huge_gradient_int8_steps_stay_bounded_and_recover():
    opt, w = js.adam(1.0, b1=0.8, b2=0.9, state_dtype="int8"), jnp.zeros((64, 64))

    def step(state, first_column):
        update, state = opt.update(jnp.ones_like(w).at[:, 0].set(first_column), state)
        return state, jnp.array([update.min(), update.max()])

    _, extremes = jax.lax.scan(step, opt.init(w), np.float32([1, 1e30] + [1] * 1000))
    assert np.abs(extremes).max() < 3
    np.testing.assert_allclose(extremes[-1], -1, atol=0.5)  # Adam's step on a steady gradient.


def test_a_large_leaf_can_be_batched_and_differentiated():
    w, grads = noise(2, LARGE)

    def moved(rate):
        opt = js.sgd(rate, momentum=0.9, state_dtype="bfloat16")
        return jnp.sum(opt.apply(grads, opt.init(np.float32(w)), np.float32(w))[0] * grads)

    slopes = jax.jit(jax.vmap(jax.grad(moved)))(jnp.array([0.1, 0.2]))
    np.testing.assert_allclose(slopes, -np.sum(wide(grads) ** 2), rtol=1e-4)
    values = jax.jit(jax.vmap(moved))(jnp.array([0.1, 0.2]))
    np.testing.assert_allclose(np.diff(values), 0.1 * slopes[0], rtol=1e-3)


def test_a_large_leaf_under_shard_map_on_one_device():
    opt, (w, grads) = js.adam(1e-3, **SMALLEST), noise(2, LARGE)
    step = jax.shard_map(
        lambda grads, state, w: opt.apply(grads, state, w)[0],
        mesh=js.parallel.data_mesh(jax.devices()[:1]),
        in_specs=(jax.P("data"), jax.P(), jax.P()),
        out_specs=jax.P("data"),
    )
    assert_equal(jax.jit(step)(grads, opt.init(w), w), train(opt, w, [grads])[0])


def test_a_complex_slot_is_not_compressed():
    state = js.adam(0.1, state_dtype="int8").init(jnp.zeros((64, 64), "complex64"))
    assert (state.slots["momentum"].dtype, state.slots["second_moment"].dtype) == (
        "complex64",
        "uint8",
    )
