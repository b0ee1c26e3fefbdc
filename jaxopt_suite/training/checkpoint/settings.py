"""An optimizer's arguments as plain data, to tell which have changed since a checkpoint.

Unlike its config, these exist for every optimizer: a function is recorded only as being one.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import optax

from jaxopt_suite.core.foreign import Foreign, stage_of
from jaxopt_suite.core.optimizer import Stage
from jaxopt_suite.core.rule import Rule
from jaxopt_suite.schedules import Schedule
from jaxopt_suite.wrappers.partition import Partition

Settings = dict[str, dict[str, Any]]
"""For each partition group, or `""`, the arguments of its rule and its wrappers by name."""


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
    settings: Settings = {}
    for group, stage in stages(opt):
        if isinstance(stage, Rule):
            arguments = {"the rule": stage.name, **stage.arguments()}
        elif isinstance(stage, Foreign | Partition) or not dataclasses.is_dataclass(stage):
            continue
        else:
            names = (field.name for field in dataclasses.fields(stage) if field.name != "inner")
            arguments = {f"{type(stage).__name__}.{name}": getattr(stage, name) for name in names}
        settings.setdefault(group, {}).update({k: _plain(x) for k, x in arguments.items()})
    return settings


def changes(old: Settings, new: Mapping[str, Any], group: str) -> Iterator[tuple[str, Any, Any]]:
    """Each name whose value in `new` is not what it was, in that group or in the only one."""
    for name, value in new.items():
        before = {g: arguments[name] for g, arguments in old.items() if name in arguments}
        values = [before[group]] if group in before else list(before.values())
        if values and value not in values:
            yield name, values[0], value


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Schedule):
        given = (f"{k}={_plain(x)}" for k, x in value.arguments.items())
        return f"{value.name}({', '.join(given)})"
    if isinstance(value, tuple | list):
        return [_plain(x) for x in value]
    return "a function" if callable(value) else "a tree"
