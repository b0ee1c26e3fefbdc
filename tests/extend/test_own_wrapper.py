"""A wrapper with state, written outside the package, gets all that the package's own get."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.extend import Wrapper, WrapperState
from tests.support import assert_close, assert_equal, train


@WrapperState("fade")
class FadeState(NamedTuple):
    calls: jax.Array
    inner: Any


class Fade(Wrapper, name="fade"):
    """Multiplies the gradient of call n, from 0, by `factor` to the power of n."""

    factor: float

    def init(self, tree, params):
        return FadeState(jnp.zeros((), jnp.int32), self.inner.init(tree, params))

    def step(self, call, state):
        outputs, inner = self.inner.step(call.scaled(self.factor**state.calls), state.inner)
        return outputs, FadeState(state.calls + call.live, inner)


fade = Fade.wrap
OPT = fade(js.sgd(1.0, momentum=0.0), 0.5)
ZEROS, ONES = np.zeros((8, 4), np.float32), np.ones((8, 4), np.float32)


def test_configs():
    opt = js.clip(js.partition({"all": (True, OPT)}), norm=1.0)
    config = json.loads(json.dumps(js.to_config(opt)))
    assert js.from_config(config, custom={"fade": fade}) == opt
    with pytest.raises(ValueError, match="pass custom="):
        js.from_config(config)


def test_its_counter_is_restored_into_another_stack_of_wrappers(tmp_path):
    w, state = train(OPT, ZEROS, [ONES, ONES])
    js.checkpoint.save(tmp_path, state, opt=OPT)
    guarded = js.skip_nonfinite(OPT)
    state = js.checkpoint.restore(tmp_path, guarded.init(ZEROS), opt=guarded)
    assert_equal(train(guarded, w, [ONES], state)[0], -(1 + 0.5 + 0.25) * ONES)


def test_a_restore_reports_a_changed_argument(tmp_path):
    js.checkpoint.save(tmp_path, OPT.init(ZEROS), opt=OPT)
    changed = fade(js.sgd(1.0, momentum=0.0), 0.25)
    with pytest.warns(
        js.checkpoint.CheckpointWarning, match=r"fade.factor was 0.5 and is now 0.25"
    ):
        js.checkpoint.restore(tmp_path, changed.init(ZEROS), opt=changed)


@pytest.mark.cpu
def test_sharding():
    mesh = js.parallel.data_mesh()
    trainer = js.Trainer(lambda w, x: w.sum() * x.mean(), OPT, mesh=mesh, shard="parameters")
    state = trainer.init(ZEROS)
    for x in (1.0, np.nan, 1.0):
        state, _ = trainer.step(state, np.full(4, x, np.float32))
    assert_close(state.params, -1.5 * ONES)
    assert js.slots(state)["momentum"].addressable_shards[0].data.shape == (2, 4)


@pytest.mark.parametrize("name", ["count", "loss_scale"])
def test_its_state_cannot_take_a_name_that_checkpoints_use(name):
    with pytest.raises(ValueError, match=f"use the name '{name}' already"):
        WrapperState(name)(FadeState)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: WrapperState("other", from_weights="slow")(FadeState), "must be one of 'calls'"),
        (lambda: WrapperState("other")(NamedTuple("State", [])), "a field called inner"),
        (lambda: type("Nameless", (Wrapper,), {}).wrap(OPT), r"Nameless\(Wrapper, name="),
        (lambda: Fade.wrap(js.sgd, 0.5), "fade: expected an optimizer"),
    ],
)
def test_a_wrong_declaration_is_explained(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare()
