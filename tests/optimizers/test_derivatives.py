"""Derivatives through steps, as meta-learning and the tuning of hyperparameters take them."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.arrays import bases
from tests.sampling import covering, rotating
from tests.support import RULES, assert_close, wide
from tests.test_errors import raises

SMALL, LARGE = (64, 64), (256, 256)  # The least that is compressed, and that a CPU loops over.
SLOPE = -7.6788  # Of w after five steps of m ← 0.9·m + w and w ← w − 0.1·m, in the rate: see below.


def test_the_slope_by_hand():
    w, m, dw, dm = 1.0, 0.0, 0.0, 0.0
    for _ in range(5):
        m, dm = 0.9 * m + w, 0.9 * dm + dw
        w, dw = w - 0.1 * m, dw - m - 0.1 * dm
    assert dw == pytest.approx(SLOPE)


def descended(rate, w, state=None, steps=5, **options):
    opt = js.sgd(rate, momentum=0.9, **options)

    def step(carry, _):
        return opt.apply(carry[0], carry[1], carry[0]), None

    start = w, opt.init(w) if state is None else state
    return jax.lax.scan(step, start, length=steps)[0][0].astype("float32").mean()


@pytest.mark.halved
@covering(state_dtype=["int8", "bfloat16"], fused=[False, True], strength=1)
def test_small_state_has_the_derivative_of_float32(state_dtype, fused):
    slope = jax.grad(descended)(0.1, np.ones(SMALL, "f"), state_dtype=state_dtype, fused=fused)
    assert_close(slope, SLOPE, rtol=1e-5)


def test_bfloat16_state_from_outside_carries_the_derivative():
    w = np.ones(SMALL, "f")
    state = js.sgd(0.1, momentum=0.9, state_dtype="bfloat16").init(w)
    assert_close(jax.grad(descended)(0.1, w, state, state_dtype="bfloat16"), SLOPE, rtol=0.01)


@pytest.mark.halved
@covering(
    rounding=["stochastic", *rotating(["compensated", "nearest"], 1)],
    dtype=["bfloat16", "float16"],
    strength=1,
)
def test_16_bit_weights_carry_the_derivative(rounding, dtype):
    slope = jax.grad(descended)(0.1, jnp.ones(64, dtype), rounding=rounding)
    assert_close(slope, SLOPE, rtol=0.02)


@pytest.mark.parametrize(("shape", "fused"), rotating([*product([SMALL, LARGE], [False, True])], 1))
def test_int8_state_from_outside_is_refused_only_if_a_derivative_passes_through_it(shape, fused):
    w, options = np.ones(shape, "f"), dict(state_dtype="int8", fused=fused)
    state = js.sgd(0.1, momentum=0.9, **options).init(w)

    def two_steps(rate, grad_at):
        opt = js.sgd(rate, momentum=0.9, **options)
        moved, later = opt.apply(grad_at(rate), state, w)
        return opt.apply(moved, later, moved)[0].mean()

    with raises('int8 state cannot carry a derivative...state_dtype="bfloat16"'):
        jax.eval_shape(jax.grad(lambda rate: two_steps(rate, lambda x: x * w)), 0.1)
    slope = jax.jit(jax.grad(lambda rate: two_steps(rate, lambda _: w)))(0.1)
    assert_close(slope, -2.7, rtol=1e-3)  # Of 1 − r − r·(0.9 + 1 − r).


def test_int8_state_keeps_a_scalar_slot_unvarying_under_shard_map():
    opt = js.nadam(0.1, momentum_decay=0.004, state_dtype="int8")
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=(jax.P("data"), jax.P()))
    def step(w):
        w, state = opt.apply(w, opt.init(w), w)
        return w, state.slots["momentum_product"]

    assert jax.eval_shape(step, np.ones(LARGE, "f"))[1].shape == ()


AT_ZERO = {name: lambda rate, rule=rule: rule(rate) for name, rule in RULES.items()} | {
    "centered rmsprop": lambda rate: js.rmsprop(rate, centered=True, eps_in_sqrt=False),
    "factored adafactor": lambda rate: js.adafactor(rate, min_dim_size_to_factor=2),
    "adagrad from 0": lambda rate: js.adagrad(rate, 0.0, eps_in_sqrt=False),
    "refreshed soap": lambda rate: js.soap(rate, precondition_frequency=1),
    "clip": lambda rate: js.clip(js.sgd(rate), norm=1.0, global_norm=1.0, adaptive=0.1),
    "larc": lambda rate: js.larc(js.sgd(rate), eta=0.01),
}


@pytest.mark.parametrize("name", rotating(AT_ZERO, 1))
def test_the_derivative_is_finite_at_a_zero_gradient(name):
    def moved(rate, w, grads):
        opt = AT_ZERO[name](rate)
        (w, _), _ = jax.lax.scan(
            lambda x, g: (opt.apply(g, x[1], x[0]), None), (w, opt.init(w)), grads
        )
        return jnp.sum(w**2)

    slopes, w = jax.jit(jax.grad(moved, (0, 1, 2))), np.ones((2, 3), "f")
    in_part = np.float32([[[0, 1, 2], [0, 0, 0]]] * 3)
    for args in [
        (0.1, w, 0 * in_part),
        (0.1, w, in_part),
        (0.1, 0 * w, 0 * in_part),
        (0.0, w, in_part),
    ]:
        assert all(np.isfinite(x).all() for x in slopes(*args)), args


def test_adams_slope_at_a_zero_gradient_is_its_rate_over_eps():
    opt, w = js.adam(0.1), np.float32(0)
    assert_close(jax.grad(lambda g: opt.update(g, opt.init(w))[0])(w), -0.1 / 1e-8)


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (bases.eigenvectors, lambda x: np.linalg.eigh(x)[1][:, 2:]),
        (bases.orthonormalised, lambda x: np.linalg.qr(x)[0][:, :2]),
    ],
)
def test_the_determined_vectors_of_a_basis_of_low_rank_have_their_derivative(ours, numpys):
    a, da = np.random.default_rng(0).normal(size=(2, 4, 2))

    def projections(vectors):  # They do not depend on a vector's sign.
        return vectors[:, None] * vectors[None]

    def at(t, basis):
        return projections(basis((a + t * da) @ (a + t * da).T))

    columns = slice(2, 4) if ours is bases.eigenvectors else slice(2)
    slope = jax.jit(jax.jacfwd(lambda t: at(t, lambda x: ours(x[None])[0][:, columns])))(0.0)
    assert_close(slope, wide(at(1e-6, numpys) - at(-1e-6, numpys)) / 2e-6, atol=1e-4)
