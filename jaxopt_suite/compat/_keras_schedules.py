"""Keras's serialised learning-rate schedules, which are the same in Keras 2 and 3."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxopt_suite import schedules
from jaxopt_suite.compat._keras import open_serialized
from jaxopt_suite.core import checks
from jaxopt_suite.core.hyperparams import Hyperparam
from jaxopt_suite.schedules import Schedule

Rate = Hyperparam | Mapping[str, Any]
"""A learning rate as any rule takes it, or a serialised Keras schedule."""


def schedule(config: Mapping[str, Any]) -> Schedule:
    """The schedule that `keras.optimizers.schedules.serialize` described in `config`.

    >>> cosine = {"initial_learning_rate": 0.1, "decay_steps": 100}
    >>> schedule({"class_name": "CosineDecay", "config": cosine}) == js.schedules.cosine(0.1, 100)
    True
    """
    name, arguments = open_serialized("schedule", config, _CLASSES)
    convert = _CLASSES[name]
    parameters = inspect.signature(convert).parameters
    arguments.pop("name", None)
    required = [key for key, p in parameters.items() if p.default is p.empty]
    checks.keys(f"Keras's {name}", arguments, parameters, required)
    try:
        return convert(**arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert Keras's {name} with {arguments}: {error}") from None


def as_rate(rate: Rate) -> Hyperparam:
    return schedule(rate) if isinstance(rate, Mapping) else rate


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
