"""AdaBelief."""

from typing import Unpack

import jax

from jaxopt_suite.arrays.dtypes import abs_square
from jaxopt_suite.arrays.norms import root
from jaxopt_suite.engine.arithmetic import (
    corrected,
    ema,
    limited,
    nan_if_infinite,
    scaled_momentum,
)
from jaxopt_suite.engine.from_rule import MaskOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Selector, Slot, Slots, from_rule
from jaxopt_suite.optimizers._arguments import flags, with_common_options, with_decay_mask


def _adabelief(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    grad = limited(grad, headroom=1) + nan_if_infinite(grad)
    m = ema(slots["momentum"], grad, h.b1)
    s = ema(slots["variance"], abs_square(grad - m), h.b2) + h.eps_root
    descent = scaled_momentum(m, grad, h, -h.learning_rate)
    return descent / (root(corrected(s, h.b2, h.step)) + h.eps), {"momentum": m, "variance": s}


@with_common_options
def adabelief(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-16,
    eps_root: Hyperparam = 1e-16,
    weight_decay: Hyperparam | None = None,
    weight_decay_mask: Selector | None = None,
    *,
    nesterov: bool = False,
    **common: Unpack[MaskOptions],
) -> Optimizer:
    """Adam with the gradient's variance in place of its square. A drop-in for `optax.adabelief`.

        m ← β₁·m + (1 − β₁)·g
        s ← β₂·s + (1 − β₂)·(g − m)² + ε_root
        w ← w − η·m̂ / (√ŝ + ε)

    `weight_decay_mask` is optax's name for `mask`. The other arguments are those of `adamw`.

    Zhuang et al., 2020.
    """
    return from_rule(
        _adabelief,
        name="adabelief",
        reach="element",
        needs_scratch=True,
        hyperparams=dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root),
        slots={"momentum": Slot(), "variance": Slot(kind="magnitude")},
        options=flags("adabelief", nesterov=nesterov),
        weight_decay=weight_decay,
        **with_decay_mask("adabelief", weight_decay_mask, common),
    )
