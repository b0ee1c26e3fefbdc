"""Optimizers and schedules as plain data, and back.

A config is `{"version": 1, "optimizer": node}` or `{"version": 1, "schedule": node}`. A node is a
constructor's keyword arguments plus its name as `"type"`. Stored configs must open for ever, so a
change to the format, or to the name of an argument, needs a new version that still reads this one.
"""

import contextlib
import dataclasses
import inspect
import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxopt_suite import schedules
from jaxopt_suite.core import checks
from jaxopt_suite.core.foreign import Foreign, stage_of
from jaxopt_suite.core.from_rule import RuleOptions
from jaxopt_suite.core.optimizer import Optimizer, Stage, own_stage
from jaxopt_suite.core.rule import Rule
from jaxopt_suite.optimizers.adadelta import adadelta
from jaxopt_suite.optimizers.adagrad import adagrad
from jaxopt_suite.optimizers.adam import adam, adamw, amsgrad, lamb, nadam
from jaxopt_suite.optimizers.adamax import adamax
from jaxopt_suite.optimizers.ftrl import ftrl
from jaxopt_suite.optimizers.lars import lars
from jaxopt_suite.optimizers.lion import lion
from jaxopt_suite.optimizers.novograd import novograd
from jaxopt_suite.optimizers.rmsprop import rmsprop
from jaxopt_suite.optimizers.sgd import sgd
from jaxopt_suite.optimizers.sgld import sgld
from jaxopt_suite.schedules import Schedule
from jaxopt_suite.wrappers.accumulate import Accumulate, accumulate
from jaxopt_suite.wrappers.all_reduce import AllReduce, all_reduce
from jaxopt_suite.wrappers.average_weights import AverageWeights, average_weights
from jaxopt_suite.wrappers.clip import Clip, clip
from jaxopt_suite.wrappers.freeze import Freeze, freeze
from jaxopt_suite.wrappers.larc import Larc, larc
from jaxopt_suite.wrappers.loss_scale import LossScale, loss_scale
from jaxopt_suite.wrappers.partition import Partition, partition
from jaxopt_suite.wrappers.skip_nonfinite import SkipNonfinite, skip_nonfinite

Constructor = Callable[..., Any]

VERSION = 1
_MAX_DEPTH, _MAX_VALUES = 64, 200_000

_RULES: tuple[Constructor, ...] = (
    *(sgd, rmsprop, adam, adamw, amsgrad, nadam, adamax, adagrad),
    *(adadelta, ftrl, lion, lamb, lars, novograd, sgld),
)
WRAPPERS: dict[type[Stage], Constructor] = {
    Accumulate: accumulate,
    AllReduce: all_reduce,
    AverageWeights: average_weights,
    Clip: clip,
    Freeze: freeze,
    Larc: larc,
    LossScale: loss_scale,
    SkipNonfinite: skip_nonfinite,
}
_COMMON = tuple(RuleOptions.__annotations__)
# Arguments in which "0" is a name or a pattern, not a number, and no schedule belongs.
_LITERAL = ("selector", "mask", "weight_decay_mask", "trust_ratio_mask", "axis_name", "name")


def to_config(opt: optax.GradientTransformation | Schedule) -> dict[str, Any]:
    """A dict of strict JSON values from which `from_config` makes an equal optimizer or schedule.

    Raises:
        TypeError: If some part cannot be stored: a function, a traced value, a foreign
            transformation or a mask of a custom pytree type. The message gives its path.

    Example:
        >>> config = js.to_config(js.accumulate(js.adam(1e-3), 4))
        >>> config["optimizer"]["steps"], config["optimizer"]["opt"]["type"]
        (4, 'adam')
    """
    if isinstance(opt, Schedule):
        config = {"version": VERSION, "schedule": _encode(opt, "schedule")}
    else:
        config = {"version": VERSION, "optimizer": _encode(stage_of("to_config", opt), "optimizer")}
    _check_size("to_config", config)
    return config


def from_config(
    config: Mapping[str, Any], *, custom: Mapping[str, Constructor] | None = None
) -> Any:
    """The optimizer, or the schedule, that `config` describes. It imports and evaluates nothing.

    Args:
        config: From `to_config`, or written by hand. An argument left out takes its default, and a
            number may be spelled as YAML gives it: `"1e-3"`, or `4.0` for a count.
        custom: The constructors of your own rules, under the names that they give `from_rule`.

    Example:
        >>> config = {"version": 1, "optimizer": {"type": "adam", "learning_rate": "1e-3"}}
        >>> js.from_config(config) == js.adam(1e-3)
        True
    """
    if not isinstance(config, Mapping):
        hint = "; parse it first, as with json.loads" if isinstance(config, str | bytes) else ""
        raise TypeError(f"from_config: expected a dict, got {reprlib.repr(config)}{hint}")
    if not isinstance(custom, Mapping | None) or not all(map(callable, (custom or {}).values())):
        raise TypeError(f"from_config: custom must be a dict of constructors, got {custom!r}")
    _check_size("from_config", config)
    if "version" not in config:
        raise ValueError(f"from_config: the config has no 'version'; the current one is {VERSION}")
    if checks.count("from_config", "version", _as_number(config["version"])) > VERSION:
        raise ValueError(
            f"from_config: this config has format version {config['version']}, but this release "
            f"reads only up to version {VERSION}. Upgrade jaxopt_suite."
        )
    key, kind = ("schedule", Schedule) if "schedule" in config else ("optimizer", Optimizer)
    with _errors_at("the top level"):
        _check_keys("the config", config, ("version", key), required=(key,))
    own = {f"custom.{name}": make for name, make in (custom or {}).items()}
    if not isinstance(made := _decode(config[key], key, own), kind):
        raise TypeError(
            f"from_config: {key} must be a dict whose 'type' names the {key}, "
            f"got {reprlib.repr(config[key])}"
        )
    return made


def _check_size(who: str, config: Mapping[str, Any]) -> None:
    """Bound the work before any is done. YAML's aliases can make a small file endless."""
    pending: list[tuple[Any, int]] = [(config, 1)]
    seen = 0
    while pending:
        node, depth = pending.pop()
        seen += len(node)
        if depth > _MAX_DEPTH:
            raise ValueError(
                f"{who}: the config is nested over {_MAX_DEPTH} levels deep, or contains itself"
            )
        if seen > _MAX_VALUES:
            raise ValueError(f"{who}: the config is too large: it has over {_MAX_VALUES:,} values")
        items = node.values() if isinstance(node, Mapping) else node
        pending += [(x, depth + 1) for x in items if isinstance(x, Mapping | list | tuple)]


def _as_number(value: Any) -> Any:
    """The number that a string spells, such as `"1e-3"` or `"inf"`; anything else as it is."""
    if isinstance(value, str):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                return parse(value)
    return value


def _encode(value: Any, path: str, literal: bool = False) -> Any:
    def each(items: Any) -> list[Any]:
        return [_encode(x, f"{path}[{i}]", literal) for i, x in enumerate(items)]

    match value:
        case jax.core.Tracer():
            raise _unstorable(path, "a traced value")
        case jax.Array() | np.ndarray() | np.generic() if not value.shape:
            return _encode(value.item(), path, literal)
        case None | bool() | int():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case str():
            ambiguous = not literal and _as_number(value) is not value
            return {"type": "text", "value": value} if ambiguous else value
        case re.Pattern(pattern=str()):
            return {"type": "regex", "pattern": value.pattern, "flags": int(value.flags)}
        case Schedule() if not literal:
            return _encode_call(f"schedules.{value.name}", value.arguments, path)
        case Stage():
            return _encode_stage(value, path)
        case list() if type(value) is list:
            return each(value)
        case tuple() if type(value) is tuple:
            return {"type": "tuple", "items": each(value)}
        case dict() if type(value) is dict:
            if "type" in value or not all(isinstance(key, str) for key in value):
                return {"type": "dict", "items": each(map(list, value.items()))}
            return {key: _encode(x, f"{path}.{key}", literal) for key, x in value.items()}
    if callable(value) and jax.tree.leaves(value) == [value]:
        instead = "a regular expression or a dict of booleans" if literal else "js.schedules"
        raise _unstorable(path, "a function", f"; use {instead} instead")
    raise _unstorable(
        path, f"of type {type(value).__name__}", "; use plain dicts, lists and tuples"
    )


def _encode_stage(stage: Stage, path: str) -> dict[str, Any]:
    if isinstance(stage, Rule):
        # The name alone cannot tell: a user's own rule may be called "adam" too.
        home = str(getattr(stage.rule, "__module__", ""))
        prefix = "" if home.startswith("jaxopt_suite.optimizers.") else "custom."
        return _encode_call(prefix + stage.name, stage.arguments(), path)
    if isinstance(stage, Partition):
        # A list, since order matters and JSON and YAML writers sort a dict's keys.
        groups = [
            _encode_arguments(dict(name=name, selector=selector, opt=inner), f"{path}.groups[{i}]")
            for i, (name, selector, inner) in enumerate(stage.groups)
        ]
        return {"type": "partition", "groups": groups}
    if isinstance(stage, Foreign):
        raise _unstorable(path, "a foreign transformation", "; only js rules and wrappers can")
    fields = {f.name: getattr(stage, f.name) for f in dataclasses.fields(stage)}  # type: ignore[arg-type]
    fields["opt"] = fields.pop("inner")
    return _encode_call(WRAPPERS[type(stage)].__name__, fields, path)


def _encode_call(name: str, arguments: Mapping[str, Any], path: str) -> dict[str, Any]:
    if "type" in arguments:
        raise _unstorable(f"{path}.type", "named like the key that holds the rule's name")
    return {"type": name, **_encode_arguments(arguments, path)}


def _encode_arguments(arguments: Mapping[str, Any], path: str) -> dict[str, Any]:
    return {key: _encode(x, f"{path}.{key}", key in _LITERAL) for key, x in arguments.items()}


def _unstorable(path: str, what: str, advice: str = "") -> TypeError:
    return TypeError(f"to_config: {path} is {what}, so it cannot be stored{advice}")


def _partition(groups: list[dict[str, Any]]) -> Optimizer:
    keys = ("name", "selector", "opt")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise TypeError(f"partition: groups must be a list of dicts with the keys {keys}")
    named = {}
    for i, group in enumerate(groups):
        _check_keys(f"groups[{i}]", group, keys, required=keys)
        if not isinstance(group["name"], str) or group["name"] in named:
            raise ValueError(f"groups[{i}].name must be a new string, got {group['name']!r}")
        named[group["name"]] = (group["selector"], group["opt"])
    return partition(named)


_CONTAINERS: dict[str, Constructor] = {
    "dict": lambda items: dict(items),
    "regex": lambda pattern, flags=0: re.compile(pattern, checks.count("regex", "flags", flags, 0)),
    "text": lambda value: value,
    "tuple": lambda items: tuple(items),
}
_BUILT_IN: dict[str, Constructor] = {
    **{make.__name__: make for make in (*_RULES, *WRAPPERS.values())},
    "partition": _partition,
    **{f"schedules.{n}": getattr(schedules, n) for n in schedules.__all__ if n != "Schedule"},
}


def _decode(node: Any, path: str, custom: Mapping[str, Constructor], literal: bool = False) -> Any:
    if isinstance(node, list | tuple):
        return [_decode(x, f"{path}[{i}]", custom, literal) for i, x in enumerate(node)]
    if not isinstance(node, Mapping):
        if not isinstance(node, str | int | float | np.generic | None):
            raise TypeError(f"from_config: {path} is not plain data: {reprlib.repr(node)}")
        return node if literal else _as_number(node)

    name = node["type"] if isinstance(node.get("type"), str) else None
    arguments = {
        key: _decode(x, f"{path}.{key}", custom, literal or name == "text" or key in _LITERAL)
        for key, x in node.items()
        if name is None or key != "type"
    }
    if name is None:
        return arguments
    with _errors_at(path):
        if name in _CONTAINERS:
            return _call(name, _CONTAINERS[name], arguments)
        if literal:
            raise TypeError(f"expected a selector or a name, got a node of type {name!r}")
        if name in custom:
            return _call_custom(name, custom[name], arguments)
        if name.startswith("custom."):
            own = name.removeprefix("custom.")
            raise ValueError(f"{own!r} is a custom rule: pass custom={{{own!r}: its_constructor}}")
        if name not in _BUILT_IN:
            known = ", ".join([*custom, *_BUILT_IN])
            raise ValueError(f"unknown type {reprlib.repr(name)}; the types are {known}")
        return _call(name, _BUILT_IN[name], arguments)


@contextlib.contextmanager
def _errors_at(path: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError, re.error) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"from_config: at {path}: {error}") from error


def _keywords(make: Constructor) -> tuple[list[str], list[str], bool]:
    """The names of a constructor's arguments, the required ones, and whether it takes others."""
    parameters = inspect.signature(make).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    return [p.name for p in named], required, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _check_keys(
    owner: str, given: Collection[str], known: Collection[str], required: Collection[str] = ()
) -> None:
    if unknown := [key for key in given if key not in known]:
        listed = ", ".join(known)
        raise ValueError(f"{owner} has no key {reprlib.repr(unknown[0])}; its keys are {listed}")
    if missing := [key for key in required if key not in given]:
        raise ValueError(f"{owner} needs the key {missing[0]!r}")


def _call(name: str, make: Constructor, arguments: dict[str, Any]) -> Any:
    named, required, _ = _keywords(make)
    _check_keys(name, arguments, named, required)
    return make(**arguments)


def _call_custom(name: str, make: Constructor, arguments: dict[str, Any]) -> Any:
    """Call a user's constructor, which may fix some of its rule's arguments and not take them."""
    named, required, takes_more = _keywords(make)
    _check_keys(name, arguments, arguments, required)
    if takes_more and "learning_rate" not in named:  # It only forwards its keywords.
        named += [key for key in arguments if key not in _COMMON]

    def attempt(keys: list[str]) -> tuple[Any, list[str]]:
        """What `make` gives for these of the arguments, and which ones it then has wrong."""
        opt = make(**{key: x for key, x in arguments.items() if key in keys})
        if not isinstance(rule := own_stage(opt), Rule):
            raise TypeError(f"the constructor of {name} must return what js.from_rule does")
        has = rule.arguments()
        wrong = [k for k, x in arguments.items() if (has[k] != x if k in has else k not in keys)]
        # These are checked by `from_rule`, which may respell them.
        return opt, [key for key in wrong if not (key in keys and key in _COMMON)]

    opt, wrong = attempt(named)
    if wrong and takes_more:
        opt, wrong = attempt(named + wrong)
    if wrong:
        raise ValueError(
            f"the constructor of {name} does not make a rule with {wrong[0]}="
            f"{arguments[wrong[0]]!r}. It must take that keyword and hand it to js.from_rule as is."
        )
    return opt
