"""`restore_params` gives the weights that `fit` scored."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxopt_suite as js
from jaxopt_suite.checkpoint import restore_params
from tests.fit_support import WHOLE, bits, fit, loss_fn
from tests.support import assert_close

AVERAGING = js.average_weights(js.freeze(js.adam(0.1), "b"), 0.9)


@pytest.mark.parametrize(
    ("opt", "averaged"),
    [(AVERAGING, True), (js.schedule_free_adamw(0.3), False)],
    ids=["averaged", "schedule-free"],
)
def test_the_best_step_has_the_loss_that_was_recorded(opt, averaged, tmp_path):
    trainer, options = js.Trainer(loss_fn, opt), {"eval_averaged": averaged, "keep_best": "loss"}
    state, history = fit(WHOLE, trainer, eval_data=WHOLE, checkpoint_dir=tmp_path, **options)
    for arguments in ({}, {"for_eval": True}, {"like": state.params}):
        params = restore_params(tmp_path, step="best", **arguments)
        loss = np.mean([loss_fn(params, batch, None).value for batch in WHOLE])
        assert_close(loss, history["eval"]["loss"][0])
    assert bits(restore_params(tmp_path, for_eval=False)) == bits(state.params) != bits(params)


def test_an_average_that_was_not_evaluated_is_not_the_model(tmp_path):
    state, _ = fit(WHOLE, js.Trainer(loss_fn, AVERAGING), eval_data=WHOLE, checkpoint_dir=tmp_path)
    assert bits(restore_params(tmp_path, for_eval=True)) == bits(state.params)


def test_a_shared_variable_is_scored_in_all_its_places(tmp_path):
    shared = nnx.Param(jnp.zeros(2))
    trainer = js.Trainer(lambda model, _: model.a[...].sum(), js.schedule_free_adamw(0.5))
    state = trainer.init(nnx.Dict(a=shared, b=shared))
    state, _ = js.fit(trainer, state, [np.ones(1)] * 3, checkpoint_dir=tmp_path, progress=False)
    assert_close(restore_params(tmp_path), dict.fromkeys("ab", js.eval_params(state).a[...]))


def test_after_early_stopping_the_last_checkpoint_has_the_best_average(tmp_path):
    stop = js.callbacks.EarlyStopping(patience=1, min_delta=1e9, restore_best=True)
    options = {"eval_data": WHOLE, "eval_averaged": True, "checkpoint_dir": tmp_path}
    state, _ = fit(WHOLE, js.Trainer(loss_fn, AVERAGING), epochs=9, callbacks=[stop], **options)
    assert bits(restore_params(tmp_path)) == bits(state.params)
