"""The optimizers of `tf.compat.v1.train`, and its loss scaling.

`use_locking` and the names are accepted and ignored. Sparse gradients update lazily,
except in `AdamOptimizer`.

>>> js.compat.tf1.MomentumOptimizer(0.01, 0.9) == js.sgd(0.01, momentum=0.9)
True
"""

import dataclasses
import math
from typing import Any

import optax

from jaxopt_suite.compat._common import our_options, unless_zero
from jaxopt_suite.core import checks
from jaxopt_suite.core.hyperparams import Hyperparam
from jaxopt_suite.core.optimizer import Optimizer
from jaxopt_suite.optimizers import adadelta, adagrad, adam, ftrl, rmsprop, sgd
from jaxopt_suite.wrappers.loss_scale import loss_scale as with_loss_scale

__all__ = [
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "DynamicLossScale",
    "FixedLossScale",
    "FtrlOptimizer",
    "GradientDescentOptimizer",
    "MixedPrecisionLossScaleOptimizer",
    "MomentumOptimizer",
    "RMSPropOptimizer",
]


def GradientDescentOptimizer(
    learning_rate: Hyperparam, use_locking: bool = False, name: str = "GradientDescent", **ours: Any
) -> Optimizer:
    """`js.sgd`."""
    return sgd.sgd(learning_rate, **our_options("GradientDescentOptimizer", ours))


def MomentumOptimizer(
    learning_rate: Hyperparam,
    momentum: Hyperparam,
    use_locking: bool = False,
    name: str = "Momentum",
    use_nesterov: bool = False,
    **ours: Any,
) -> Optimizer:
    """`js.sgd` with momentum."""
    return sgd.sgd(learning_rate, momentum, use_nesterov, **our_options("MomentumOptimizer", ours))


def RMSPropOptimizer(
    learning_rate: Hyperparam,
    decay: Hyperparam = 0.9,
    momentum: Hyperparam = 0.0,
    epsilon: Hyperparam = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str = "RMSProp",
    **ours: Any,
) -> Optimizer:
    """`js.rmsprop`, with a mean square that starts at 1."""
    options = our_options("RMSPropOptimizer", ours, centered=centered, initial_scale=1.0)
    return rmsprop.rmsprop(learning_rate, decay, epsilon, momentum=unless_zero(momentum), **options)


def AdamOptimizer(
    learning_rate: Hyperparam = 0.001,
    beta1: Hyperparam = 0.9,
    beta2: Hyperparam = 0.999,
    epsilon: Hyperparam = 1e-8,
    use_locking: bool = False,
    name: str = "Adam",
    use_own_namescope_for_non_slot_vars: bool = False,
    **ours: Any,
) -> Optimizer:
    """`js.adam`, with ε added before the bias correction."""
    options = our_options("AdamOptimizer", ours, eps_uncorrected=True, lazy=False)
    return adam.adam(learning_rate, beta1, beta2, epsilon, **options)


def AdagradOptimizer(
    learning_rate: Hyperparam,
    initial_accumulator_value: float = 0.1,
    use_locking: bool = False,
    name: str = "Adagrad",
    **ours: Any,
) -> Optimizer:
    """`js.adagrad`, with no ε."""
    options = our_options("AdagradOptimizer", ours, eps=0.0)
    return adagrad.adagrad(learning_rate, initial_accumulator_value, **options)


def AdadeltaOptimizer(
    learning_rate: Hyperparam = 0.001,
    rho: Hyperparam = 0.95,
    epsilon: Hyperparam = 1e-8,
    use_locking: bool = False,
    name: str = "Adadelta",
    **ours: Any,
) -> Optimizer:
    """`js.adadelta`."""
    options = our_options("AdadeltaOptimizer", ours, weight_decay=None)
    return adadelta.adadelta(learning_rate, rho, epsilon, **options)


def FtrlOptimizer(
    learning_rate: Hyperparam,
    learning_rate_power: Hyperparam = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: Hyperparam = 0.0,
    l2_regularization_strength: Hyperparam = 0.0,
    use_locking: bool = False,
    name: str = "Ftrl",
    accum_name: str | None = None,
    linear_name: str | None = None,
    l2_shrinkage_regularization_strength: Hyperparam = 0.0,
    beta: Hyperparam | None = None,
    **ours: Any,
) -> Optimizer:
    """`js.ftrl`."""
    return ftrl.ftrl(
        learning_rate,
        learning_rate_power,
        initial_accumulator_value,
        l1=l1_regularization_strength,
        l2=l2_regularization_strength,
        l2_shrinkage=l2_shrinkage_regularization_strength,
        beta=0.0 if beta is None else beta,
        **our_options("FtrlOptimizer", ours),
    )


@dataclasses.dataclass(frozen=True)
class FixedLossScale:
    """A constant scale, for `MixedPrecisionLossScaleOptimizer`."""

    loss_scale_value: float


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A scale that grows and shrinks by `multiplier`, for `MixedPrecisionLossScaleOptimizer`."""

    initial_loss_scale: float = 2**15
    increment_period: int = 2000
    multiplier: float = 2.0


def MixedPrecisionLossScaleOptimizer(
    opt: optax.GradientTransformation, loss_scale: DynamicLossScale | FixedLossScale | float | str
) -> Optimizer:
    """`js.loss_scale`, given a scale object, a number or `"dynamic"`.

    Differentiate `js.scale_loss(loss, state)`. A fixed scale also skips non-finite gradients.
    """
    owner = "MixedPrecisionLossScaleOptimizer"
    if isinstance(loss_scale, str):
        checks.choice(owner, "loss_scale", loss_scale, ("dynamic",))
        loss_scale = DynamicLossScale()
    if not isinstance(loss_scale, DynamicLossScale):
        value = getattr(loss_scale, "loss_scale_value", loss_scale)
        scale = checks.static_number(owner, "loss_scale", value)
        return with_loss_scale(opt, mode="fixed", initial=scale)
    above_one = checks.Interval(1, math.inf, "()")
    factor = checks.static_number(owner, "multiplier", loss_scale.multiplier, above_one)
    return with_loss_scale(
        opt,
        initial=loss_scale.initial_loss_scale,
        period=loss_scale.increment_period,
        growth=factor,
        backoff=1 / factor,
        maximum=math.inf,
    )
