"""Muon, SOAP and Schedule-Free follow PyTorch and their authors' code for 100 steps."""

import numpy as np
import pytest

import jaxopt_suite as js
from tests.reference import BUNDLED
from tests.reference.record_whole_model import RECORDED, STEPS, problem

MUON = dict(momentum=0.8, nesterov=False, ns_steps=3, ns_coefficients=(3.0, -3.2, 1.2))
SOAP = dict(b1=0.9, b2=0.99, eps=1e-6, precondition_frequency=3, max_precond_dim=8)
FREE = dict(b1=0.8, b2=0.95, eps=1e-6, warmup_steps=15, r=0.5, weight_lr_power=1.0)

# The weights move by 0.1 to 1.4. Two bfloat16 iterations round differently, and agree to 1%.
CASES = {
    "muon": (js.muon(0.01, ns_dtype="bfloat16"), 5e-3),
    "muon_options": (js.muon(0.01, weight_decay=0.01, ns_dtype="bfloat16", **MUON), 5e-3),
    "muon_float32": (js.muon(0.01), 2e-5),
    "muon_options_float32": (js.muon(0.01, weight_decay=0.01, **MUON), 2e-5),
    "soap": (js.soap(3e-3), 2e-5),
    "soap_options": (js.soap(0.01, weight_decay=0.1, **SOAP), 2e-5),
    "schedule_free": (js.schedule_free_adamw(0.0025), 1e-5),
    "schedule_free_options": (js.schedule_free_adamw(0.02, weight_decay=0.1, **FREE), 1e-5),
    "schedule_free_scheduled": (
        js.schedule_free_adamw(lambda k: 0.02 / (1 + 0.05 * k), warmup_steps=5),
        1e-5,
    ),
}


@pytest.mark.halved
@pytest.mark.parametrize("case", CASES)
def test_the_recording(case):
    (opt, tolerance), (params, noise) = CASES[case], problem()
    with np.load(BUNDLED / "whole-model.npz") as file:
        recorded = {k.partition("/")[2]: file[k] for k in file if k.startswith(f"{case}/")}
    params = {name: w for name, w in params.items() if name in recorded}
    state, seen = opt.init(params), []
    for step in range(STEPS):
        grads = {name: 0.5 * np.asarray(w) + noise[name][step] for name, w in params.items()}
        params, state = opt.apply(grads, state, params)
        if step + 1 in RECORDED:
            seen.append(params | {f"eval/{k}": x for k, x in js.eval_params(state, params).items()})
    for name, expected in recorded.items():
        actual = np.stack([weights[name] for weights in seen])
        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=name)
