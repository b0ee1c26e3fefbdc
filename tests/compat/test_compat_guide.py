"""Promises of the migration guide that no recording covers."""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.compat import keras2, keras3, tf1, torch
from tests import takeover
from tests.support import assert_close, assert_equal, train

TABLE = jnp.ones((5, 3))  # The recordings have compiled the operations for this shape.
SGD = js.sgd(1.0)


@pytest.fixture(autouse=True)
def _op_by_op():
    with jax.disable_jit():
        yield


def rows(indices, values):
    padding = 6 - len(indices)
    values = np.outer(values + [0] * padding, TABLE[0]).astype(np.float32)
    return js.SparseRows(np.array(indices + [-1] * padding), values, TABLE.shape)


def is_lazy(opt):
    return js.to_config(opt)["optimizer"]["lazy"]


def test_an_optimizer_shows_its_rule_and_options():
    shown = repr(tf1.RMSPropOptimizer(0.01))
    assert all(part in shown for part in ("rmsprop(", "eps=1e-10", "initial_scale=1"))


def test_the_lazy_update_is_used_where_it_is_the_same():
    same = [tf1.GradientDescentOptimizer, tf1.AdagradOptimizer, keras2.Adagrad]
    decaying = [keras3.SGD, keras3.Adagrad, torch.SGD, torch.Adagrad]
    assert all(is_lazy(make(0.1)) for make in same + decaying)
    assert not any(is_lazy(make(0.1, weight_decay=0.1)) for make in decaying)


@pytest.mark.halved
@pytest.mark.parametrize(("make", "same"), [(keras3.Adagrad, True), (keras3.Adam, False)])
def test_lazy_changes_the_numbers_of_rules_with_moving_averages(make, same):
    grads = [rows([0], [1]), rows([1], [1])]
    lazy, dense = (train(make(0.1, lazy=x), TABLE, grads)[0] for x in (True, False))
    assert np.allclose(lazy, dense) == same


@pytest.mark.parametrize("opt", [keras3.Adagrad(0.1), keras2.SGD(0.1, clipvalue=2.5), torch.Adam()])
def test_repeated_rows_are_summed_first(opt):
    sparse, dense = rows([0, 0], [1, 2]), (0 * TABLE).at[0].set(3)
    assert_close(train(opt, TABLE, [sparse])[0], train(opt, TABLE, [dense])[0])


def test_sparse_adam_takes_a_dense_gradient():
    assert_close(train(torch.SparseAdam(0.25), TABLE, [TABLE])[0], 0.75 * TABLE)


def test_keras2_nadam_keeps_the_state_of_absent_rows():
    state = train(keras2.Nadam(beta_1=0.5), TABLE, [rows([0], [2]), rows([1], [2])])[1]
    assert_close(js.slots(state)["momentum"][:2], TABLE[:2])


def test_a_mask_selects_what_decays():
    ones = {"dense": {"bias": jnp.ones(()), "kernel": jnp.ones(())}}
    opt = keras3.SGD(0.5, weight_decay=1.0, mask="^(?!.*bias)")
    assert train(opt, ones, [ones])[0] == {"dense": {"bias": 0.5, "kernel": 0}}


def test_the_scale_of_keras3_stays_a_normal_number():
    tiny = float(np.finfo(np.float32).tiny)
    state = train(keras3.LossScaleOptimizer(SGD, 2 * tiny), TABLE, [TABLE * math.inf] * 3)[1]
    assert js.current_loss_scale(state) == tiny


def test_a_leafs_own_first_update_is_not_dampened():
    ones = {"a": jnp.ones(()), "b": jnp.ones(())}
    opt = torch.SGD(1.0, momentum=0.5, dampening=0.75)
    assert train(opt, ones, [ones | {"b": None}, ones])[0]["b"] == 0


def test_an_old_state_dict_with_a_square_kernel_on_another_device():
    values = np.float32([[1, 2], [3, 4]])
    on_host = SimpleNamespace(dtype="torch.float32", numpy=lambda: values)
    on_device = SimpleNamespace(cpu=lambda: SimpleNamespace(to_dense=lambda: on_host))
    entry = {"step": 3, "sum": SimpleNamespace(detach=lambda: on_device)}
    saved = {"state": {140213: entry}, "param_groups": [{"params": [140213], "lr": 0.01}]}
    fresh = torch.Adagrad().init({"kernel": jnp.zeros((2, 2))})
    for transpose, expected in [(False, values), (True, values.T)]:
        state = torch.load_state_dict(fresh, saved, names=["kernel"], transpose=transpose)
        assert_equal(js.slots(state)["sum_of_squares"]["kernel"], expected)
        assert js.step_count(state) == 3
    with pytest.raises(ValueError, match="'kernel' fits either way round"):
        torch.load_state_dict(fresh, saved, names=["kernel"])


def test_the_recipe_tells_namesakes_apart():
    kernels = [SimpleNamespace(path="d/kernel") for _ in range(2)]
    slots = [SimpleNamespace(name="d_kernel_momentum", numpy=lambda x=x: x) for x in (1, 2)]
    reader, optimizer = takeover.RECIPE["keras3_reader"], SimpleNamespace(variables=slots)
    assert [reader(optimizer, kernels)(kernel, "momentum") for kernel in kernels] == [1, 2]
    with pytest.raises(ValueError, match="2 slots are called"):
        reader(optimizer)(kernels[0], "momentum")
