"""Yogi."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays.norms import root
from jaxopt_suite.engine.arithmetic import corrected, ema, limited, limited_square, nan_if_infinite
from jaxopt_suite.engine.from_rule import RuleOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Slot, Slots, from_rule
from jaxopt_suite.optimizers._arguments import with_common_options


def _yogi(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    m = ema(slots["momentum"], limited(grad) + nan_if_infinite(grad), h.b1)
    v, square = slots["second_moment"], limited_square(grad)
    v -= (1 - h.b2) * jnp.sign(v - square) * square
    direction = corrected(m, h.b1, h.step) / (root(corrected(v, h.b2, h.step)) + h.eps)
    return -h.learning_rate * direction, {"momentum": m, "second_moment": v}


@with_common_options
def yogi(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-3,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Adam with a second moment that falls slowly. A drop-in for `optax.yogi`.

        v ← v − (1 − β₂)·sign(v − g²)·g²,  from 10⁻⁶

    The rest, and the arguments, are as in `adam`.

    Zaheer et al., 2018.
    """
    return from_rule(
        _yogi,
        name="yogi",
        reach="element",
        hyperparams=dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps),
        slots={"momentum": Slot(), "second_moment": Slot(1e-6, "magnitude")},
        **common,
    )
