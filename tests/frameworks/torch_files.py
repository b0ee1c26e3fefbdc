"""State dicts of untidy PyTorch runs, read back from `torch.save`, and how each run goes on.

`python -m tests.frameworks.torch_files` records them in `tests/reference/torch-files.json`.
"""

import io
import json

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from tests import reference, takeover

BEFORE, AFTER = 4, 3
CLASSES = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.8, "centered": True},
    "Adam": {"lr": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1},
    "SparseAdam": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "initial_accumulator_value": 0.5},
    "Adadelta": {},
    "Adamax": {"lr": 0.1},
    "NAdam": {"lr": 0.1},
}
# For each run: the class, its arguments, the steps in which `b` has a gradient, and its oddity.
LATE, GAPS, ALWAYS = [5, 6], [1, 2, 4, 6], list(range(BEFORE + AFTER))
RUNS = {f"{name}/late": (name, options, LATE, None) for name, options in CLASSES.items()}
RUNS |= {f"{x}/gaps": (x, CLASSES[x], GAPS, None) for x in ("SGD", "AdamW", "NAdam")}
RUNS |= {f"{x}/unstarted": (x, CLASSES[x], ALWAYS, "unstarted") for x in ("SGD", "AdamW")}
RUNS |= {
    f"AdamW/{oddity}": ("AdamW", CLASSES["AdamW"], GAPS, oddity)
    for oddity in ("added group", "compiled", "parallel", "distributed", "tensors", "scheduler")
}
RUNS |= {
    "AdamW/frozen": ("AdamW", CLASSES["AdamW"], [], None),
    "Adagrad/frozen": ("Adagrad", {"lr_decay": 0.5}, [], None),
    "Adagrad/lr_decay": ("Adagrad", {"lr_decay": 0.5}, [1, 2, 4, 5, 6], None),
    "SGD/nesterov": ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, LATE, None),
    "SGD/plain": ("SGD", {"lr": 0.1}, LATE, None),
    "RAdam/foreign": ("RAdam", {"lr": 0.1}, ALWAYS, None),
    "Muon/foreign": ("Muon", {"lr": 0.1}, ALWAYS, None),
}


def run(key):
    name, arguments, steps_of_b, oddity = RUNS[key]
    model = torch.nn.Module()
    model.w, model.b = (torch.nn.Parameter(torch.tensor(takeover.initial(1, n))) for n in (2, 1))
    wrap = {"compiled": torch.compile, "parallel": torch.nn.DataParallel}.get(oddity, lambda m: m)
    named = list(wrap(model).named_parameters())
    given = {"added group": named[:1], "distributed": model.parameters()}.get(oddity, named)
    if oddity == "scheduler":
        given = [{"params": [pair]} for pair in named]
    tensors = {"lr": torch.tensor([0.1]), "betas": (torch.tensor(0.9), torch.tensor(0.999))}
    optimizer = getattr(torch.optim, name)(given, **tensors if oddity == "tensors" else arguments)
    if oddity == "scheduler":
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(steps):
        for step in steps:
            if oddity == "added group" and step == steps_of_b[0]:
                optimizer.add_param_group({"params": named[1:]})
            optimizer.zero_grad()
            for p in [model.w, model.b] if step in steps_of_b else [model.w]:
                grad = torch.tensor(takeover.gradient(p.detach().numpy(), step))
                p.grad = grad.to_sparse() if name == "SparseAdam" else grad
            optimizer.step()
            if oddity == "scheduler":
                scheduler.step()
        return {k: p.detach().clone() for k, p in model.named_parameters()}

    case = {"id": key, "class": name, "arguments": arguments, "steps_of_b": steps_of_b}
    case["halfway"] = train(() if oddity == "unstarted" else range(BEFORE))
    distributed, file = oddity == "distributed", io.BytesIO()
    saved = get_optimizer_state_dict(model, optimizer) if distributed else optimizer.state_dict()
    torch.save(saved, file)
    case["state_dict"] = torch.load(io.BytesIO(file.getvalue()))
    case["steps"] = list(range(BEFORE, BEFORE + AFTER))
    return case | {"final": train(case["steps"])}


def plain(x):
    return [plain(row) for row in x] if x.ndim else float(str(x.numpy()))


if __name__ == "__main__":
    lines = [json.dumps(run(key), separators=(",", ":"), default=plain) for key in RUNS]
    (reference.BUNDLED / "torch-files.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
