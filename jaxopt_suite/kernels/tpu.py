"""Kernels for the TPU: a program, evaluated by Pallas on one tile after another.

A tile's blocks lie along its lanes, where a TPU cannot reduce or repeat 64 values. Transposed, they
lie along sublanes, where it can. So the scales are passed transposed too.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_suite.arrays.blocks import BLOCK
from jaxopt_suite.kernels.program import OPERATIONS, Node, Program, UnsupportedError, reachable
from jaxopt_suite.kernels.shards import Shard

_TILE = _ROWS, _COLUMNS = 128, 512
_SCALES = _COLUMNS // BLOCK, _ROWS
_SMALLEST = 8, 128
_SIGN = np.uint32(2**31)


def check(program: Program, shape: tuple[int, ...]) -> None:
    """Raise `UnsupportedError` unless a TPU can run `program` on a shard of this shape."""
    if len(shape) < 2 or np.less(shape[-2:], _SMALLEST).any():
        raise UnsupportedError("is smaller than 8×128 in its last two axes")
    nodes = reachable([x.node for x in program.outputs])
    for dtype in (*program.dtypes, *(x.dtype for x in nodes)):
        if dtype == jnp.float16 or dtype.itemsize > 4:
            raise UnsupportedError(f"uses {dtype}")
    for node in (x for x in nodes if x.op == "convert"):
        if {node.dtype.kind, node.inputs[0].dtype.kind} == {"u", "f"}:
            raise UnsupportedError("converts between floats and uint32")


def launch(
    program: Program, shard: Shard, operands: Sequence[jax.Array], *, interpret: bool
) -> Sequence[jax.Array]:
    from jax.experimental import pallas as pl  # It is slow to import.
    from jax.experimental.pallas import tpu as pltpu

    *leading, rows, length = shard.shape
    given = [*zip(program.reads, operands, strict=True)]
    arrays = {i: _stacked(x, node.op) for i, (node, x) in enumerate(given) if node.op != "scalar"}
    scalars = [x.reshape(()).astype(node.dtype) for node, x in given if node.op == "scalar"]
    floats = jnp.stack([*(x for x in scalars if x.dtype.kind == "f"), np.float32(0)])
    integers = jnp.stack(
        [*(x.astype(jnp.int32) for x in scalars if x.dtype.kind != "f"), np.int32(0)]
    )
    starts = shard.starts(len(leading)).ravel().astype(jnp.int32)

    tiles = {
        "element": pl.BlockSpec((None, *_TILE), lambda matrix, i, j: (matrix, i, j)),
        "block": pl.BlockSpec((None, *_SCALES), lambda matrix, i, j: (matrix, j, i)),
    }
    tables = [x[None] for x in (floats, integers, starts)]
    whole = [
        pl.BlockSpec(x.shape, lambda *_: (np.int32(0),) * 2, memory_space=pltpu.SMEM)
        for x in tables
    ]
    layouts, results = [x.layout for x in program.outputs], shard.results(program)
    places = {operand: place for place, operand in enumerate(arrays, len(tables))}
    aliases = {
        places[x.replaces]: i for i, x in enumerate(program.outputs) if x.replaces is not None
    }
    outputs = pl.pallas_call(
        functools.partial(_kernel, program, length, shard.stride(len(leading))),
        jax.eval_shape(lambda given: [*map(_stacked, given, layouts)], results),
        grid=(math.prod(leading), pl.cdiv(rows, _ROWS), pl.cdiv(length, _COLUMNS)),
        in_specs=[*whole, *(tiles[program.reads[i].op] for i in arrays)],
        out_specs=[tiles[layout] for layout in layouts],
        input_output_aliases=aliases,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
        interpret=interpret,
        name="jaxopt_suite_update",
    )(*tables, *arrays.values())
    return [
        (x.mT if layout == "block" else x).reshape(like.shape)
        for x, layout, like in zip(outputs, layouts, results, strict=True)
    ]


def _stacked(x: jax.Array, layout: str) -> jax.Array:
    matrices = x.reshape(-1, *x.shape[-2:])
    return matrices.mT if layout == "block" else matrices


def _kernel(
    program: Program,
    length: int,
    stride: np.uint32,
    floats: Any,
    integers: Any,
    starts: Any,
    *refs: Any,
) -> None:
    """A value is a scalar, has the shape `_SCALES` if it is one per block, or else is a tile."""
    from jax.experimental import pallas as pl

    rows = pl.program_id(1) * _ROWS + lax.broadcasted_iota(jnp.int32, _TILE, 0)
    columns = pl.program_id(2) * _COLUMNS + lax.broadcasted_iota(jnp.int32, _TILE, 1)
    position = starts[0, pl.program_id(0)] + rows * stride.astype(np.int32) + columns
    tables = {True: (floats, itertools.count()), False: (integers, itertools.count())}
    arrays, known = iter(refs), dict[Node, Any]()
    for node in program.reads:
        if node.op == "scalar":
            table, places = tables[node.dtype.kind == "f"]
            known[node] = table[0, next(places)]
        else:
            known[node] = next(arrays)[...].astype(node.dtype)

    def shaped(node: Node, shape: tuple[int, ...]) -> jax.Array:
        if np.ndim(x := known[node]):
            return x if x.shape == shape else _spread(x)
        return lax.broadcast(x, shape).astype(node.dtype)

    for node in reachable([x.node for x in program.outputs]):
        if node.op == "constant":
            known[node] = np.int32(node.value) if node.dtype == jnp.bool else node.value
        elif node.op == "position":
            known[node] = lax.bitcast_convert_type(position, jnp.uint32)
        elif node.op == "largest":
            known[node] = _largest(jnp.where(columns < length, shaped(node.inputs[0], _TILE), 0))
        elif node.inputs:
            shapes = {np.shape(known[x]) for x in node.inputs}
            shape = _SCALES if _SCALES in shapes and _TILE not in shapes else _TILE
            known[node] = _operation(node, *(shaped(x, shape) for x in node.inputs))
    for output, ref in zip(program.outputs, arrays, strict=True):
        ref[...] = shaped(output.node, ref.shape).astype(output.dtype)


def _operation(node: Node, *inputs: jax.Array) -> jax.Array:
    are_integers = "f" not in (node.dtype.kind, inputs[0].dtype.kind)
    if node.op == "bitcast" or (node.op == "convert" and are_integers):
        return lax.bitcast_convert_type(inputs[0], node.dtype)
    if node.op == "convert":
        return inputs[0].astype(node.dtype)
    if node.op in ("min", "max") and node.dtype.kind == "u":  # A TPU has only the signed ones.
        signed = (lax.bitcast_convert_type(x ^ _SIGN, jnp.int32) for x in inputs)
        return lax.bitcast_convert_type(OPERATIONS[node.op](*signed), node.dtype) ^ _SIGN
    return OPERATIONS[node.op](*inputs)


def _largest(x: jax.Array) -> jax.Array:
    return x.T.reshape(-1, BLOCK, _ROWS).max(1)


def _spread(scales: jax.Array) -> jax.Array:
    repeated = lax.broadcast_in_dim(scales, (len(scales), BLOCK, _ROWS), (0, 2))
    return repeated.reshape(_COLUMNS, _ROWS).T
