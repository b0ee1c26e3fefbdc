"""The manual's Lookahead: a wrapper that is written once, with only `js.extend`."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from tests.extend.support import assert_resumes, gradients, trajectory
from tests.support import assert_close, assert_equal, types

PARAMS = {"w": np.full((4, 3), 0.5, np.float32), "b": np.ones(3, np.float32)}
GRADS = gradients(PARAMS, 7)
SGD = js.sgd(0.1, momentum=0.5)
methods = pytest.mark.parametrize("method", ["update", "apply"])


def reference(params, grads, period=3, alpha=0.25, decay=0.5):
    """Algorithm 1 of the paper around SGD with momentum, in float64."""
    fast = {k: np.float64(x) for k, x in params.items()}
    slow, momentum, weights = dict(fast), dict.fromkeys(fast, 0.0), []
    for step, grad in enumerate(grads, 1):
        for k in fast:
            momentum[k] = decay * momentum[k] + grad[k]
            fast[k] = fast[k] - 0.1 * momentum[k]
            if step % period == 0:
                fast[k] = slow[k] = slow[k] + alpha * (fast[k] - slow[k])
        weights.append(dict(fast))
    return weights


@pytest.fixture
def lookahead(manual):
    return lambda opt: manual.Lookahead.wrap(opt, period=3, alpha=0.25)


@pytest.mark.halved
@methods
def test_it_follows_numpy(lookahead, method, each_platform):
    assert_close(trajectory(lookahead(SGD), PARAMS, GRADS, method)[0], reference(PARAMS, GRADS))


@methods
def test_skipped_and_accumulating_calls_do_not_count(lookahead, method):
    opt, bad = (
        lookahead(js.skip_nonfinite(js.accumulate(SGD, 2))),
        {**GRADS[0], "b": np.nan * PARAMS["b"]},
    )
    calls = [x for grad in GRADS for x in (grad, bad, grad)]
    assert_close(trajectory(opt, PARAMS, calls, method)[0][2::3], reference(PARAMS, GRADS))


@methods
def test_sparse_gradients_and_frozen_leaves(lookahead, method):
    rows = [js.SparseRows([i % 4], grad["w"][:1], (4, 3)) for i, grad in enumerate(GRADS)]
    sparse = [{**grad, "w": x} for grad, x in zip(GRADS, rows, strict=True)]
    dense = [{"w": np.asarray(x.to_dense()), "b": 0} for x in rows]
    weights, state = trajectory(lookahead(js.freeze(js.sgd(0.1), "b")), PARAMS, sparse, method)
    assert_close(weights, reference(PARAMS, dense, decay=0))
    assert state.slow["b"] is None


@methods
def test_16_bit_weights_keep_their_dtype_and_get_a_wide_copy(lookahead, method):
    opt, params = lookahead(SGD), jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS)
    weights, state = trajectory(opt, params, GRADS, method)
    assert types((weights[-1], state)) == types((params, opt.init(params)))
    assert state.slow["w"].dtype == jnp.float32
    assert_close(weights, reference(PARAMS, GRADS), rtol=2**-7, atol=2**-7)


def test_it_round_trips_as_a_config(manual, lookahead):
    opt = js.clip(lookahead(SGD), global_norm=1.0)
    config = json.loads(json.dumps(js.to_config(opt)))
    assert js.from_config(config, custom={"lookahead": manual.Lookahead.wrap}) == opt
    assert opt != js.clip(manual.Lookahead.wrap(SGD, period=3), global_norm=1.0)


def test_it_resumes_bit_for_bit(lookahead, tmp_path):
    assert_resumes(lookahead(SGD), PARAMS, GRADS, tmp_path)


def linear(params, grad):
    return sum(jnp.vdot(params[k], grad[k][0]) for k in params)


def test_added_in_mid_run_it_starts_from_the_restored_weights(lookahead, tmp_path):
    def fit(opt, steps):
        trainer, data = js.Trainer(linear, opt), [jax.tree.map(lambda x: x[None], g) for g in GRADS]
        return js.fit(
            trainer,
            trainer.init(PARAMS),
            data,
            steps=steps,
            checkpoint_dir=tmp_path,
            progress=False,
        )[0]

    restored = jax.device_get(fit(js.sgd(0.1), 3).params)
    state = fit(lookahead(js.sgd(0.1)), 7)
    expected = reference(restored, GRADS[3:], decay=0)
    assert_close(state.params, expected[-1])
    assert_close(state.opt_state.inner.slow, expected[2])


def test_only_the_declared_fields_start_from_the_weights(tmp_path):
    @js.extend.WrapperState("heavy", from_weights="anchor")
    class HeavyState(NamedTuple):
        anchor: Any
        velocity: Any
        inner: Any

    js.checkpoint.save(tmp_path, {"params": GRADS[0], "state": SGD.init(PARAMS)}, step=0)
    like = {"params": PARAMS, "state": HeavyState(PARAMS, PARAMS, SGD.init(PARAMS))}
    assert_equal(js.checkpoint.restore(tmp_path, like)["state"][:2], (GRADS[0], PARAMS))


@pytest.mark.cpu
def test_on_a_mesh_the_slow_weights_are_sharded(lookahead):
    trainer = js.Trainer(
        lambda params, i: sum(jnp.vdot(x, GRADS[0][k]) for k, x in params.items()) * i.mean(),
        lookahead(SGD),
        mesh=js.parallel.data_mesh(),
        shard="parameters",
    )
    state = trainer.init(PARAMS)
    for _ in range(4):
        state, _ = trainer.step(state, np.ones(4, np.float32))
    assert_close(state.params, reference(PARAMS, GRADS[:1] * 4)[-1])
    assert state.opt_state.inner.slow["w"].addressable_shards[0].data.shape == (1, 3)


@methods
@pytest.mark.parametrize(("rounding", "atol"), [("compensated", 2**-9), ("stochastic", 0.005)])
def test_steps_smaller_than_a_16_bit_weights_spacing_add_up(manual, method, rounding, atol):
    opt = manual.Lookahead.wrap(js.sgd(1e-4, rounding=rounding), period=5, alpha=0.3)

    def step(_, carry):
        (w,), state = trajectory(opt, carry[0], [jnp.ones(256)], method, carry[1])
        return w, state

    w = jnp.ones(256, jnp.bfloat16)
    w, _ = jax.lax.fori_loop(0, 1000, step, (w, opt.init(w)))
    assert_close(np.float32(w).mean(), 1 - 0.3 * 1000 * 1e-4, rtol=0, atol=atol)


def test_it_refuses_a_rule_that_evaluates_other_weights(lookahead):
    with pytest.raises(ValueError, match="lookahead: the rule inside it evaluates other weights"):
        trajectory(lookahead(js.schedule_free_adamw(0.1)), PARAMS, GRADS[:1], "apply")
