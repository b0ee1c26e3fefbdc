"""Everything traces under JAX's strict promotion of dtypes and ranks."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

import jaxopt_suite as js
from tests.sampling import rotating
from tests.support import RULES

schedules = js.schedules
SGD = js.sgd(0.1, momentum=0.9)
OPTIMIZERS = {
    **{name: rule(0.1, weight_decay=0.1, state_dtype="int8") for name, rule in RULES.items()},
    **{name: RULES[name](0.1, matrices="half|double|complex") for name in ("muon", "soap")},
    "adafactor factored": js.adafactor(0.1, 64, momentum=0.9, weight_decay_rate=0.1),
    "adagrad rowwise": js.adagrad(0.1, rowwise=True),
    "nadam with warm-up": js.nadam(0.1, momentum_decay=0.004, rounding="stochastic"),
    "rmsprop centered": js.rmsprop(0.1, centered=True, bias_correction=True, momentum=0.5),
    "clip": js.clip(SGD, value=1, norm=1, global_norm=1, adaptive=1),
    "larc": js.freeze(js.larc(SGD, eta=0.1), "half"),
    "accumulate": js.loss_scale(js.average_weights(js.accumulate(SGD, 2), 0.999)),
    "logmax": js.accumulate(js.loss_scale(SGD, mode="logmax"), 2),
    "all_reduce": js.all_reduce(js.skip_nonfinite(SGD), "i", dtype="bfloat16"),
}


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(OPTIMIZERS, 7))
def test_optimizers(name):
    opt = OPTIMIZERS[name]

    def step(_):
        dtypes = {"half": "float16", "single": "float32", "double": float, "complex": "complex64"}
        params = {name: jnp.ones((64, 64), dtype) for name, dtype in dtypes.items()}
        grads = {**params, "single": js.SparseRows([1], params["single"][:1], (64, 64))}
        state = js.set_step_count(js.set_hyperparams(opt.init(params), learning_rate=0.5), 3)
        return params, opt.apply(grads, state, params, weight=3, flush=True, value=1.0)[0]

    with strict(), jax.enable_x64():
        before, after = jax.eval_shape(jax.vmap(step, axis_name="i"), jnp.zeros(2))
    assert before == after


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.cosine(1.0, 8),
        schedules.cosine_restarts(1.0, 8),
        schedules.cosine_restarts(1.0, 8, period_factor=1),
        schedules.exponential(1.0, 8, 0.5, staircase=True, end_value=0.1),
        schedules.inverse_polynomial(1.0, 0.1, 0.5, 8),
        schedules.inverse_time(1.0, 8, 0.5),
        schedules.piecewise_constant([4], [1.0, 0.5]),
        schedules.polynomial(1.0, 0.0, 2, 8, cycle=True),
        schedules.strided(schedules.constant(1.0), 2),
        schedules.transformer(64, 8),
        schedules.warmup_stable_decay(1.0, 2, 2, 2, shape="sqrt"),
    ],
    ids=lambda schedule: schedule.name,
)
def test_schedules(schedule):
    with strict():
        for step in (3, 3.5, jnp.arange(3)):
            assert jax.eval_shape(schedule, step).dtype == jnp.float32
