"""States that users of the first release kept with pickle or Flax's `to_bytes`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from tests import reference
from tests.released_states import RUNS, numbers, start, train
from tests.support import assert_close, types

FOLDER = reference.BUNDLED / "states-v1"
LOADERS = {"pickle": lambda _, data: pickle.loads(data), "msgpack": serialization.from_bytes}


def recorded(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return dict(arrays)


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
