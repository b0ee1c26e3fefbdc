"""Lion."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_suite.engine.arithmetic import ema
from jaxopt_suite.engine.from_rule import CommonOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Selector, Slot, Slots, from_rule
from jaxopt_suite.optimizers._arguments import slot_dtype, with_common_options


def _lion(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    update = -h.learning_rate * jnp.sign(ema(slots["momentum"], grad, h.b1))
    return update, {"momentum": ema(slots["momentum"], grad, h.b2)}


@with_common_options
def lion(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparam | None = 1e-3,
    mask: Selector | None = None,
    **common: Unpack[CommonOptions],
) -> Optimizer:
    """Step by the sign of a momentum, with half of Adam's state. A drop-in for `optax.lion`.

        w ← w − η·(sign(β₁·m + (1 − β₁)·g) + λ·w)
        m ← β₂·m + (1 − β₂)·g

    Args:
        learning_rate: η; usually a third to a tenth of Adam's.
        b1: β₁.
        b2: β₂.
        mu_dtype: The dtype in which m is stored. It overrides `state_dtype`.
        weight_decay: λ.
        mask: A selector of the leaves that decay.
        **common: The options of every rule; see `from_rule`.

    Chen et al., 2023.
    """
    dtype = slot_dtype("lion", "mu_dtype", mu_dtype)
    return from_rule(
        _lion,
        name="lion",
        reach="element",
        uses_step=False,
        needs_scratch=True,
        hyperparams=dict(learning_rate=learning_rate, b1=b1, b2=b2),
        slots={"momentum": Slot(dtype=dtype)},
        options={"mu_dtype": dtype},
        weight_decay=weight_decay,
        mask=mask,
        **common,
    )
