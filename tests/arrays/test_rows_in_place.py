"""Summing duplicate rows, and reading and writing rows of a table, with each platform's code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_suite.arrays import scatter
from jaxopt_suite.arrays.duplicates import sum_duplicates
from tests.arrays.support import on_each_platform
from tests.support import assert_equal

END = 1000


@pytest.mark.halved
@on_each_platform(count=[1, 8, 9, 600])
def test_duplicates_are_summed_however_long_their_run(platform, count):
    rng = np.random.default_rng(count)
    values = np.float32(rng.integers(-99, 99, (count, 2)))  # Whole numbers add up exactly.
    runs = [np.zeros(count), np.full(count, END), np.minimum(rng.zipf(1.3, count) - 1, END)]
    for indices in map(np.int32, [*runs, rng.permutation(END)[:count]]):
        table = np.zeros((END + 1, 2))
        np.add.at(table, indices, values)
        touched = np.unique(indices[indices < END])
        distinct, sums = map(np.asarray, sum_duplicates(indices, values, END))
        assert_equal(distinct[distinct < END], touched)
        assert np.all(np.diff(distinct) > 0)
        assert_equal(sums, np.pad(table[touched], [(0, count - len(touched)), (0, 0)]))


@on_each_platform()
def test_a_nan_stays_in_its_own_row(platform):
    indices, values = np.int32([3, 1, END, 1, 0]), np.float32([np.nan, 1, np.nan, 2, 4])
    np.testing.assert_array_equal(sum_duplicates(indices, values, END)[1], [4, 3, np.nan, 0, 0])


@pytest.mark.halved
@on_each_platform(
    kind={"bfloat16": (64, "bfloat16"), "narrow": (16, "float32")},
    indices=[[0, 5, 2**16 - 1, 2**16], [2**16, 2**16 + 1], []],
)
def test_rows_of_a_large_table(platform, kind, indices):
    width, dtype = kind
    table = np.random.default_rng(0).normal(size=(2**16, width)).astype(jnp.dtype(dtype))
    indices, rows = np.int32(indices), np.arange(float(width) * len(indices)).reshape(-1, width)
    real = indices < len(table)
    taken = jax.jit(scatter.take_rows)(table, indices)
    assert_equal(taken, np.float32(table.take(indices, 0, mode="clip")) * real[:, None])
    written = jax.jit(scatter.set_rows)(table, indices, rows)
    table = table.copy()
    table[indices[real]] = rows[real]
    assert np.asarray(written).tobytes() == table.tobytes()
