"""Following dimensions through an operation. Each has its own length, which shows where it went."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxopt_suite.autodiff.dimensions import moved, shape_of, summed

X, IDS = jnp.zeros((2, 3, 5)), jnp.zeros((7, 11), int)
ROWS = lax.GatherDimensionNumbers((1, 3), (0,), (0,))
BATCHED = lax.GatherDimensionNumbers((0,), (1,), (1,), (0,), (1,))
CONVOLUTION = ("WNC", "OIW", "CWN")


def looked_up(x):
    return lax.gather(x, IDS[..., None], ROWS, (1, 3, 5))


def picked(x):
    return lax.gather(x, jnp.zeros((7, 2, 1), int), BATCHED, (1, 1, 5))


def transposed(fn):
    return lambda x: jax.linear_transpose(fn, x)(fn(x))


OPERATIONS = {  # Each one's function of `X`, and the lengths that it sums over.
    "transpose": (lambda x: x.transpose(2, 0, 1), set()),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (7, 2, 3, 11, 5), (1, 2, 4)), set()),
    "reshape": (lambda x: lax.reshape(x, (1, 5, 1, 2, 3), (2, 0, 1)), set()),
    "sum": (lambda x: x.sum((0, 2)), {2, 5}),
    "argmax": (lambda x: x.argmax(1), set()),
    "stack": (lambda x: jnp.stack([x] * 7, 1), set()),
    "product": (lambda x: lax.dot_general(x, jnp.ones((5, 7, 2)), ((0, 2), (2, 0))), {2}),
    "lookup": (looked_up, set()),
    "batched lookup": (picked, set()),
    "scatter": (transposed(looked_up), {7, 11}),
    "batched scatter": (transposed(picked), {7}),
    "convolution": (
        lambda x: lax.conv_general_dilated(
            x, jnp.ones((7, 5, 1)), (1,), "SAME", dimension_numbers=CONVOLUTION
        ),
        {5},
    ),
}


@pytest.mark.parametrize(("fn", "sums"), OPERATIONS.values(), ids=OPERATIONS)
def test_a_dimension_goes_where_its_length_does(fn, sums):
    eqn = jax.make_jaxpr(fn)(X).eqns[-1]
    after = shape_of(eqn.outvars[0])
    for i, before in enumerate(map(shape_of, eqn.invars)):
        expected = {j: after.index(n) for j, n in enumerate(before) if n > 1 and n in after}
        assert {j: k for j, k in moved(eqn, i, 0).items() if before[j] > 1} == expected
    assert {shape_of(eqn.invars[i])[j] for along in summed(eqn) for i, j in along.items()} == sums


def test_merging_dimensions_keeps_only_the_outermost():
    (eqn,) = jax.make_jaxpr(lambda x: x.reshape(6, 5))(X).eqns
    assert moved(eqn, 0, 0) == {0: 0, 2: 1}
