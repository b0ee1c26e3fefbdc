"""Layer-wise adaptive rate scaling."""

from typing import Unpack

import jax

from jaxopt_suite.engine.arithmetic import trust_ratio, with_momentum
from jaxopt_suite.engine.from_rule import MaskOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Selector, Slot, Slots, from_rule
from jaxopt_suite.optimizers._arguments import coupled_by_default, flags, with_common_options


def _lars(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    if h.trust_ratio_mask:
        grad *= trust_ratio(grad, h, h.trust_coefficient, h.eps)
    update, m = with_momentum(grad, slots["momentum"], h, lr_inside=True)
    return update, {"momentum": m}


@with_common_options
def lars(
    learning_rate: Hyperparam,
    weight_decay: Hyperparam | None = 0.0,
    weight_decay_mask: Selector | None = True,
    trust_coefficient: Hyperparam = 0.001,
    eps: Hyperparam = 0.0,
    trust_ratio_mask: Selector | None = True,
    momentum: Hyperparam = 0.9,
    nesterov: bool = False,
    **common: Unpack[MaskOptions],
) -> Optimizer:
    """Momentum with each leaf's step scaled to its weight's norm. A drop-in for `optax.lars`.

        d = g + λ·w
        m ← μ·m + η·d·c·‖w‖ / (‖d‖ + ε)
        w ← w − m

    Args:
        learning_rate: η.
        weight_decay: λ; by default coupled, as shown.
        weight_decay_mask: Optax's name for `mask`.
        trust_coefficient: c.
        eps: ε.
        trust_ratio_mask: A selector of the leaves that are scaled. The factor is 1 for the others,
            and wherever either norm is 0.
        momentum: μ.
        nesterov: Whether to use Nesterov momentum.
        **common: The options of every rule; see `from_rule`.

    You, Gitman and Ginsburg, 2017.
    """
    return from_rule(
        _lars,
        name="lars",
        reach="row",
        uses_step=False,
        needs_scratch=True,
        hyperparams=dict(
            learning_rate=learning_rate,
            trust_coefficient=trust_coefficient,
            eps=eps,
            momentum=momentum,
        ),
        slots={"momentum": Slot()},
        options=flags("lars", nesterov=nesterov),
        selectors={"trust_ratio_mask": True if trust_ratio_mask is None else trust_ratio_mask},
        weight_decay=weight_decay,
        **coupled_by_default("lars", weight_decay_mask, common),
    )
