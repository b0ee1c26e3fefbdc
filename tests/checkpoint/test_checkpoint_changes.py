"""Restoring after the optimizer has changed. Any warning that is not expected is an error."""

import functools
import re
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from jaxopt_suite.core import states
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import optimizer_of
from jaxopt_suite.core.rule import RuleState
from jaxopt_suite.core.states import WrapperState
from jaxopt_suite.extend import Wrapper
from tests.fit_support import bits
from tests.support import assert_close, train, types

checkpoint = js.checkpoint
PARAMS = {"a": np.ones((64, 64), np.float32), "b": np.ones(3, np.float32)}
GRADS = jax.tree.map(lambda x: np.random.RandomState(0).randn(*x.shape).astype("f"), PARAMS)
ADAM = js.adam(0.1)
UNIT_ADAM = js.adam(1.0, b1=0.5, b2=0.0)
ZEROS, ONES = (dict.fromkeys("abc", np.float32(x)) for x in (0, 1))


def split(a, b):
    return js.partition({"first": ("a", a), "rest": (True, b)})


WRAPPED = {
    "clip": js.clip(ADAM, global_norm=1e9),
    "larc": js.larc(ADAM, eta=1.0),
    "accumulate": js.accumulate(ADAM, 2),
    "skip_nonfinite": js.skip_nonfinite(ADAM),
    "partition": split(ADAM, js.accumulate(ADAM, 1)),
    "all_reduce": js.all_reduce(ADAM, "data"),
    "optax.chain": optax.chain(optax.clip(1e9), ADAM),
    "optax.partition": optax.partition({"x": ADAM, "y": ADAM}, {"a": "x", "b": "y"}),
    "loss_scale": js.loss_scale(js.accumulate(js.accumulate(ADAM, 2), 2)),
    "average_weights": js.average_weights(ADAM, 0.5),
}


@functools.cache
def trained(opt, steps=3):
    params, state = train(opt, PARAMS, [GRADS] * steps)
    return {"params": params, "opt": state}


def begun(opt, params=PARAMS):
    return {"params": params, "opt": opt.init(params)}


def warns(pattern):
    return pytest.warns(checkpoint.CheckpointWarning, match=f"(?s){pattern}")


def without_missed(state):
    """A leaf that starts late adds its count of missed updates to the state."""
    return states.rewrite(
        state, (RuleState,), lambda x, _: x._replace(slots={k: x.slots[k] for k in x.slot_names})
    )


@pytest.fixture
def carry(tmp_path):
    def carry(state, opt, *, old=None, params=PARAMS):
        """The optimizer state of `opt`, restored from `state`. With `old`, both are told."""
        checkpoint.save(tmp_path, state, opt=old, step=0)
        like = begun(opt, params)
        restored = checkpoint.restore(tmp_path, like, opt=old and opt)
        assert types(without_missed(restored)) == types(like)
        return restored["opt"]

    return carry


@pytest.fixture(scope="module")
def adam_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adam")
    checkpoint.save(folder, js.set_hyperparams(trained(ADAM), b1=0.5), opt=ADAM)
    return folder


@pytest.mark.halved
@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapper_comes_and_goes(name, adam_folder, tmp_path):
    opt, before = WRAPPED[name], js.set_hyperparams(trained(ADAM), b1=0.5)
    wrapped = checkpoint.restore(adam_folder, begun(opt), opt=opt)
    if name != "optax.partition":  # Whose masked trees are checked on the way back.
        assert bits(js.slots(wrapped)) == bits(js.slots(before))
    assert js.step_count(wrapped) == 3
    if name == "average_weights":
        assert bits(js.averaged_params(wrapped)) == bits(before["params"])
    checkpoint.save(tmp_path, wrapped, opt=opt)
    if name in ("loss_scale", "average_weights"):
        with warns(f"dropped, having no place in this optimizer: 'opt/{name}/"):
            again = checkpoint.restore(tmp_path, begun(ADAM), opt=ADAM)
    else:
        again = checkpoint.restore(tmp_path, begun(ADAM), opt=ADAM)
    assert bits(again) == bits(before)


def test_a_bare_state_takes_up_a_partition_and_trains_on(tmp_path):
    params, state = trained(ADAM).values()
    assert checkpoint.save(tmp_path, state) == 3
    opt = js.skip_nonfinite(js.clip(split(ADAM, ADAM), global_norm=1e9))
    restored = checkpoint.restore(tmp_path, opt.init(PARAMS))
    after = jax.jit(opt.apply, donate_argnums=1)(GRADS, restored, params)[0]
    assert_close(after, trained(ADAM, 4)["params"])
    with warns("no average or weight was saved"):
        checkpoint.restore(tmp_path, WRAPPED["average_weights"].init(PARAMS))


def test_the_guard_that_trainer_adds_hands_on_its_count(tmp_path):
    def loss(w, x):
        return jnp.sum(w * x)

    plain, half = js.Trainer(loss, ADAM), js.Trainer(loss, ADAM, compute_dtype=jnp.float16)
    state = plain.init(0.0)
    for x in (1, np.nan):
        state, _ = plain.step(state, np.float32([x]))
    checkpoint.save(tmp_path, state)
    restored = checkpoint.restore(tmp_path, half.init(0.0))
    assert (js.skipped_count(restored), js.current_loss_scale(restored)) == (1, 2**15)
    assert bits(js.slots(restored)) == bits(js.slots(state))


def test_freezing_drops_moments_and_thawing_starts_them_anew(carry):
    frozen = js.freeze(js.adagrad(0.1), "b")
    full = js.slots(trained(js.adagrad(0.1)))
    (slot,) = full
    with warns(f"dropped, having no place in this optimizer: 'opt/slots/{slot}/b'"):
        state = carry(trained(js.adagrad(0.1)), frozen)
    assert bits(js.slots(state)[slot]) == bits({"a": full[slot]["a"], "b": None})
    with warns(f"not trained before, so starting anew: 'opt/slots/{slot}/b'"):
        state = carry(trained(frozen), js.adagrad(0.1))
    assert_close(js.slots(state)[slot], {"a": full[slot]["a"], "b": np.full(3, 0.1)})

    with warns("not trained before"):
        state = js.set_hyperparams(trained(frozen), learning_rate=0.5)
        state = carry(state, split(js.adagrad(0.1), js.adagrad(0.25)))
    for group, count, rate in (("first", 3, 0.5), ("rest", 0, 0.25)):
        assert js.step_count(state, group=group) == count
        assert js.hyperparams(state, group=group)["learning_rate"] == rate


def test_renamed_groups_keep_their_own_counts_and_rates(carry):
    state = js.set_step_count(trained(split(ADAM, ADAM)), 1, group="rest")
    state = js.set_hyperparams(state, group="rest", learning_rate=0.5)
    renamed = carry(state, js.partition({"x": ("b", ADAM), "y": (True, ADAM)}))
    assert [js.step_count(renamed, group=g) for g in "xy"] == [1, 3]
    assert js.hyperparams(renamed, group="x")["learning_rate"] == 0.5
    with warns(r"learning_rate in the group 'rest' was 0\.5 and is now 0\.1.*groups/rest/count"):
        assert js.step_count(carry(state, ADAM)) == 3


def test_an_open_window_moves_into_groups_or_is_reported_lost(carry):
    opt = js.accumulate(ADAM, 2)
    inside = split(opt, opt)
    params, _ = train(inside, trained(opt)["params"], [GRADS], carry(trained(opt), inside))
    assert_close(params, trained(opt, 4)["params"])
    with warns("dropped from a half-full accumulation window: 'opt/accumulate/calls'"):
        assert js.step_count(carry(trained(opt), ADAM)) == 1


def test_optax_state_keeps_its_moments_under_wrappers(carry):
    adam = optax.adam(0.1)
    bare = {"params": PARAMS, "opt": adam.update(GRADS, adam.init(PARAMS))[1]}
    for opt in (
        js.skip_nonfinite(js.clip(optax.chain(optax.clip(1.0), adam), norm=1.0)),
        split(adam, adam),
    ):
        state = carry(bare, opt)
        assert js.step_count(state) == 1
        again = carry({"params": PARAMS, "opt": state}, adam)
        assert bits(again) == bits(bare["opt"])


def test_another_rule_is_an_error_or_a_warning(carry):
    with pytest.raises(checkpoint.CheckpointError, match="no leaf 'opt/slots/max_second_moment/a'"):
        carry(trained(ADAM), js.amsgrad(0.1))
    with warns("the rule was adam and is now sgd.*dropped.*second_moment"):
        carry(trained(ADAM), js.sgd(0.1, momentum=0.9), old=ADAM)


def test_changed_hyperparameters_follow_the_code_unless_they_were_set(adam_folder):
    opt = js.adam(0.1, b1=0.75, b2=0.5)
    with warns(r"b2 was 0\.999 and is now 0\.5"):
        state = checkpoint.restore(adam_folder, begun(opt))
    assert (js.hyperparams(state)["b1"], js.hyperparams(state)["b2"]) == (0.5, 0.5)
    with warns(r"b1 was 0\.9 and is now 0\.75, but the value from set_hyperparams still holds"):
        checkpoint.restore(adam_folder, begun(opt), opt=opt)
    with warns(r"b1 was 0\.5 and is now a schedule"):
        checkpoint.restore(adam_folder, begun(js.adam(0.1, b1=lambda n: 0.9)))
    with warns("weight_decay was None and is now 0.25"):
        checkpoint.restore(adam_folder, begun(js.adam(0.1, weight_decay=0.25)))


def test_schedules(carry):
    falling, rising = js.adam(lambda n: 1 / (n + 1)), js.adam(lambda n: n / 2)
    for old in (None, falling):
        assert js.hyperparams(carry(trained(falling), falling, old=old))["learning_rate"] == 0.25
    with warns(r"learning_rate was 0\.25 and is now 1\.5"):
        assert js.hyperparams(carry(trained(falling), rising, old=falling))["learning_rate"] == 1.5
    with warns(r"learning_rate was a schedule and is now 0\.5"):
        assert js.hyperparams(carry(trained(falling), js.adam(0.5)))["learning_rate"] == 0.5


def test_wrappers_arguments_follow_the_code(carry):
    old, new = (js.loss_scale(ADAM, mode="fixed", initial=n) for n in (4, 8))
    with warns(r"loss_scale\.initial was 4\.0 and is now 8\.0"):
        assert js.current_loss_scale(carry(begun(old), new, old=old)) == 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda on: js.adamw(0.1, mask={"a": True, "b": on}),
            "mask was {'b': False} and is now {'b': True}",
        ),
        (
            lambda on: js.adamw(0.1, mask=re.compile("ab"[on])),
            "mask was a and is now b",
        ),
        (
            lambda on: js.partition({"x": ("ab"[on], ADAM), "y": (True, ADAM)}),
            "partition.selector in the group 'x' was a and is now b",
        ),
        (
            lambda on: js.clip(js.clip(ADAM, norm=9), norm=1 + on),
            "clip.norm was 1.0 and is now 2.0",
        ),
        (
            lambda on: optax.inject_hyperparams(optax.sgd)(0.5 + on),
            "learning_rate was 0.5 and is now 1.5",
        ),
    ],
)
def test_other_changes_that_can_be_seen_are_reported(make, message, carry):
    old, new = make(False), make(True)
    carry(begun(old), old, old=old)
    with warns(re.escape(message)):
        carry(begun(old), new, old=old)


def injecting(rate):
    return optax.inject_hyperparams(optax.adamw)(rate, mask={"a": True, "b": False})


def test_an_injected_number_follows_the_code_unless_the_run_wrote_it(carry):
    old, new = injecting(0.1), injecting(0.5)
    state, scheduled = begun(old), begun(injecting(lambda n: 0.25))
    with warns(r"learning_rate was 0\.1 and is now 0\.5$"):
        assert carry(state, new, old=old).hyperparams["learning_rate"] == 0.5
    with warns("hyperparams_states/learning_rate"):
        assert carry(scheduled, new).hyperparams["learning_rate"] == 0.5
    state["opt"].hyperparams["learning_rate"] = jnp.float32(0.25)
    assert carry(state, old, old=old).hyperparams["learning_rate"] == 0.25
    with warns("is now 0.5, but the value that the run wrote still holds"):
        assert carry(state, new, old=old).hyperparams["learning_rate"] == 0.25
    with warns("optax's saved value still holds"):
        assert carry(state, new).hyperparams["learning_rate"] == 0.25


class Scaled(eqx.Module):
    gain: float
    dropout: eqx.nn.Dropout


def test_a_number_in_an_equinox_module_follows_the_code_unless_it_was_trained(tmp_path):
    checkpoint.save(tmp_path, {"params": Scaled(jnp.float32(3), eqx.nn.Dropout(0.1)), "epoch": 7})
    like = Scaled(1.0, eqx.nn.Dropout(0.5, inference=True))
    with warns(r"dropout/p was 0\.1 and is now 0\.5\n"):
        state = checkpoint.restore(tmp_path, {"params": like, "epoch": 0})
    assert jax.tree.leaves(state) == [7, 3, 0.5, True]
    assert jax.tree.leaves(checkpoint.restore_params(tmp_path, like)) == [3, 0.5, True]


def test_an_injected_schedule_is_no_change(carry):
    opt = optax.inject_hyperparams(optax.sgd)(lambda n: 1 / (n + 1))
    state = opt.update(GRADS, opt.update(GRADS, opt.init(PARAMS))[1])[1]
    assert carry({"params": PARAMS, "opt": state}, opt).hyperparams["learning_rate"] == 0.5


@pytest.mark.halved
@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (None, "bfloat16", 2**-8),
        (None, "int8", 2**-4),
        ("int8", None, 0),
        ("bfloat16", "int8", 2**-4),
    ],
)
def test_a_changed_state_dtype_converts(old, new, error, carry):
    before = trained(js.adam(0.1, state_dtype=old))
    with warns("converted from .* as the state_dtype is now: 'opt/slots/momentum/a'"):
        state = carry(before, js.adam(0.1, state_dtype=new))
    assert_close(js.slots(state), js.slots(before), rtol=error, atol=error * 1e-4)


def test_changed_rounding_and_weight_dtypes_are_reported(carry):
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    nearest, stochastic = (js.adam(0.1, rounding=r) for r in ("nearest", "stochastic"))
    with warns("rounding is no longer compensated: 'opt/residual/a'"):
        carry(begun(ADAM, narrow), nearest, params=narrow)
    with warns("rounding was nearest and is now stochastic"):
        carry(begun(nearest, narrow), stochastic, old=nearest, params=narrow)
    with warns("starts with no residual.*converted from float32 to bfloat16: 'params/a'"):
        carry(begun(ADAM), ADAM, params=narrow)


def test_merged_groups_take_the_count_of_the_largest_until_it_is_set(tmp_path):
    groups = js.partition({"small": ("a", UNIT_ADAM), "large": (True, UNIT_ADAM)})
    state = js.set_step_count(groups.init(ZEROS), 9, group="large")
    checkpoint.save(tmp_path / "split", js.set_step_count(state, 20, group="small"))
    with warns("count"):
        assert js.step_count(checkpoint.restore(tmp_path / "split", UNIT_ADAM.init(ZEROS))) == 9


def test_missed_updates_are_saved_by_name_and_reset_by_set_step_count(tmp_path):
    checkpoint.save(tmp_path, js.set_step_count(js.freeze(UNIT_ADAM, "b").init(ZEROS), 3))
    with warns("starting anew"):
        state = checkpoint.restore(tmp_path, UNIT_ADAM.init(ZEROS))
    checkpoint.save(tmp_path, state)
    assert "slots/__missed__/b" in checkpoint.metadata(tmp_path)["leaves"]
    steps = [
        train(UNIT_ADAM, ZEROS, [ONES], s)[0]["b"] for s in (state, js.set_step_count(state, 3))
    ]
    assert_close(steps, [-1, -0.5 / (1 - 0.5**4)])


def test_one_warning_lists_a_dropped_count_of_skips_with_the_other_changes(tmp_path):
    checkpoint.save(
        tmp_path, js.skip_nonfinite(UNIT_ADAM).init(ZEROS)._replace(skipped=jnp.int32(2))
    )
    with warns("learning_rate was 1.*dropped.*skipped") as seen:
        checkpoint.restore(tmp_path, js.adam(0.5, b1=0.5, b2=0.0).init(ZEROS))
    assert len(seen) == 1


def test_without_opt_a_fixed_loss_scale_keeps_its_saved_value(tmp_path):
    old, new = (js.loss_scale(UNIT_ADAM, mode="fixed", initial=n) for n in (4, 8))
    checkpoint.save(tmp_path, old.init(ZEROS), opt=old)
    assert js.current_loss_scale(checkpoint.restore(tmp_path, new.init(ZEROS))) == 4


@WrapperState("gain")
class GainState(NamedTuple):
    gain: jax.Array
    inner: Any


class Gain(Wrapper, name="gain"):
    factor: float

    def init(self, tree, params):
        return GainState(jnp.float32(self.factor), self.inner.init(tree, params))

    def step(self, call, state):
        outputs, inner = self.inner.step(call.scaled(state.gain), state.inner)
        return outputs, state._replace(inner=inner)

    def fixed_state(self):
        return {"gain": self.factor}


def test_a_wrapper_fixes_only_the_state_of_its_own_group(carry):
    opt = split(*(optimizer_of(Gain(stage_of("gain", ADAM), gain)) for gain in (2.0, 3.0)))
    groups = carry(begun(opt), opt, old=opt).groups
    assert (groups["first"].gain, groups["rest"].gain) == (2.0, 3.0)


def test_soaps_rotated_momentum_is_not_taken_for_muons(tmp_path):
    params = {"w": np.ones((3, 4), np.float32), "b": np.ones(3, np.float32)}
    soap, muon = js.soap(0.1), js.muon(0.1)
    saved = jax.tree.map(jnp.ones_like, soap.init(params))
    checkpoint.save(tmp_path, saved)
    with pytest.warns(checkpoint.CheckpointWarning, match="another basis.*momentum/w"):
        momentum = js.slots(checkpoint.restore(tmp_path, muon.init(params)))["momentum"]
    assert_close(momentum, {"w": np.zeros((3, 4)), "b": np.ones(3)})
