"""The counter, on programs whose counts can be worked out by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from benchmarks.accelerators.compilers import mesh_of
from benchmarks.accelerators.counts import count
from tests.accelerators.support import H100, TPU, array, compiled, each_chip

N = 8192  # A matrix of this order is too large for a TPU's on-chip memory.
MATRIX, BYTES = array(N, N), 4 * N * N


def about(size):
    return pytest.approx(size, rel=0.005, abs=4096)


@pytest.mark.parametrize(
    ("fn", "inputs", "matrices"),
    [
        (lambda x: jnp.exp(x) * x + 1, [], 2),
        (lambda x, y, z: x * y + z, [MATRIX, MATRIX], 4),
        (lambda x, y: x + y, [array(N, N, dtype="bfloat16")], 2.5),
        (lambda x, y: x + y, [array(N, N, dtype="int8")], 2.25),
        (lambda x, y: (x, jnp.sum(y**2)), [MATRIX], 1),
        (lambda x: x / jnp.sum(x**2), [], 3),
        (lambda x: jnp.cos(lax.optimization_barrier(jnp.sin(x))), [], 4),
        (lambda x, y, i: x + lax.dynamic_index_in_dim(y, i, 0, False), [array(3, N, N), 0], 3),
    ],
    ids=["chain", "operands", "bfloat16", "int8", "sum", "two passes", "barrier", "slice"],
)
@each_chip
def test_bytes_moved(chip, fn, inputs, matrices):
    inputs = [jax.eval_shape(jnp.asarray, x) for x in inputs]
    assert count(compiled(chip, fn, MATRIX, *inputs)).moved == about(matrices * BYTES)


@each_chip
def test_a_kernel_in_place(chip):
    counts = count(compiled(chip, jnp.add, MATRIX, MATRIX))
    assert (counts.kernels, counts.conditionals, counts.loops, counts.copied) == (1, 0, 0, 0)
    assert (counts.scratch, counts.peak) == (about(0), about(2 * BYTES))


@each_chip
def test_an_update_in_place_moves_only_its_part(chip):
    def write(stack, layer, i):
        return lax.dynamic_update_index_in_dim(stack, layer, i, 0)

    counts = count(compiled(chip, write, array(4, N, N), MATRIX, array(dtype="int32")))
    assert counts.moved == about(2 * BYTES)


@each_chip
def test_a_gather_reads_only_its_rows(chip):
    table, ids = array(1_000_000, 128), array(4096, dtype="int32")
    counts = count(compiled(chip, lambda x, i: (x, x.at[i].get(mode="clip")), table, ids))
    assert counts.moved == pytest.approx(2 * 4096 * 128 * 4, rel=0.02)


@each_chip
def test_a_copy(chip):
    counts = count(compiled(chip, lambda _, x: x, (), MATRIX))
    assert counts.moved == counts.copied == about(2 * BYTES)


@each_chip
def test_a_loop_counts_once_per_trip(chip):
    counts = count(
        compiled(chip, lambda x: lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x), MATRIX)
    )
    assert (counts.moved, counts.loops) == (about(10 * BYTES), 1)


@each_chip
def test_a_conditional_counts_as_one_branch(chip):
    def sometimes(x, flag):
        return lax.cond(flag, lambda: x / jnp.sum(x**2), lambda: x)

    program = compiled(chip, sometimes, MATRIX, array(dtype="bool"))
    heavy, light = count(program), count(program, min)
    assert (heavy.conditionals, heavy.moved - heavy.copied) == (1, about(3 * BYTES))
    assert light.moved - light.copied == about(0)


@each_chip
def test_a_tpu_moves_the_padding_of_its_tiles(chip):
    counts = count(compiled(chip, jnp.sin, array(N + 1, N + 1)))
    assert counts.moved == about(2 * 4 * ((N + 8) * (N + 128) if chip == TPU else (N + 1) ** 2))


@each_chip
def test_flops(chip):
    product = compiled(chip, lambda _, x, y: x @ y, (), array(3, 512, 256), array(3, 256, 1024))
    assert count(product).flops == 2 * 3 * 512 * 256 * 1024


def test_flops_of_a_convolution_and_both_its_gradients():
    def passes(_, x, w, g):
        y, pull = jax.vjp(lambda x, w: lax.conv(x, w, (2, 2), "VALID"), x, w)
        return y, pull(g)

    shapes = array(4, 64, 15, 15), array(128, 64, 3, 3), array(4, 128, 7, 7)
    assert count(compiled(H100, passes, (), *shapes)).flops == 3 * 2 * 4 * 128 * 7 * 7 * 64 * 3 * 3


@each_chip
def test_bytes_sent(chip):
    split = array(8, N, sharding=jax.NamedSharding(mesh_of(chip, 8), jax.P("data")))
    total = compiled(chip, lambda _, x: x.sum(0), (), split, devices=8)
    assert count(total).sent == 2 * 7 / 8 * 4 * N


@each_chip
def test_collectives(chip):
    def total(_, x, flag):
        return x.sum(0), lax.cond(flag, lambda: jnp.sort(x.max(0)[:128]), lambda: jnp.zeros(128))

    split = array(8, N, sharding=jax.NamedSharding(mesh_of(chip, 8), jax.P("data")))
    found = count(compiled(chip, total, (), split, array(dtype="bool"), devices=8)).collectives
    assert {(c.kind, c.in_branch) for c in found} == {("all-reduce", False), ("all-reduce", True)}
    assert [c.size for c in found if not c.in_branch] == [N]
