"""Which extra arguments a wrapped optax transformation gets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.support import assert_close


def transformation(update):
    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_a_users_error_passes_through_whatever_it_says(kind):
    def update(grads, state, params, value=None, **_):
        if value is not None:
            raise kind("unexpected value in my own code")
        return grads, state

    trainer = js.Trainer(lambda w, x: w**2, transformation(update))
    with pytest.raises(kind, match="unexpected value in my own code"):
        trainer.step(trainer.init(1.0), np.ones(1))


def test_a_signature_leaves_out_only_the_conventional_arguments():
    opt = js.skip_nonfinite(transformation(lambda g, s, p, *, value: (value * g, s)))
    assert opt.update(2.0, opt.init(0.0), value=3.0, weight=8, flush=True)[0] == 6
    with pytest.raises(TypeError, match="gain"):
        opt.update(2.0, opt.init(0.0), value=3.0, gain=1.0)


@pytest.mark.halved
@pytest.mark.parametrize(
    "search", [optax.scale_by_zoom_linesearch(5), optax.scale_by_backtracking_linesearch(5)]
)
def test_a_line_search_gets_ours_only_if_its_function_takes_them(search):
    theirs, w = optax.chain(optax.sgd(1.0), search), jnp.ones(())
    ours = js.skip_nonfinite(theirs)

    def value_fn(w, weight):
        return weight * w**2

    extra = dict(value=3.0, grad=6 * w, value_fn=value_fn, weight=3.0)
    expected = theirs.update(6 * w, theirs.init(w), w, **extra)[0]
    assert_close(ours.update(6 * w, ours.init(w), w, **extra, flush=True)[0], expected)


def one_step(opt):
    trainer = js.Trainer(lambda w, x: w**2, opt)
    return trainer.step(trainer.init(2.0), np.ones(1))[0].params


def test_a_jitted_update_can_take_what_a_trainer_offers():
    opt = optax.polyak_sgd(100.0)
    assert_close(one_step(opt._replace(update=jax.jit(opt.update))), 2 - 4 / 16 * 4)


def test_our_wrapper_shields_sam_from_what_the_rest_of_a_chain_needs():
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))
    sam = js.skip_nonfinite(optax.contrib.sam(optax.sgd(0.25), ascent, opaque_mode=True))
    assert_close(one_step(optax.chain(sam, optax.contrib.reduce_on_plateau())), 2 - 0.25 * 5)


class Gain(js.extend.Wrapper, name="gain_by_keyword"):
    def step(self, call, state):
        return self.inner.step(call.scaled(call.extra.get("gain", 1.0)), state)


def by_keywords(grads, state, params, *, gain=1.0, mode="plain", then=None, **others):
    grads = then(grads) if callable(then) else grads
    return gain * grads * (mode == "plain") * ("halt" not in others), state


READER = js.skip_nonfinite(optax.chain(optax.sgd(1.0), transformation(by_keywords)))
WINDOW = js.accumulate(js.sgd(1.0), 2)


@pytest.mark.parametrize(
    ("opt", "keyword", "advice"),
    [
        (WINDOW, "weights", "Did you mean weight="),
        (WINDOW, "flsuh", "Did you mean flush="),
        (WINDOW, "epoch", "Its own are weight="),
        (WINDOW, "lr", r"js.set_hyperparams\(state, learning_rate="),
        (Gain.wrap(js.sgd(1.0)), "learning_rate", "js.set_hyperparams"),
        (js.clip(optax.adamw(1.0), norm=1), "learning_rate", "optax.inject_hyperparams"),
        (READER, "weights", "Did you mean weight="),
    ],
)
def test_an_argument_that_nothing_reads_is_refused(opt, keyword, advice):
    trainer, extra = js.Trainer(lambda w, x: w**2, opt), {keyword: 8}
    with pytest.raises(ValueError, match=f"reads the argument {keyword}=.*{advice}"):
        opt.apply(1.0, opt.init(0.0), 0.0, **extra)
    with pytest.raises(ValueError, match=f"reads the argument {keyword}=.*{advice}"):
        trainer.step(trainer.init(0.0), np.ones(1), **extra)


@pytest.mark.parametrize(
    ("opt", "extra", "expected"),
    [
        (Gain.wrap(js.sgd(1.0)), {"gain": 3.0}, -3),
        (READER, {"gain": 3.0, "mode": "plain"}, -3),
        (READER, {"halt": None}, 0),
        (READER, {"then": jnp.abs}, 1),
        (js.sgd(1.0), {"value": 1.0, "grad": 1.0, "value_fn": abs}, -1),
    ],
)
def test_an_argument_that_is_read_or_conventional_passes(opt, extra, expected):
    assert opt.apply(1.0, opt.init(0.0), 0.0, **extra)[0] == expected


def test_a_member_of_a_chain_refuses_only_what_is_nearly_ours():
    chain = optax.chain(js.sgd(1.0), transformation(by_keywords))
    state = chain.init(0.0)
    assert chain.update(1.0, state, 0.0, gain=3.0, height=object(), weight_decay=1)[0] == -3
    with pytest.raises(ValueError, match="Did you mean weight="):
        chain.update(1.0, state, 0.0, weights=8)


@pytest.mark.parametrize("weight", [np.int64(-1), np.float32("nan"), np.array(np.inf)])
def test_an_impossible_numpy_weight_is_refused(weight):
    with pytest.raises(ValueError, match="weight must be in"):
        WINDOW.apply(1.0, WINDOW.init(0.0), 0.0, weight=weight)
