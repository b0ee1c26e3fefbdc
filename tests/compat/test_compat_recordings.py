"""`js.compat` against what the real frameworks did."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite import compat
from tests import reference, takeover
from tests.sampling import rotating
from tests.support import assert_close

TRAJECTORIES = reference.load("trajectories")
LOSS_SCALES = reference.load("loss-scale")
TAKEOVERS = reference.load_bundled("takeover")
# Each optimizer costs a compilation, so few run compiled, in their recorded precision.
COMPILED = list(TRAJECTORIES)[:: 1 if reference.CHOSEN else 23]
MOST_INDICES = 6  # Padding every sparse gradient to this length compiles each optimizer once.


def sample(keys, n, salt=""):
    """With JAXOPT_SUITE_RECORDINGS set, every recording runs."""
    return list(keys) if reference.CHOSEN else rotating(keys, n, salt)


def one_run_of_each_class():
    by_class = collections.defaultdict(list)
    for key in TRAJECTORIES:
        by_class[key.rsplit("/", 2)[0]].append(key)
    return [key for name, keys in by_class.items() for key in sample(keys, 1, salt=name)]


def optimizer(case):
    config = dict(case["config"])
    if not case["framework"].startswith("keras"):  # These ran with a Keras schedule's values.
        config |= {k: compat.keras3.schedule(x) for k, x in config.items() if isinstance(x, dict)}
    return getattr(getattr(compat, case["framework"]), case["optimizer"])(**config)


def gradient(recorded, like):
    if not isinstance(recorded, dict):
        return np.array(recorded, like.dtype)
    padding = MOST_INDICES - len(recorded["indices"])
    values = np.array(recorded["values"] + [[math.nan] * like.shape[1]] * padding, like.dtype)
    return js.SparseRows(np.array(recorded["indices"] + [-1] * padding), values, like.shape)


def follow(case, dtype):
    opt = optimizer(case)
    params = {name: jnp.array(np.array(x, dtype)) for name, x in case["params"].items()}
    state = opt.init(params)
    for step, (grads, expected) in enumerate(zip(case["grads"], case["expected"], strict=True)):
        grads = {name: gradient(g, params[name]) for name, g in grads.items()}
        params, state = opt.apply(grads, state, params)
        assert params["w"].dtype == dtype
        assert_close({step: params}, {step: {name: np.array(x) for name, x in expected.items()}})


def test_the_recordings_are_complete():
    dense = [key for key in TRAJECTORIES if key.endswith("/dense")]
    assert (len(TRAJECTORIES), len(dense), len(LOSS_SCALES)) == (242, 141, 30)


@pytest.mark.halved
@pytest.mark.parametrize("key", rotating(one_run_of_each_class(), 18))
def test_trajectory_in_float32(key):
    with jax.disable_jit():
        follow(TRAJECTORIES[key], np.float32)


@pytest.mark.parametrize("key", sample(COMPILED, 3))
def test_compiled_trajectory(key):
    dtype = np.dtype(TRAJECTORIES[key]["dtype"])
    with jax.enable_x64(dtype == np.float64):
        follow(TRAJECTORIES[key], dtype)


def scaled_sgd(framework, config):
    inner = js.sgd(1.0)
    if framework == "tf1":
        scale = compat.tf1.DynamicLossScale(**config)
        return compat.tf1.MixedPrecisionLossScaleOptimizer(inner, scale)
    if framework == "torch":
        return compat.torch.GradScaler(inner, **config)
    return getattr(compat, framework).LossScaleOptimizer(inner, **config)


@pytest.mark.halved
@pytest.mark.parametrize("key", sample(LOSS_SCALES, 10))
def test_loss_scale(key):
    case = LOSS_SCALES[key]
    opt, w = scaled_sgd(case["framework"], case["config"]), jnp.zeros(1)
    state, scales, counts = opt.init(w), [], [0]
    for finite in case["finite"]:
        w, state = opt.apply(np.float32([1 if finite else math.inf]), state, w)
        scales.append(float(js.current_loss_scale(state)))
        counts.append(int(js.step_count(state)))

    expected, advanced = case["scales"], case["step_advanced"]
    if case["id"] == "keras3/LossScaleOptimizer/ceiling":  # Its scale becomes inf for good.
        assert expected[-1] == "inf"
        expected = LOSS_SCALES["torch/GradScaler/ceiling"]["scales"]
    if case["framework"] == "keras2":  # It counts skipped steps.
        advanced = case["finite"]
    np.testing.assert_allclose(scales, expected, rtol=1e-6)
    assert (np.diff(counts) > 0).tolist() == advanced


@pytest.mark.parametrize("case", TAKEOVERS.values(), ids=TAKEOVERS)
def test_signature(case):
    takeover.check_signature(case)


@pytest.mark.halved
@pytest.mark.parametrize("key", sample(TAKEOVERS, 6))
def test_takeover(key):
    takeover.check_takeover(TAKEOVERS[key])


def test_every_class_is_recorded():
    classes = {
        f"{framework}/{name}"
        for framework in compat.__all__
        for name in getattr(compat, framework).__all__
        if name[0].isupper() and "Scale" not in name
    }
    assert classes == set(TAKEOVERS) == {key.rsplit("/", 2)[0] for key in TRAJECTORIES}
