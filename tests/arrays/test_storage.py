"""The 8-bit and 16-bit formats of state, one array at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite.arrays import storage
from tests.arrays.support import on_each_platform

coded = pytest.mark.parametrize("dtype", [np.int8, np.uint8])
encode = jax.jit(storage.encode, static_argnums=1)
decode = jax.jit(storage.decode)


def round_trip(x, dtype, bits=None):
    return np.asarray(decode(encode(x, dtype, bits)))


def values(shape, dtype, decades=3):
    rng = np.random.default_rng(0)
    signs = 1 if dtype == np.uint8 else rng.choice([-1, 1], shape)
    return np.float32(signs * 10 ** rng.uniform(-decades, 0, shape))


@on_each_platform(
    dtype=[np.int8, np.uint8], shape=[(64,), (3, 5), (2, 65), (2, 3, 191)], strength=1
)
def test_any_shape_is_stored_to_within_half_a_step(platform, dtype, shape):
    check_half_a_step(dtype, shape)


@on_each_platform(dtype=[np.int8, np.uint8], strength=1)
def test_whole_tiles_are_stored_to_within_half_a_step(platform, dtype):
    check_half_a_step(dtype, (2, 16, 256))


def check_half_a_step(dtype, shape):
    x = values(shape, dtype)
    data, scales = encode(x, dtype)
    assert (data.shape, data.dtype, scales.dtype) == (shape, dtype, np.float32)
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, shape[-1], 64), axis=-1)
    np.testing.assert_allclose(scales, largest, rtol=1e-4)
    np.testing.assert_allclose(round_trip(x, dtype), x, rtol=1 / 15)  # Three mantissa bits.


@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize(("dtype", "top"), [(np.int8, 127), (np.uint8, 254)])
@pytest.mark.parametrize("shape", [(3, 200), (16, 256)], ids=["ragged", "tiles"])
def test_every_code_keeps_its_meaning(dtype, top, shape):
    """Checkpoints hold these codes: the top one is 1, and eight of them make a factor of two."""

    def tiny_float(code):
        exponent, mantissa = np.divmod(code - top, 8)
        return np.float32(2.0**exponent * (1 + mantissa / 8))

    codes = np.resize(np.arange(-top if dtype == np.int8 else 0, top + 1), shape)
    scales = values((shape[0], 4), np.uint8)
    levels = np.sign(codes) * (tiny_float(np.abs(codes)) - tiny_float(0))
    expected = np.float32(levels) * np.repeat(scales, 64, axis=1)[:, : shape[1]]
    np.testing.assert_array_equal(decode(storage.Stored(codes.astype(dtype), scales)), expected)


@pytest.mark.parametrize(("dtype", "decades"), [(np.int8, 4), (np.uint8, 8)])
@pytest.mark.parametrize("size", [1e-22, 1.0, 1e37])
def test_the_range_within_a_block_holds_at_any_scale(dtype, decades, size):
    x = np.float32(size * np.logspace(0, -decades, 64))
    np.testing.assert_allclose(round_trip(x, dtype), x, rtol=0.1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, jnp.bfloat16, jnp.float16])
def test_encoding_with_random_bits_has_no_bias(dtype):
    x, draws = values(64, dtype, decades=5), 4096
    bits = np.broadcast_to(np.arange(draws, dtype=np.uint32)[:, None] << 20, (draws, 64))
    stored = np.float64(round_trip(np.broadcast_to(x, bits.shape), dtype, bits))
    step = np.ptp(stored, axis=0)
    assert np.all(np.abs(stored.mean(0) - x) <= 2 * step / draws + 1e-4 * np.abs(x))


@coded
def test_what_was_decoded_is_stored_unchanged(dtype):
    stored = encode(values((8, 64), dtype, decades=12), dtype)
    again = encode(decode(stored), dtype)
    np.testing.assert_array_equal(again.data, stored.data)
    np.testing.assert_allclose(again.scales, stored.scales, rtol=1e-6)


def test_only_a_magnitude_of_zero_decodes_to_zero():
    x = np.float32(np.r_[0, np.logspace(0, -30, 63)])
    for bits in (None, np.zeros(64, np.uint32), np.full(64, 2**32 - 1, np.uint32)):
        np.testing.assert_array_equal(round_trip(x, np.uint8, bits) > 0, x > 0)


@coded
@pytest.mark.parametrize("intruder", [np.nan, np.inf, 1e-42, -0.0])
def test_one_strange_value_leaves_its_block_alone(dtype, intruder):
    x = values(64, dtype)
    x[7] = 0
    expected = round_trip(x, dtype)
    x[7] = intruder
    np.testing.assert_array_equal(np.delete(round_trip(x, dtype), 7), np.delete(expected, 7))


@coded
@pytest.mark.parametrize("value", [0.0, 1e-42])
def test_a_block_of_zeros_or_denormals_stays_next_to_nothing(dtype, value):
    stored = round_trip(np.full(64, value, np.float32), dtype, np.full(64, 2**32 - 1, np.uint32))
    np.testing.assert_allclose(stored, 0, atol=2 * value)


def test_an_overflowed_magnitude_stays_infinite():
    assert round_trip(np.float32([np.inf] + [1] * 63), np.uint8)[0] == np.inf


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
@pytest.mark.parametrize("value", [0.0, 0.1])
def test_a_full_slot_holds_its_value(dtype, value):
    stored = storage.full_like(jnp.zeros((2, 65)), value, dtype)
    np.testing.assert_allclose(decode(stored), np.full((2, 65), value), rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "wide", "expected"),
    [
        ((64, 64), "float32", "int8"),
        ((4096,), "float64", "int8"),
        ((63, 65), "float32", "float32"),
        ((4096, 2), "float32", "bfloat16"),
        ((), "float32", "float32"),
        ((0, 8192), "float32", "float32"),
    ],
)
def test_which_leaves_are_compressed(shape, wide, expected):
    assert storage.storage_dtype("int8", shape, wide, signed=True).name == expected
