"""Adamax."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_suite.core.block import Context, Slots
from jaxopt_suite.core.from_rule import RuleOptions, from_rule
from jaxopt_suite.core.hyperparams import Hyperparam
from jaxopt_suite.core.optimizer import Optimizer
from jaxopt_suite.core.slot import Slot
from jaxopt_suite.optimizers._arguments import flags, with_common_options
from jaxopt_suite.optimizers._arithmetic import bias, ema


def _adamax(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    inside, outside = (h.eps, 0) if h.eps_in_max else (0, h.eps)
    m = ema(slots["momentum"], grad, h.b1)
    u = jnp.maximum(h.b2 * slots["infinity_norm"], jnp.abs(grad) + inside)
    update = -h.learning_rate / bias(h.b1, h.step) * m / (u + outside)
    return update, {"momentum": m, "infinity_norm": u}


@with_common_options
def adamax(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    *,
    eps_in_max: bool = True,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Adam with a decaying maximum in place of the root mean square. A drop-in for `optax.adamax`.

        m ← β₁·m + (1 − β₁)·g
        u ← max(β₂·u, |g| + ε)
        w ← w − η·m / ((1 − β₁ᵗ)·u)

    Args:
        learning_rate: η.
        b1: β₁.
        b2: β₂.
        eps: ε.
        eps_in_max: Whether ε is inside the maximum. Keras adds it to u when it divides.
        **common: The options of every rule; see `from_rule`.

    Kingma and Ba, 2015.
    """
    return from_rule(
        _adamax,
        name="adamax",
        reach="element",
        hyperparams=dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps),
        slots={"momentum": Slot(), "infinity_norm": Slot(kind="magnitude")},
        options=flags("adamax", eps_in_max=eps_in_max),
        **common,
    )
