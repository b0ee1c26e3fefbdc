"""Rounding to 16 bits, against NumPy's casts and the neighbours of each 16-bit number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite.arrays import rounding

narrow = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def samples(dtype):
    """Both signs, over the whole range, with float16's subnormals, powers of two and ties."""
    low, high = (-90, 120) if dtype == jnp.bfloat16 else (-27, 15)
    powers = 2.0 ** np.arange(low, high)
    eps = float(jnp.finfo(dtype).eps)
    spread = 2 ** np.random.default_rng(0).uniform(low, high, 2000)
    x = np.concatenate([[0], spread, *(powers * (1 + k * eps) for k in (-0.1, 0, 0.5, 1.5))])
    return np.concatenate([x, -x]).astype(np.float32)


def neighbours(x, dtype):
    """The largest number of `dtype` not above each `x`, and the smallest not below it."""
    positive = np.arange(np.array(np.inf, dtype).view(np.uint16), dtype=np.uint16).view(dtype)
    grid = np.unique(np.outer([-1, 1], positive.astype(np.float64)))
    return grid[np.searchsorted(grid, x, "right") - 1], grid[np.searchsorted(grid, x)]


def draw(seed, shape=(256, 256), rows=None):
    return np.asarray(rounding.random_bits(rounding.mix(jnp.uint32(seed)), shape, rows))


@narrow
def test_nearest_is_the_cast(dtype):
    x = samples(dtype)
    rounded = jax.jit(rounding.round_nearest, static_argnums=1)(x, dtype)
    np.testing.assert_array_equal(rounded, x.astype(dtype).astype(np.float32))


@narrow
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype):
    x, draws = samples(dtype), 256
    bits = (np.arange(draws, dtype=np.uint32)[:, None] << 24) + (1 << 23)  # Evenly spread.
    rounded = np.float64(jax.jit(rounding.round_stochastically, static_argnums=1)(x, dtype, bits))
    below, above = neighbours(x, dtype)
    assert np.all((rounded == below) | (rounded == above))
    assert np.all(np.abs(rounded.mean(0) - x) <= (above - below) / draws)


@narrow
@pytest.mark.parametrize("bits", [0, 2**32 - 1])
def test_stochastic_rounding_keeps_what_is_not_finite(dtype, bits):
    x = np.array([0x7F800000, 0xFF800000, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], "uint32")
    rounded = rounding.round_stochastically(x.view(np.float32), dtype, jnp.uint32(bits))
    np.testing.assert_array_equal(rounded, [np.inf, -np.inf] + [np.nan] * 4)


@narrow
def test_a_weight_and_its_residual_hold_a_float32(dtype):
    @jax.jit
    def round_trip(x):
        rounded = rounding.round_nearest(x, dtype)
        residual = rounding.residual_of(x, rounded, dtype)
        return rounding.with_residual(rounded.astype(dtype), residual)

    x = samples(dtype)
    floor = float(jnp.finfo(dtype).smallest_subnormal) / 2**16
    np.testing.assert_allclose(round_trip(x), x, rtol=2.0**-23, atol=floor)


def test_random_bits_are_uniform_and_unrelated_across_positions_and_seeds():
    first, second = draw(1) / 2**32, draw(2) / 2**32
    counts = np.histogram(first, 64, (0, 1))[0]
    assert np.sum((counts - 1024) ** 2 / 1024) < 120  # χ² with 63 degrees of freedom.
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(second, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 4 / 256
    assert np.unique(first).size == first.size


def test_random_bits_depend_on_the_position_in_the_whole_leaf():
    whole = draw(1, (6, 5, 4))
    np.testing.assert_array_equal(whole.ravel(), draw(1, (120,)))
    np.testing.assert_array_equal(whole[[4, 1]], draw(1, (2, 5, 4), jnp.array([4, 1])))
    assert draw(1, ()) == whole[0, 0, 0]
