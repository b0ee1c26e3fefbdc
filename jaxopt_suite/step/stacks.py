"""Several steps in one program, which takes a stack of batches."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_suite.arrays.host import aligned_empty, snapshot
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.autodiff.jaxprs import Body, bodies, body_of
from jaxopt_suite.core.tree import PyTree

_SHORT_STEP = 2e7  # Operations, which take a CPU about a millisecond.
_COUNTED: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()


class Stack(NamedTuple):
    """Batches along a new leading axis. They are padded, so that one program serves for any number.

    Attributes:
        used: For each place on that axis, whether it holds a batch. Those that do come first.
    """

    batches: PyTree
    used: Any

    @classmethod
    def of(cls, batches: Sequence[PyTree], capacity: int) -> "Stack":
        """A stack with `capacity` places, which is on the host if the batches are."""

        def on_host(*leaves: np.ndarray) -> np.ndarray:
            stacked = aligned_empty((capacity, *leaves[0].shape), leaves[0].dtype)
            np.stack(leaves, out=stacked[: len(leaves)])
            stacked[len(leaves) :] = 0
            return stacked

        used = np.arange(capacity) < len(batches)
        if is_on_host(batches[0]):
            return cls(jax.tree.map(on_host, *batches), used)
        padding = [batches[0]] * (capacity - len(batches))
        return cls(_on_devices(snapshot([*batches, *padding])), used)


def is_on_host(batch: PyTree) -> bool:
    return all(isinstance(x, np.ndarray) for x in jax.tree.leaves(batch))


@jax.jit
def _on_devices(batches: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)


class StepCost(NamedTuple):
    """What a jitted step's trace says about running it in a loop.

    Attributes:
        is_short: Whether dispatching it costs more than running it.
        metric_bytes: The size of one step's metrics.
        calls_python: Whether it has callbacks, from which a loader might learn of its progress.
    """

    is_short: bool
    metric_bytes: int
    calls_python: bool

    @classmethod
    def of(cls, metrics_of_a_step: Callable[[], PyTree]) -> "StepCost":
        """This traces the step, which `jit` remembers."""
        traced = jax.make_jaxpr(metrics_of_a_step)()
        size = sum(x.size * x.dtype.itemsize for x in traced.out_avals)
        return cls(_operations(body_of(traced)) < _SHORT_STEP, size, bool(traced.effects))


def _operations(body: Body) -> float:
    """A rough count: one for each element of a result, and for each product in a matrix product."""
    if body.jaxpr in _COUNTED:
        return _COUNTED[body.jaxpr]
    total = 0.0
    for eqn in body.jaxpr.eqns:
        if eqn.primitive is lax.conv_general_dilated_p:
            return math.inf  # In a loop, XLA:CPU's take ten times as long, and round otherwise.
        count = sum(getattr(x.aval, "size", 0) for x in eqn.outvars)
        if eqn.primitive is lax.dot_general_p:
            (contracted, _), _ = eqn.params["dimension_numbers"]
            left: Any = eqn.invars[0].aval
            count *= math.prod(left.shape[axis] for axis in contracted)
        repeats = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
        total += count + repeats * sum(map(_operations, bodies(eqn)))
    return _COUNTED.setdefault(body.jaxpr, total)


def run(step: Callable[..., Any], state: PyTree, stack: PyTree, *args: Any) -> Any:
    """`step(state, batch, *args)` on each batch of a `Stack`, with the metrics stacked likewise.

    Anything but a `Stack` is a single batch. Barriers keep the loop's own work out of the step's
    kernels, and work on frozen weights in them, so they round as in a program of their own.
    """
    if not isinstance(stack, Stack):
        return step(state, stack, *args)
    count = stack.used.sum(dtype=jnp.int32)

    @jax.jit  # Traced once for both `eval_shape` and the loop.
    def one(state: PyTree, i: jax.Array) -> tuple[PyTree, PyTree]:
        batch = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 0, False), stack.batches)
        state, metrics = step(*lax.optimization_barrier((state, batch)), *args)
        return state, lax.optimization_barrier(metrics)

    def body(i: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        state, metrics = one(carry[0], _opaque(i, count))
        return state, jax.tree.map(
            lambda all, x: lax.dynamic_update_index_in_dim(all, x, i, 0), carry[1], metrics
        )

    after, metrics = one.eval_shape(state, count)
    blank = jax.tree.map(lambda x: jnp.zeros((len(stack.used), *x.shape), x.dtype), metrics)
    start, carry = jnp.zeros_like(count), (state, blank)
    if _types(after) != _types(state):  # A loop cannot change them, as a first step may.
        start, carry = start + 1, body(start, carry)
    return lax.fori_loop(start, count, body, carry)


def _types(tree: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype, x.weak_type) for x in leaves]


def _opaque(i: jax.Array, count: jax.Array) -> jax.Array:
    """`i`, by way of a sort on a CPU.

    XLA:CPU gives a small loop to another code generator, which rounds differently and has no sort.
    """
    return by_platform(cpu=lambda: jnp.sort(jnp.stack([i, count]))[0], accelerator=lambda: i)
