"""Muon."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_suite.arrays.polar import Leaf, Polynomials, orthogonalised
from jaxopt_suite.arrays.reading import Reading
from jaxopt_suite.core import checks
from jaxopt_suite.core.block import Context, LeafState, Slots
from jaxopt_suite.core.call import Call
from jaxopt_suite.core.from_rule import CommonOptions, from_rule
from jaxopt_suite.core.hyperparams import Hyperparam
from jaxopt_suite.core.lift import Job, lift
from jaxopt_suite.core.optimizer import Optimizer
from jaxopt_suite.core.rule import Variant
from jaxopt_suite.core.selectors import Selector
from jaxopt_suite.core.slot import Slot
from jaxopt_suite.optimizers._arguments import flags, specialised, with_common_options
from jaxopt_suite.optimizers._arithmetic import corrected, ema, moments
from jaxopt_suite.optimizers._matrices import MatrixRule, matrix_options

_POLAR_EXPRESS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)


def _direction(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    m = ema(slots["momentum"], grad, h.momentum)
    return ema(m, grad, h.momentum) if h.nesterov else m, {"momentum": m}


def _descend(orthogonal: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    like_adamw = 0.2 * max(h.reading.sizes[1:]) ** 0.5
    return -h.learning_rate * like_adamw * orthogonal, slots


def _adam(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    m, v = moments(grad, slots, h)
    direction = corrected(m, h.b1, h.step) / (jnp.sqrt(corrected(v, h.b2, h.step)) + h.eps)
    return -h.learning_rate * direction, slots


class Muon(MatrixRule):
    """Updates the matrices in two passes, and orthogonalises them all together in between."""

    def variant(self, reading: Reading | None) -> Variant:
        if reading is None:
            return Variant("adamw", _adam, self.slots, "element", {"reading": None})
        slots = {"momentum": self.slots["momentum"]}
        return Variant(f"muon {reading}", _direction, slots, "leaf", {"reading": reading})

    def update_matrices(
        self, call: Call, jobs: Mapping[int, Job]
    ) -> dict[int, tuple[Any, LeafState]]:
        directions, seconds = [], {}
        for i, job in jobs.items():
            direction, state = _first_pass(job)
            spec = None if call.specs is None else call.specs[i]
            directions.append(Leaf(direction, job.spec.options["reading"], spec))
            seconds[i] = job._replace(state=state)
        polynomials = _polynomials(self.options["ns_coefficients"], self.options["ns_steps"])
        results = orthogonalised(directions, polynomials, self.options["ns_dtype"])
        return {i: _second_pass(seconds[i], x) for i, x in zip(jobs, results, strict=True)}


def _first_pass(job: Job) -> tuple[jax.Array, LeafState]:
    """The direction and the new momentum. Only coupled decay belongs here."""
    decay_mode = "coupled" if job.spec.decay_mode == "coupled" else None
    spec = dataclasses.replace(job.spec, decay_mode=decay_mode, rounding="nearest", applying=False)
    return lift(spec, job.inputs, job.param if decay_mode else None, job.state)


def _second_pass(job: Job, orthogonal: jax.Array) -> tuple[Any, LeafState]:
    """The step, with any other decay, and the rounding of a 16-bit weight."""
    decay_mode = None if job.spec.decay_mode == "coupled" else job.spec.decay_mode
    spec = dataclasses.replace(job.spec, rule=_descend, decay_mode=decay_mode)
    inputs = job.inputs._replace(grad=orthogonal, factor=None)
    output, state = lift(spec, inputs, job.param, job.state._replace(slots={}))
    return output, state._replace(slots=job.state.slots)


def _polynomials(coefficients: Any, steps: int | None) -> Polynomials:
    if isinstance(coefficients, str):
        checks.choice("muon", "ns_coefficients", coefficients, ("polar_express",))
        coefficients = [(a / 1.01, b / 1.01**3, c / 1.01**5) for a, b, c in _POLAR_EXPRESS]
    if not isinstance(coefficients[0], tuple):
        return (coefficients,) * (steps or 5)
    return tuple(coefficients)


@with_common_options
def muon(
    learning_rate: Hyperparam,
    *,
    weight_decay: Hyperparam | None = 0.1,
    mask: Selector | None = None,
    matrices: Selector | None = None,
    stacked: Selector | None = None,
    axes: Mapping[str, str] | None = None,
    momentum: Hyperparam = 0.95,
    nesterov: bool = True,
    ns_steps: int | None = None,
    ns_coefficients: Any = (3.4445, -4.775, 2.0315),
    ns_dtype: DTypeLike | None = None,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    **common: Unpack[CommonOptions],
) -> Optimizer:
    """DOC"""
    opt = from_rule(
        _direction,
        name="muon",
        reach="leaf",
        hyperparams=dict(learning_rate=learning_rate, momentum=momentum, b1=b1, b2=b2, eps=eps),
        slots={"momentum": Slot(), "second_moment": Slot(kind="magnitude")},
        options=dict(
            **matrix_options("muon", matrices, stacked, axes),
            **flags("muon", nesterov=nesterov),
            ns_steps=ns_steps,
            ns_coefficients=ns_coefficients,
            ns_dtype=checks.dtype_name("muon", "ns_dtype", ns_dtype, ("bfloat16", "float32")),
        ),
        weight_decay=weight_decay,
        mask=mask,
        **common,
    )
    return specialised(Muon, opt)
