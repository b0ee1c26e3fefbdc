"""Equality and hashing by value, so that equal optimizers share their compiled code."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np


class ByValue:
    """Base of the frozen dataclasses (`eq=False`) whose fields may hold arrays and pytrees.

    Arrays compare by content; tracers and unhashable objects compare by identity.
    """

    @functools.cached_property
    def _key(self) -> Hashable:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return type(self), *(_key_of(getattr(self, field.name)) for field in fields)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, ByValue) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _key_of(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(_leaf_key, leaves)


def _leaf_key(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.core.Tracer):
        return _Identity(leaf)
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        array = np.asarray(leaf)
        return array.item() if array.ndim == 0 else (array.dtype, array.shape, array.tobytes())
    try:
        hash(leaf)
    except TypeError:
        return _Identity(leaf)
    return leaf
