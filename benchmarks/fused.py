"""`fused=True`: its steps on a Transformer's weights, and what its kernels cost to compile."""

import functools
import uuid
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import optax

import jaxopt_suite as js
from benchmarks import pytorch
from benchmarks.dense import guarded_adamw
from benchmarks.harness import Contender, Race, applying, optimizer_step
from benchmarks.workloads import transformer_shapes, weights_and_gradients
from jaxopt_suite.kernels import cpu

NAMES = {True: "jaxopt_suite", False: "ours through XLA"}
SMALLEST = {"state_dtype": "int8", "rounding": "stochastic"}


def adamw(scale: int, weights: str, target: float | None, **options: Any) -> list[Contender]:
    wide = weights_and_gradients(transformer_shapes(scale))
    tree = optax.tree.cast(wide, weights)
    ours, plain = (applying(NAMES[x], js.adamw(1e-3, fused=x, **options), *tree) for x in NAMES)
    peers = pytorch.fused_adamw(*wide, target=0.95) if weights == "float32" and not options else ()
    return [
        ours,
        applying("optax in float32", optax.adamw(1e-3), *wide, target=target),
        plain,
        *peers,
    ]


def guarded(scale: int) -> list[Contender]:
    tree = weights_and_gradients(transformer_shapes(scale))
    ours, plain = (applying(NAMES[x], guarded_adamw(fused=x)[0], *tree) for x in NAMES)
    theirs = applying("optax", guarded_adamw()[1], *tree)
    return [ours, theirs, plain, *pytorch.fused_adamw(*tree, guarded=True, target=1.2)]


def compiling(scale: int, weights: str, **options: Any) -> list[Contender]:
    """From nothing to a compiled step. A new comment in the kernel's text defeats its cache."""
    wide = weights_and_gradients(transformer_shapes(scale))
    tree, source = optax.tree.cast(wide, weights), cpu.source

    def run(opt: optax.GradientTransformation, params: Any, grads: Any) -> None:
        jax.clear_caches()
        comment, state = f"; {uuid.uuid4()}", jax.eval_shape(opt.init, params)
        with mock.patch.object(cpu, "source", lambda program: source(program) + comment):
            jax.jit(optimizer_step(opt), donate_argnums=0).lower((params, state), grads).compile()

    ours, plain = (
        Contender(name, functools.partial(run, js.adamw(1e-3, fused=x, **options), *tree))
        for x, name in NAMES.items()
    )
    return [
        ours,
        Contender("optax in float32", functools.partial(run, optax.adamw(1e-3), *wide)),
        plain,
    ]


def races(scale: int) -> Iterator[Race]:
    race = functools.partial(functools.partial, adamw, scale)
    yield Race("fused/adamw", race("float32", 1.3))
    yield Race("fused/skip, clip, adamw", lambda: guarded(scale))
    yield Race("fused/bfloat16 state", race("float32", None, state_dtype="bfloat16"))
    yield Race("fused/int8 state", race("float32", 1, state_dtype="int8"))
    yield Race("fused/compensated bfloat16 weights", race("bfloat16", None))
    yield Race("fused/int8 state, stochastic bfloat16 weights", race("bfloat16", 1, **SMALLEST))
    yield Race("fused/compiling adamw", lambda: compiling(scale, "float32"), rounds=5)
    smallest = functools.partial(compiling, scale, "bfloat16", **SMALLEST)
    yield Race("fused/compiling int8 state, stochastic bfloat16 weights", smallest, rounds=3)
