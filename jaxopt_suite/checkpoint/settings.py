"""An optimizer's arguments as plain data, to tell which have changed since a checkpoint.

Unlike its config, these exist for every optimizer: a function is recorded only as being one.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxopt_suite.config import WRAPPERS
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import Stage
from jaxopt_suite.core.rule import Rule
from jaxopt_suite.core.selectors import is_function
from jaxopt_suite.core.tree import leaves_with_paths, show
from jaxopt_suite.schedules import Schedule
from jaxopt_suite.wrappers.partition import Partition

Settings = dict[str, dict[str, Any]]
"""For each partition group, or `""`, the arguments of its rule and its wrappers by name."""

RULE = "type"


def stages(opt: optax.GradientTransformation | None) -> list[tuple[str, Stage]]:
    """Each stage, with its group."""

    def walk(stage: Stage, groups: tuple[str, ...]) -> Iterator[tuple[str, Stage]]:
        yield "/".join(groups), stage
        if isinstance(stage, Partition):
            for group in stage.groups:
                yield from walk(group.stage, (*groups, group.name))
        else:
            for child in stage.children():
                yield from walk(child, groups)

    return [] if opt is None else list(walk(stage_of("checkpoint", opt), ()))


def settings_of(opt: optax.GradientTransformation | None) -> Settings:
    """The arguments under their public names, as in `b1` and `clip.global_norm`."""
    settings: Settings = {}

    def record(group: str, name: str, value: Any) -> None:
        arguments = settings.setdefault(group, {})
        while name in arguments:  # Two wrappers of a kind.
            name = f"inner {name}"
        arguments[name] = _plain(value)

    for group, stage in stages(opt):
        if isinstance(stage, Rule):
            for name, value in {RULE: stage.name, **stage.arguments()}.items():
                record(group, name, value)
        elif isinstance(stage, Partition):
            for part in stage.groups:
                record(
                    f"{group}/{part.name}" if group else part.name,
                    "partition.selector",
                    part.selector,
                )
        elif (wrapper := WRAPPERS.get(type(stage))) and dataclasses.is_dataclass(stage):
            for field in dataclasses.fields(stage):
                if field.name != "inner":
                    record(group, f"{wrapper.__name__}.{field.name}", getattr(stage, field.name))
    return settings


def changes(old: Settings, new: Mapping[str, Any], group: str) -> Iterator[tuple[str, Any, Any]]:
    """Each name whose value in `new` is not what it was, in that group or in the only one."""
    for name, value in new.items():
        before = {g: arguments[name] for g, arguments in old.items() if name in arguments}
        values = [before[group]] if group in before else list(before.values())
        if values and value not in values:
            yield name, *_differing(values[0], value)


def _differing(old: Any, new: Any) -> tuple[Any, Any]:
    """Of two masks, the first few entries in which they differ. Other values stay whole."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old, new
    names = [name for name in old | new if old.get(name) != new.get(name)][:3]
    return {name: old.get(name) for name in names}, {name: new.get(name) for name in names}


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Schedule):
        given = (f"{k}={_plain(x)}" for k, x in value.arguments.items())
        return f"{value.name}({', '.join(given)})"
    if isinstance(value, re.Pattern):
        return value.pattern
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not np.iscomplexobj(value):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [_plain(x) for x in value]
    leaves = leaves_with_paths(value)
    if all(path for path, _ in leaves) and not is_function(value):
        return {show(path): _plain(x) for path, x in leaves}
    return "a function" if callable(value) else "an object"
