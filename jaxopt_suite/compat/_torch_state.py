"""Loading a PyTorch optimizer's `state_dict()`, to continue its run."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxopt_suite.core import accessors, states
from jaxopt_suite.core.optimizer import Groups, Optimizer
from jaxopt_suite.core.rule import RuleState
from jaxopt_suite.core.selectors import Selector, check_selector, select
from jaxopt_suite.core.tree import Tree, some

S = TypeVar("S")
Rename = Mapping[str, str | None] | Callable[[str], str | None]
Convert = Callable[[str, np.ndarray], np.ndarray]

# PyTorch's name for each slot. Rules without a b1 have other names for the first two.
_KEYS = {
    "momentum": "exp_avg",
    "second_moment": "exp_avg_sq",
    "max_second_moment": "max_exp_avg_sq",
    "infinity_norm": "exp_inf",
    "momentum_product": "mu_product",
    "mean_gradient": "grad_avg",
    "sum_of_squares": "sum",
    "update_second_moment": "acc_delta",
}
_KEYS_WITHOUT_B1 = _KEYS | {"momentum": "momentum_buffer", "second_moment": "square_avg"}
_HYPERPARAMS = {"lr": "learning_rate", "alpha": "decay"}


@dataclasses.dataclass(frozen=True)
class _Parameter:
    """What a state dict holds for one parameter."""

    name: str
    group: Mapping[str, Any]
    tensors: Mapping[str, Any]
    step: int | None


def load_state_dict(
    state: S,
    state_dict: Mapping[str, Any],
    *,
    names: Sequence[str] | None = None,
    rename: Rename | None = None,
    transpose: Selector = False,
    convert: Convert | None = None,
    step: int | None = None,
    strict: bool = True,
    opt: Optimizer | None = None,
) -> S:
    """Return `state` with the slots and the step count of a PyTorch optimizer loaded into it.

    Each parameter goes to the leaf of the same name, with `/` for `.`, whichever parameter group
    it was in there and whichever `partition` group it is in here.

    Args:
        state: From `init` of the matching optimizer, however wrapped, or a `TrainState`.
        state_dict: The PyTorch optimizer's `state_dict()`, with tensors or NumPy arrays.
        names: The parameters' names, in the order that PyTorch's optimizer was given them. Not
            needed if it was given `named_parameters()`.
        rename: A dict or a function from such a name to a leaf's path, or to `None` to drop it.
        transpose: A selector of the leaves that are kernels: `(out, in, *window)` in PyTorch, and
            `(*window, in, out)` here.
        convert: `(path, array) -> array`, for any other change of layout, after `transpose`.
        step: How many updates were made. `SGD` does not record that, so it needs this if it follows
            a schedule; otherwise its count restarts at 1.
        strict: Whether to refuse a parameter group whose hyperparameters differ from ours.
        opt: The optimizer, only so that `hyperparams` shows scheduled values at once.

    Example:
        >>> opt = js.compat.torch.SGD(0.1, momentum=0.9)
        >>> state = opt.init({"fc": {"kernel": jnp.zeros((2, 1))}})
        >>> saved = {
        ...     "state": {0: {"momentum_buffer": np.array([[1.0, 2.0]])}},
        ...     "param_groups": [{"lr": 0.1, "momentum": 0.9, "params": [0]}],
        ... }
        >>> state = load_state_dict(state, saved, names=["fc.kernel"], transpose="kernel")
        >>> js.slots(state)["momentum"]["fc"]["kernel"].tolist()
        [[1.0], [2.0]]
    """
    theirs = _parameters(state_dict, names, rename or {})
    unused = dict.fromkeys(path for path, parameter in theirs.items() if parameter.tensors)
    arrange = _layout_converter(state, transpose, convert)
    sole_rule = len(states.find(state, RuleState)) == 1 and not unused

    def load(rule: RuleState, _: Groups) -> RuleState:
        own = _own_parameters(rule, theirs)
        for path in own:
            unused.pop(path, None)
        rule = _with_slots(rule, own, arrange)
        if strict:  # A state without slots does not list its leaves; a sole rule has them all.
            _check_hyperparams(rule, (theirs if sole_rule and not rule.slots else own).values())
        count = _step(rule, own.values()) if step is None else step
        return accessors.set_step_count(rule, count, opt=opt)

    state = states.rewrite(state, (RuleState,), load)
    if unused:
        raise _error(
            f"PyTorch has state for {some(theirs[path].name for path in unused)}, but no leaf "
            "of that name has any here. Use rename= to give its path, or None to drop it."
        )
    return state


def _error(message: str) -> ValueError:
    return ValueError(f"load_state_dict: {message}")


def _layout_converter(state: Any, transpose: Selector, convert: Convert | None) -> Convert:
    """A function that converts a PyTorch array to the layout of its leaf."""
    if not (rules := states.find(state, RuleState)):
        raise _error(f"expected the state of a jaxopt_suite rule, got a {type(state).__name__}")
    transpose = check_selector("load_state_dict", "transpose", transpose)
    kernels: set[str] = set()
    for tree in (_first_slot(rule) for rule, _ in rules if rule.slots):
        picked = select(transpose, tree, "load_state_dict: transpose")
        kernels.update(itertools.compress(tree.names, picked))

    def arrange(path: str, array: np.ndarray) -> np.ndarray:
        if path in kernels and array.ndim > 1:
            array = array.transpose(*range(2, array.ndim), 1, 0)
        return array if convert is None else convert(path, array)

    return arrange


def _first_slot(rule: RuleState) -> Tree:
    return Tree(next(iter(rule.slots.values()), ()))


def _parameters(
    state_dict: Mapping[str, Any], names: Sequence[str] | None, rename: Rename
) -> dict[str, _Parameter]:
    """The parameters in a state dict, under the paths of their leaves."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        got = some(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
        raise _error(
            f"expected an optimizer's state_dict(), with 'state' and 'param_groups'; got {got}"
        )
    groups = state_dict["param_groups"]
    members = [(index, group) for group in groups for index in group["params"]]
    if names is None:
        names = [name for group in groups for name in group.get("param_names", ())]
    if len(names := list(names)) != len(members):
        raise _error(
            f"the state dict has {len(members)} parameters, but {len(names)} names. Pass names=, "
            "in the order in which the optimizer was given the parameters, group after group."
        )
    if isinstance(rename, Mapping) and (stray := [name for name in rename if name not in names]):
        raise _error(f"rename has {some(stray)}, but the parameters are {some(names)}")

    found: dict[str, _Parameter] = {}
    for name, (index, group) in zip(names, members, strict=True):
        path = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
        if path is None:
            continue
        if (path := _slashed(path)) in found:
            raise _error(f"both {found[path].name!r} and {name!r} go to the leaf {path!r}")
        tensors = {k: x for k, x in state_dict["state"].get(index, {}).items() if x is not None}
        step = int(tensors.pop("step")) if "step" in tensors else None
        found[path] = _Parameter(name, group, tensors, step)
    return found


def _slashed(path: str) -> str:
    """Normalise both sides' paths to slashes, since a flat dict of weights may keep the dots."""
    return path.replace(".", "/")


def _own_parameters(rule: RuleState, theirs: Mapping[str, _Parameter]) -> dict[str, _Parameter]:
    """PyTorch's parameter for each leaf that has state in `rule`."""
    tree = _first_slot(rule)
    paths = [_slashed(p) for p, x in zip(tree.names, tree.leaves, strict=True) if x is not None]
    if missing := [path for path in paths if path not in theirs]:
        spare = some(x.name for path, x in theirs.items() if path not in paths) or "none"
        raise _error(
            f"no PyTorch parameter goes to the leaf {some(missing)}; left over are {spare}. "
            "Use rename= to pair them, or js.freeze for a leaf that is not trained."
        )
    return {path: theirs[path] for path in paths}


def _with_slots(rule: RuleState, own: Mapping[str, _Parameter], arrange: Convert) -> RuleState:
    spelling = _KEYS if "b1" in rule.hyperparams.values else _KEYS_WITHOUT_B1
    keys = {slot: spelling.get(slot, slot) for slot in rule.slots}
    for parameter in own.values():
        if parameter.tensors.keys() != set(keys.values()):
            has = some(parameter.tensors) or "no state, as if it never had a gradient"
            raise _error(
                f"this optimizer needs {some(keys.values())}, but {parameter.name!r} has {has}"
            )

    def value(key: str, path: str, old: jax.Array) -> np.ndarray:
        parameter = own[_slashed(path)]
        saved = _to_numpy(parameter.tensors[key])
        array = saved if key == "mu_product" else arrange(path, saved)
        if array.shape != old.shape:
            arranged = "" if array.shape == saved.shape else f", rearranged to {array.shape}"
            raise _error(
                f"{key} of {parameter.name!r} has shape {saved.shape}{arranged}, but the leaf "
                f"{path!r} needs {old.shape}; see transpose= and convert="
            )
        return array

    for slot, old in accessors.slots(rule).items():
        tree = Tree(old)
        leaves = zip(tree.names, tree.leaves, strict=True)
        new = tree.unflatten(None if x is None else value(keys[slot], p, x) for p, x in leaves)
        rule = accessors.set_slots(rule, **{slot: new})
    return rule


def _to_numpy(tensor: Any) -> np.ndarray:
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu().to_dense()  # SGD's momentum is sparse if its gradients are.
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def _step(rule: RuleState, parameters: Collection[_Parameter]) -> int:
    steps = {p.step: p.name for p in parameters if p.step is not None}
    # Only SGD, whose one entry is the momentum buffer, keeps no step.
    for p in parameters:
        if p.step is None and p.tensors.keys() != {"momentum_buffer"}:
            raise _error(f"{p.name!r} has no 'step'; pass step=")
    if len(steps) > 1:
        listed = ", ".join(f"{name!r} is at {step}" for step, name in list(steps.items())[:3])
        raise _error(
            f"the parameters' steps differ ({listed}), but a rule has one count. Put them in "
            "separate groups of a js.partition, or pass step= to choose one."
        )
    if not steps and rule.hyperparams.values.keys() != rule.hyperparams.overridden.keys():
        raise _error("the state dict has no step count, which a schedule needs; pass step=")
    return next(iter(steps), 1)  # Not 0, because SGD's first update is not dampened.


def _check_hyperparams(rule: RuleState, parameters: Collection[_Parameter]) -> None:
    values, constants = rule.hyperparams
    ours = {name: float(values[name]) for name in constants}
    if "weight_decay" not in values:
        ours["weight_decay"] = 0.0
    # Groups without decay may match our `mask`, which the state does not hold, so allow them.
    some_decay = any(p.group.get("weight_decay") for p in parameters)
    for parameter in parameters:
        theirs = {_HYPERPARAMS.get(key, key): x for key, x in parameter.group.items()}
        theirs.update(zip(("b1", "b2"), theirs.get("betas", ()), strict=False))
        if theirs.get("maximize"):
            raise _error("this run has maximize=True, whose momenta have the other sign")
        if some_decay and not theirs.get("weight_decay"):
            theirs.pop("weight_decay", None)
        for name, value in ours.items():
            if name in theirs and not math.isclose(value, float(theirs[name]), rel_tol=1e-6):
                raise _error(
                    f"the group of {parameter.name!r} has {name}={float(theirs[name]):g}, but this "
                    f"optimizer has {value:g}. Make it with PyTorch's values, using js.partition "
                    "where groups differ, or pass strict=False to change them on purpose."
                )
