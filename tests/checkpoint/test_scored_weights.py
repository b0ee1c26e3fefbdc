"""The model that comes back from `fit` or from its checkpoints is the one that was scored."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxopt_suite as js
from jaxopt_suite.checkpoint import restore, restore_params
from tests import normalised
from tests.fit_support import ONE, WHOLE, bits, fit, loss_fn
from tests.support import assert_close

AVERAGING = js.average_weights(js.freeze(js.adam(0.1), "b"), 0.9)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("way", "has_statistics"),
    [(way, False) for way in normalised.OPTIMIZERS] + [(way, True) for way in normalised.OURS],
)
def test_the_model_that_comes_back_has_the_score_that_was_reported(way, has_statistics, tmp_path):
    trainer, averaged = normalised.trainer(way), way == "averaged"

    def score(state):
        weights = js.averaged_params(state) if averaged else js.eval_params(state)
        return normalised.score(weights, state.model_state)

    for restore_best in (False, True):
        stopping = js.callbacks.EarlyStopping(patience=9, restore_best=restore_best)
        options = {"checkpoint_dir": (folder := tmp_path / str(restore_best)), "keep_best": "loss"}
        state, history = normalised.fit(way, has_statistics, callbacks=[stopping], **options)
        best, last = min(scores := history["eval"]["loss"]), scores[-1]
        assert best < 0.99 * last
        returned = best if restore_best else last
        assert_close(score(state), returned)
        assert_close(trainer.evaluate(state, normalised.VALID, averaged=averaged)["loss"], returned)
        for step, reported in {None: returned, "best": best}.items():
            restored = restore(folder, state, step=step)
            assert_close(score(restored), reported)
            for like in (None, state.params):
                weights = restore_params(folder, like, step=step)
                assert_close(normalised.score(weights, restored.model_state), reported)
        assert bits(restore_params(folder, for_eval=False)) == bits(state.params)


def test_in_the_middle_of_sams_climb_the_weights_are_those_before_it(tmp_path):
    opt = optax.contrib.sam(optax.sgd(1.0), optax.sgd(0.5))
    trainer = js.Trainer(lambda w, _: w["w"], opt)
    state = trainer.init({"w": 3.0})
    state, _ = js.fit(trainer, state, ONE, checkpoint_dir=tmp_path, progress=False)
    assert jax.device_get((state.params, restore_params(tmp_path))) == ({"w": 3.5}, {"w": 3.0})


def test_an_average_that_was_not_evaluated_is_not_the_model(tmp_path):
    state, _ = fit(WHOLE, js.Trainer(loss_fn, AVERAGING), eval_data=WHOLE, checkpoint_dir=tmp_path)
    assert bits(restore_params(tmp_path, for_eval=True)) == bits(state.params)


def test_a_shared_variable_is_scored_in_all_its_places(tmp_path):
    shared = nnx.Param(jnp.zeros(2))
    trainer = js.Trainer(lambda model, _: model.a[...].sum(), js.schedule_free_adamw(0.5))
    state = trainer.init(nnx.Dict(a=shared, b=shared))
    state, _ = js.fit(trainer, state, [np.ones(1)] * 3, checkpoint_dir=tmp_path, progress=False)
    assert_close(restore_params(tmp_path), dict.fromkeys("ab", js.eval_params(state).a[...]))
