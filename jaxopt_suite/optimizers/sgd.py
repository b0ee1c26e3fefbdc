"""Stochastic gradient descent."""

from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_suite.engine.arithmetic import with_momentum
from jaxopt_suite.engine.from_rule import RuleOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Slot, Slots, from_rule
from jaxopt_suite.optimizers._arguments import flags, slot_dtype, with_common_options


def _sgd(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    if not slots:
        return -h.learning_rate * grad, {}
    gain = jnp.where(h.step == 1, 1, 1 - h.dampening)
    update, m = with_momentum(grad, slots["momentum"], h, lr_inside=h.lr_inside, gain=gain)
    return update, {"momentum": m}


@with_common_options
def sgd(
    learning_rate: Hyperparam,
    momentum: Hyperparam | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: Hyperparam = 0.0,
    lr_inside: bool = False,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Gradient descent, with optional momentum. A drop-in for `optax.sgd`.

        m ← μ·m + (1 − τ)·g
        w ← w − η·m,  or  w − η·(g + μ·m) with Nesterov

    Args:
        learning_rate: η.
        momentum: μ, from 0 to 1 inclusive. With `None` there is no state.
        nesterov: Whether to use Nesterov momentum.
        accumulator_dtype: The dtype in which m is stored. It overrides `state_dtype`.
        dampening: τ, as in PyTorch. The first update is not dampened.
        lr_inside: Whether the momentum sums η·g, as in Keras. It matters only when η changes.
        **common: The options of every rule; see `from_rule`.
    """
    dtype = slot_dtype("sgd", "accumulator_dtype", accumulator_dtype)
    hyperparams = {"learning_rate": learning_rate}
    if momentum is not None:
        hyperparams |= {"momentum": momentum, "dampening": dampening}
    elif not isinstance(dampening, jax.core.Tracer) and dampening != 0:
        raise ValueError(f"sgd: dampening needs a momentum, got dampening={dampening!r} alone")
    return from_rule(
        _sgd,
        name="sgd",
        reach="element",
        uses_step=not (isinstance(dampening, int | float) and dampening == 0),
        hyperparams=hyperparams,
        slots={} if momentum is None else {"momentum": Slot(dtype=dtype)},
        options={
            "accumulator_dtype": dtype,
            **flags("sgd", nesterov=nesterov, lr_inside=lr_inside),
        },
        **common,
    )
