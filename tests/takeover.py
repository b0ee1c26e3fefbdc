"""Twenty steps in another framework, a takeover, and twenty steps here.

`frameworks/runs.py` makes the cases, live or for `reference/takeover.json`. The recipe for Keras
and TensorFlow, and its table of slots, are read from the migration guide.
"""

import inspect
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_suite as js
from jaxopt_suite import compat
from tests.support import assert_close

HALF = 20
GUIDE = (Path(__file__).parents[1] / "docs" / "migration.md").read_text(encoding="utf-8")
RECIPE = {"js": js, "jax": jax, "np": np}
exec(re.search(r"```python\n(def take_over.*?)```", GUIDE, re.DOTALL)[1], RECIPE)


def initial(*shape):
    return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def gradient(weight, step):
    """That of a quadratic whose minimum wanders, with another curvature for each entry."""
    weight = np.asarray(weight)
    entry = np.arange(weight.size).reshape(weight.shape)
    return ((weight - np.sin(entry + 1.3 * step)) / 2 ** (entry % 5)).astype(np.float32)


def slot_names(framework, class_name):
    rule = class_name.removesuffix("Optimizer").lower()
    column = 2 + ["tf1", "keras2", "keras3", "keras2.11"].index(framework)
    table = GUIDE[GUIDE.index("| rule | our slot |") :].split("\n\n")[0].splitlines()[2:]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table]
    return {row[1]: row[column] for row in rows if rule in row[0].lower().split(", ")}


def arrays(weights):
    return {name: np.asarray(x, np.float32) for name, x in weights.items()}


def finish(opt, params, state, gradients):
    for step in range(HALF, 2 * HALF):
        params, state = opt.apply(gradients(params, step), state, params)
    return params


def check_tensorflow(case):
    module = getattr(compat, case["framework"])
    make = getattr(module, case["class"])
    opt = make(**case["arguments"]) if module is compat.tf1 else module.deserialize(case["config"])
    params = jax.tree.map(jnp.asarray, arrays(case["halfway"]))
    state = RECIPE["take_over"](
        opt,
        params,
        {name: name for name in params},
        lambda variable, slot: np.float32(case["slots"][slot][variable]),
        case["step"],
        slot_names(case["framework"], case["class"]),
    )
    params = finish(opt, params, state, lambda p, step: {k: gradient(p[k], step) for k in p})
    assert_close(params, arrays(case["final"]))


def from_torch(weights):
    kernel = np.einsum("oihw->hwio", weights["conv.weight"])
    return {"conv": {"kernel": kernel, "bias": weights["conv.bias"]}}


def to_torch(params):
    weight = np.einsum("hwio->oihw", np.asarray(params["conv"]["kernel"]))
    return {"conv.weight": weight, "conv.bias": params["conv"]["bias"]}


def check_torch(case):
    make, arguments = getattr(compat.torch, case["class"]), case["arguments"]
    opt = make(**arguments)
    if bias := case["bias_group"]:
        opt = js.partition({"bias": ("bias", make(**arguments | bias)), "rest": (True, opt)})
    params = jax.tree.map(jnp.asarray, from_torch(arrays(case["halfway"])))
    saved = case["state_dict"]
    saved = saved | {"state": {int(index): entry for index, entry in saved["state"].items()}}
    state = compat.torch.load_state_dict(
        opt.init(params), saved, rename={"conv.weight": "conv/kernel"}, transpose="kernel"
    )

    def gradients(params, step):
        return from_torch({name: gradient(x, step) for name, x in to_torch(params).items()})

    assert_close(finish(opt, params, state, gradients), from_torch(arrays(case["final"])))


def check_takeover(case):
    (check_torch if case["framework"] == "torch" else check_tensorflow)(case)


def signature(make):
    """Each argument's name, whether it may be positional, and its default if it has one."""
    return [
        [p.name, p.kind is not p.KEYWORD_ONLY, *([] if p.default is p.empty else [p.default])]
        for p in inspect.signature(make).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in ("self", "params")
    ]


def check_signature(case):
    ours = signature(getattr(getattr(compat, case["framework"]), case["class"]))
    ours, theirs = json.loads(json.dumps([ours, case["signature"]]))  # Tuples become lists.
    assert ours[: len(theirs)] == theirs
    assert not any(positional for _, positional, *_ in ours[len(theirs) :])
