"""Leaves whose gradient is `None` for a while."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from jaxopt_suite.compat import torch
from tests.support import assert_close, train


@pytest.mark.halved
@pytest.mark.parametrize(
    ("wrap", "calls"),
    [
        (lambda opt: opt, 1),
        (lambda opt: js.skip_nonfinite(optax.chain(opt)), 1),
        (lambda opt: js.accumulate(opt, 2), 2),
    ],
    ids=["alone", "under optax", "accumulated"],
)
def test_updates_without_a_gradient_do_not_count_for_a_leaf(wrap, calls):
    """Adam's step on a constant gradient is its rate, if the bias correction is the leaf's own."""
    opt, ones = wrap(torch.Adam(0.1)), {"a": jnp.ones(()), "b": jnp.ones(())}
    idle = ones | {"b": None}
    params, state = train(opt, ones, [idle] * 200 + [ones] * calls)
    assert_close(params["b"], 0.9)
    assert_close(train(opt, params, [idle] * 10 + [ones] * calls, state)[0]["b"], 0.8)


def test_a_trainer_on_a_mesh_may_freeze_a_leaf_that_has_state_and_another_thaw_it():
    def trainer(opt):
        return js.Trainer(lambda p, x: p["a"] + p["b"], opt, mesh=js.parallel.data_mesh())

    whole, batch = trainer(js.adam(0.1)), np.ones(4)
    state = whole.init({"a": 1.0, "b": 1.0})
    state, _ = trainer(js.freeze(js.adam(0.1), "b")).steps(state, [batch] * 5)
    assert_close(whole.step(state, batch)[0].params, {"a": 0.4, "b": 0.9})


def test_a_call_of_weight_zero_prepares_a_state_for_a_scan():
    opt, ones = js.adam(0.1), {"a": jnp.ones(()), "b": jnp.ones(())}
    idle = ones | {"b": None}
    start = opt.apply(idle, opt.init(ones), ones, weight=0)
    params, state = jax.lax.fori_loop(0, 2000, lambda _, x: opt.apply(idle, x[1], x[0]), start)
    assert_close(opt.apply(ones, state, params)[0]["b"], 0.9)


def test_a_rule_that_reads_no_count_keeps_its_tree_for_a_leaf_without_a_gradient():
    opt, ones = torch.SGD(0.1, momentum=0.9), {"a": jnp.ones(()), "b": jnp.ones(())}
    state = train(opt, ones, [ones | {"b": None}])[1]
    assert jax.tree.structure(state) == jax.tree.structure(opt.init(ones))
