"""Launching a kernel on each device's own shard of a leaf."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_suite.arrays.blocks import BLOCK, shape_of_scales
from jaxopt_suite.arrays.specs import axes_of, restricted, size_of
from jaxopt_suite.kernels import cpu
from jaxopt_suite.kernels.program import Program, UnsupportedError


def shard_shape(program: Program, mesh: Any, spec: jax.P) -> tuple[int, ...]:
    """The shape of each device's part of a leaf that is split over `mesh` as `spec` says."""
    shape = program.shape
    counts = [size_of(mesh, axes_of(entry)) for entry in spec]
    counts += [1] * (len(shape) - len(counts))
    if np.mod(shape, counts).any():
        raise UnsupportedError("is split unevenly")
    if program.has_blocks and counts[-1] > 1 and shape[-1] % (counts[-1] * BLOCK):
        raise UnsupportedError("has 8-bit blocks that span devices")
    return tuple(map(operator.floordiv, shape, counts))


def launch(
    program: Program, mesh: Any, spec: jax.P, operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """The program's outputs, which are split as `spec` says."""
    shard, axes = shard_shape(program, mesh, spec), {*mesh.axis_names} - {*mesh.manual_axes}
    shapes = {"element": shard, "block": shape_of_scales(shard)}
    results = [jax.ShapeDtypeStruct(shapes[x.layout], x.dtype) for x in program.outputs]
    aliases = {x.replaces + 1: i for i, x in enumerate(program.outputs) if x.replaces is not None}
    kernel = jax.ffi.ffi_call(
        cpu.ffi_target(program), results, input_output_aliases=aliases, vmap_method="broadcast_all"
    )

    def on_one_device(*operands: jax.Array) -> Sequence[jax.Array]:
        return kernel(_row_starts(program, shard, spec if axes else jax.P()), *operands)

    if not axes:
        return on_one_device(*operands)
    specs = tuple(jax.P() if x.op == "scalar" else spec for x in program.reads)
    if mesh.explicit_axes:
        typed = [jax.NamedSharding(mesh, restricted(x, mesh.explicit_axes)) for x in specs]
        operands = jax.sharding.reshard([*operands], typed)
    options: Any = {"in_specs": specs, "out_specs": spec, "axis_names": axes, "check_vma": False}
    return jax.shard_map(on_one_device, mesh=mesh, **options)(*operands)


def _row_starts(program: Program, shard: tuple[int, ...], spec: jax.P) -> jax.Array:
    """Where each row of this device's shard begins in the flattened leaf, modulo 2³².

    To a kernel, a row is as long a run of the leaf's elements as can be.
    """
    whole = program.shape
    row_axis = max((i for i, size in enumerate(shard) if size != whole[i]), default=0)
    if program.has_blocks and shard[-1] % BLOCK:
        row_axis = len(shard) - 1
    strides = [np.uint32(math.prod(whole[i + 1 :]) % 2**32) for i in range(len(whole))]
    starts = jnp.zeros(shard[:row_axis], jnp.uint32)
    for i, names in enumerate(spec):
        if names:
            starts += lax.axis_index(names).astype(jnp.uint32) * np.uint32(shard[i]) * strides[i]
    for i in range(row_axis):
        starts += lax.broadcasted_iota(jnp.uint32, starts.shape, i) * strides[i]
    return starts.ravel()
