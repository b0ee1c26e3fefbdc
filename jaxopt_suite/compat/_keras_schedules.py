"""Keras's serialised learning-rate schedules, which are the same in Keras 2 and 3."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxopt_suite import schedules
from jaxopt_suite.core import checks
from jaxopt_suite.schedules import Schedule


def schedule(config: Mapping[str, Any]) -> Schedule:
    """The schedule that `keras.optimizers.schedules.serialize` described in `config`.

    >>> cosine = {"initial_learning_rate": 0.1, "decay_steps": 100}
    >>> schedule({"class_name": "CosineDecay", "config": cosine}) == js.schedules.cosine(0.1, 100)
    True
    """
    if not isinstance(config, Mapping) or not isinstance(config.get("config"), Mapping):
        raise TypeError(
            "a Keras schedule must be the dict from keras.optimizers.schedules.serialize, "
            f"with the keys 'class_name' and 'config'; got {config!r}"
        )
    name = checks.choice("Keras schedule", "class_name", config.get("class_name"), _CLASSES)
    _check_keys(f"Keras's serialised {name}", config, _ENVELOPE)
    if config.get("registered_name") and not str(config.get("module")).startswith(_KERAS):
        raise ValueError(
            f"{config['registered_name']!r} is a custom schedule, not Keras's {name}; "
            "write it as a function of the step"
        )
    convert = _CLASSES[name]
    parameters = inspect.signature(convert).parameters
    arguments = {key: _plain(value) for key, value in config["config"].items() if key != "name"}
    _check_keys(f"Keras's {name}", arguments, list(parameters))
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ValueError(f"Keras's {name} needs {key!r} in its config")
    try:
        return convert(**arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert Keras's {name} with {arguments}: {error}") from None


def _check_keys(owner: str, given: Mapping[str, Any], known: list[str]) -> None:
    for key in given:
        if key not in known:
            raise ValueError(f"{owner} has no key {key!r}; its keys are {', '.join(known)}")


def _plain(value: Any) -> Any:
    """`value` without the dict that Keras wraps around a tuple, an array or a tensor."""
    match value:
        case {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": {"value": inner}}:
            return inner
    return value


def _exponential(
    initial_learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Schedule:
    return schedules.exponential(initial_learning_rate, decay_steps, decay_rate, 0, staircase)


def _inverse_time(
    initial_learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Schedule:
    return schedules.inverse_time(
        initial_learning_rate, decay_steps, decay_rate, staircase=staircase
    )


def _piecewise_constant(boundaries: list[float], values: list[float]) -> Schedule:
    # In Keras a boundary is the last step of the old value; here it is the first of the new one.
    last_steps = [checks.static_number("piecewise_constant", "boundaries", b) for b in boundaries]
    return schedules.piecewise_constant([math.floor(step) + 1 for step in last_steps], values)


def _polynomial(
    initial_learning_rate: float,
    decay_steps: int,
    end_learning_rate: float = 1e-4,
    power: float = 1.0,
    cycle: bool = False,
) -> Schedule:
    return schedules.polynomial(
        initial_learning_rate, end_learning_rate, power, decay_steps, cycle=cycle
    )


def _cosine(
    initial_learning_rate: float,
    decay_steps: int,
    alpha: float = 0.0,
    warmup_target: float | None = None,
    warmup_steps: int = 0,
) -> Schedule:
    if warmup_target is None:  # Keras then ignores warmup_steps
        return schedules.cosine(initial_learning_rate, decay_steps, alpha)
    decay = schedules.cosine(warmup_target, decay_steps, alpha)
    return schedules.warmup(decay, warmup_steps, init_value=initial_learning_rate)


def _cosine_restarts(
    initial_learning_rate: float,
    first_decay_steps: int,
    t_mul: float = 2.0,
    m_mul: float = 1.0,
    alpha: float = 0.0,
) -> Schedule:
    return schedules.cosine_restarts(
        initial_learning_rate, first_decay_steps, alpha, period_factor=t_mul, peak_factor=m_mul
    )


_CLASSES: dict[str, Callable[..., Schedule]] = {
    "CosineDecay": _cosine,
    "CosineDecayRestarts": _cosine_restarts,
    "ExponentialDecay": _exponential,
    "InverseTimeDecay": _inverse_time,
    "PiecewiseConstantDecay": _piecewise_constant,
    "PolynomialDecay": _polynomial,
}
_ENVELOPE = ["class_name", "config", "module", "registered_name", "shared_object_id"]
_KERAS = ("keras.", "tf_keras.", "tensorflow.")
