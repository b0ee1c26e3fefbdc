"""Fewer arrays in and out of a step. A dispatch costs microseconds for each, however small."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite.arrays.dtypes import is_key
from jaxopt_suite.core.tree import PyTree

Groups = tuple[tuple[int, ...], ...]
"""For each vector, the positions of the leaves that it holds."""


@dataclasses.dataclass(frozen=True)
class Packing:
    """A state as its larger arrays, and a vector of its scalars for each dtype."""

    structure: Any
    groups: Groups

    @classmethod
    def of(cls, state: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(state)
        # A weak type marks a hyperparameter that was written into the state, so it must survive.
        plain = (
            isinstance(x, jax.Array) and not (x.ndim or is_key(x) or x.weak_type) for x in leaves
        )
        dtypes = [x.dtype if ok else None for x, ok in zip(leaves, plain, strict=True)]
        return cls(structure, _groups(dtypes))

    def split(self, state: PyTree) -> tuple[list[Any], list[list[Any]]]:
        """The larger leaves, and the scalars by group."""
        leaves, packed = jax.tree.leaves(state), {*itertools.chain(*self.groups)}
        larger = [x for i, x in enumerate(leaves) if i not in packed]
        return larger, [[leaves[i] for i in group] for group in self.groups]

    def joined(self, larger: Sequence[Any], scalars: Sequence[Sequence[Any]]) -> PyTree:
        own = dict(zip(itertools.chain(*self.groups), itertools.chain(*scalars), strict=True))
        rest = iter(larger)
        return self.structure.unflatten(
            own[i] if i in own else next(rest) for i in range(self.structure.num_leaves)
        )


def stacked(scalars: list[list[jax.Array]]) -> list[jax.Array]:
    return [jnp.stack(group) for group in scalars]


def unstacked(vectors: list[jax.Array]) -> list[list[jax.Array]]:
    return [[*jnp.unstack(vector)] for vector in vectors]


@dataclasses.dataclass(frozen=True)
class MetricsLayout:
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    groups: Groups

    @functools.cached_property
    def places(self) -> list[tuple[int, int, int]]:
        """For each metric, its vector, and where it starts and stops there."""
        found: dict[int, tuple[int, int, int]] = {}
        for vector, group in enumerate(self.groups):
            ends = [0, *itertools.accumulate(math.prod(self.shapes[i]) for i in group)]
            found |= {
                i: (vector, *bounds)
                for i, bounds in zip(group, itertools.pairwise(ends), strict=True)
            }
        return [found[i] for i in range(len(found))]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedMetrics:
    """A step's metrics as a vector for each dtype. For several steps, each has a leading axis."""

    vectors: list[jax.Array]
    layout: MetricsLayout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, metrics: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(metrics)
        leaves = [x.astype(jnp.float32) if x.dtype == bool else x for x in map(jnp.asarray, leaves)]
        groups = _groups([x.dtype for x in leaves])
        vectors = [jnp.concatenate([leaves[i].ravel() for i in group]) for group in groups]
        return cls(vectors, MetricsLayout(structure, tuple(x.shape for x in leaves), groups))

    def rows(self, count: int) -> list[list[Any]]:
        """For each of the first `count` steps the leaves, as Python floats and float64 arrays."""
        arrays = [np.array(x, np.float64, ndmin=2)[:count] for x in self.vectors]
        places = [*zip(self.layout.places, self.layout.shapes, strict=True)]
        return [
            [
                arrays[v][step, a:b].reshape(shape) if shape else numbers[v][a]
                for (v, a, b), shape in places
            ]
            for step, numbers in enumerate(zip(*(x.tolist() for x in arrays), strict=True))
        ]


def _groups(dtypes: Sequence[Any]) -> Groups:
    groups = collections.defaultdict(list)
    for i, dtype in enumerate(dtypes):
        if dtype is not None:
            groups[dtype].append(i)
    return tuple(map(tuple, groups.values()))
