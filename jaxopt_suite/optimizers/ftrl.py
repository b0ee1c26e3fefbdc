"""Follow the regularised leader."""

from typing import Unpack

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.arrays.dtypes import abs_square
from jaxopt_suite.engine.arithmetic import sums_squares
from jaxopt_suite.engine.from_rule import RuleOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Slot, Slots, checks, from_rule
from jaxopt_suite.optimizers._arguments import with_common_options


@sums_squares
def _ftrl(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    moving = h.learning_rate > 0  # The rule divides by the rate, which a warm-up starts at 0.
    rate = jnp.where(moving, h.learning_rate, 1)
    v = slots["sum_of_squares"] + abs_square(grad)
    before, after = (x**-h.learning_rate_power for x in (slots["sum_of_squares"], v))
    z = slots["linear"] + grad + (2 * h.l2_shrinkage - (after - before) / rate) * h.param
    excess = jnp.abs(z) - h.l1
    curvature = (after + h.beta) / rate + 2 * h.l2
    weight = jnp.where((excess <= 0) | (curvature == 0), 0, -jnp.sign(z) * excess / curvature)
    new = {"sum_of_squares": v, "linear": z}
    return optax.tree.where(moving, (weight - h.param, new), (jnp.zeros_like(grad), slots))


@with_common_options
def ftrl(
    learning_rate: Hyperparam,
    learning_rate_power: Hyperparam = -0.5,
    initial_accumulator_value: float = 0.1,
    l1: Hyperparam = 0.0,
    l2: Hyperparam = 0.0,
    l2_shrinkage: Hyperparam = 0.0,
    beta: Hyperparam = 0.0,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """FTRL-Proximal, for wide linear models whose weights should mostly be exactly zero.

        v′ = v + g²
        z ← z + g + 2·λ_shrinkage·w − (v′ᵖ − vᵖ)·w / η
        w ← (clip(z, ±λ₁) − z) / ((v′ᵖ + β) / η + 2·λ₂)

    It overwrites the weight, even where the gradient is 0. Both slots are long running sums, so
    they stay float32 or wider whatever `state_dtype` says. At a learning rate of 0 nothing changes.

    Args:
        learning_rate: η.
        learning_rate_power: −p. With 0 the rate is fixed.
        initial_accumulator_value: The first value of v.
        l1: λ₁.
        l2: λ₂.
        l2_shrinkage: λ_shrinkage, a penalty that enters z but not v.
        beta: β.
        **common: The options of every rule; see `from_rule`.

    McMahan et al., 2013.
    """
    initial = checks.number(
        "ftrl", "initial_accumulator_value", initial_accumulator_value, checks.NON_NEGATIVE
    )
    rates = dict(learning_rate=learning_rate, learning_rate_power=learning_rate_power)
    return from_rule(
        _ftrl,
        name="ftrl",
        reach="element",
        uses_step=False,
        hyperparams=dict(**rates, l1=l1, l2=l2, l2_shrinkage=l2_shrinkage, beta=beta),
        slots={"sum_of_squares": Slot(initial, "magnitude", "wide"), "linear": Slot(dtype="wide")},
        options={"initial_accumulator_value": initial},
        **common,
    )
