"""Wrappers that change the gradient, or drop it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite import extend
from tests.extend.support import trajectory
from tests.support import assert_close, train

SGD = js.sgd(1.0)
ZEROS = {"w": np.zeros((2, 1), np.float32), "b": np.float32(0)}


def rows(value):
    return {"w": js.SparseRows([1], np.float32([[value]]), (2, 1)), "b": np.float32(value)}


@pytest.mark.parametrize("method", ["update", "apply"])
def test_the_manuals_filter_is_kept_from_a_bad_gradient_and_from_frozen_leaves(manual, method):
    opt = manual.Amplify.wrap(js.skip_nonfinite(js.freeze(SGD, "b")), decay=0.5)
    weights, state = trajectory(opt, ZEROS, [rows(4), rows(np.nan), rows(2)], method)
    assert_close(weights[-1], {"w": np.array([[0], [-(4 + 2) - (2 + 2)]]), "b": 0})
    assert state.mean["b"] is None


def test_it_gets_an_accumulated_sparse_gradient_as_an_array(manual):
    opt = js.accumulate(manual.Amplify.wrap(SGD, decay=0.5), 2)
    assert_close(train(opt, ZEROS, [rows(6), rows(2)])[0], {"w": np.array([[0], [-6]]), "b": -6})


def test_it_refuses_to_sit_outside_a_loss_scale(manual):
    with pytest.raises(ValueError, match="amplify would see scaled gradients"):
        train(manual.Amplify.wrap(js.loss_scale(SGD)), ZEROS, [ZEROS])


@extend.WrapperState("picky")
class PickyState(NamedTuple):
    skipped: Any
    inner: Any


class Picky(extend.Wrapper, name="picky"):
    rejects = True

    def init(self, tree, params):
        return PickyState(jnp.int32(0), self.inner.init(tree, params))

    def step(self, call, state):
        call = call.dropped_unless(call.loss < 10)
        outputs, inner = self.inner.step(call, state.inner)
        return outputs, PickyState(state.skipped + call.overflow, inner)


def test_a_trainer_learns_of_what_a_users_wrapper_rejects():
    trainer = js.Trainer(lambda w, x: (w + x).sum(), Picky.wrap(SGD))
    state, skipped = trainer.init(0.0), []
    for x in (1, 99, 1):
        state, metrics = trainer.step(state, np.float32([x]))
        skipped.append(bool(metrics["skipped"]))
    assert (skipped, state.params, js.skipped_count(state)) == ([False, True, False], -2, 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, call, s: call.scaled(jnp.ones(1)), "each of the 2 leaves"),
        (lambda self, call, s: call.with_grads(ZEROS), "a list of 2 leaves"),
        (lambda self, call, s: self.before_update(call, s, lambda g, own: g, None), "and `own`"),
        (lambda self, call, s: self.after_update(call, s, lambda w, *_: (w, 1), None), "and `own`"),
    ],
)
def test_a_mistake_in_a_step_is_explained(step, message):
    mistaken = type("Mistaken", (extend.Wrapper,), {"step": step}, name="mistaken")
    with pytest.raises((TypeError, ValueError), match=message):
        train(mistaken.wrap(SGD), ZEROS, [ZEROS])


def test_a_field_may_not_hide_a_method():
    with pytest.raises(TypeError, match="the name 'gain' is taken"):

        class Gain(extend.Wrapper, name="gain"):
            gain: float


def test_a_config_needs_the_constructor_and_not_the_class():
    with pytest.raises(TypeError, match=r"Picky\.wrap"):
        js.from_config(js.to_config(Picky.wrap(SGD)), custom={"picky": Picky})
