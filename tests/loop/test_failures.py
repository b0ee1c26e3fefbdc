"""An error in a callback or a batch loses no step."""

import jax
import numpy as np
import pytest

import jaxopt_suite as js
from tests.fit_support import WHOLE, On, bits, fit

DATA = WHOLE * 2


class Counting(js.callbacks.Callback):
    """Changes the state and its memory at each event, and so shows one that is lost or repeated."""

    def init(self, state):
        return {"events": 0}

    def count(self, run, *_):
        run.memory["events"] += 1
        run.state = js.set_hyperparams(run.state, learning_rate=0.1 / run.memory["events"])

    on_epoch_start = on_log = on_eval = on_epoch_end = count


def outcome(data=DATA, *more, **arguments):
    options = {"epochs": 2, "eval_data": WHOLE, "log_every": 2, "callbacks": [Counting(), *more]}
    state, history = fit(data, **options, **arguments)
    return bits(state), history


@pytest.fixture(params=[1, 4])
def saving(request, tmp_path):
    return {"checkpoint_dir": tmp_path, "checkpoint_every": 99, "steps_per_call": request.param}


@pytest.mark.parametrize("event", ["epoch_start", "log", "eval", "epoch_end"])
def test_a_callback_that_raises(event, saving):
    def fail(run, *_):
        if run.step == 10:
            raise KeyError("broken")

    with pytest.raises(KeyError, match="broken"):
        outcome(DATA, On(**{event: fail}), **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [10]
    assert outcome(**saving) == outcome()


@pytest.mark.parametrize(
    "bad",
    [
        jax.tree.map(lambda x: x[:0], WHOLE[0]),
        WHOLE[0] | {"x": np.ones((4, 3), np.float32)},
        WHOLE[0] | {"x": "text"},
        {"x": WHOLE[0]["x"]},
    ],
    ids=["empty", "misshapen", "text", "incomplete"],
)
def test_a_batch_that_cannot_be_used(bad, saving):
    with pytest.raises((ValueError, TypeError, KeyError)):
        outcome([*DATA[:7], bad, *DATA[8:]], **saving)
    assert js.checkpoint.steps(saving["checkpoint_dir"]) == [7]
    assert outcome(**saving) == outcome()


def test_if_the_save_fails_too_the_first_error_is_the_one_raised(tmp_path):
    def ruin(run, _):
        for lease in tmp_path.glob(".lease-*"):
            lease.unlink()
        raise KeyError("broken")

    with pytest.raises(KeyError, match=r"(?s)broken.*could not save step 2 first.*lost its lease"):
        outcome(DATA, On(log=ruin), checkpoint_dir=tmp_path)
