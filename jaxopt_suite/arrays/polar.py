"""Orthogonalising stacks of matrices by Newton–Schulz iteration, each on one device."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays import norms
from jaxopt_suite.arrays.dtypes import wide_dtype, widen

Polynomials = tuple[tuple[float, float, float], ...]
"""For each step, the (a, b, c) that map every singular value σ to aσ + bσ³ + cσ⁵."""

_LEAST_NORM = 1e-7
_GRAM_STEPS = 3  # The Gram form's rounding errors grow with each step, until it starts again.


def orthogonalised(
    stacks: Sequence[jax.Array], polynomials: Polynomials, dtype: str
) -> list[jax.Array]:
    """Each matrix of each stack, with its singular values brought near to 1.

    Matrices of one shape, or of its transpose, are batched. Complex ones ignore `dtype`.
    """
    batches: dict[Any, list[int]] = collections.defaultdict(list)
    for i, stack in enumerate(stacks):
        batches[*sorted(stack.shape[1:]), stack.dtype].append(i)
    results = list(stacks)
    for (rows, _, given), members in batches.items():
        narrow = dtype == "bfloat16" and given.kind != "c"
        wide = [stacks[i] if stacks[i].shape[1] == rows else stacks[i].mT for i in members]
        batch = jnp.concatenate([x.astype(dtype) if narrow else x for x in wide])
        batch = _once_each(functools.partial(_iterate, polynomials=polynomials), batch)
        ends = np.cumsum([len(x) for x in wide])[:-1].tolist()
        for i, part in zip(members, jnp.split(batch, ends), strict=True):
            results[i] = part if stacks[i].shape[1] == rows else part.mT
    return results


def _once_each(fn: Callable[[jax.Array], jax.Array], batch: jax.Array) -> jax.Array:
    """`fn(batch)`, with the batch dealt out among the devices of the mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(batch).sharding.mesh if mesh.empty else mesh
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    if devices == 1:
        return fn(batch)
    padded = jnp.pad(batch, ((0, -len(batch) % devices), (0, 0), (0, 0)))
    dealt = P(mesh.auto_axes)
    on_each = jax.shard_map(
        fn, mesh=mesh, in_specs=dealt, out_specs=dealt, axis_names=set(mesh.auto_axes)
    )
    return on_each(padded)[: len(batch)]


@jax.jit(static_argnames="polynomials")
def _iterate(x: jax.Array, polynomials: Polynomials) -> jax.Array:
    """The iteration, on matrices that are at least as wide as they are tall."""
    x = (widen(x) / jnp.maximum(norms.norm(x, (1, 2)), _LEAST_NORM)).astype(x.dtype)
    rows, columns = x.shape[1:]
    if x.dtype.itemsize < 4 or 2 * columns <= 3 * rows:
        for a, b, c in polynomials:
            gram = _product(x, x.mT.conj())
            x = _product(_product(gram, gram, c, plus=(b, gram)), x, plus=(a, x))
        return x
    for end in range(len(polynomials), 0, -_GRAM_STEPS)[::-1]:
        x = _product(
            _gram_steps(_product(x, x.mT.conj()), polynomials[max(end - _GRAM_STEPS, 0) : end]), x
        )
    return x


def _gram_steps(gram: jax.Array, polynomials: Polynomials) -> jax.Array:
    """The small square matrix by which these steps multiply X, given XXᵀ."""
    factors: list[jax.Array] = []
    for a, b, c in polynomials:
        if factors:
            gram = _product(_product(factors[-1], gram), factors[-1])
        factors.append(
            _product(gram, gram, c, plus=(b, gram)) + a * jnp.eye(gram.shape[1], dtype=gram.dtype)
        )
    return functools.reduce(_product, reversed(factors))


def _product(
    x: jax.Array, y: jax.Array, times: float = 1.0, plus: tuple[float, jax.Array] | None = None
) -> jax.Array:
    """times·xy + plus[0]·plus[1], rounded once."""
    precision = "highest" if x.dtype.itemsize >= 4 else "default"
    result = times * jnp.matmul(
        x, y, precision=precision, preferred_element_type=wide_dtype(x.dtype)
    )
    return (result if plus is None else result + plus[0] * plus[1].astype(result.dtype)).astype(
        x.dtype
    )
