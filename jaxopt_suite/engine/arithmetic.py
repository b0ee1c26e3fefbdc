"""The pieces of arithmetic that several rules share."""

import functools

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays import powers
from jaxopt_suite.arrays.dtypes import saturate
from jaxopt_suite.arrays.norms import inverse_root, root
from jaxopt_suite.engine.block import Context, RuleFn, Slots
from jaxopt_suite.engine.slot import Slot

ADAM_SLOTS = {"momentum": Slot(), "second_moment": Slot(kind="magnitude")}


def limited(grad: jax.Array, *, headroom: int = 0) -> jax.Array:
    """`grad`, clipped so that 4^`headroom` of its squares can be summed without overflowing.

    A rule that divides the gradient by the root of its squares takes the same step for any huge
    entry, whereas an infinite square would stop the weight for good.
    """
    return saturate(grad, _limit(grad) / 2**headroom)


def limited_square(grad: jax.Array) -> jax.Array:
    """|`limited(grad)`|², with one bound to check. On a CPU a longer loop reads memory slower."""
    if jnp.iscomplexobj(grad):
        return limited_square(grad.real) + limited_square(grad.imag)
    square, limit = grad * grad, _limit(grad) ** 2
    return jnp.where(square > limit, limit, square)


def _limit(grad: jax.Array) -> float:
    return 2.0 ** (jnp.finfo(grad.dtype).maxexp // 2 - 1)


def nan_if_infinite(grad: jax.Array) -> jax.Array:
    """Zero, to add to a result so that `limited` does not hide an inf."""
    return grad - grad


def squares_gradient(rule: RuleFn, headroom: int = 0) -> RuleFn:
    """Give a `limited` gradient to a rule whose update reads it, and not only the new slots."""

    @functools.wraps(rule)
    def run(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
        update, slots = rule(limited(grad, headroom=headroom), slots, h)
        return update + nan_if_infinite(grad), slots

    return run


sums_squares = functools.partial(squares_gradient, headroom=7)


def ema(average: jax.Array, x: jax.Array, decay: jax.Array) -> jax.Array:
    return decay * average + (1 - decay) * x


def bias(decay: jax.Array, step: jax.Array) -> jax.Array:
    """1 − decay^step, without the cancellation that costs three digits when decay is 0.999."""
    return -powers.expm1(step * powers.log(decay))


def corrected(x: jax.Array, decay: jax.Array, step: jax.Array) -> jax.Array:
    return x * (1 / bias(decay, step))


def moments(
    grad: jax.Array, slots: Slots, b1: jax.Array, b2: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adam's two averages, which are also written into `slots`."""
    slots["momentum"] = ema(slots["momentum"], limited(grad) + nan_if_infinite(grad), b1)
    slots["second_moment"] = ema(slots["second_moment"], limited_square(grad), b2)
    return slots["momentum"], slots["second_moment"]


def plain_adam(
    grad: jax.Array, slots: Slots, h: Context, b1: jax.Array, b2: jax.Array, eps: jax.Array
) -> tuple[jax.Array, Slots]:
    """The rule for the weights that a matrix rule leaves out."""
    m, v = moments(grad, slots, b1, b2)
    direction = corrected(m, b1, h.step) / (root(corrected(v, b2, h.step)) + eps)
    return -h.learning_rate * direction, slots


def scaled_momentum(m: jax.Array, grad: jax.Array, h: Context, scale: jax.Array) -> jax.Array:
    """`scale` times Adam's m̂, one step ahead if `h.nesterov`. The scalars are multiplied first."""
    now = scale / bias(h.b1, h.step)
    if h.nesterov:
        ahead = scale / bias(h.b1, h.step + 1)
        return h.b1 * ahead * m + (1 - h.b1) * now * limited(grad)
    return now * m


def over_root(x: jax.Array, square: jax.Array, h: Context) -> jax.Array:
    """x / √square, with `h.eps` inside or outside the root as `h.eps_in_sqrt` says."""
    return x * inverse_root(square + h.eps) if h.eps_in_sqrt else x / (root(square) + h.eps)


def with_momentum(
    direction: jax.Array,
    momentum: jax.Array,
    h: Context,
    *,
    lr_inside: bool,
    gain: jax.Array | float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """The update and the new momentum, for a `direction` that has the gradient's sign.

    With `lr_inside` the learning rate is applied before the momentum rather than after it, so a
    change of rate takes effect only gradually.
    """
    if lr_inside:
        direction = h.learning_rate * direction
    momentum = h.momentum * momentum + gain * direction
    step = direction + h.momentum * momentum if h.nesterov else momentum
    return (-step if lr_inside else -h.learning_rate * step), momentum


def trust_ratio(
    direction: jax.Array,
    h: Context,
    coefficient: jax.Array | float = 1.0,
    eps: jax.Array | float = 0.0,
) -> jax.Array:
    """coefficient·‖w‖ / (‖direction‖ + eps), or 1 if either norm is 0."""
    weight_norm, norm = h.norm(h.param), h.norm(direction)
    undefined = (weight_norm == 0) | (norm == 0)
    return jnp.where(undefined, 1, coefficient * weight_norm / jnp.where(undefined, 1, norm + eps))
