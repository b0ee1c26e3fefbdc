"""The optimizers of Keras 2: `tf.keras.optimizers` up to 2.10, and its `legacy` module since.

Each also takes `lr`, `decay`, `clipvalue`, `clipnorm` and `global_clipnorm`, and has `from_config`.
A rate may be a serialised Keras schedule. The optimizers that 2.11 introduced are in `keras3`.

>>> js.compat.keras2.SGD(lr=0.1, clipnorm=1) == js.clip(js.sgd(0.1, lr_inside=True), norm=1)
True
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import optax

from jaxopt_suite.compat._common import adam_family, decayed, our_options, unless_zero
from jaxopt_suite.compat._keras import Config, KerasClass, open_serialized
from jaxopt_suite.compat._keras_saved import Saved, load
from jaxopt_suite.compat._keras_schedules import Rate, as_rate, schedule
from jaxopt_suite.core import checks
from jaxopt_suite.core.hyperparams import Hyperparam
from jaxopt_suite.core.optimizer import Optimizer
from jaxopt_suite.optimizers import adadelta, adagrad, adam, adamax, ftrl, rmsprop, sgd
from jaxopt_suite.wrappers.clip import clip
from jaxopt_suite.wrappers.loss_scale import loss_scale

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "Ftrl",
    "LossScaleOptimizer",
    "Nadam",
    "RMSprop",
    "deserialize",
    "schedule",
]


def _base(
    owner: str,
    rule: Callable[..., Optimizer],
    learning_rate: Rate,
    /,
    *,
    lr: Rate | None = None,
    decay: float = 0.0,
    clipvalue: float | None = None,
    clipnorm: float | None = None,
    global_clipnorm: float | None = None,
    gradient_aggregator: None = None,
    gradient_transformers: None = None,
    **ours: Any,
) -> Optimizer:
    """What Keras 2's base class does around every rule."""
    if gradient_aggregator is not None or gradient_transformers:
        raise ValueError(
            f"{owner}: gradient_aggregator and gradient_transformers are not supported; use "
            "js.all_reduce, and optax.chain to put a transformation before the optimizer"
        )
    if newer := [key for key in ("weight_decay", "use_ema", "jit_compile") if key in ours]:
        raise TypeError(
            f"{owner}: {newer[0]} belongs to the optimizers of Keras 2.11 and later; "
            f"use js.compat.keras3.{owner}"
        )
    if clipnorm is not None and global_clipnorm is not None:
        raise ValueError(f"{owner}: give only one of clipnorm and global_clipnorm")
    rate = decayed(as_rate(learning_rate if lr is None else lr), decay)
    opt = rule(rate, **our_options(owner, ours))
    if clipvalue is None and clipnorm is None and global_clipnorm is None:
        return opt
    return clip(opt, value=clipvalue, norm=clipnorm, global_norm=global_clipnorm)


def _epsilon(given: Hyperparam | None) -> Hyperparam:
    """Keras 2 reads both `None` and 0 as its default."""
    return 1e-7 if (epsilon := unless_zero(given)) is None else epsilon


def _from_config(config: Config) -> Config:
    if config.get("is_legacy_optimizer"):
        del config["is_legacy_optimizer"]
    return config


def _from_nadam_config(config: Config) -> Config:
    return {"schedule_decay" if k == "decay" else k: x for k, x in _from_config(config).items()}


def _from_scaler_config(config: Config) -> Config:
    """Up to TensorFlow 2.3, the scale was an object of its own."""
    if "loss_scale" not in config:
        return config
    kinds = ("FixedLossScale", "DynamicLossScale")
    kind, scale = open_serialized("loss scale", config.pop("loss_scale"), kinds)
    config["inner_optimizer"] = config.pop("optimizer", None)
    if kind == "FixedLossScale":
        return config | {"dynamic": False, "initial_scale": scale.get("loss_scale_value")}
    if scale.get("multiplier", 2) != 2:
        raise ValueError(
            f"LossScaleOptimizer: Keras loads only a multiplier of 2, got {scale['multiplier']}; "
            "js.compat.tf1.DynamicLossScale takes any"
        )
    initial, period = scale.get("initial_loss_scale"), scale.get("increment_period")
    return config | {"initial_scale": initial, "dynamic_growth_steps": period}


_optimizer_class = partial(KerasClass, base=_base, adapt=_from_config)


@_optimizer_class
def SGD(
    learning_rate: Rate = 0.01,
    momentum: Hyperparam = 0.0,
    nesterov: bool = False,
    name: str = "SGD",
    **kwargs: Any,
) -> Optimizer:
    """`js.sgd`, with the learning rate applied before the momentum."""
    rule = partial(sgd.sgd, momentum=unless_zero(momentum), nesterov=nesterov, lr_inside=True)
    return _base("SGD", rule, learning_rate, **kwargs)


@_optimizer_class
def RMSprop(
    learning_rate: Rate = 0.001,
    rho: Hyperparam = 0.9,
    momentum: Hyperparam = 0.0,
    epsilon: Hyperparam = 1e-7,
    centered: bool = False,
    name: str = "RMSprop",
    **kwargs: Any,
) -> Optimizer:
    """`js.rmsprop`. With momentum, and only then, ε is inside the root and sparse rows are lazy."""
    mu = unless_zero(momentum)
    rule = partial(
        rmsprop.rmsprop, decay=rho, eps=_epsilon(epsilon), centered=centered, momentum=mu
    )
    rule = partial(rule, eps_in_sqrt=mu is not None, lazy=mu is not None)
    return _base("RMSprop", rule, learning_rate, **kwargs)


@_optimizer_class
def Adam(
    learning_rate: Rate = 0.001,
    beta_1: Hyperparam = 0.9,
    beta_2: Hyperparam = 0.999,
    epsilon: Hyperparam = 1e-7,
    amsgrad: bool = False,
    name: str = "Adam",
    **kwargs: Any,
) -> Optimizer:
    """`js.adam` or `js.amsgrad`, with ε added before the bias correction."""
    rule = partial(
        adam_family(amsgrad), b1=beta_1, b2=beta_2, eps=_epsilon(epsilon), eps_uncorrected=True
    )
    return _base("Adam", partial(rule, lazy=False), learning_rate, **kwargs)


@_optimizer_class
def Adagrad(
    learning_rate: Rate = 0.001,
    initial_accumulator_value: float = 0.1,
    epsilon: Hyperparam = 1e-7,
    name: str = "Adagrad",
    **kwargs: Any,
) -> Optimizer:
    """`js.adagrad`, with ε outside the root."""
    rule = partial(adagrad.adagrad, initial_accumulator_value=initial_accumulator_value)
    return _base(
        "Adagrad", partial(rule, eps=_epsilon(epsilon), eps_in_sqrt=False), learning_rate, **kwargs
    )


@_optimizer_class
def Adadelta(
    learning_rate: Rate = 0.001,
    rho: Hyperparam = 0.95,
    epsilon: Hyperparam = 1e-7,
    name: str = "Adadelta",
    **kwargs: Any,
) -> Optimizer:
    """`js.adadelta`."""
    rule = partial(adadelta.adadelta, rho=rho, eps=_epsilon(epsilon), weight_decay=None)
    return _base("Adadelta", rule, learning_rate, **kwargs)


@_optimizer_class
def Adamax(
    learning_rate: Rate = 0.001,
    beta_1: Hyperparam = 0.9,
    beta_2: Hyperparam = 0.999,
    epsilon: Hyperparam = 1e-7,
    name: str = "Adamax",
    **kwargs: Any,
) -> Optimizer:
    """`js.adamax`, with ε outside the maximum."""
    rule = partial(adamax.adamax, b1=beta_1, b2=beta_2, eps=_epsilon(epsilon), eps_in_max=False)
    return _base("Adamax", rule, learning_rate, **kwargs)


@partial(_optimizer_class, adapt=_from_nadam_config)
def Nadam(
    learning_rate: Rate = 0.001,
    beta_1: Hyperparam = 0.9,
    beta_2: Hyperparam = 0.999,
    epsilon: Hyperparam = 1e-7,
    name: str = "Nadam",
    *,
    schedule_decay: Hyperparam = 0.004,
    **kwargs: Any,
) -> Optimizer:
    """`js.nadam`, with a momentum that warms up.

    As in Keras, `decay` has no effect on this class. But `get_config` stores `schedule_decay`
    under that key, so `from_config` reads `decay` as `schedule_decay`.
    """
    kwargs.pop("decay", None)
    rule = partial(
        adam.nadam, b1=beta_1, b2=beta_2, eps=_epsilon(epsilon), momentum_decay=schedule_decay
    )
    return _base("Nadam", rule, learning_rate, **kwargs)


@_optimizer_class
def Ftrl(
    learning_rate: Rate = 0.001,
    learning_rate_power: Hyperparam = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: Hyperparam = 0.0,
    l2_regularization_strength: Hyperparam = 0.0,
    name: str = "Ftrl",
    l2_shrinkage_regularization_strength: Hyperparam = 0.0,
    beta: Hyperparam = 0.0,
    **kwargs: Any,
) -> Optimizer:
    """`js.ftrl`."""
    rule = partial(
        ftrl.ftrl,
        learning_rate_power=learning_rate_power,
        initial_accumulator_value=initial_accumulator_value,
        l1=l1_regularization_strength,
        l2=l2_regularization_strength,
        l2_shrinkage=l2_shrinkage_regularization_strength,
        beta=beta,
    )
    return _base("Ftrl", rule, learning_rate, **kwargs)


@partial(KerasClass, adapt=_from_scaler_config)
def LossScaleOptimizer(
    inner_optimizer: optax.GradientTransformation | Mapping[str, Any],
    dynamic: bool = True,
    initial_scale: float | None = None,
    dynamic_growth_steps: int | None = None,
) -> Optimizer:
    """`js.loss_scale`. Differentiate `js.scale_loss(loss, state)`.

    A skipped step never advances the count, and a fixed scale also skips non-finite gradients.
    """
    if isinstance(inner_optimizer, Mapping):
        inner_optimizer = deserialize(inner_optimizer)
    if checks.flag("LossScaleOptimizer", "dynamic", dynamic):
        initial = 2**15 if initial_scale is None else initial_scale
        period = 2000 if dynamic_growth_steps is None else dynamic_growth_steps
        return loss_scale(inner_optimizer, initial=initial, period=period, maximum=math.inf)
    if initial_scale is None or dynamic_growth_steps is not None:
        raise ValueError(
            "LossScaleOptimizer: dynamic=False needs initial_scale, and no dynamic_growth_steps"
        )
    return loss_scale(inner_optimizer, mode="fixed", initial=initial_scale)


def deserialize(config: Saved) -> Optimizer:
    """The optimizer that Keras serialised or saved as `config`, or that it knows by that name.

    A dict that shows itself to be of a class from Keras 2.11 or later gives that class.
    """
    return load(config, "keras2")
