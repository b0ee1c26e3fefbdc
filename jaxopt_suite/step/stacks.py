"""Several steps in one program, which takes a stack of batches and how many of them to use."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_suite.arrays.host import aligned_empty
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.core.tree import PyTree


def is_on_host(batch: PyTree) -> bool:
    return all(isinstance(x, np.ndarray) for x in jax.tree.leaves(batch))


def on_host(batches: Sequence[PyTree], room: int) -> PyTree:
    """The batches along a new leading axis of length `room`, padded with zeros."""

    def stack(*leaves: np.ndarray) -> np.ndarray:
        stacked = aligned_empty((room, *leaves[0].shape), leaves[0].dtype)
        np.stack(leaves, out=stacked[: len(leaves)])
        stacked[len(leaves) :] = 0
        return stacked

    return jax.tree.map(stack, *batches)


def padded(batches: Sequence[PyTree], room: int) -> list[PyTree]:
    return [*batches, *[batches[0]] * (room - len(batches))]


def on_devices(batches: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)


def repeated(step: Callable[..., Any], room: int) -> Callable[..., Any]:
    """`(state, stack, count) -> (state, stacked metrics)`, for a step on one batch.

    The count is an array, so one program serves for any. Barriers keep the loop's own work out of
    the step's kernels, which therefore round as they do in a program of their own.
    """

    def several(state: PyTree, stack: PyTree, count: jax.Array) -> tuple[PyTree, PyTree]:
        @jax.jit  # Traced once for both `eval_shape` and the loop.
        def one(state: PyTree, i: jax.Array) -> tuple[PyTree, PyTree]:
            batch = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), stack)
            return step(state, lax.optimization_barrier(batch))

        def body(i: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            state, metrics = one(carry[0], _opaque(i, count))
            return state, jax.tree.map(
                lambda all, x: lax.dynamic_update_index_in_dim(all, x, i, 0), carry[1], metrics
            )

        like = one.eval_shape(state, count)[1]
        blank = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), like)
        return lax.fori_loop(jnp.zeros_like(count), count, body, (state, blank))

    return several


def _opaque(i: jax.Array, count: jax.Array) -> jax.Array:
    """`i`, by way of a sort on a CPU.

    XLA:CPU gives a small loop to another code generator, which rounds differently and has no sort.
    """
    return by_platform(cpu=lambda: jnp.sort(jnp.stack([i, count]))[0], accelerator=lambda: i)
