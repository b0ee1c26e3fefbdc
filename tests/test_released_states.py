"""States that users of a release kept with pickle, Flax's `to_bytes` or `js.checkpoint`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxopt_suite as js
from tests import reference
from tests.released_states import FIRST, RUNS, numbers, start, train
from tests.support import assert_close, assert_equal, types

FOLDER = reference.BUNDLED / "states-v1"
LOADERS = {"pickle": lambda _, data: pickle.loads(data), "msgpack": serialization.from_bytes}


def recorded(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("name", sorted(RUNS.keys() - FIRST.keys()))
def test_a_checkpoint_of_each_later_kind_of_state_opens(name):
    trainer, fresh = start(name)
    state = js.checkpoint.restore(FOLDER / name, fresh, opt=trainer.optimizer)
    assert_equal(numbers(state), recorded(f"{name}-stored"))
    pickled = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    assert_equal(state.opt_state, pickled.opt_state)


@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_state_loads_and_trains_on(name, suffix):
    trainer, fresh = start(name)
    state = LOADERS[suffix](fresh, (FOLDER / f"{name}.{suffix}").read_bytes())
    state = jax.tree.map(jnp.asarray, state)
    assert types(state) == types(fresh)
    assert_close(numbers(state), recorded(f"{name}-stored"), rtol=0, atol=0)

    later, expected = numbers(train(trainer, state)), recorded(f"{name}-later")
    assert later.keys() == expected.keys()
    for key, values in later.items():
        # Another processor's last bit may round an 8-bit or 16-bit value the other way.
        assert np.isclose(values, expected[key], rtol=1e-4, atol=1e-6).mean() > 0.99, key
