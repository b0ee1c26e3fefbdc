"""States, checkpoints, runs and configs that each release stored."""

import functools
import json
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxopt_suite as js
from tests import reference, released_states
from tests.released_states import fit, four_steps, numbers, signum, train
from tests.sampling import rotating
from tests.support import assert_close, assert_equal, types

FIRST, SECOND = RELEASES = [reference.BUNDLED / "releases" / x for x in ("e4293f2", "a52cdea")]
STATES = [
    FIRST / "every_wrapper",
    FIRST / "small_state",
    *(SECOND / name for name in ("every_wrapper", "later_rules", "later_wrappers", "grown")),
    reference.BUNDLED / "states-v1" / "later_wrappers",
]
start = functools.cache(released_states.start)


def recorded(stem, when):
    with np.load(f"{stem}-{when}.npz") as arrays:
        return dict(arrays)


@functools.cache
def configs(release):
    lines = map(json.loads, (release / "configs.jsonl").read_text("utf-8").splitlines())
    return {line["name"]: line for line in lines}


def loaded(line):
    return js.from_config(line["config"], custom={"signum": signum})


@pytest.mark.parametrize("stem", STATES, ids=lambda stem: f"{stem.parent.name}-{stem.name}")
def test_a_stored_state_loads_and_trains_on(stem):
    trainer, fresh = start(stem.name)
    states = [
        pickle.loads(stem.with_suffix(".pickle").read_bytes()),
        serialization.from_bytes(fresh, stem.with_suffix(".msgpack").read_bytes()),
    ]
    if stem != FIRST / "small_state":  # `checkpoint-v1` is a checkpoint of such a state.
        states.append(js.checkpoint.restore(stem, fresh, opt=trainer.optimizer))
        assert_equal(states[-1].opt_state, states[0].opt_state)
    for state in (jax.tree.map(jnp.asarray, state) for state in states):
        assert types(state) == types(fresh)
        assert_equal(numbers(state), recorded(stem, "stored"))
        later, expected = numbers(train(trainer, state)), recorded(stem, "later")
        assert later.keys() == expected.keys()
        for key, values in later.items():
            # Another processor's last bit may round an 8-bit or 16-bit value the other way.
            assert np.isclose(values, expected[key], rtol=1e-4, atol=1e-6).mean() > 0.99, key


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_run_resumes_to_the_numbers_that_the_release_reached(release, tmp_path):
    folder = shutil.copytree(release / "fit", tmp_path / "fit")
    expected = json.loads((release / "fit-later.json").read_text("utf-8"))
    stored = js.checkpoint.metadata(folder)["history"]
    assert_close(found := fit(folder, 20), expected)
    assert found["history"]["train"]["loss"][:3] == stored["train"]["loss"]
    assert js.checkpoint.steps(folder) == [20]


def test_every_stored_config_loads_and_means_what_it_meant():
    today = released_states.optimizers()
    for release in RELEASES:
        for name, line in configs(release).items():
            opt = loaded(line)
            assert name == "torch" or opt == today[name], name  # Its `fused` has changed meaning.


@pytest.mark.parametrize("name", sorted({"a user's rule", "torch", *rotating(configs(SECOND), 6)}))
def test_a_stored_config_trains_to_the_numbers_that_the_release_reached(name):
    train_once = functools.cache(four_steps)
    for line in (configs(release)[name] for release in RELEASES if name in configs(release)):
        assert_close(train_once(loaded(line)), line["weights"])
