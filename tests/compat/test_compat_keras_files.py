"""The dicts in files that real Keras releases saved, and the spellings that they load."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.compat import keras2, keras3
from tests import reference
from tests.sampling import rotating
from tests.support import assert_close

FILES = reference.load_bundled("keras-files")
START = [1.0, -2.0]
GRADIENTS = [[1.0, 1e-4], [-0.5, 2e-4], [0.25, -1e-4], [2.0, 1e-4]]

both = pytest.mark.parametrize("module", [keras2, keras3], ids=["keras2", "keras3"])


@functools.cache
def final(opt, scale):
    with jax.disable_jit():
        w = jnp.array(START)
        state = opt.init(w)
        for gradient in GRADIENTS:
            w, state = opt.apply(scale * np.float32(gradient), state, w)
    return w


def readers(key):
    """Either module reads a file, unless it is of a legacy class and does not say so."""
    version, kind, name = key.split("/")
    if kind == "written" or (name.startswith("legacy") and kind != "keras"):
        return [keras2 if version.startswith("2") else keras3]
    return [keras3] if isinstance(FILES[key]["saved"], str) else [keras2, keras3]


@pytest.mark.halved
@pytest.mark.parametrize("key", rotating(FILES, 27))
def test_goes_on_as_keras_does(key):
    case = FILES[key]
    for module in readers(key):
        saved = copy.deepcopy(case["saved"])
        assert_close(final(module.deserialize(saved), case["scale"]), np.float32(case["final"]))
        assert saved == case["saved"]


@both
def test_the_first_step_of_a_keras_2_11_adam(module):
    opt = module.deserialize({"class_name": "Custom>Adam", "config": {"learning_rate": 0.25}})
    w = jnp.zeros(())
    assert_close(opt.update(w + 1, opt.init(w), w)[0], np.float32(-0.25))


@both
@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"class_name": "Addons>AdamW"}, "'Addons>AdamW' is a custom optimizer"),
        ({"class_name": "Custom>Mine"}, "got 'Custom>Mine'"),
        ({"class_name": "Custom>Adafactor"}, "got 'Custom>Adafactor'"),
        ({"module": "__main__", "registered_name": "Custom>Adam"}, "'Custom>Adam' is a custom"),
        ({"module": "keras_cv.mine", "registered_name": "Adam"}, "'Adam' is a custom"),
        ({"registered_name": "My>Adam"}, "'My>Adam' is a custom"),
        ({"config": {"use_ema": True}}, "use_ema is not supported"),
        ({"config": {"warmup": 3}}, "unexpected keyword argument 'warmup'"),
        ({"config": {"learning_rate": {"class_name": "Warm", "config": {}}}}, "got 'Warm'"),
        ({"class_name": None}, "A model's file has it as 'optimizer_config'"),
    ],
)
def test_what_we_cannot_follow_is_refused(module, saved, message):
    with pytest.raises((TypeError, ValueError), match=message):
        module.deserialize({"class_name": "Adam", "config": {}} | saved)


def test_an_old_loss_scale_must_double():
    scale = {"class_name": "DynamicLossScale", "config": {"multiplier": 3.0}}
    with pytest.raises(ValueError, match="only a multiplier of 2"):
        keras2.LossScaleOptimizer.from_config({"optimizer": js.sgd(1.0), "loss_scale": scale})


def test_only_a_schedule_of_whole_lengths_can_be_stored():
    config = {"initial_learning_rate": 0.1, "decay_steps": 2.5}
    with pytest.raises((TypeError, ValueError), match="cannot"):
        js.to_config(keras3.SGD({"class_name": "CosineDecay", "config": config}))
