"""A kernel's program: what to do with one element, as a graph of a few kinds of operation."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class UnsupportedError(Exception):
    """A kernel cannot do this work. The message says why, in a few words."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One value of a program.

    Attributes:
        op: One of `vectors.OPERATIONS`; `"convert"` or `"bitcast"`; `"largest"`, the maximum over
            the element's block; or one of these, which have no inputs:
            `"constant"`, whose `value` is a NumPy scalar;
            `"scalar"`, `"element"` and `"block"`, which read an operand: as a whole, at the
            element, or at its block;
            `"position"`, the element's index in the flattened leaf, modulo 2³².
        dtype: How the value is held, which is never in 8 or 16 bits; see `held_as`.
    """

    op: str
    dtype: np.dtype
    inputs: tuple["Node", ...] = ()
    value: Any = None


class Output(NamedTuple):
    """An array to write, whose `layout` is `"element"` or `"block"`, perhaps over an operand."""

    node: Node
    layout: str
    dtype: np.dtype
    replaces: int | None


class Program(NamedTuple):
    """`shape` is the leaf's. Each operand has a node in `reads`, and is stored as `dtypes` says."""

    shape: tuple[int, ...]
    reads: list[Node]
    dtypes: list[np.dtype]
    outputs: list[Output]

    @property
    def has_blocks(self) -> bool:
        return "block" in (*(x.op for x in self.reads), *(x.layout for x in self.outputs))


def held_as(dtype: Any) -> np.dtype:
    """Vector units work on 32 bits, so a narrower value is held in the type that contains it."""
    if dtype in (jnp.bfloat16, jnp.float16):
        return np.dtype(np.float32)
    if dtype in (jnp.int8, jnp.uint8, jnp.int16, jnp.uint16):
        return np.dtype(np.int32)
    if dtype in (bool, jnp.int32, jnp.uint32, jnp.int64, jnp.uint64, jnp.float32, jnp.float64):
        return np.dtype(dtype)
    raise UnsupportedError(f"uses {dtype}")


def reachable(roots: list[Node]) -> list[Node]:
    """The nodes that `roots` need, each after its inputs."""
    done: dict[Node, None] = {}
    stack = roots[::-1]
    while stack:
        if missing := [x for x in stack[-1].inputs if x not in done]:
            stack += missing[::-1]
        else:
            done[stack.pop()] = None
    return [*done]
