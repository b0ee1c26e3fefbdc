"""Launching a kernel on each device's own shard of a leaf."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_suite.arrays import blocks
from jaxopt_suite.arrays.specs import axes_of, restricted, size_of
from jaxopt_suite.kernels.program import Program, UnsupportedError

Shape = tuple[int, ...]


class Shard(NamedTuple):
    """A part of a leaf of the shape `whole`, whose first element has the position `origin`."""

    shape: Shape
    whole: Shape
    origin: Any

    def stride(self, axis: int) -> np.uint32:
        return np.uint32(math.prod(self.whole[axis + 1 :]) % 2**32)

    def starts(self, axes: int) -> jax.Array:
        """For each index into this many leading axes, the position of its first element."""
        shape = self.shape[:axes]
        steps = (lax.broadcasted_iota(jnp.uint32, shape, i) * self.stride(i) for i in range(axes))
        return sum(steps, jnp.full(shape, self.origin, jnp.uint32))

    def results(self, program: Program) -> list[jax.ShapeDtypeStruct]:
        shapes = {"element": self.shape, "block": blocks.shape_of_scales(self.shape)}
        return [jax.ShapeDtypeStruct(shapes[x.layout], x.dtype) for x in program.outputs]


Launch = Callable[[Program, Shard, Sequence[jax.Array]], Sequence[jax.Array]]


def shard_of(program: Program, shape: Shape, mesh: Any, spec: jax.P) -> Shard:
    """The first device's shard of a leaf that is split over `mesh` as `spec` says."""
    counts = [size_of(mesh, axes_of(entry)) for entry in spec]
    counts += [1] * (len(shape) - len(counts))
    if np.mod(shape, counts).any():
        raise UnsupportedError("is split unevenly")
    if program.has_blocks and counts[-1] > 1 and shape[-1] % (counts[-1] * blocks.BLOCK):
        raise UnsupportedError("has 8-bit blocks that span devices")
    return Shard(tuple(map(operator.floordiv, shape, counts)), shape, np.uint32(0))


def on_each_device(
    launch: Launch,
    program: Program,
    first: Shard,
    mesh: Any,
    spec: jax.P,
    operands: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    if not (axes := {*mesh.axis_names} - {*mesh.manual_axes}):
        return launch(program, first, operands)

    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        origin = sum(
            lax.axis_index(names).astype(jnp.uint32) * np.uint32(first.shape[i]) * first.stride(i)
            for i, names in enumerate(spec)
            if names
        )
        return launch(program, first._replace(origin=origin), operands)

    specs = tuple(jax.P() if x.op == "scalar" else spec for x in program.reads)
    if mesh.explicit_axes:
        typed = [jax.NamedSharding(mesh, restricted(x, mesh.explicit_axes)) for x in specs]
        operands = jax.sharding.reshard([*operands], typed)
    options: Any = {"in_specs": specs, "out_specs": spec, "axis_names": axes, "check_vma": False}
    return jax.shard_map(run, mesh=mesh, **options)(*operands)
