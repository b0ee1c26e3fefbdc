"""Adagrad."""

import math
from typing import Unpack

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays.dtypes import abs_square
from jaxopt_suite.arrays.sparse import per_row
from jaxopt_suite.engine.arithmetic import over_root, sums_squares
from jaxopt_suite.engine.from_rule import RuleOptions
from jaxopt_suite.engine.slot import Axes, Shape
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Slot, Slots, checks, from_rule
from jaxopt_suite.optimizers._arguments import flags, with_common_options


@sums_squares
def _adagrad(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    v = slots["sum_of_squares"] + abs_square(grad)
    return jnp.where(v == 0, 0, -h.learning_rate * over_root(grad, v, h)), {"sum_of_squares": v}


@sums_squares
def _rowwise_adagrad(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    width = max(math.prod(grad.shape[1:]), 1)
    sums = slots["sum_of_squares"] + jnp.sum(abs_square(grad) / width, range(1, grad.ndim))
    v = per_row(sums, grad.ndim)
    return jnp.where(v == 0, 0, -h.learning_rate * over_root(grad, v, h)), {"sum_of_squares": sums}


def _rows(shape: Shape) -> Axes:
    return (0,) if shape else ()


@with_common_options
def adagrad(
    learning_rate: Hyperparam,
    initial_accumulator_value: float = 0.1,
    eps: Hyperparam = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    rowwise: bool = False,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Divide the gradient by the root of its summed squares. A drop-in for `optax.adagrad`.

        v ← v + g²
        w ← w − η·g / √(v + ε)

    Args:
        learning_rate: η.
        initial_accumulator_value: The first value of v.
        eps: ε.
        eps_in_sqrt: Whether ε is inside the root. Keras 2 and PyTorch have it outside.
        rowwise: Whether to keep one v for each row, which sums the mean of the row's g². The state
            of a table is then next to nothing. FBGEMM's rule also has
            `initial_accumulator_value=0` and `eps_in_sqrt=False`.
        **common: The options of every rule; see `from_rule`.

    Duchi, Hazan and Singer, 2011.
    """
    initial = checks.number(
        "adagrad", "initial_accumulator_value", initial_accumulator_value, checks.NON_NEGATIVE
    )
    switches = flags("adagrad", eps_in_sqrt=eps_in_sqrt)
    if checks.flag("adagrad", "rowwise", rowwise):  # Left out otherwise, as older releases lack it.
        switches["rowwise"] = True
    return from_rule(
        _rowwise_adagrad if rowwise else _adagrad,
        name="adagrad",
        reach="row" if rowwise else "element",
        uses_step=False,
        hyperparams=dict(learning_rate=learning_rate, eps=eps),
        slots={"sum_of_squares": Slot(initial, "magnitude", axes=_rows if rowwise else None)},
        options={"initial_accumulator_value": initial, **switches},
        **common,
    )
