"""Norms at the ends of the range, compiled with every optimisation that users get."""

import jax
import numpy as np
import pytest

import jaxopt_suite as js
from tests.arrays.support import on_each_platform
from tests.compiler import FULL
from tests.support import assert_close


@pytest.mark.halved
@on_each_platform(
    shape=[(), (1,), (3,), (70, 70)], dtype=["float32", "bfloat16", "complex64"], strength=1
)
def test_grad_norm(platform, shape, dtype):
    trainer = js.Trainer(lambda p, x: (p["w"] * x[0]).real.sum(dtype="float32"), js.sgd(0.0))
    state = trainer.init({"unused": 0.0, "w": np.zeros(shape, jax.numpy.dtype(dtype))})
    step = jax.jit(trainer.step, compiler_options=FULL)
    for entry in (0.0, 2.0**-100, 1.0, 2.0**70, 2.0**116, np.inf, np.nan):
        _, metrics = step(state, np.float32([entry]))
        assert metrics["skipped"] == (not np.isfinite(entry))
        assert np.isfinite(metrics["grad_norm"]) == np.isfinite(entry)
        if np.isfinite(entry):
            assert_close(metrics["grad_norm"], entry * np.prod(shape) ** 0.5, rtol=1e-5, atol=0)


@pytest.mark.halved
@on_each_platform(shape=[(), (3,), (70, 70)], dtype=["float32", "bfloat16", "float16", "complex64"])
def test_one_bad_entry_is_found(platform, shape, dtype):
    opt, w = js.skip_nonfinite(js.sgd(1.0)), np.zeros(shape, jax.numpy.dtype(dtype))
    update = jax.jit(opt.update, compiler_options=FULL)
    for entry in (np.nan, np.inf, -np.inf):
        grad = w.copy()
        grad.flat[-1] = entry
        assert js.skipped_count(update(grad, opt.init(w), w)[1]) == 1


@pytest.mark.halved
@on_each_platform(limit=["norm", "global_norm"], strength=1)
def test_the_derivative_of_clipping(platform, limit):
    opt, w = js.clip(js.sgd(1.0), **{limit: 1.0}), np.zeros(2, np.float32)
    first = jax.grad(lambda g: -opt.update(g, opt.init(w))[0][0])
    slope = jax.jit(first, compiler_options=FULL)
    expected = np.array([16, -12]) / 125  # Of x / √(x² + y²), at (3, 4).
    for size in (10.0, 1e13):
        assert_close(slope(np.float32([3, 4]) * size) * size, expected)
