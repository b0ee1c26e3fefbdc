"""Optax's transformations inside our wrappers, and its utilities on our states."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import jaxopt_suite as js
from tests.support import assert_close, assert_equal, train, types


def squared_error(w, x):
    return jnp.mean((w - x) ** 2)


def stepped(trainer, params, *batches):
    state = trainer.init(params)
    for batch in batches:
        state, _ = trainer.step(state, np.float32(batch))
    return state


def stepping_by(read):
    """An optax transformation whose update is `read(params, **extra)`."""

    def update(grads, state, params, **extra):
        return read(params, **extra), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


POLYAK = js.accumulate(optax.polyak_sgd(100.0), 2)


@pytest.mark.parametrize(
    "batches", [[[1], [9]], [[1], [np.nan], [9]], [[1, 1, 9], [9]]], ids=["plain", "skip", "sizes"]
)
def test_a_window_averages_the_loss(batches):
    # For the whole batch the loss is 41 and the gradient -10, so the step is 41 / 100 * 10.
    assert_close(stepped(js.Trainer(squared_error, POLYAK), 0.0, *batches).params, 4.1)


def test_only_a_transformation_that_reads_the_loss_has_it_kept():
    for inner in (js.adam(0.1), optax.adam(0.1), optax.chain(optax.clip(1.0), js.adam(0.1))):
        assert js.accumulate(inner, 2).init(0.0).weight.shape == ()
    own = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, s, p=None, *, gain, **_: (g, s)
    )
    assert js.accumulate(own, 2).init(0.0).weight.shape == ()
    assert (
        js.accumulate(own, 1).update(1.0, js.accumulate(own, 1).init(0.0), gain=1, value={})[0] == 1
    )
    plateau = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    opt = js.accumulate(js.accumulate(plateau, 2), 2)
    state = stepped(js.Trainer(squared_error, opt), 0.0, [1], [2], [3], [4])
    assert_close(optax.tree.get(state, "best_value"), 7.5)


def test_a_window_stored_without_its_loss_trains_on(tmp_path):
    like = POLYAK.init(0.0)
    old = like._replace(weight=jnp.zeros(()))
    js.checkpoint.save(tmp_path, old)
    loaded = serialization.from_bytes(like, serialization.to_bytes(old))
    for state in (loaded, js.checkpoint.restore(tmp_path, like)):
        w, state = POLYAK.apply(-2.0, state, 0.0, value=1.0)
        assert_close(POLYAK.apply(-18.0, state, w, value=81.0)[0], 4.1)


@pytest.mark.cpu
def test_devices_average_the_loss():
    opt = js.all_reduce(optax.polyak_sgd(100.0), "i")

    def step(x):
        value, grad = jax.value_and_grad(squared_error)(0.0, x)
        return opt.apply(grad, opt.init(0.0), 0.0, value=value)[0]

    assert_close(jax.pmap(step, "i")(jnp.array([1.0, 9.0])), np.full(2, 4.1))


@pytest.mark.halved
@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda w, grad, **_: grad, 2),
        (lambda w, other, **_: other, 5),
        (lambda w, value_fn, **_: value_fn(w), 50),
        (lambda w, grad_fn, **_: grad_fn(w), 500),
    ],
    ids=["grad", "other", "value_fn", "grad_fn"],
)
def test_a_window_combines_grad_and_passes_on_its_last_calls_other_arguments(read, expected):
    opt, w = js.accumulate(stepping_by(read), 2), jnp.zeros(())
    state = opt.init(w)
    for x, weight in ((1.0, 3), (5.0, 1)):
        functions = dict(value_fn=lambda w, x=x: w + 10 * x, grad_fn=lambda w, x=x: w + 100 * x)
        update, state = opt.update(x, state, w, weight=weight, grad=x, other=x, **functions)
    assert update == expected


@pytest.mark.parametrize(("reduce", "expected"), [("mean", [2, 2]), ("sum", [8, 7])])
def test_devices_combine_grad_and_weigh_value_unless_they_sum(reduce, expected):
    reader = stepping_by(lambda w, grad, value, **_: [grad[0], value])
    opt, w = js.all_reduce(reader, "i", reduce=reduce), [0.0, 0.0]

    def step(x, weight):
        value = x if reduce == "mean" else 7.0
        return opt.apply([x, x], opt.init(w), w, weight=weight, grad=[x, x], value=value)[0]

    result = jax.vmap(step, axis_name="i")(np.float32([1, 5, np.nan]), np.array([3, 1, 0]))
    assert_close(result, [np.full(3, x) for x in expected])


def test_a_group_gets_grad_and_the_functions_for_its_own_leaves():
    def read(params, grad, value, value_fn, grad_fn):
        assert params["b"] is grad["b"] is None
        moved = {"a": params["a"] + 1, "b": None}
        assert grad_fn(moved)["b"] is None
        return {
            "a": jnp.stack([grad["a"][0], value, value_fn(moved), grad_fn(moved)["a"][0]]),
            "b": None,
        }

    def loss(params):
        return params["a"][0] ** 2 * params["b"]

    opt = js.partition({"a": ("a", stepping_by(read)), "b": (True, js.sgd(1.0))})
    params, grad = (
        {"a": np.float32([1, 0, 0, 0]), "b": 3.0},
        {"a": np.float32([6, 0, 0, 0]), "b": 1.0},
    )
    extra = dict(grad=grad, value=3.0, value_fn=loss, grad_fn=jax.grad(loss))
    assert opt.update(grad, opt.init(params), params, **extra)[0]["a"].tolist() == [6, 3, 12, 12]


def test_an_optax_transformation_gets_float32_and_its_functions_the_weights_dtype():
    seen = []

    def update(grads, state, params, value_fn):
        seen.extend(str(x.dtype) for x in (grads, state, params, value_fn(params)))
        return -grads, state

    opt = js.skip_nonfinite(optax.GradientTransformationExtraArgs(jnp.zeros_like, update))
    w = jnp.ones(2, jnp.bfloat16)
    assert train(opt, w, [w], value_fn=lambda w: w)[0].dtype == jnp.bfloat16
    assert seen == ["float32", "float32", "float32", "bfloat16"]


@pytest.mark.halved
@pytest.mark.parametrize(
    ("opt", "error"),
    [
        (optax.adam(1e-4), 0.012),
        (optax.chain(js.adam(1e-2), optax.clip(1e-4)), 2**-9),  # The rule keeps a residual.
    ],
)
def test_small_steps_of_optax_move_a_bfloat16_weight(opt, error):
    trainer, w = js.Trainer(lambda w, x: w.sum(), opt), jnp.ones(256, jnp.bfloat16)
    state, _ = jax.lax.scan(trainer.step, trainer.init(w), jnp.ones((1000, 1)))
    assert_close(state.params, np.full(256, 0.9), rtol=0, atol=error)
    assert_close(np.float32(state.params).mean(), 0.9, rtol=0, atol=2**-9)


def test_the_updates_of_wrapped_optax_land_where_apply_does():
    opt, w = js.clip(optax.sgd(1e-3), value=1), jnp.ones(64, jnp.bfloat16)
    applied = opt.apply(w, opt.init(w), w)[0]
    assert set(applied.tolist()) == {1, 1 - 2**-8}
    assert_equal(optax.apply_updates(w, opt.update(w, opt.init(w), w)[0]), applied)
    with pytest.raises(ValueError, match=r"16-bit.*call update\(grads, state, params\)"):
        opt.update(w, opt.init(w))


def test_an_update_of_another_shape_is_refused():
    params = {"kernel": jnp.ones((4, 3)), "bias": jnp.ones(4)}
    opt = optax.contrib.dpsgd(0.1, 1.0, 0.0, 0)
    trainer = js.Trainer(lambda p, x: optax.tree.sum(p) * x.sum(), opt)
    with pytest.raises(ValueError, match=r"'bias' has shape \(\).*per-example gradients"):
        stepped(trainer, params, [1])


def test_what_cannot_be_wrapped_says_so():
    w = jnp.ones(3)
    pair, opt = optax.LookaheadParams(w, w), js.clip(optax.lookahead(js.sgd(1), 2, 0.5), norm=1)
    with pytest.raises(ValueError, match=r"cannot wrap optax\.lookahead"):
        opt.update(w, opt.init(pair), pair)
    opt = js.skip_nonfinite(optax.contrib.dpsgd(0.1, 1.0, 0.0, 0))
    with pytest.raises(ValueError, match="per-example gradients"):
        opt.update(jnp.ones((8, 3)), opt.init(w), w)


def test_ours_goes_inside_lookahead_and_after_dpsgd():
    opt, pair = (
        optax.lookahead(js.sgd(1.0), 1, 0.5),
        optax.LookaheadParams(jnp.zeros(()), jnp.zeros(())),
    )
    assert jax.jit(opt.update)(4.0, opt.init(pair), pair)[0].slow == -2

    opt = optax.chain(optax.contrib.differentially_private_aggregate(1.0, 0.0, 0), js.sgd(1.0))
    w, per_example = np.zeros(2, np.float32), np.float32([[3, 4], [0, 0.4]])
    assert_close(jax.jit(opt.update)(per_example, opt.init(w), w)[0], np.array([-0.3, -0.6]))


@pytest.mark.parametrize(("opaque", "chained"), [(False, False), (False, True), (True, False)])
def test_sam_in_a_trainer(opaque, chained):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))
    opt = optax.contrib.sam(js.sgd(0.25), ascent, opaque_mode=opaque)
    opt = js.loss_scale(optax.chain(optax.identity(), opt) if chained else opt)
    # From 2 it climbs to 2.5, whose gradient of 5 moves the weight from 2.
    state = stepped(js.Trainer(squared_error, opt), 2.0, *[[0]] * (1 if opaque else 2))
    assert_close(state.params, 0.75)


def test_a_line_search_under_freeze_and_in_a_trainer():
    def loss(params, x=(1.0,)):
        return jnp.sum(jnp.array([1.0, 10.0]) * (params["w"] - params["target"]) ** 2) * x[0]

    start = {"w": jnp.zeros(2), "target": jnp.array([3.0, -1.0])}
    opt = js.freeze(optax.lbfgs(), "target")
    params, state = start, opt.init(start)
    for _ in range(8):
        value, grad = jax.value_and_grad(loss)(params)
        params, state = opt.apply(grad, state, params, value=value, grad=grad, value_fn=loss)
    solved = dict.fromkeys(start, start["target"])
    assert_close(params, solved)
    assert_close(
        stepped(js.Trainer(loss, opt, microbatches=2), start, *[[1, 1]] * 8).params, solved
    )


@pytest.mark.parametrize("rate", [0.0, 0, jnp.zeros(()), 0.5])
def test_a_value_that_optax_writes_is_used(rate, tmp_path):
    opt, w = js.skip_nonfinite(js.accumulate(js.sgd(0.1), 2)), jnp.zeros(())
    state = optax.tree.set(opt.init(w), learning_rate=rate)
    grads = jnp.array([np.nan, 1, 1, 1, 1])
    assert_equal(train(opt, w, grads, state)[0], -2.0 * rate)
    assert_close(train(opt, w, grads, js.set_hyperparams(state, learning_rate=0.25))[0], -0.5)
    js.checkpoint.save(tmp_path, state)
    restored = js.checkpoint.restore(tmp_path, opt.init(w))
    assert types(restored) == types(opt.init(w))
    assert_equal(train(opt, w, grads, restored)[0], -2.0 * rate)


@pytest.mark.parametrize(
    "change", [lambda x: 0 * x, lambda x: x.astype(float), lambda x: jnp.asarray(x.tolist())]
)
def test_an_operation_on_the_whole_state_is_no_write(change):
    state = jax.tree.map(change, js.sgd(0.1).init(0.0))
    assert js.sgd(0.5).update(1.0, state)[0] == -0.5


def test_a_value_written_into_the_dict_is_used():
    opt, w = js.sgd(0.1), jnp.zeros(())
    state = opt.init(w)
    state.hyperparams.values["learning_rate"] = 0.5
    assert train(opt, w, [1.0, 1.0], state)[0] == -1


@pytest.mark.parametrize("given", [True, False])
def test_a_checkpoint_keeps_a_value_written_over_a_schedule(given, tmp_path):
    opt = js.sgd(js.schedules.cosine(0.1, 10))
    js.checkpoint.save(tmp_path, optax.tree.set(opt.init(0.0), learning_rate=0.5))
    state = js.checkpoint.restore(tmp_path, opt.init(0.0), opt=opt if given else None)
    assert js.hyperparams(state)["learning_rate"] == 0.5
    assert train(opt, 0.0, [1.0, 1.0], state)[0] == -1


def test_a_number_put_in_the_dict_over_a_schedule_is_refused():
    opt = js.sgd(js.schedules.cosine(0.1, 10))
    state = opt.init(0.0)
    state.hyperparams.values["learning_rate"] = 0.0
    with pytest.raises(ValueError, match=r"learning_rate follows a schedule.*optax\.tree\.set"):
        opt.update(1.0, state)


def test_schedule_free_resumes_with_another_b1(tmp_path):
    opts = js.schedule_free_adamw(0.1), js.schedule_free_adamw(0.1, b1=0.98)
    w, state = train(opts[0], 0.0, [1.0] * 20)
    js.checkpoint.save(tmp_path / "first", state)
    with pytest.warns(js.checkpoint.CheckpointWarning, match="b1 was 0.9 and is now 0.98"):
        state = js.checkpoint.restore(tmp_path / "first", opts[1].init(w))
    js.checkpoint.save(tmp_path / "second", state)
    state = js.checkpoint.restore(tmp_path / "second", opts[1].init(w))
    w, state = train(opts[1], w, [1.0] * 20, state)
    assert_close(js.eval_params(state, w), -2.05)  # The mean of -0.1t.


def test_flax_restores_the_count_of_late_rows_into_a_fresh_state():
    opt, table = js.skip_nonfinite(optax.adam(0.1)), jnp.zeros(2)
    state = js.resize_state(opt, js.set_step_count(opt.init(table[:1]), 2000), table)
    state = serialization.from_bytes(opt.init(table), serialization.to_bytes(state))
    assert_close(opt.update(jnp.ones(2), state, table)[0][1], -0.1)


def test_unused_extra_arguments_and_a_complex_dtype_are_accepted_as_in_optax():
    w = jnp.array([1 + 2j])
    ours, theirs = (x.adam(0.1, mu_dtype="complex64") for x in (js, optax))
    assert_close(*(x.update(w, x.init(w), info={"split": "train"})[0] for x in (ours, theirs)))


def test_a_window_averages_the_loss_beside_an_argument_of_the_users():
    def update(grads, state, params, *, value, gain, **_):
        return gain * value, state

    opt = js.accumulate(optax.GradientTransformationExtraArgs(optax.init_empty_state, update), 2)
    w, state = opt.apply(0.0, opt.init(0.0), 0.0, value=1.0, gain=10.0)
    assert opt.apply(0.0, state, w, value=5.0, gain=10.0)[0] == 30


def test_sophia_in_a_trainer():
    trainer = js.Trainer(lambda w, x: (w**2).sum(), optax.contrib.sophia(0.1))
    state, _ = trainer.step(trainer.init(np.ones(2)), np.ones(1))
    assert_close(state.params, np.full(2, 0.9), rtol=1e-3)
