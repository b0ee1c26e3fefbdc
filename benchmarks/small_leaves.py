"""A thousand small leaves, where compiling and passing arrays cost more than the arithmetic."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import optax

import jaxopt_suite as js
from benchmarks import pytorch
from benchmarks.harness import Contender, PyTree, Race, applying, jitted, optimizer_step
from benchmarks.workloads import small_leaf_shapes, weights_and_gradients


def _compile(opt: optax.GradientTransformation, carry: PyTree, grads: PyTree) -> None:
    jax.clear_caches()
    jax.jit(optimizer_step(opt), donate_argnums=0).lower(carry, grads).compile()


def compiling() -> list[Contender]:
    params, grads = weights_and_gradients(small_leaf_shapes())

    def enter(name: str, opt: optax.GradientTransformation, target: float | None) -> Contender:
        run = functools.partial(_compile, opt, (params, opt.init(params)), grads)
        return Contender(name, run, target=target)

    return [enter("jaxopt_suite", js.adamw(1e-3), None), enter("optax", optax.adamw(1e-3), 1)]


def stepping() -> list[Contender]:
    tree = weights_and_gradients(small_leaf_shapes())
    return [
        applying("jaxopt_suite", js.adamw(1e-3), *tree, calls=10),
        applying("optax", optax.adamw(1e-3), *tree, calls=10),
        applying("optax flatten", optax.flatten(optax.adamw(1e-3)), *tree, calls=10),
        applying("ours inside optax.flatten", optax.flatten(js.adamw(1e-3)), *tree, calls=10),
        *pytorch.fused_adamw(*tree, calls=10),
    ]


def floors() -> list[Contender]:
    """Our step beside its two parts: passing the arrays to a program, and the arithmetic."""
    params, grads = weights_and_gradients(small_leaf_shapes())
    opt = js.adamw(1e-3)
    carry = params, opt.init(params)

    def many_steps(carry: PyTree, grads: PyTree) -> PyTree:
        return jax.lax.fori_loop(0, 100, lambda _, c: optimizer_step(opt)(c, grads), carry)

    return [
        applying("jaxopt_suite", opt, params, grads, calls=10),
        jitted("only returning its arguments", lambda carry, _: carry, carry, grads, calls=10),
        dataclasses.replace(jitted("100 steps to a call", many_steps, carry, grads), calls=100),
    ]


def races(scale: int) -> Iterator[Race]:
    yield Race("leaves/compiling adamw for 1,000", compiling, rounds=3)
    yield Race("leaves/adamw on 1,000", stepping, rounds=21)
    yield Race("leaves/what limits adamw on 1,000", floors, rounds=21)
