"""What the tests of the compilers share."""

import functools

import jax
import pytest

from benchmarks.accelerators.cases import CASES
from benchmarks.accelerators.compilers import CHIPS, compile_for, mesh_of

H100, TPU = CHIPS
each_chip = pytest.mark.parametrize("chip", CHIPS)


@functools.cache
def ours(name, chip, devices=1):
    return CASES[name].measure(CASES[name].ours, chip, devices)


@functools.cache
def optaxs(name, chip, devices=1):
    return CASES[name].measure(CASES[name].optax, chip, devices)


def compiled(chip, fn, *arguments, devices=1):
    """`fn` for that chip, with its first argument donated."""
    return compile_for(mesh_of(chip, devices), fn, *arguments)


def array(*shape, dtype="float32", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
