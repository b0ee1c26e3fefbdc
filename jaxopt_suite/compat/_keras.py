"""What Keras 2 and 3 share: classes with `from_config`, and the dicts from `serialize`."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxopt_suite.core import checks
from jaxopt_suite.core.optimizer import Optimizer

_ENVELOPE = (
    *("class_name", "config", "module", "registered_name", "shared_object_id"),
    *("build_config", "compile_config", "__passive_serialization__"),
)
_KERAS = ("keras", "tf_keras", "tensorflow")

Config = dict[str, Any]
Adapt = Callable[[Config], Config]
Rule = functools.partial[Optimizer]
"""One of our constructors, with the options that a class chooses and without a learning rate."""


class KerasClass:
    """A function that stands in for an optimizer class. `adapt` turns a config into arguments."""

    __name__: str

    def __init__(self, make: Callable[..., Optimizer], adapt: Adapt = dict) -> None:
        functools.update_wrapper(self, make)
        self._make, self._adapt = make, adapt

    def __call__(self, *args: Any, **kwargs: Any) -> Optimizer:
        return self._make(*args, **kwargs)

    def from_config(self, config: Mapping[str, Any]) -> Optimizer:
        """The optimizer that a Keras optimizer's `get_config()` describes."""
        if not isinstance(config, Mapping):
            raise TypeError(f"{self.__name__}.from_config: expected a dict, got {config!r}")
        arguments = {key: _plain(x) for key, x in config.items()}
        if "lr" in arguments:
            arguments["learning_rate"] = arguments.pop("lr")
        return self(**self._adapt(arguments))

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__name__}"


def subclass(
    base: Callable[..., Optimizer], choose_rule: Any, adapt: Adapt, name_at: int | None = None
) -> KerasClass:
    """A class that calls `base(name, choose_rule(...), ...)`, each with its own arguments.

    It takes `learning_rate`, then the arguments of `choose_rule`, and then the rest of `base`'s.
    Where both have one, the default is `choose_rule`'s. `name_at` adds a `name` at that position.
    """
    choose_rule = inspect.unwrap(choose_rule)  # It may be a class of the other Keras.
    of_rule = inspect.signature(choose_rule).parameters
    _, _, *of_base = inspect.signature(base).parameters.values()
    own = {"learning_rate": of_base[0], **of_rule}
    parameters = [*own.values(), *(p for p in of_base if p.name not in own)]
    if name_at is not None:
        name = parameters[0].replace(name="name", default=choose_rule.__name__, annotation=str)
        parameters.insert(name_at, name)
    signature = inspect.Signature(parameters, return_annotation=Optimizer)

    @functools.wraps(choose_rule)
    def make(*args: Any, **kwargs: Any) -> Optimizer:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        rule = choose_rule(**{name: given.arguments[name] for name in of_rule})
        options = {p.name: given.arguments[p.name] for p in of_base}
        ours = options.pop("ours")
        return base(choose_rule.__name__, rule, **options, **ours)

    make.__module__ = base.__module__
    vars(make)["__signature__"] = signature
    return KerasClass(make, adapt)


def open_serialized(
    kind: str, config: Mapping[str, Any], classes: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """The class name and the arguments in a dict from one of Keras's `serialize` functions."""
    if not isinstance(config, Mapping) or not isinstance(config.get("config"), Mapping):
        raise TypeError(
            f"a Keras {kind} must be the dict from Keras's serialize, "
            f"with the keys 'class_name' and 'config'; got {config!r}"
        )
    custom = _custom_name(config)
    if custom:
        raise ValueError(
            f"{custom!r} is a custom {kind}, not one of Keras's; "
            "its code is not in the dict, so it must be ported by hand"
        )
    name = checks.choice(f"Keras {kind}", "class_name", config.get("class_name"), classes)
    checks.keys(f"Keras's serialised {name}", config, _ENVELOPE)
    return name, {key: _plain(value) for key, value in config["config"].items()}


def _custom_name(config: Mapping[str, Any]) -> str | None:
    """The name of the class, if it is a user's. Keras 2 registers its own as "Custom>" too."""
    name, registered = str(config.get("class_name")), config.get("registered_name")
    if ">" in name and not name.startswith("Custom>"):
        return name
    if "module" in config:
        return None if str(config["module"]).partition(".")[0] in _KERAS else registered
    return None if registered in (name, f"Custom>{name}") else registered


def _plain(value: Any) -> Any:
    """`value` without the dicts that Keras wraps around tuples, arrays and tensors."""
    match value:
        case (
            {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": {"value": inner}}
            | {"class_name": "__tuple__", "config": inner}
            | {"class_name": "__tuple__", "items": inner}
        ):
            return _plain(inner)
        case list():
            return [_plain(item) for item in value]
    return value
