"""A GPU's compiler drops a cast to 16 bits and back. With this option, so does the CPU's.

No rounding and no overflow may rely on such a pair, so here everything is cast in the same program.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from tests.support import assert_close, assert_equal, wide

pytestmark = pytest.mark.usefixtures("each_platform")

jit = functools.partial(jax.jit, compiler_options={"xla_cpu_experimental_onednn_custom_call": True})
ONES = np.ones((64, 64), np.float32)
TOO_LARGE = 1e5 * ONES  # For float16, whose largest value is 65,504.


def test_the_option_does_drop_the_casts():
    assert_equal(jit(lambda x: x.astype("float16").astype("float32"))(TOO_LARGE), TOO_LARGE)


@pytest.mark.parametrize(
    "opt",
    [
        js.skip_nonfinite(js.sgd(1.0)),
        js.skip_nonfinite(js.clip(js.adamw(1.0), global_norm=1.0)),
        js.loss_scale(js.adamw(1.0), initial=2),
        js.loss_scale(js.adamw(1.0), mode="logmax"),
        js.skip_nonfinite(js.accumulate(js.sgd(1.0), 1)),
    ],
    ids=["sgd", "clipped", "loss_scale", "logmax", "accumulated"],
)
def test_a_gradient_that_overflows_float16_is_skipped(opt):
    step = jit(lambda g, state, w: opt.apply(g.astype("float16"), state, w))
    weights, state = step(TOO_LARGE, opt.init(ONES), ONES)
    assert_equal(weights, ONES)
    assert (js.skipped_count(state), js.step_count(state)) == (1, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_trainer_skips_an_overflow_in_its_float16_backward_pass(microbatches, dtype):
    def loss(w, x):
        return jnp.sum(w.astype("float32") * x.mean(0))

    opt = js.loss_scale(js.sgd(1.0), initial=2)
    trainer = js.Trainer(loss, opt, compute_dtype="float16", microbatches=microbatches)
    state = trainer.init(jnp.asarray(ONES, dtype))
    state, metrics = jit(trainer.step)(state, np.stack([TOO_LARGE] * 2))
    assert_equal(state.params, ONES)
    assert metrics["skipped"]
    assert js.current_loss_scale(state) == 1


def two_steps(opt, dtype, size):
    """Both in one program, so that what the first stores is only a pair of casts away."""

    def run(w):
        w = w.astype(dtype)
        state = opt.init(w)
        for _ in range(2):
            w, state = opt.apply(size * ONES, state, w)
        return w, state

    return jit(run)(ONES)


@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 2**-8), ("float16", 2**-11)])
class TestRounding:
    def test_to_the_nearest_loses_each_small_update(self, dtype, spacing):
        weights, _ = two_steps(js.sgd(1.0, rounding="nearest"), dtype, 0.4 * spacing)
        assert_equal(weights, ONES)

    def test_compensation_counts_each_small_update_once(self, dtype, spacing):
        weights, _ = two_steps(js.sgd(1.0), dtype, 0.2 * spacing)
        assert_equal(weights, ONES)
        weights, _ = two_steps(js.sgd(1.0), dtype, 0.4 * spacing)
        assert_equal(weights, ONES - spacing)

    def test_stochastic_rounding_is_random_at_each_step(self, dtype, spacing):
        weights, _ = two_steps(js.sgd(1.0, rounding="stochastic"), dtype, 0.5 * spacing)
        fallen = (1 - wide(weights)) / spacing
        assert_close([np.mean(fallen == n) for n in range(3)], [0.25, 0.5, 0.25], atol=0.03)
