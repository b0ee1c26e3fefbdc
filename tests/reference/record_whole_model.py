"""Record Muon, SOAP and Schedule-Free AdamW from PyTorch implementations into whole-model.npz.

Importing this module needs only NumPy. README.md in this folder says how to run it.
"""

import argparse
import copy
import runpy
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

STEPS = 100
RECORDED = (1, 2, 3, 10, 11, 12, 25, 50, 100)
SHAPES = {"square": (8, 8), "tall": (7, 6), "wide": (5, 20), "bias": (6,)}

MUON_OPTIONS = dict(
    momentum=0.8, nesterov=False, ns_steps=3, ns_coefficients=(3.0, -3.2, 1.2), weight_decay=0.01
)
SOAP_OPTIONS = dict(
    lr=0.01,
    betas=(0.9, 0.99),
    eps=1e-6,
    weight_decay=0.1,
    precondition_frequency=3,
    max_precond_dim=8,
)
SCHEDULE_FREE_OPTIONS = dict(
    lr=0.02,
    betas=(0.8, 0.95),
    eps=1e-6,
    weight_decay=0.1,
    warmup_steps=15,
    r=0.5,
    weight_lr_power=1.0,
)


def problem():
    """The first weights and the noise: at update k = 0, 1, ... a gradient is 0.5 * w + noise[k]."""
    rs = np.random.RandomState(0)
    weights = {leaf: rs.standard_normal(shape).astype(np.float32) for leaf, shape in SHAPES.items()}
    noise = {}
    for leaf, shape in SHAPES.items():
        # Uneven rows and columns keep the eigenvalues of SOAP's factors well apart.
        scale = np.linspace(0.2, 2, shape[-1])
        if len(shape) == 2:
            scale = scale * np.linspace(0.2, 2, shape[0])[:, None]
        noise[leaf] = (rs.standard_normal((STEPS, *shape)) * scale).astype(np.float32)
    return weights, noise


def parameters(leaves=SHAPES):
    import torch

    weights, _ = problem()
    return {leaf: torch.tensor(weights[leaf]) for leaf in leaves}


def train(params, *optimizers, schedule=None, snapshot=None):
    """Stack the tensors of `snapshot()`, or else of `params`, after each step in RECORDED."""
    import torch

    _, noise = problem()
    history = defaultdict(list)
    for k in range(STEPS):
        for leaf, w in params.items():
            w.grad = 0.5 * w + torch.from_numpy(noise[leaf][k])
        for optimizer in optimizers:
            if schedule:
                optimizer.param_groups[0]["lr"] = schedule(k)
            optimizer.step()
        if k + 1 in RECORDED:
            for name, w in (snapshot() if snapshot else params).items():
                history[name].append(w.numpy().copy())
    return {name: np.stack(values) for name, values in history.items()}


def muon(lr=0.01, weight_decay=0.1, **options):
    import torch

    params = parameters()
    matrices = [w for w in params.values() if w.ndim == 2]
    shared = dict(lr=lr, weight_decay=weight_decay)
    return train(
        params,
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **shared, **options),
        torch.optim.AdamW([params["bias"]], **shared),
    )


def muon_float32(**options):
    # A clone, as the cast would be: Muon normalises the result in place, and without Nesterov
    # the argument is the momentum buffer.
    with mock.patch("torch.Tensor.bfloat16", lambda tensor: tensor.float().clone()):
        return muon(**options)


def soap(path, leaves=SHAPES, **options):
    params = parameters(leaves)
    return train(params, runpy.run_path(path)["SOAP"](params.values(), **options))


def schedule_free(schedule=None, **options):
    from schedulefree import AdamWScheduleFree

    params = parameters()
    optimizer = AdamWScheduleFree(params.values(), **options)
    optimizer.train()

    def snapshot():
        averages, twin = copy.deepcopy((params, optimizer))
        twin.eval()
        return params | {f"eval/{leaf}": x for leaf, x in averages.items()}

    return train(params, optimizer, schedule=schedule, snapshot=snapshot)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soap", required=True, help="soap.py from github.com/nikhilvyas/SOAP")
    parser.add_argument("--out", default=Path(__file__).with_name("whole-model.npz"))
    args = parser.parse_args()
    cases = {
        "muon": muon(),
        "muon_options": muon(**MUON_OPTIONS),
        "muon_float32": muon_float32(),
        "muon_options_float32": muon_float32(**MUON_OPTIONS),
        # The first 20 x 20 factor of "wide" would have rank 5, and so an arbitrary eigenbasis.
        "soap": soap(args.soap, leaves=("square", "tall", "bias")),
        "soap_options": soap(args.soap, **SOAP_OPTIONS),
        "schedule_free": schedule_free(lr=0.0025),
        "schedule_free_options": schedule_free(**SCHEDULE_FREE_OPTIONS),
        "schedule_free_scheduled": schedule_free(lambda k: 0.02 / (1 + 0.05 * k), warmup_steps=5),
    }
    arrays = {f"{case}/{name}": w for case, run in cases.items() for name, w in run.items()}
    np.savez_compressed(args.out, **arrays)


if __name__ == "__main__":
    main()
