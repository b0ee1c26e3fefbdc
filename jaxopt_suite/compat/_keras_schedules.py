"""Keras's serialised learning-rate schedules, which are the same in Keras 2 and 3."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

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
        return _in_whole_steps(convert, arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert Keras's {name} with {arguments}: {error}") from None


def as_rate(rate: Rate) -> Hyperparam:
    return schedule(rate) if isinstance(rate, Mapping) else rate


@dataclasses.dataclass(frozen=True)
class _Stretched:
    """`inner`, with `length` steps for each of its own."""

    inner: Callable[[ArrayLike], ArrayLike]
    length: float

    def __call__(self, step: ArrayLike) -> ArrayLike:
        return self.inner(jnp.asarray(step) / self.length)


def _is_fractional(steps: Any) -> bool:
    return isinstance(steps, float) and steps > 0 and not steps.is_integer()


def _in_whole_steps(convert: Callable[..., Schedule], arguments: dict[str, Any]) -> Any:
    """Keras takes lengths such as `0.1 * total`, and ours are whole, so stretch a length of 1."""
    warmup, target = arguments.get("warmup_steps", 0), arguments.get("warmup_target")
    key = "first_decay_steps" if "first_decay_steps" in arguments else "decay_steps"
    length = arguments.get(key, 0)
    is_fractional = _is_fractional(warmup) or _is_fractional(length)
    if is_fractional and warmup and target is not None:
        decay = _Stretched(_cosine(target, 1, arguments.get("alpha", 0.0)), length / warmup)
        start = arguments["initial_learning_rate"]
        return _Stretched(schedules.warmup(decay, 1, init_value=start), warmup)
    if _is_fractional(length):
        return _Stretched(convert(**arguments | {key: 1}), length)
    return convert(**arguments)


def _decay(
    ours: Callable[..., Schedule],
    initial_learning_rate: float,
    decay_steps: int,
    decay_rate: float,
    staircase: bool = False,
) -> Schedule:
    return ours(initial_learning_rate, decay_steps, decay_rate, staircase=staircase)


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
    "ExponentialDecay": functools.partial(_decay, schedules.exponential),
    "InverseTimeDecay": functools.partial(_decay, schedules.inverse_time),
    "PiecewiseConstantDecay": _piecewise_constant,
    "PolynomialDecay": _polynomial,
}
