"""Reading and changing an optimizer's state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.sampling import rotating
from tests.support import RULES, assert_close, assert_equal, compilations, train, types

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(3)}


def wrap(opt):
    return js.loss_scale(js.accumulate(js.clip(opt, global_norm=100), 1), initial=1)


def test_hyperparams_are_those_of_the_next_update():
    opt = wrap(js.sgd(lambda step: 1.0 + step, momentum=0.0))
    _, state = train(opt, PARAMS, [PARAMS] * 2)
    assert js.hyperparams(state) == {"learning_rate": 3, "momentum": 0, "dampening": 0}
    assert_equal(opt.update(PARAMS, state)[0]["a"], np.full(2, -3))


def test_an_override_lasts_and_compiles_nothing():
    opt = wrap(js.sgd(1.0))
    params, state = train(opt, PARAMS, [PARAMS])
    state = js.set_hyperparams(state, learning_rate=0.25)
    with compilations() as compiled:
        params, state = train(opt, params, [PARAMS] * 2, state)
    assert not compiled
    assert_equal(params["a"], np.full(2, -0.5))


def test_the_optimizers_own_values_apply_to_an_old_state_unless_overridden():
    state = js.set_hyperparams(js.sgd(1.0, 0.5).init(1.0), momentum=0.0)
    for opt in (js.sgd(0.25, 0.9), js.sgd(lambda _: 0.25, 0.9)):
        w, new = train(opt, 0.0, [1.0, 1.0], state)
        assert (w, js.hyperparams(new)["learning_rate"]) == (-0.5, 0.25)
        assert types(new) == types(state)


def test_setting_under_jit_and_vmap():
    opt = js.sgd(1.0)

    def update(rate):
        return opt.update(1.0, js.set_hyperparams(opt.init(0.0), learning_rate=rate))[0]

    assert_equal(jax.jit(jax.vmap(update))(jnp.array([0.5, 2.0])), np.array([-0.5, -2]))


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(RULES, 7))
def test_a_run_can_be_taken_over(name):
    def make():
        options = {
            "sgd": dict(momentum=0.9),
            "sgld": dict(burnin=0),
            "nadam": dict(momentum_decay=1),
        }
        return RULES[name](optax.linear_schedule(0.1, 0.01, 6), **options.get(name, {}))

    old, new = make(), js.skip_nonfinite(make())
    gradients = [jax.tree.map(lambda x, i=i: x * np.cos(i), PARAMS) for i in range(6)]
    params, state = train(old, PARAMS, gradients[:3])
    taken = js.set_step_count(js.set_slots(new.init(params), **js.slots(state)), 3)
    assert types(taken) == types(new.init(params))
    assert_close(
        train(new, params, gradients[3:], taken)[0], train(old, params, gradients[3:], state)[0]
    )


def test_set_step_count_and_schedules():
    opt = js.sgd(lambda step: 1.0 + step)
    state = opt.init(0.0)
    assert np.isnan(js.hyperparams(js.set_step_count(state, 4))["learning_rate"])
    assert js.hyperparams(js.set_step_count(state, 4, opt=opt))["learning_rate"] == 5
    assert opt.update(1.0, js.set_step_count(state, 4))[0] == -5


def test_foreign_transformations_have_a_count_and_nothing_else():
    opt = js.skip_nonfinite(optax.sgd(lambda step: 1.0 + step))
    state = js.set_step_count(opt.init(0.0), 4)
    update, state = opt.update(1.0, state)
    assert (update, js.step_count(state), js.current_loss_scale(state)) == (-5, 5, 1)
    for reader in (js.hyperparams, js.slots):
        with pytest.raises(ValueError, match="optax transformation has no"):
            reader(state)


def test_groups():
    opt = wrap(js.partition({"x": ("a", js.sgd(1.0, 0.5)), "y": (True, js.adam(0.5))}))
    _, state = train(opt, PARAMS, [PARAMS])
    state = js.set_hyperparams(state, group="x", learning_rate=2)
    assert [js.hyperparams(state, group=g)["learning_rate"] for g in "xy"] == [2, 0.5]
    assert_close(js.slots(state)["momentum"], {"a": np.ones(2), "b": np.full(3, 0.1)})
    assert_close(js.slots(state, group="x"), {"momentum": {"a": np.ones(2), "b": None}})

    state = js.set_step_count(js.set_slots(state, momentum=PARAMS), 7, group="y")
    assert_equal(js.slots(state)["momentum"], PARAMS)
    assert [js.step_count(state, group=g) for g in "xy"] == [1, 7]
    with pytest.raises(ValueError, match=r"pass group=, one of \['x', 'y'\]"):
        js.hyperparams(state)
    with pytest.raises(ValueError, match="no group 'z'"):
        js.step_count(state, group="z")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: js.set_hyperparams(s, lr=1), "no hyperparameter 'lr'; it has .*learning_rate"),
        (lambda s: js.set_hyperparams(s, b1=2), r"b1 must be in \[0, 1\), got 2"),
        (lambda s: js.set_slots(s, mu=PARAMS), "no slot 'mu'; the slots are .*momentum"),
        (lambda s: js.set_slots(s, momentum={"a": PARAMS["a"]}), "differ in structure.*'b'"),
        (lambda s: js.set_slots(s, momentum={**PARAMS, "b": 1.0}), "'b' has shape"),
        (lambda s: js.set_slots(s, momentum={**PARAMS, "b": None}), "no value for the leaf 'b'"),
        (lambda s: js.set_step_count(s, -1), "n must be a whole number"),
        (js.averaged_params, "wrap the optimizer in js.average_weights"),
    ],
)
def test_bad_changes(change, message):
    with pytest.raises(ValueError, match=message):
        change(js.adam(0.1).init(PARAMS))


def test_a_hyperparameter_that_was_none_cannot_be_set():
    with pytest.raises(ValueError, match="no hyperparameter 'momentum'"):
        js.set_hyperparams(js.sgd(1.0).init(0.0), momentum=0.9)


def test_a_scheduled_value_after_set_step_count():
    opt = js.skip_nonfinite(js.clip(js.sgd(lambda step: 1.0 + step), norm=1))
    state = opt.init(0.0)
    assert js.hyperparams(js.set_step_count(state, 4, opt=opt))["learning_rate"] == 5
    with jax.debug_nans(True):
        shown = js.hyperparams(js.set_step_count(state, 4))["learning_rate"]
    assert shown == pytest.approx(-3.4e38, rel=0.01)


def test_each_group_has_its_own_skips_and_average():
    inner = js.skip_nonfinite(js.average_weights(js.sgd(1.0), 0.5))
    opt = js.partition({"a": ("a", inner), "b": ("b", inner)})
    _, state = train(opt, {"a": 0.0, "b": 0.0}, [{"a": 2.0, "b": np.nan}])
    assert [js.skipped_count(state, group=g) for g in "ab"] == [0, 1]
    assert js.averaged_params(state, group="a") == {"a": -1, "b": None}


def _by_momentum(grad, slots, h):
    return h.momentum * grad, slots


def test_a_users_rule_does_not_change_how_sgd_is_checked():
    hyperparams = dict(learning_rate=1.0, momentum=0.5, dampening=0.0)
    slots = {"momentum": js.Slot()}
    own = js.from_rule(_by_momentum, name="sgd", hyperparams=hyperparams, slots=slots)
    sgd = js.sgd(1.0, 0.5)
    for opt in (None, sgd):
        with pytest.raises(ValueError, match=r"momentum must be in \[0, 1\]"):
            js.set_hyperparams(sgd.init(0.0), momentum=2.0, opt=opt)
    with pytest.raises(ValueError, match="pass its optimizer as opt="):
        js.set_hyperparams(own.init(0.0), momentum=2.0)
    state = js.set_hyperparams(own.init(0.0), momentum=2.0, opt=own)
    assert own.update(1.0, js.set_hyperparams(state, momentum=3.0))[0] == 3
