"""`load_state_dict`: names, layouts, counts and errors. Real runs are in the recordings' tests."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from jaxopt_suite.compat import torch
from tests.support import assert_equal, types

PARAMS = {"fc": {"bias": jnp.zeros(2), "kernel": jnp.zeros((3, 2))}}
WEIGHT, BIAS = np.arange(6.0).reshape(2, 3), np.array([7.0, 8.0])
MOMENTUM = {"fc": {"bias": BIAS, "kernel": WEIGHT.T}}
ADAMW = torch.AdamW(0.1)


def saved(weight=(), bias=(), group=()):
    """AdamW's state dict, with some changes. `None` removes an entry."""
    shared = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    return {
        "state": {
            0: {"step": 5.0, "exp_avg": WEIGHT, "exp_avg_sq": 2 * WEIGHT, **dict(weight)},
            1: {"step": 5.0, "exp_avg": BIAS, "exp_avg_sq": 2 * BIAS, **dict(bias)},
        },
        "param_groups": [shared | {"params": [0]}, shared | {"params": [1], **dict(group)}],
    }


def load(opt=ADAMW, state_dict=None, params=PARAMS, **options):
    defaults = dict(names=["fc.kernel", "fc.bias"], transpose="kernel")
    return torch.load_state_dict(opt.init(params), state_dict or saved(), **defaults | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(names=["w", "fc.bias"], rename={"w": "fc/kernel"}),
        dict(names=["kernel", "bias"], rename="fc/{}".format),
        dict(transpose=True),
        dict(transpose=False, convert=lambda path, x: x.T if path == "fc/kernel" else x),
    ],
)
def test_names_and_layouts(options):
    state = load(**options)
    assert_equal(js.slots(state)["momentum"], MOMENTUM)
    assert js.step_count(state) == 5


def test_a_flat_dict_may_keep_the_dots():
    params = {"fc.kernel": jnp.zeros((2, 3)), "fc.bias": jnp.zeros(2)}
    state = load(params=params, transpose=False)
    assert_equal(js.slots(state)["momentum"], {"fc.kernel": WEIGHT, "fc.bias": BIAS})


def test_a_wrapped_train_state_keeps_its_types():
    opt = js.loss_scale(js.accumulate(torch.AdamW(0.1, state_dtype="bfloat16"), 2))
    before = js.Trainer(lambda params, batch: 0.0, opt).init(PARAMS)
    after = torch.load_state_dict(before, saved(), names=["fc.kernel", "fc.bias"], transpose=True)
    assert_equal(js.slots(after)["momentum"], MOMENTUM)
    assert types(after) == types(before)


def test_an_optax_chain_gets_the_count_of_the_rule_inside():
    assert js.step_count(load(js.skip_nonfinite(optax.chain(optax.clip(1), ADAMW)))) == 5


def test_groups_keep_their_own_steps():
    opt = js.partition({"bias": ("bias", torch.AdamW(0.5)), "rest": (True, ADAMW)})
    state = load(opt, saved(bias={"step": 3}, group={"lr": 0.5}))
    assert_equal(js.slots(state)["momentum"], MOMENTUM)
    assert [js.step_count(state, group=name) for name in ("bias", "rest")] == [3, 5]


def test_a_group_without_decay_may_be_a_mask():
    opt, state_dict = torch.AdamW(0.1, mask="kernel"), saved(group={"weight_decay": 0.0})
    assert_equal(js.slots(load(opt, state_dict))["momentum"], MOMENTUM)
    options = dict(names=["fc.kernel", "fc.bias"], transpose=True)
    torch.load_state_dict(opt.init(PARAMS), state_dict, opt=opt, **options)
    with pytest.raises(ValueError, match=r"'fc\.bias' has weight_decay=0, but .* 0\.01"):
        torch.load_state_dict(ADAMW.init(PARAMS), state_dict, opt=ADAMW, **options)


def test_a_frozen_leaf_needs_nothing():
    never_trained = saved(bias=dict.fromkeys(["step", "exp_avg", "exp_avg_sq"]))
    for options in (dict(state_dict=never_trained), dict(rename={"fc.bias": None})):
        state = load(js.freeze(ADAMW, "bias"), **options)
        assert_equal(js.slots(state)["momentum"], {"fc": {"bias": None, "kernel": WEIGHT.T}})


def test_strict_can_be_waived():
    assert js.hyperparams(load(torch.AdamW(0.5), strict=False))["learning_rate"] == 0.5


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_needs_a_step_only_under_a_schedule(momentum):
    buffers = {i: {"momentum_buffer": x} for i, x in enumerate([WEIGHT, BIAS] if momentum else [])}
    state_dict = {"state": buffers, "param_groups": [{"params": [0, 1], "lr": 0.1}]}
    assert js.step_count(load(torch.SGD(0.1, momentum), state_dict)) == 1
    opt = torch.SGD(js.schedules.piecewise_constant([7], [1.0, 0.25]), momentum)
    with pytest.raises(ValueError, match="no step count, which a schedule needs; pass step="):
        load(opt, state_dict)
    state = torch.load_state_dict(
        opt.init(PARAMS),
        state_dict,
        names=["fc.kernel", "fc.bias"],
        transpose=True,
        step=7,
        opt=opt,
    )
    assert (js.step_count(state), js.hyperparams(state)["learning_rate"]) == (7, 0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(state_dict={"fc.weight": WEIGHT}), "an optimizer's state_dict.*got 'fc.weight'"),
        (dict(names=None), "2 parameters, but 0 names"),
        (dict(names=["fc.weight", "fc.bias"]), "leaf 'fc/kernel'; left over are 'fc.weight'"),
        (dict(rename={"weight": "kernel"}), "rename has 'weight'"),
        (dict(rename=lambda name: "x"), "both 'fc.kernel' and 'fc.bias' go to the leaf 'x'"),
        (dict(transpose="weight"), "transpose 'weight' matches no leaf"),
        (dict(transpose=False), r"exp_avg of 'fc.kernel' has shape \(2, 3\).*needs \(3, 2\)"),
        (
            dict(state_dict=saved(bias={"exp_avg_sq": BIAS[:1]})),
            "exp_avg_sq of 'fc.bias' has shape",
        ),
        (
            dict(state_dict=saved(bias={"exp_avg_sq": None})),
            "'exp_avg_sq', but 'fc.bias' has 'exp_",
        ),
        (dict(state_dict=saved(bias={"max_exp_avg_sq": BIAS})), "'fc.bias' has .*'max_exp_avg_sq'"),
        (dict(state_dict=saved() | {"state": {7: {}}}), "keys '7', which no group lists"),
        (dict(state_dict=saved() | {"state": {1: {"step": 5}}}), "'fc.bias' has only a step"),
        (dict(state_dict=saved(bias={"step": None})), "'fc.bias' has no 'step'"),
        (dict(state_dict=saved(group={"lr": 0.5})), "'fc.bias' has learning_rate=0.5, but .* 0.1"),
        (dict(state_dict=saved(group={"betas": (0.9, 0.95)})), "has b2=0.95"),
        (dict(state_dict=saved(group={"maximize": True})), "maximize=True"),
        (dict(opt=torch.Adam(0.1)), "has weight_decay=0.01, but this optimizer has 0"),
        (dict(opt=torch.RMSprop(0.1)), "needs 'square_avg'"),
        (dict(opt=torch.SGD(0.1)), "PyTorch has state for 'fc.kernel', 'fc.bias'"),
        (dict(opt=js.freeze(ADAMW, "bias")), "PyTorch has state for 'fc.bias'"),
        (dict(opt=optax.adam(0.1)), "expected the state of a jaxopt_suite rule"),
    ],
)
def test_errors_name_the_entry(options, message):
    with pytest.raises(ValueError, match=message):
        load(**options)


def test_strict_checks_a_rule_without_slots():
    state_dict = {"state": {}, "param_groups": [{"lr": 0.5, "params": [0]}]}
    with pytest.raises(ValueError, match=r"has learning_rate=0\.5, but this optimizer has 0\.1"):
        torch.load_state_dict(torch.SGD(0.1).init(PARAMS), state_dict, names=["w"])
