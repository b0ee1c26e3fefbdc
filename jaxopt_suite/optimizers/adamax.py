"""Adamax and AdamaxW."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp

from jaxopt_suite.engine.arithmetic import bias, ema
from jaxopt_suite.engine.from_rule import CommonOptions, RuleOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Selector, Slot, Slots, from_rule
from jaxopt_suite.optimizers._arguments import flags, with_common_options


def _adamax(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    inside, outside = (h.eps, 0) if h.eps_in_max else (0, h.eps)
    m = ema(slots["momentum"], grad, h.b1)
    u = jnp.maximum(h.b2 * slots["infinity_norm"], jnp.abs(grad) + inside)
    update = -h.learning_rate / bias(h.b1, h.step) * m / (u + outside)
    return update, {"momentum": m, "infinity_norm": u}


def _family(
    name: str, hyperparams: dict[str, Hyperparam], eps_in_max: bool, **common: Any
) -> Optimizer:
    return from_rule(
        _adamax,
        name=name,
        reach="element",
        hyperparams=hyperparams,
        slots={"momentum": Slot(), "infinity_norm": Slot(kind="magnitude")},
        options=flags(name, eps_in_max=eps_in_max),
        **common,
    )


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
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps)
    return _family("adamax", hyperparams, eps_in_max, **common)


@with_common_options
def adamaxw(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    weight_decay: Hyperparam | None = 1e-4,
    mask: Selector | None = None,
    *,
    eps_in_max: bool = True,
    **common: Unpack[CommonOptions],
) -> Optimizer:
    """`adamax` with the decoupled weight decay of `adamw`. A drop-in for `optax.adamaxw`."""
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps)
    return _family(
        "adamaxw", hyperparams, eps_in_max, weight_decay=weight_decay, mask=mask, **common
    )
