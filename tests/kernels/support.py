"""Running a step with and without kernels."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_suite as js
from jaxopt_suite.kernels import shards
from tests.platforms import code_for
from tests.support import types, wide

SMALLEST = {"state_dtype": "int8", "rounding": "stochastic"}


@contextlib.contextmanager
def launches():
    """The shape of each shard that gets a kernel."""
    shapes = []

    def launch(program, mesh, spec, operands, real=shards.launch):
        shapes.append(shards.shard_shape(program, mesh, spec))
        return real(program, mesh, spec, operands)

    with code_for("cpu"), mock.patch.object(shards, "launch", launch):
        yield shapes


def normal(seed, shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype)))


def like(seed, tree):
    return jax.tree.map(lambda x: normal(seed, x.shape, x.dtype), tree)


def step(opt):
    """A new function each time, so that it is lowered again."""
    return jax.jit(lambda grads, state, params: opt.apply(grads, state, params))


def assert_agree(actual, expected):
    """Weights and states are equal to rounding, with their infs and NaNs in the same places.

    A last bit of float32 can tip a narrower value over to its neighbour, but only now and then.
    """
    assert types(actual) == types(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name, a, b = jax.tree_util.keystr(path), wide(x), wide(y)
        size = np.max(np.abs(b), initial=0, where=np.isfinite(b) & (np.abs(b) < 1e4))
        if x.dtype == jnp.int16:  # A residual shows float32's last bits, and wraps round at a tie.
            assert np.mean(np.abs(a - b) > 2**11) <= 0.02 or not a.size, name
        elif x.dtype.itemsize >= 4:
            np.testing.assert_allclose(a, b, 2e-5, 2e-6 * size, err_msg=name)
        else:
            is_code = x.dtype.itemsize == 1
            allowed = (0, 1) if is_code else (float(jnp.finfo(x.dtype).eps), 2e-6 * size)
            np.testing.assert_allclose(a, b, *allowed, err_msg=name)
            assert np.sum((a != b) & ~np.isnan(b)) <= 1 + a.size / 200, name


def check(make, params, gradients):
    """Compare each step of `make(fused=True)` with XLA's, and return the kernels' shapes."""
    with launches() as shapes:
        ours, plain = (step(make(fused=fused)) for fused in (True, False))
        state = make(fused=True).init(params)
        for grads in gradients:
            expected = plain(grads, state, params)
            assert_agree(ours(grads, state, params), expected)
            params, state = expected
    return shapes


def own_rule(fn, slots=("momentum",), **common):
    slots = dict.fromkeys(slots, js.Slot())
    return js.from_rule(fn, name="own", hyperparams={"learning_rate": 0.1}, slots=slots, **common)
