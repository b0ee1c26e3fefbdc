"""RMSProp."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays.dtypes import abs_square
from jaxopt_suite.engine.arithmetic import bias, ema, over_root, squares_gradient, with_momentum
from jaxopt_suite.engine.from_rule import RuleOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Slot, Slots, checks, from_rule
from jaxopt_suite.optimizers._arguments import flags, with_common_options


@squares_gradient
def _rmsprop(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    correction = bias(h.decay, h.step) if h.bias_correction else 1
    slots["second_moment"] = ema(slots["second_moment"], abs_square(grad), h.decay)
    square = slots["second_moment"] / correction
    if h.centered:
        slots["mean_gradient"] = ema(slots["mean_gradient"], grad, h.decay)
        # Rounding can push the variance of a steady gradient below zero.
        square = jnp.maximum(square - abs_square(slots["mean_gradient"] / correction), 0)
    direction = over_root(grad, square, h)
    if "momentum" not in slots:
        return -h.learning_rate * direction, slots
    update, slots["momentum"] = with_momentum(
        direction, slots["momentum"], h, lr_inside=h.lr_inside
    )
    return update, slots


@with_common_options
def rmsprop(
    learning_rate: Hyperparam,
    decay: Hyperparam = 0.9,
    eps: Hyperparam = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Hyperparam | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    lr_inside: bool = True,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Divide the gradient by its recent root mean square. A drop-in for `optax.rmsprop`.

        v ← ρ·v + (1 − ρ)·g²
        w ← w − η·g / √(v + ε)

    Args:
        learning_rate: η.
        decay: ρ.
        eps: ε.
        initial_scale: The first value of v. TensorFlow 1 uses 1.
        eps_in_sqrt: Whether ε is inside the root. PyTorch has it outside.
        centered: Whether to subtract the squared mean gradient from v. Rounding noise would ruin
            that difference, so both terms stay float32 or wider whatever `state_dtype` says.
        momentum: The momentum coefficient, or `None` for no momentum.
        nesterov: Whether to use Nesterov momentum.
        bias_correction: Whether to apply Adam's bias correction to the moving averages.
        lr_inside: Whether η is applied before the momentum (optax, TensorFlow) or after (PyTorch).
        **common: The options of every rule; see `from_rule`.

    Tieleman and Hinton, 2012; centered as in Graves, 2013.
    """
    initial_scale = checks.number("rmsprop", "initial_scale", initial_scale, checks.NON_NEGATIVE)
    if bias_correction and not callable(decay):  # At 1 the correction would divide by zero.
        checks.number("rmsprop", "decay", decay, checks.DECAY)
    hyperparams = {"learning_rate": learning_rate, "decay": decay, "eps": eps}
    slots = {"second_moment": Slot(initial_scale, "magnitude", "wide" if centered else None)}
    if centered:
        slots["mean_gradient"] = Slot(dtype="wide")
    if momentum is not None:
        hyperparams["momentum"], slots["momentum"] = momentum, Slot()
    options = flags(
        "rmsprop",
        eps_in_sqrt=eps_in_sqrt,
        centered=centered,
        nesterov=nesterov,
        bias_correction=bias_correction,
        lr_inside=lr_inside,
    )
    return from_rule(
        _rmsprop,
        name="rmsprop",
        reach="element",
        hyperparams=hyperparams,
        slots=slots,
        options={"initial_scale": initial_scale, **options},
        **common,
    )
