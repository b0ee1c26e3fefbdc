"""What `optax.tree.set` writes into a state, and what Flax and Orbax restore into a fresh one."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jaxopt_suite as js
from tests.support import assert_close, assert_equal, train, types

W = ONE = jnp.ones(())
SCHEDULED = js.sgd(lambda step: 0.1 * (step + 1))


def steps(opt, state, count=3):
    found = []
    for _ in range(count):
        update, state = opt.update(ONE, state, W)
        found.append(-update)
    return np.array(found)


def through_flax(opt, state):
    return serialization.from_bytes(opt.init(W), serialization.to_bytes(state))


@pytest.mark.parametrize("rate", [jnp.float32(0.5), np.float64(0.5), jnp.bfloat16(0.5), 0.5, 0])
def test_a_value_written_over_a_schedule_holds(rate):
    def write(state):
        return optax.tree.set(state, learning_rate=rate)

    state = write(SCHEDULED.init(W))
    assert js.hyperparams(state)["learning_rate"] == rate
    stored = pickle.loads(pickle.dumps(state)), through_flax(SCHEDULED, state)
    for x in (state, jax.jit(write)(SCHEDULED.init(W)), *stored):
        assert_equal(steps(SCHEDULED, x), np.full(3, float(rate)))
    assert types(write(state)) == types(state) == types(SCHEDULED.update(ONE, state)[1])


def test_a_schedule_can_be_held_where_it_is_and_then_scaled():
    state = js.set_hyperparams(SCHEDULED.init(W), learning_rate_scale=2.0)
    state = optax.tree.set(state, learning_rate=js.hyperparams(state)["learning_rate"])
    assert_close(steps(SCHEDULED, state), np.full(3, 0.2))
    halved = js.set_hyperparams(state, learning_rate_scale=0.5)
    assert_close(steps(SCHEDULED, halved), np.full(3, 0.1))
    both = js.set_hyperparams(halved, learning_rate=0.1, learning_rate_scale=3.0)
    assert_close(steps(SCHEDULED, both), np.full(3, 0.3))


def test_another_schedule_is_no_write():
    state = through_flax(SCHEDULED, js.sgd(lambda _: 7.0).init(W))
    assert_close(steps(SCHEDULED, state), np.array([0.1, 0.2, 0.3]))


def test_replacing_every_field_is_no_write():
    state, later = SCHEDULED.init(W), js.set_step_count(SCHEDULED.init(W), 1, opt=SCHEDULED)
    state = state._replace(hyperparams=state.hyperparams._replace(**later.hyperparams._asdict()))
    assert_close(steps(SCHEDULED, state), np.array([0.1, 0.2, 0.3]))


def test_a_write_reaches_one_group_and_any_name():
    def scaled(grad, slots, h):
        return -h.gain * grad, slots

    own = js.from_rule(scaled, name="own", hyperparams={"learning_rate": 1, "gain": lambda _: 1})
    opt, params = js.partition({"x": ("a", own), "y": (True, own)}), {"a": W, "b": W}
    state = optax.tree.set(opt.init(params), lambda path, _: "'x'" in str(path), gain=3.0)
    assert opt.update(params, state)[0] == {"a": -3, "b": -1}


def test_a_write_spares_the_slot_and_the_weights_of_the_same_name():
    opt, params = js.sgd(1.0, momentum=0.9), {"momentum": W}
    _, state = train(opt, params, [params])
    written = optax.tree.set(state, momentum=0.5)
    assert types(written) == types(state)
    assert opt.update(params, written)[0] == {"momentum": -1.5}


def test_a_write_keeps_the_variables_of_nnx():
    model = nnx.Dict(w=nnx.Param(W))
    optimizer = nnx.Optimizer(model, js.sgd(0.1), wrt=nnx.Param)
    optimizer.opt_state = optax.tree.set(optimizer.opt_state, learning_rate=0.5)
    optimizer.update(model, nnx.state(model))
    assert model.w[...] == 0.5


def test_a_write_does_not_hide_what_is_injected_later():
    opt = optax.inject_hyperparams(js.sgd)(0.1)
    update = jax.jit(opt.update)
    first, state = update(ONE, optax.tree.set(opt.init(W), learning_rate=0.5))
    state.hyperparams["learning_rate"] = 0.25
    assert (first, update(ONE, state)[0]) == (-0.5, -0.25)


def test_flax_keeps_a_scale_and_drops_one_that_was_not_saved():
    fresh = SCHEDULED.init(W)
    scaled = js.set_hyperparams(fresh, learning_rate_scale=0.1)
    assert_close(steps(SCHEDULED, through_flax(SCHEDULED, scaled)), np.array([0.01, 0.02, 0.03]))
    plain = serialization.from_state_dict(scaled, serialization.to_state_dict(fresh))
    assert types(plain) == types(fresh)


def test_flax_keeps_the_count_of_a_late_row():
    opt = js.skip_nonfinite(js.adam(0.1))
    state = js.set_step_count(opt.init([jnp.zeros(1)]), 2000)
    state = js.resize_state(opt, state, table := [jnp.zeros(2)])
    restored = serialization.from_bytes(opt.init(table), serialization.to_bytes(state))
    assert_close(opt.update([jnp.ones(2)], restored)[0][0][1], -0.1)


@pytest.mark.slow
def test_orbax_refuses_a_target_that_lacks_a_late_part(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    fresh = js.adam(lambda _: 0.1).init(W)
    late = js.set_hyperparams(fresh, learning_rate_scale=0.1), fresh.with_missed(fresh.count)
    for i, state in enumerate(late):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / str(i), state)
            checkpointer.wait_until_finished()
            assert_equal(checkpointer.restore(tmp_path / str(i), state), state)
            with pytest.raises(ValueError, match="do not match"):
                checkpointer.restore(tmp_path / str(i), fresh)
        with pytest.raises(ValueError, match="do not match"):
            ocp.PyTreeCheckpointer().restore(tmp_path / str(i), item=fresh)


@pytest.mark.halved
@pytest.mark.parametrize(("dtype", "jit"), [("bfloat16", True), ("float16", False)])
def test_injected_hyperparameters_survive_16_bit_weights(dtype, jit):
    written = dict(learning_rate=0.01, b2=0.9999, weight_decay=0.0312)  # Both round b2 to 1.
    opt, w = optax.inject_hyperparams(js.adamw)(**written), jnp.zeros((), dtype)
    state = (jax.jit(opt.init) if jit else opt.init)(w)
    update, state = jax.jit(opt.update)(jnp.ones_like(w), state, w)
    assert_close(update, -0.01, rtol=2**-8)
    used, meant = js.hyperparams(state), written | dict(b1=0.9, eps=1e-8)
    assert {k: used[k] for k in meant} == {k: np.float32(x) for k, x in meant.items()}
    state.hyperparams["learning_rate"] = jnp.array(0.5, dtype)
    assert_close(opt.update(jnp.ones_like(w), state, w)[0], -0.5, rtol=2**-8)


def test_a_16_bit_decay_whose_written_value_is_unknown_is_refused():
    opt = optax.inject_hyperparams(lambda beta: js.adam(0.1, b2=beta))(0.99)
    with pytest.raises(ValueError, match=r"b2 is a bfloat16.*hyperparam_dtype"):
        jax.eval_shape(opt.init, jnp.zeros((), jnp.bfloat16))


@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
def test_rounding_into_16_bits_needs_the_weights(rounding):
    w = jnp.ones((), jnp.bfloat16)
    opt, nearest = js.sgd(0.5, rounding=rounding), js.sgd(0.5, rounding="nearest")
    with pytest.raises(ValueError, match=r"call update\(grads, state, params\)"):
        opt.update(w, opt.init(w))
    assert nearest.update(w, nearest.init(w))[0] == -0.5


def test_a_16_bit_weight_without_a_gradient_is_not_needed():
    opt = js.sgd(0.5)
    assert opt.update([None, ONE], opt.init([W.astype(jnp.bfloat16), W]))[0][1] == -0.5
