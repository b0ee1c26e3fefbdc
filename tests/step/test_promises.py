"""Sentences of docs/trainer.md, parallel.md and sparse.md that no other test holds to."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxopt_suite as js
from tests.support import assert_close, assert_equal

SGD = js.sgd(1.0)


def step_once(loss, opt, params, batch, *, init=None, **options):
    trainer = js.Trainer(loss, opt, **options)
    return trainer.step(trainer.init(params, **init or {}), batch)


def test_every_kind_of_fault_lowers_the_scale_and_reaches_nothing():
    def loss(w, batch, model_state):
        offset, weight, new = batch.sum(0)
        return js.Loss(w + offset, weight=weight, model_state=new)

    trainer = js.Trainer(loss, js.loss_scale(SGD, initial=64), microbatches=2)
    state = trainer.init(0.0, model_state=0.0)
    for scale, faulty in ((32, [np.inf, 1, 1]), (16, [0, 1, np.nan]), (8, [0, -9, 1])):
        state, metrics = trainer.step(state, np.float32([[0, 5, 1], faulty]))
        assert (metrics["skipped"], js.current_loss_scale(state)) == (True, scale)
        assert (state.params, state.model_state) == (0, 0)


def test_the_rate_is_this_steps_and_is_left_out_for_several_groups():
    opt, batch = js.sgd(lambda step: 1.0 + step), np.ones(1)
    assert step_once(lambda w, x: w, opt, 0.0, batch)[1]["learning_rate"] == 1
    trainer = js.Trainer(lambda w, x: w[0], js.partition({"a": ("0", opt), "b": ("1", opt)}))
    assert "learning_rate" not in jax.eval_shape(trainer.step, trainer.init([0.0, 0.0]), batch)[1]


def test_a_clip_outside_freeze_gets_the_frozen_gradient():
    opt, params = js.clip(js.freeze(SGD, "frozen"), global_norm=1.0), {"frozen": 0.0, "w": 0.0}
    state, _ = step_once(lambda p, x: 4 * p["frozen"] + 3 * p["w"], opt, params, np.ones(1))
    assert_close(state.params, {"frozen": 0, "w": -0.6})


@pytest.mark.parametrize("per_device", [False, pytest.param(True, marks=pytest.mark.cpu)])
def test_what_optax_asks_for_is_unscaled_and_over_the_whole_batch(per_device):
    def update(grads, state, w, *, value, grad, value_fn, grad_fn):
        return jnp.stack([value, grad[0], value_fn(w + 1), grad_fn(w + 1, 0)[0]]), state

    def loss(w, x):
        return js.Loss((w[0] ** 2 * x).mean(), weight=x.sum())

    opt = js.loss_scale(optax.GradientTransformationExtraArgs(optax.init_empty_state, update))
    options = {"microbatches": 2}
    if per_device:
        options = dict(mesh=js.parallel.data_mesh(jax.devices()[:2]), per_device=True)
    state, _ = step_once(loss, opt, np.float32([1, 0, 0, 0]), np.float32([1, 3]), **options)
    assert_close(state.params, np.array([1 + 2.5, 5, 10, 10]))  # The weighted mean of x is 2.5.


def test_a_line_search_inside_accumulate_is_an_error():
    with pytest.raises(TypeError, match="value_fn"):
        step_once(lambda w, x: w**2, js.accumulate(optax.lbfgs(), 2), 1.0, np.ones(1))


def test_batches_seen_stops():
    trainer = js.Trainer(lambda w, x: w, SGD)
    state = trainer.init(0.0)._replace(batches_seen=jnp.int32(2**31 - 1))
    assert trainer.step(state, np.ones(1))[0].batches_seen == 2**31 - 1


@pytest.mark.cpu
def test_per_device_integers_come_from_the_device_with_the_largest_weight():
    def loss(w, x, model_state):
        return js.Loss(w, weight=x.sum(), model_state=lax.axis_index("data"))

    options = dict(mesh=js.parallel.data_mesh(), per_device=True, init={"model_state": 0})
    assert step_once(loss, SGD, 0.0, np.float32([1, 2, 9, 3]), **options)[0].model_state == 2


@pytest.mark.cpu
def test_per_device_a_micro_batch_that_does_not_divide_is_seen_whole():
    def loss(w, x):
        return js.Loss(w, metrics={"examples": len(x), "devices": lax.axis_size("data")})

    _, metrics = step_once(
        loss, SGD, 0.0, np.ones(6), mesh=js.parallel.data_mesh(), per_device=True
    )
    assert_close((metrics["examples"], metrics["devices"]), (6, 1))


@pytest.mark.cpu
def test_per_device_the_rows_of_a_share_of_weight_0_are_touched():
    def loss(table, ids):
        weight = (ids < 3).sum()
        return js.Loss(0 * table[ids].sum() / weight, weight=weight)

    options = dict(mesh=js.parallel.data_mesh(), per_device=True, sparse=True)
    state, _ = step_once(loss, js.sgd(0.5, weight_decay=1.0), np.ones(5), np.arange(4), **options)
    assert state.params.tolist() == [0.5, 0.5, 0.5, 0.5, 1]


@pytest.mark.cpu
@pytest.mark.parametrize(("per_device", "axis"), [(False, "data"), (True, "model")])
def test_the_axes_that_a_sharding_constraint_may_name(per_device, axis):
    def loss(w, x):
        return (w * lax.with_sharding_constraint(x, P(None, axis))).mean()

    options = dict(mesh=jax.make_mesh((2, 2), ("data", "model")), per_device=per_device)
    assert_close(step_once(loss, SGD, 0.0, np.arange(8.0).reshape(4, 2), **options)[0].params, -3.5)


def test_an_id_outside_the_table_decays_no_row_but_a_masked_one_does():
    def loss(table, ids):
        return 0 * jnp.take(table, ids, axis=0, mode="fill", fill_value=0).sum()

    opt = js.sgd(0.5, weight_decay=1.0)
    state, _ = step_once(loss, opt, np.ones(3), np.array([1, 3]), sparse=True)
    assert state.params.tolist() == [1, 0.5, 1]


@pytest.mark.parametrize(
    ("use", "expected"),
    [(lambda t: (t @ t.T).sum(), [2, 4]), (lambda t: lax.map(jnp.sum, 3 * t).sum(), [3, 3])],
)
def test_a_table_of_one_row_may_be_used_in_any_way(use, expected):
    _, rows = jax.jit(js.value_and_grad(use, sparse=True))(np.float32([[1, 2]]))
    assert (rows.indices.tolist(), rows.values.tolist()) == ([0], [expected])


@pytest.mark.cpu
def test_a_lookup_inside_a_shard_map_is_an_error():
    lookup = jax.shard_map(
        lambda t: t[1], mesh=js.parallel.data_mesh(), in_specs=P(), out_specs=P()
    )
    with pytest.raises(ValueError, match="shard_map"):
        jax.eval_shape(js.value_and_grad(lookup, sparse=True), np.ones(3, np.float32))


def test_eval_fn_may_use_a_sparse_table_densely():
    trainer = js.Trainer(
        lambda t, ids: t[ids].sum(), SGD, eval_fn=lambda t, ids: (t[ids] * t).sum(), sparse=True
    )
    assert_equal(trainer.evaluate(trainer.init(np.arange(3.0)), [np.array([2])]), {"loss": 6})


@pytest.mark.cpu
def test_a_mesh_draws_the_mask_that_one_device_would():
    def loss(w, x, key):
        return (w * x * jax.random.normal(key, x.shape)).mean()

    alone, split = (
        step_once(loss, SGD, 0.0, np.arange(6.0), init={"key": jax.random.key(0)}, mesh=mesh)[0]
        for mesh in (None, js.parallel.data_mesh())
    )
    assert_close(split.params, alone.params)
