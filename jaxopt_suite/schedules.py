"""Schedules that compare by value, pickle and serialise.

Each is a function from the step, counted from 0, to a value; any numeric hyperparameter takes one.
Positions within a staircase, cycle or period are found in integers, so that float32 rounding
never moves a boundary.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxopt_suite.core import checks
from jaxopt_suite.core.checks import FINITE, NON_NEGATIVE, POSITIVE
from jaxopt_suite.core.values import ByValue

__all__ = [
    "Schedule",
    "constant",
    "cosine",
    "cosine_restarts",
    "exponential",
    "inverse_polynomial",
    "inverse_time",
    "piecewise_constant",
    "polynomial",
    "strided",
    "transformer",
    "warmup",
    "warmup_stable_decay",
]

_LAST_STEP = 2**31 - 1  # where a step counter saturates
_FORMULAS: dict[str, Callable[..., ArrayLike]] = {}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Schedule(ByValue):
    """A schedule, stored as the name and the arguments of the constructor that made it.

    Call it on a step or an array of steps. Steps are clamped to [0, 2³¹ − 1].

    >>> js.schedules.constant(0.5)
    constant(value=0.5)
    """

    name: str
    arguments: dict[str, Any]

    def __call__(self, step: ArrayLike) -> jax.Array:
        steps = _clamp(step)
        value = _FORMULAS[self.name](steps, **self.arguments)
        return jnp.broadcast_to(jnp.asarray(value, jnp.result_type(float)), steps.shape)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})"


def _clamp(step: ArrayLike) -> jax.Array:
    """`step` as int32, or as a float of full width if it is fractional."""
    if isinstance(step, int):
        step = min(max(step, 0), _LAST_STEP)
    steps = step if isinstance(step, jax.Array) else np.asarray(step)
    if jnp.issubdtype(steps.dtype, jnp.floating):
        return jnp.clip(jnp.asarray(steps, jnp.result_type(float)), 0, _LAST_STEP)
    if not jnp.issubdtype(steps.dtype, jnp.integer):
        raise TypeError(f"a schedule takes a step or an array of steps, got {step!r}")
    return jnp.asarray(steps.clip(0, min(jnp.iinfo(steps.dtype).max, _LAST_STEP)), jnp.int32)


def _formula(function: Callable[..., ArrayLike]) -> Callable[..., ArrayLike]:
    """Register `_name(step, **arguments)` as the formula of the schedule called `name`."""
    _FORMULAS[function.__name__.removeprefix("_")] = function
    return function


def _steps(owner: str, name: str, value: Any, minimum: int = 1) -> int:
    steps = checks.count(owner, name, value, minimum)
    if steps > _LAST_STEP:
        raise ValueError(f"{owner}: {name} must be at most {_LAST_STEP}, got {value!r}")
    return steps


def _optional(owner: str, name: str, value: Any) -> Any:
    return None if value is None else checks.number(owner, name, value)


def _number_or_schedule(owner: str, name: str, value: Any) -> Any:
    return value if callable(value) else checks.number(owner, name, value)


def _at(value: Any, step: jax.Array) -> jax.Array:
    return value(step) if callable(value) else value


def _real(step: jax.Array) -> jax.Array:
    return step.astype(jnp.result_type(float))


def _periods(step: jax.Array, length: int, staircase: bool) -> jax.Array:
    return _real(step // length) if staircase else _real(step) / length


def constant(value: ArrayLike) -> Schedule:
    """`value` at every step."""
    return Schedule("constant", dict(value=checks.number("constant", "value", value)))


@_formula
def _constant(step: jax.Array, value: float) -> ArrayLike:
    return value


def exponential(
    init_value: ArrayLike,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: ArrayLike | None = None,
) -> Schedule:
    """`init_value * decay_rate ** (step / transition_steps)`, as `optax.exponential_decay`.

    Args:
        init_value: The value at step 0.
        transition_steps: How many steps it takes to multiply the value by `decay_rate`.
        decay_rate: Positive; above 1 the value grows.
        transition_begin: Hold `init_value` for this many steps first.
        staircase: Round the exponent down.
        end_value: A bound at which the value stops.

    >>> js.schedules.exponential(1.0, 10, 0.5, staircase=True)(np.array([9, 10, 20])).tolist()
    [1.0, 0.5, 0.25]
    """
    name = "exponential"
    arguments = dict(
        init_value=checks.number(name, "init_value", init_value),
        transition_steps=_steps(name, "transition_steps", transition_steps),
        decay_rate=checks.static_number(name, "decay_rate", decay_rate, POSITIVE),
        transition_begin=_steps(name, "transition_begin", transition_begin, 0),
        staircase=checks.flag(name, "staircase", staircase),
        end_value=_optional(name, "end_value", end_value),
    )
    return Schedule(name, arguments)


@_formula
def _exponential(
    step: jax.Array,
    transition_steps: int,
    transition_begin: int,
    staircase: bool,
    **options: Any,
) -> ArrayLike:
    periods = _periods(step - transition_begin, transition_steps, staircase)
    return optax.exponential_decay(transition_steps=1, **options)(periods)


def inverse_time(
    init_value: ArrayLike | optax.Schedule,
    transition_steps: int,
    decay_rate: ArrayLike,
    *,
    staircase: bool = False,
) -> Schedule:
    """`init_value / (1 + decay_rate * step / transition_steps)`.

    `staircase` rounds `step / transition_steps` down. `init_value` may itself be a schedule:
    `inverse_time(rate, 1, d)` is Keras 2's `decay=d` and PyTorch Adagrad's `lr_decay=d`.

    >>> js.schedules.inverse_time(1.0, 8, 1.0)(np.array([0, 8, 24])).tolist()
    [1.0, 0.5, 0.25]
    """
    name = "inverse_time"
    arguments = dict(
        init_value=_number_or_schedule(name, "init_value", init_value),
        transition_steps=_steps(name, "transition_steps", transition_steps),
        decay_rate=checks.number(name, "decay_rate", decay_rate, NON_NEGATIVE),
        staircase=checks.flag(name, "staircase", staircase),
    )
    return Schedule(name, arguments)


@_formula
def _inverse_time(
    step: jax.Array, init_value: Any, transition_steps: int, decay_rate: float, staircase: bool
) -> ArrayLike:
    return _at(init_value, step) / (1 + decay_rate * _periods(step, transition_steps, staircase))


def piecewise_constant(boundaries: Sequence[int], values: Sequence[ArrayLike]) -> Schedule:
    """`values[0]` at first, then `values[i + 1]` from step `boundaries[i]` on.

    As in optax, a boundary step has the new value; in Keras it keeps the old one.

    >>> js.schedules.piecewise_constant([10], [1.0, 0.25])(np.array([9, 10])).tolist()
    [1.0, 0.25]
    """
    name = "piecewise_constant"
    starts = _each(_steps, name, "boundaries", boundaries, 0)
    levels = _each(checks.number, name, "values", values, FINITE)
    if starts != sorted(starts):
        raise ValueError(f"{name}: boundaries must be in ascending order, got {starts}")
    if len(levels) != len(starts) + 1:
        raise ValueError(
            f"{name}: {len(starts)} boundaries need {len(starts) + 1} values, got {len(levels)}"
        )
    return Schedule(name, dict(boundaries=starts, values=levels))


def _each(check: Callable[..., Any], owner: str, name: str, items: Any, bound: Any) -> list[Any]:
    if not isinstance(items, list | tuple | range) and getattr(items, "ndim", None) != 1:
        raise TypeError(f"{owner}: {name} must be a list of numbers, got {items!r}")
    return [check(owner, f"{name}[{i}]", item, bound) for i, item in enumerate(items)]


@_formula
def _piecewise_constant(step: jax.Array, boundaries: list[int], values: list[float]) -> ArrayLike:
    return jnp.asarray(values)[_passed(np.array(boundaries, np.int32), step)]


def _passed(boundaries: np.ndarray, step: jax.Array) -> jax.Array:
    """How many of the sorted `boundaries` are at or before `step`."""
    return jnp.searchsorted(boundaries, step, side="right", method="scan_unrolled")


def polynomial(
    init_value: ArrayLike,
    end_value: ArrayLike,
    power: ArrayLike,
    transition_steps: int,
    transition_begin: int = 0,
    *,
    cycle: bool = False,
) -> Schedule:
    """`(init_value - end_value) * (1 - step / transition_steps) ** power + end_value`.

    The same as `optax.polynomial_schedule`, with Keras's `cycle` added.

    Args:
        init_value: The value at step 0.
        end_value: The value from `transition_steps` on.
        power: 1 is a straight line.
        transition_steps: How long the decay lasts.
        transition_begin: Hold `init_value` for this many steps first.
        cycle: Do not stop at the end: stretch the decay to the next multiple of
            `transition_steps`, so that each multiple has `end_value`.

    >>> js.schedules.polynomial(1.0, 0.0, 2, 8)(np.array([0, 4, 8, 12])).tolist()
    [1.0, 0.25, 0.0, 0.0]
    """
    name = "polynomial"
    arguments = dict(
        init_value=checks.number(name, "init_value", init_value),
        end_value=checks.number(name, "end_value", end_value),
        power=checks.number(name, "power", power, POSITIVE),
        transition_steps=_steps(name, "transition_steps", transition_steps),
        transition_begin=_steps(name, "transition_begin", transition_begin, 0),
        cycle=checks.flag(name, "cycle", cycle),
    )
    return Schedule(name, arguments)


@_formula
def _polynomial(
    step: jax.Array,
    init_value: float,
    end_value: float,
    power: float,
    transition_steps: int,
    transition_begin: int,
    cycle: bool,
) -> ArrayLike:
    # Count the steps left, in integers. Once compiled, optax's `1 - step / transition_steps`
    # can miss 0 by a rounding error, which a fractional power magnifies or turns into NaN.
    step = jnp.maximum(step - transition_begin, 0)
    left = jnp.maximum(transition_steps - step, 0)
    if cycle:
        left = jnp.where(step == 0, left, -step % transition_steps)
    return (init_value - end_value) * (_real(left) / (_real(step) + left)) ** power + end_value


def cosine(
    init_value: ArrayLike,
    decay_steps: int,
    alpha: ArrayLike = 0.0,
    exponent: ArrayLike = 1.0,
    *,
    transition_begin: int = 0,
) -> Schedule:
    """Half a cosine wave down to `alpha * init_value`, as `optax.cosine_decay_schedule`.

    Args:
        init_value: The value at step 0.
        decay_steps: How long the decay lasts.
        alpha: The final value, as a fraction of `init_value`.
        exponent: The wave, which runs from 1 to 0, is raised to this power.
        transition_begin: Hold `init_value` for this many steps first.

    >>> js.schedules.cosine(1.0, 100, alpha=0.25)(np.array([0, 100, 200])).tolist()
    [1.0, 0.25, 0.25]
    """
    name = "cosine"
    arguments = dict(
        init_value=checks.number(name, "init_value", init_value),
        decay_steps=_steps(name, "decay_steps", decay_steps),
        alpha=checks.number(name, "alpha", alpha, NON_NEGATIVE),
        exponent=checks.number(name, "exponent", exponent, POSITIVE),
        transition_begin=_steps(name, "transition_begin", transition_begin, 0),
    )
    return Schedule(name, arguments)


@_formula
def _cosine(step: jax.Array, transition_begin: int, **options: Any) -> ArrayLike:
    return optax.cosine_decay_schedule(**options)(_real(jnp.maximum(step - transition_begin, 0)))


def cosine_restarts(
    init_value: ArrayLike,
    decay_steps: int,
    alpha: ArrayLike = 0.0,
    *,
    period_factor: float = 2.0,
    peak_factor: ArrayLike = 1.0,
) -> Schedule:
    """Cosine decay with warm restarts (SGDR; Loshchilov and Hutter, 2017).

    Period i lasts `decay_steps * period_factor ** i` steps. At the fraction x of it, the value is
    `init_value * (alpha + (1 - alpha) * peak_factor ** i * (1 + cos(pi * x)) / 2)`.
    A boundary step starts the new period.

    >>> js.schedules.cosine_restarts(1.0, 10, peak_factor=0.5)(np.array([0, 10, 30])).tolist()
    [1.0, 0.5, 0.25]
    """
    name = "cosine_restarts"
    growth = checks.static_number(name, "period_factor", period_factor)
    if growth != 1 and growth < 1.001:  # Keeps the table of restarts in `_locate` small.
        raise ValueError(f"{name}: period_factor must be 1, or at least 1.001, got {growth!r}")
    arguments = dict(
        init_value=checks.number(name, "init_value", init_value),
        decay_steps=_steps(name, "decay_steps", decay_steps),
        alpha=checks.number(name, "alpha", alpha, NON_NEGATIVE),
        period_factor=growth,
        peak_factor=checks.number(name, "peak_factor", peak_factor, NON_NEGATIVE),
    )
    return Schedule(name, arguments)


@_formula
def _cosine_restarts(
    step: jax.Array,
    init_value: float,
    decay_steps: int,
    alpha: float,
    period_factor: float,
    peak_factor: float,
) -> ArrayLike:
    period, fraction = _locate(step, decay_steps, period_factor)
    wave = optax.cosine_decay_schedule(peak_factor ** _real(period), 1)(fraction)
    return init_value * (alpha + (1 - alpha) * wave)


def _locate(step: jax.Array, length: int, growth: float) -> tuple[jax.Array, jax.Array]:
    """Which of the growing periods `step` is in, and how far through it."""
    if growth == 1:
        return step // length, _real(step % length) / length
    # A float32 logarithm can put a boundary step in the wrong period, so tabulate in float64.
    count = int(math.log(1 / growth + (1 - 1 / growth) * _LAST_STEP / length, growth)) + 2
    lengths = length * growth ** np.arange(count)
    starts = np.concatenate([[0], np.cumsum(lengths[:-1])])
    first_steps = np.ceil(starts * (1 - 1e-12))  # 10 + 10 * 1.1 is 21, not just above it
    first_steps = first_steps[first_steps <= _LAST_STEP].astype(np.int32)
    period = _passed(first_steps[1:], step)
    lead = jnp.asarray(first_steps - starts[: len(first_steps)])[period]
    elapsed = _real(step - jnp.asarray(first_steps)[period]) + lead
    return period, elapsed * jnp.asarray(1 / lengths)[period]


def inverse_polynomial(
    init_value: ArrayLike, end_value: ArrayLike, power: ArrayLike, transition_steps: int
) -> Schedule:
    """`init_value / (1 + s * step) ** power`, a decay that never stops.

    s is chosen so that the value at step `transition_steps` is `end_value`.

    >>> print(f"{js.schedules.inverse_polynomial(1.0, 0.1, 0.5, 100)(100):.3f}")
    0.100
    """
    name = "inverse_polynomial"
    first = checks.number(name, "init_value", init_value, POSITIVE)
    below = checks.Interval(0, first, "(]") if isinstance(first, float) else POSITIVE
    arguments = dict(
        init_value=first,
        end_value=checks.number(name, "end_value", end_value, below),
        power=checks.number(name, "power", power, POSITIVE),
        transition_steps=_steps(name, "transition_steps", transition_steps),
    )
    return Schedule(name, arguments)


@_formula
def _inverse_polynomial(
    step: jax.Array, init_value: float, end_value: float, power: float, transition_steps: int
) -> ArrayLike:
    # s * transition_steps = exp(span) - 1 overflows for a small power, so work in logarithms.
    span = jnp.maximum(jnp.log(init_value / end_value), 0) / power
    log_growth = span + jnp.log(-jnp.expm1(-span) * _real(step) / transition_steps)
    return init_value * jnp.exp(-power * jax.nn.softplus(log_growth))


def transformer(
    model_dim: int,
    warmup_steps: int,
    *,
    scale: ArrayLike = 1.0,
    max_value: ArrayLike | None = None,
) -> Schedule:
    """A linear rise, then inverse square root decay (Vaswani et al., 2017).

    With t = step + 1, the value is
    `scale * model_dim ** -0.5 * min(t * warmup_steps ** -1.5, t ** -0.5)`, at most `max_value`.

    >>> print(f"{js.schedules.transformer(512, 4000)(3999):.2e}")
    6.99e-04
    """
    name = "transformer"
    arguments = dict(
        model_dim=checks.count(name, "model_dim", model_dim),
        warmup_steps=_steps(name, "warmup_steps", warmup_steps),
        scale=checks.number(name, "scale", scale),
        max_value=_optional(name, "max_value", max_value),
    )
    return Schedule(name, arguments)


@_formula
def _transformer(
    step: jax.Array, model_dim: int, warmup_steps: int, scale: float, max_value: float | None
) -> ArrayLike:
    t = _real(step) + 1
    value = jnp.minimum(t * warmup_steps**-1.5, jax.lax.rsqrt(t)) * model_dim**-0.5 * scale
    return jnp.clip(value, max=max_value)


# Each is a function of the fraction of the decay that remains.
_DECAY_SHAPES: dict[str, Callable[[jax.Array], ArrayLike]] = {
    "linear": lambda left: left,
    "cosine": lambda left: jnp.sin(jnp.pi / 2 * left) ** 2,
    "sqrt": lambda left: left / (1 + jnp.sqrt(jnp.maximum(1 - left, 0))),  # 1 - sqrt(1 - left)
}


def warmup_stable_decay(
    peak_value: ArrayLike,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    *,
    init_value: ArrayLike = 0.0,
    end_value: ArrayLike = 0.0,
    shape: str = "linear",
) -> Schedule:
    """A linear rise, a plateau and a final decay, one after the other.

    Args:
        peak_value: The value on the plateau.
        warmup_steps: How long the rise from `init_value` lasts.
        stable_steps: How long the plateau lasts.
        decay_steps: How long the decay to `end_value` lasts.
        init_value: The value at step 0.
        end_value: The value after the decay.
        shape: At the fraction x of the decay, the height left is 1 − x (`"linear"`),
            (1 + cos πx) / 2 (`"cosine"`) or 1 − √x (`"sqrt"`).

    >>> js.schedules.warmup_stable_decay(1.0, 2, 1, 2)(np.arange(6)).tolist()
    [0.0, 0.5, 1.0, 1.0, 0.5, 0.0]
    """
    name = "warmup_stable_decay"
    arguments = dict(
        peak_value=checks.number(name, "peak_value", peak_value),
        warmup_steps=_steps(name, "warmup_steps", warmup_steps, 0),
        stable_steps=_steps(name, "stable_steps", stable_steps, 0),
        decay_steps=_steps(name, "decay_steps", decay_steps),
        init_value=checks.number(name, "init_value", init_value),
        end_value=checks.number(name, "end_value", end_value),
        shape=checks.choice(name, "shape", shape, _DECAY_SHAPES),
    )
    return Schedule(name, arguments)


@_formula
def _warmup_stable_decay(
    step: jax.Array,
    peak_value: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    init_value: float,
    end_value: float,
    shape: str,
) -> ArrayLike:
    def after_warmup(step: jax.Array) -> jax.Array:
        done = jnp.clip(step - stable_steps, 0, decay_steps)
        height = _DECAY_SHAPES[shape](_real(decay_steps - done) / decay_steps)
        return jnp.where(done == 0, peak_value, end_value + (peak_value - end_value) * height)

    return _warmup(step, after_warmup, warmup_steps, init_value, overlap=False)


def warmup(
    schedule: ArrayLike | optax.Schedule,
    steps: int,
    *,
    init_value: ArrayLike = 0.0,
    overlap: bool = False,
) -> Schedule:
    """A linear rise before any schedule, or before a constant.

    Args:
        schedule: What follows. Its step 0 comes when the rise ends.
        steps: How long the rise lasts; 0 leaves `schedule` as it is.
        init_value: The value at step 0.
        overlap: Start `schedule` at once and fade it in, instead of delaying it.

    >>> js.schedules.warmup(js.schedules.cosine(1.0, 96), 4)(np.array([0, 2, 4, 100])).tolist()
    [0.0, 0.5, 1.0, 0.0]
    """
    name = "warmup"
    arguments = dict(
        schedule=_number_or_schedule(name, "schedule", schedule),
        steps=_steps(name, "steps", steps, 0),
        init_value=checks.number(name, "init_value", init_value),
        overlap=checks.flag(name, "overlap", overlap),
    )
    return Schedule(name, arguments)


@_formula
def _warmup(
    step: jax.Array, schedule: Any, steps: int, init_value: float, overlap: bool
) -> ArrayLike:
    target = _at(schedule, step if overlap else jnp.maximum(step - steps, 0))
    rising = init_value + (target - init_value) * (_real(step) / max(steps, 1))
    return jnp.where(step < steps, rising, target)


def strided(schedule: ArrayLike | optax.Schedule, stride: int, offset: int = 0) -> Schedule:
    """`schedule(stride * step + offset)`: for a schedule that counts something other than updates.

    Keras 3 counts calls when it accumulates n gradients, which is `strided(schedule, n, n - 1)`.

    >>> js.schedules.strided(lambda call: call, 4, 3)(np.arange(3)).tolist()
    [3.0, 7.0, 11.0]
    """
    name = "strided"
    arguments = dict(
        schedule=_number_or_schedule(name, "schedule", schedule),
        stride=_steps(name, "stride", stride),
        offset=_steps(name, "offset", offset, 0),
    )
    return Schedule(name, arguments)


@_formula
def _strided(step: jax.Array, schedule: Any, stride: int, offset: int) -> ArrayLike:
    overflows = step > (_LAST_STEP - offset) // stride
    return _at(schedule, jnp.where(overflows, _LAST_STEP, stride * step + offset))
