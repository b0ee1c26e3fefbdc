"""Taking over untidy runs of the real PyTorch, and refusing those that would go on differently."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from jaxopt_suite.compat import torch
from tests import reference, takeover
from tests.support import assert_close, assert_equal, types

FILES = reference.load_bundled("torch-files")
HALVING = js.schedules.exponential(0.1, 1, 0.5)
ADAGRAD = torch.Adagrad(lr_decay=0.5)


def each_alone(opt):
    return js.partition({"b": ("b", opt), "w": (True, opt)})


OURS = {
    "AdamW/scheduler": torch.AdamW(HALVING),
    "Adagrad/lr_decay": each_alone(ADAGRAD),
    "Adagrad/frozen": js.freeze(ADAGRAD, "b"),
}


def optimizer(key):
    return OURS.get(key) or getattr(torch, FILES[key]["class"])(**FILES[key]["arguments"])


def weights(key):
    return jax.tree.map(jnp.asarray, takeover.arrays(FILES[key]["halfway"]))


def load(key, ours, saved=None, **options):
    return torch.load_state_dict(
        ours.init(weights(key)), saved or FILES[key]["state_dict"], **options
    )


def check_goes_on(key, opt, state):
    case, params = FILES[key], weights(key)
    with jax.disable_jit():
        for step in case["steps"]:
            grads = {name: takeover.gradient(x, step) for name, x in params.items()}
            absent = {} if step in case["steps_of_b"] else {"b": None}
            params, state = opt.apply(grads | absent, state, params)
    assert_close(params, takeover.arrays(case["final"]))


@pytest.mark.halved
@pytest.mark.parametrize("key", [key for key in FILES if "foreign" not in key])
def test_goes_on_as_pytorch_does(key):
    opt = optimizer(key)
    state = load(key, opt)
    assert_equal(js.slots(load(key, opt, opt=opt)), js.slots(state))
    check_goes_on(key, opt, state)


@pytest.mark.parametrize("key", ["AdamW/late", "SGD/late", "AdamW/scheduler", "SGD/plain"])
def test_a_late_parameter_may_have_a_rule_of_its_own(key):
    opt = each_alone(optimizer(key))
    check_goes_on(key, opt, load(key, opt, opt=opt))


@pytest.mark.parametrize("key", ["AdamW/gaps", "SGD/late"])
def test_step_leaves_each_parameter_its_own_count(key):
    state = load(key, opt := optimizer(key), step=9)
    assert js.step_count(state) == 9
    check_goes_on(key, opt, state)


def test_none_stands_for_a_missing_buffer():
    saved = copy.deepcopy(FILES["SGD/late"]["state_dict"])
    saved["state"]["1"] = {"momentum_buffer": None}
    check_goes_on("SGD/late", opt := optimizer("SGD/late"), load("SGD/late", opt, saved))


def test_a_used_state_is_overwritten():
    opt = optimizer("AdamW/late")
    used = load("AdamW/gaps", opt)
    state = torch.load_state_dict(used, FILES["AdamW/late"]["state_dict"])
    assert_equal(state, load("AdamW/late", opt))


def test_a_dict_from_before_the_first_step_changes_nothing():
    opt = optimizer("AdamW/unstarted")
    assert_equal(load("AdamW/unstarted", opt), opt.init(weights("AdamW/unstarted")))


def test_the_counts_survive_training_and_a_checkpoint(tmp_path):
    key, opt = "AdamW/late", optimizer("AdamW/late")
    state, params = load(key, opt), weights(key)
    assert types(jax.eval_shape(opt.apply, params, state, params)[1]) == types(state)
    js.checkpoint.save(tmp_path / "run", state)
    check_goes_on(key, opt, js.checkpoint.restore(tmp_path / "run", opt.init(params)))


@pytest.mark.parametrize("prefix", ["_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
def test_rename_needs_no_prefix(prefix):
    saved, opt = FILES["AdamW/gaps"]["state_dict"], optimizer("AdamW/gaps")
    names = [f"{prefix}weight", f"{prefix}_checkpoint_wrapped_module.b"]
    state = load("AdamW/gaps", opt, saved, names=names, rename={"weight": "w"})
    assert_equal(state, load("AdamW/gaps", opt))


def test_a_prefix_stays_if_the_leaves_have_it():
    key, opt = "AdamW/parallel", optimizer("AdamW/parallel")
    state = torch.load_state_dict(opt.init({"module": weights(key)}), FILES[key]["state_dict"])
    assert_equal(js.slots(state)["momentum"]["module"], js.slots(load(key, opt))["momentum"])


SHOWN = [
    ("RAdam/foreign", torch.Adam(0.1), "from PyTorch's RAdam, but this optimizer is Adam"),
    ("Muon/foreign", torch.SGD(0.1, 0.95, 0, 0.1, True), "from PyTorch's Muon"),
    ("AdamW/unstarted", torch.NAdam(0.1), "from PyTorch's Adam, but this optimizer is NAdam"),
    ("AdamW/unstarted", torch.AdamW(0.1, amsgrad=True), "amsgrad=False, but .* True"),
    ("Adam/late", torch.Adam(0.1), "'max_exp_avg_sq'. Use .* the same amsgrad"),
    ("RMSprop/late", torch.RMSprop(momentum=0.8), "'grad_avg'.*centered"),
    ("SGD/unstarted", torch.SGD(0.1, weight_decay=0.1), "momentum=0.9, but .* 0"),
    ("SGD/nesterov", torch.SGD(0.1), "has state for 'w'.*same class and momentum"),
    ("SGD/plain", torch.SGD(0.1, 0.9), "momentum=0, but .* 0.9"),
    ("SGD/plain", each_alone(torch.SGD(0.5)), "learning_rate=0.1, but .* 0.5"),
    ("AdamW/scheduler", torch.AdamW(0.1), "0.00625, .* A scheduler took the rate there from 0.1"),
    ("Adagrad/lr_decay", ADAGRAD, "'b' is at 2, 'w' is at 4.*lr_decay.*js.partition"),
    ("Adagrad/lr_decay", each_alone(torch.Adagrad()), "lr_decay=0.5, but .* 0"),
]
HIDDEN = [
    ("SGD/nesterov", torch.SGD(0.1, 0.9), "nesterov=True, but .* False"),
    ("AdamW/late", torch.Adam(0.1, weight_decay=0.01), "decoupled_weight_decay=True, but"),
    ("AdamW/late", torch.AdamW(0.1, mask="w"), "'b' has weight_decay=0.01, .* 0 under its mask"),
    ("SGD/late", js.sgd(0.1, 0.9, dampening=0.5, weight_decay=0.1), "decoupled_weight_decay=False"),
    ("SparseAdam/late", torch.Adam(0.1), "eps_uncorrected=True"),
    ("Adagrad/late", js.adagrad(0.1, eps=1e-10), "eps_in_sqrt=False"),
    ("AdamW/scheduler", torch.AdamW(js.schedules.cosine(0.1, 9)), "0.00625, but .* at step 4"),
    ("Adagrad/lr_decay", each_alone(torch.Adagrad(lr_decay=0.1)), "learning_rate=0.005, but"),
]


@pytest.mark.parametrize(("key", "opt", "message"), SHOWN)
def test_a_difference_that_the_state_shows_is_refused(key, opt, message):
    with pytest.raises(ValueError, match=message):
        load(key, opt)


@pytest.mark.parametrize(("key", "opt", "message"), HIDDEN)
def test_any_other_is_refused_given_the_optimizer(key, opt, message):
    with pytest.raises(ValueError, match=message):
        load(key, opt, opt=js.clip(opt, norm=1))
    load(key, opt, opt=opt, strict=False)


def test_the_scheduler_may_be_one_step_behind():
    load("AdamW/scheduler", opt := optimizer("AdamW/scheduler"), opt=opt, step=5)


def test_an_old_dict_does_not_tell_adam_from_adamw():
    saved = copy.deepcopy(FILES["AdamW/late"]["state_dict"])
    del saved["param_groups"][0]["decoupled_weight_decay"]
    for opt in (torch.AdamW(0.1), torch.Adam(0.1, weight_decay=0.01)):
        load("AdamW/late", opt, saved, opt=opt)


def test_complex_moments_are_refused():
    opt, z = torch.Adam(), np.ones(1, np.complex64)
    entry = {"step": 1, "exp_avg": z, "exp_avg_sq": z}
    saved = {"state": {"z": entry}, "param_groups": [{"params": ["z"]}]}
    with pytest.raises(ValueError, match="exp_avg_sq of 'z' is complex"):
        torch.load_state_dict(opt.init({"z": z}), saved)
