"""Noticing whether a rule combines the rows of a table."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from jaxopt_suite.arrays.specs import axes_of
from jaxopt_suite.engine.block import Context, Job
from jaxopt_suite.engine.lift import gathers

_ROWS = 7919  # A length that marks the row axis, as no other is likely to have it.


class _WithoutNorms(Context):
    def norm(self, x: jax.Array) -> jax.Array:
        return jnp.ones((), self.step.dtype)  # It is meant to cover only the touched rows.


def warn_if_rows_mix(job: Job) -> None:
    """Warn of a rule that combines rows, though it has not said that it needs the whole leaf."""
    if _mixes_rows(job, _WithoutNorms):
        warnings.warn(
            f"{job.spec.name} combines a leaf's rows, but under a sparse gradient it sees only the "
            "touched ones. Pass reach='leaf' to js.from_rule, or reach='row' if that is intended.",
            stacklevel=2,
        )


def owners(job: Job, spec: jax.P) -> tuple[Any, ...]:
    """The axes that split a table's rows, if its devices can update their own without a word."""
    grad: Any = job.inputs.grad
    if not (job.spec.applying and gathers(job)):
        return ()
    fits_int32 = grad.shape[0] + len(grad.indices) < 2**31
    by_rows_alone = any(spec[:1]) and not any(spec[1:])
    is_local = fits_int32 and by_rows_alone and _mixes_rows(job, Context) is False
    return axes_of(spec[0]) if is_local else ()


def _mixes_rows(job: Job, context: type[Context]) -> bool | None:
    """Whether any operation of the rule ends the row axis; `None` if it cannot be traced."""
    spec, like = job.spec, job.inputs.grad

    def run() -> Any:
        grad, one = jnp.zeros((_ROWS, *like.shape[1:]), like.dtype), jnp.ones((), like.dtype).real
        slots = {
            name: jnp.zeros((_ROWS, *x.data.shape[1:]) if name in spec.row_slots else (), one.dtype)
            for name, x in job.state.slots.items()
        }
        arguments = dict(spec.options) | dict.fromkeys(
            ["weight_decay", *job.inputs.hyperparams], one
        )
        h = context(spec.name, arguments, one, one, grad, None, lambda: jax.random.key(0))
        return spec.rule(grad, slots, h)

    try:
        traced = jax.make_jaxpr(run)()
    except Exception:  # The rule refuses this shape. Its real call reports any other fault.
        return None
    return _ends_the_rows(traced.jaxpr)


def _ends_the_rows(jaxpr: Any) -> bool:
    def row_axes(atoms: Any) -> int:
        return max((getattr(x.aval, "shape", ()).count(_ROWS) for x in atoms), default=0)

    mixes = any(row_axes(eqn.invars) and row_axes(eqn.outvars) != 1 for eqn in jaxpr.eqns)
    return mixes or any(map(_ends_the_rows, subjaxprs(jaxpr)))
