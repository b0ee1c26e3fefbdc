"""Forty-step runs of the real frameworks, with all that a takeover needs at the halfway point.

`python -m tests.frameworks.runs` records them in `tests/reference/takeover.json`.
"""

import copy
import json
import os

os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import torch

from tests import reference, takeover

HOMES = {
    "tf1": tf.compat.v1.train,
    "keras2": tf_keras.optimizers.legacy,
    "keras3": keras.optimizers,
    "torch": torch.optim,
}
RATE = {"learning_rate": 0.05}
FTRL = RATE | {"l1_regularization_strength": 0.01, "l2_shrinkage_regularization_strength": 0.1}
CENTERED = {"momentum": 0.8, "centered": True}
RUNS = {
    "tf1/GradientDescentOptimizer": RATE,
    "tf1/MomentumOptimizer": RATE | {"momentum": 0.9, "use_nesterov": True},
    "tf1/RMSPropOptimizer": RATE | CENTERED,
    "tf1/AdamOptimizer": RATE,
    "tf1/AdagradOptimizer": RATE,
    "tf1/AdadeltaOptimizer": {"learning_rate": 1.0, "epsilon": 1e-4},
    "tf1/FtrlOptimizer": FTRL,
    "keras2/SGD": RATE | {"momentum": 0.9, "decay": 0.1, "clipnorm": 0.5},
    "keras2/RMSprop": RATE | CENTERED,
    "keras2/Adam": {
        "learning_rate": tf_keras.optimizers.schedules.CosineDecay(0.05, 50),
        "beta_2": 0.9,
        "amsgrad": True,
    },
    "keras2/Adagrad": RATE,
    "keras2/Adadelta": {"learning_rate": 1.0, "epsilon": 1e-4},
    "keras2/Adamax": RATE,
    "keras2/Nadam": RATE | {"beta_1": 0.99, "schedule_decay": 3.0},
    "keras2/Ftrl": FTRL | {"decay": 0.05, "beta": 0.1},
    "keras3/SGD": RATE | {"momentum": 0.9, "nesterov": True, "clipvalue": 0.5},
    "keras3/RMSprop": RATE | CENTERED,
    "keras3/Adam": RATE | {"beta_2": 0.9, "amsgrad": True},
    "keras3/AdamW": {
        "learning_rate": keras.optimizers.schedules.CosineDecay(0.05, 50),
        "weight_decay": 0.1,
        "gradient_accumulation_steps": 4,
    },
    "keras3/Adagrad": RATE,
    "keras3/Adadelta": {"learning_rate": 1.0, "epsilon": 1e-4},
    "keras3/Adamax": RATE,
    "keras3/Nadam": RATE | {"beta_1": 0.99},
    "keras3/Ftrl": FTRL,
    "keras3/Lion": RATE | {"weight_decay": 0.1},
    "keras3/Lamb": RATE | {"weight_decay": 0.1},
    "torch/SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.3},
    "torch/RMSprop": {"weight_decay": 0.1} | CENTERED,
    "torch/Adam": {"lr": 0.05, "betas": (0.9, 0.9), "amsgrad": True},
    "torch/AdamW": {"lr": 0.05, "weight_decay": 0.1},
    "torch/SparseAdam": {"lr": 0.05},
    "torch/Adagrad": {"lr": 0.1, "lr_decay": 0.05},
    "torch/Adadelta": {"eps": 1e-4},
    "torch/Adamax": {"lr": 0.05},
    "torch/NAdam": {"lr": 0.05, "betas": (0.99, 0.999), "momentum_decay": 3.0},
}
BIAS_GROUPS = {"torch/AdamW": {"lr": 0.01, "weight_decay": 0.0, "betas": (0.5, 0.9)}}


def run(key):
    framework, name = key.split("/")
    make = getattr(HOMES[framework], name)
    case = {"id": key, "framework": framework, "class": name}
    case["signature"] = takeover.signature(make.__init__)
    return case | (run_torch if framework == "torch" else run_tensorflow)(key, make)


def run_tensorflow(key, make):
    framework, name = key.split("/")
    optimizer = make(**RUNS[key])
    variable = keras.Variable if framework == "keras3" else tf.Variable
    variables = {"w": variable(takeover.initial(3, 2)), "b": variable(takeover.initial(2))}

    def train(steps):
        for step in steps:
            optimizer.apply_gradients(
                [(tf.constant(takeover.gradient(v.numpy(), step)), v) for v in variables.values()]
            )
        return {k: v.numpy() for k, v in variables.items()}

    case = {"halfway": train(range(takeover.HALF)), "slots": {}}
    if framework == "tf1":
        case |= {"arguments": RUNS[key], "step": takeover.HALF}
    else:
        serialize = (keras if framework == "keras3" else tf_keras).optimizers.serialize
        case |= {"config": serialize(optimizer), "step": int(optimizer.iterations.numpy())}
    is_keras3 = framework == "keras3"
    read = takeover.RECIPE["keras3_reader"](optimizer) if is_keras3 else optimizer.get_slot
    for slot in (s.removeprefix("-") for s in takeover.slot_names(framework, name).values() if s):
        if slot != "velocity_hat" or RUNS[key].get("amsgrad"):
            case["slots"][slot] = {
                k: np.asarray(read(v, slot)).copy() for k, v in variables.items()
            }
    return case | {"final": train(range(takeover.HALF, 2 * takeover.HALF))}


def run_torch(key, make):
    shapes = {"conv.weight": (2, 2, 1, 3), "conv.bias": (2,)}
    params = {k: torch.tensor(takeover.initial(*s), requires_grad=True) for k, s in shapes.items()}
    weight, bias = params.items()
    bias_group = BIAS_GROUPS.get(key, {})
    optimizer = make([{"params": [bias], **bias_group}, {"params": [weight]}], **RUNS[key])

    def train(steps):
        for step in steps:
            for p in params.values():
                grad = torch.tensor(takeover.gradient(p.detach().numpy(), step))
                p.grad = grad.to_sparse() if make is torch.optim.SparseAdam else grad
            optimizer.step()
        return {k: p.detach().numpy().copy() for k, p in params.items()}

    case = {"arguments": RUNS[key], "bias_group": bias_group}
    case["halfway"] = train(range(takeover.HALF))
    case["state_dict"] = copy.deepcopy(optimizer.state_dict())
    return case | {"final": train(range(takeover.HALF, 2 * takeover.HALF))}


def plain(x):
    """Nested lists of the shortest decimals that read back as the same array."""
    x = np.asarray(x.numpy() if isinstance(x, torch.Tensor) else x)
    return [plain(row) for row in x] if x.ndim else float(str(x))


if __name__ == "__main__":
    lines = [json.dumps(run(key), separators=(",", ":"), default=plain) for key in RUNS]
    (reference.BUNDLED / "takeover.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
