"""What Keras 2 and 3 share: classes with `from_config`, and the dicts from `serialize`."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxopt_suite.core import checks
from jaxopt_suite.core.optimizer import Optimizer

_ENVELOPE = ("class_name", "config", "module", "registered_name", "shared_object_id")
_KERAS = ("keras.", "tf_keras.", "tensorflow.")


class KerasClass:
    """A function that stands in for an optimizer class.

    Args:
        make: The function. It hands its `*args` and `**kwargs` on to `base`.
        base: The stand-in for the base class, whose keyword arguments complete the signature.
        aliases: Keys that mean another argument in a config than they do in a call.
    """

    __name__: str

    def __init__(
        self,
        make: Callable[..., Optimizer],
        base: Callable[..., Optimizer] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        functools.update_wrapper(self, make)
        self._make, self._aliases = make, {"lr": "learning_rate", **(aliases or {})}
        if base is not None:
            own = inspect.signature(make).parameters.values()
            merged = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            for p in inspect.signature(base).parameters.values():
                if p.kind is not p.POSITIONAL_ONLY:
                    merged.setdefault(p.name, p)
            self.__signature__ = inspect.Signature([*merged.values()], return_annotation=Optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Optimizer:
        return self._make(*args, **kwargs)

    def from_config(self, config: Mapping[str, Any]) -> Optimizer:
        """The optimizer that a Keras optimizer's `get_config()` describes."""
        if not isinstance(config, Mapping):
            raise TypeError(f"{self.__name__}.from_config: expected a dict, got {config!r}")
        return self(**{self._aliases.get(key, key): _plain(x) for key, x in config.items()})

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__name__}"


def deserialize_from(namespace: Mapping[str, Any], config: Mapping[str, Any]) -> Optimizer:
    """The optimizer in a dict from `serialize`, made by its class in a module's `namespace`."""
    classes = {name: x for name, x in namespace.items() if isinstance(x, KerasClass)}
    name, arguments = open_serialized("optimizer", config, classes)
    return classes[name].from_config(arguments)


def open_serialized(
    kind: str, config: Mapping[str, Any], classes: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """The class name and the arguments in a dict from one of Keras's `serialize` functions."""
    if not isinstance(config, Mapping) or not isinstance(config.get("config"), Mapping):
        raise TypeError(
            f"a Keras {kind} must be the dict from Keras's serialize, "
            f"with the keys 'class_name' and 'config'; got {config!r}"
        )
    name = checks.choice(f"Keras {kind}", "class_name", config.get("class_name"), classes)
    checks.keys(f"Keras's serialised {name}", config, _ENVELOPE)
    if config.get("registered_name") and not str(config.get("module")).startswith(_KERAS):
        raise ValueError(
            f"{config['registered_name']!r} is a custom {kind}, not Keras's {name}; "
            "its code is not in the dict, so it must be ported by hand"
        )
    return name, {key: _plain(value) for key, value in config["config"].items()}


def _plain(value: Any) -> Any:
    """`value` without the dict that Keras wraps around a tuple, an array or a tensor."""
    match value:
        case {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": {"value": inner}}:
            return inner
    return value
