"""Noticing a rule that combines rows, though it has not said that it needs the whole leaf."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from jaxopt_suite.core.block import Context, LeafSpec, LeafState

_ROWS = 7919  # A length that marks the row axis, as no other is likely to have it.


class _WithoutNorms(Context):
    def norm(self, x: jax.Array) -> jax.Array:
        return jnp.ones((), self.step.dtype)  # It is meant to cover only the touched rows.


def warn_if_rows_mix(spec: LeafSpec, like: Any, state: LeafState, names: list[str]) -> None:
    """Trace the rule on a leaf `like` this one, and warn if any operation ends the row axis."""

    def run() -> Any:
        grad, one = jnp.zeros((_ROWS, *like.shape[1:]), like.dtype), jnp.ones((), like.dtype).real
        slots = {
            name: jnp.zeros((_ROWS, *x.data.shape[1:]) if name in spec.row_slots else (), one.dtype)
            for name, x in state.slots.items()
        }
        arguments = {**spec.options, **dict.fromkeys(["weight_decay", *names], one)}
        h = _WithoutNorms(spec.name, arguments, one, grad, None, lambda: jax.random.key(0))
        return spec.rule(grad, slots, h)

    try:
        traced = jax.make_jaxpr(run)()
    except Exception:  # The rule refuses this shape. Its real call reports any other fault.
        return
    if _ends_the_rows(traced.jaxpr):
        warnings.warn(
            f"{spec.name} combines a leaf's rows, but under a sparse gradient it sees only the "
            "touched ones. Pass reach='leaf' to js.from_rule, or reach='row' if that is intended.",
            stacklevel=2,
        )


def _ends_the_rows(jaxpr: Any) -> bool:
    def row_axes(atoms: Any) -> int:
        return max((getattr(x.aval, "shape", ()).count(_ROWS) for x in atoms), default=0)

    mixes = any(row_axes(eqn.invars) and row_axes(eqn.outvars) != 1 for eqn in jaxpr.eqns)
    return mixes or any(map(_ends_the_rows, subjaxprs(jaxpr)))
