"""The CPU's one loop, in LLVM's text: a program, run on one block of a row after another.

A whole block is one vector. LLVM splits it between registers, whose instructions then overlap. A
short last block is copied to the stack and back, so the same code serves.
"""

import numpy as np

from jaxopt_suite.arrays.blocks import BLOCK
from jaxopt_suite.kernels.program import Node, Program, reachable
from jaxopt_suite.kernels.vectors import BITS, Builder, Vector

_CACHE_LINE, _BYTES_AHEAD = 64, 2048  # A processor's own prefetcher stops at each page.

_FUNCTION = """
define private void @row(
    ptr %data, i64 %member, i64 %row, i64 %length, i64 %row.begin, i64 %first, i64 %end) {{
entry:
  %starts = load ptr, ptr %data
  %start.at = getelementptr i32, ptr %starts, i64 %row
  %start = load i32, ptr %start.at
  %row.offset = mul i64 %row, %length
  {entry}
  br label %begin
begin:
  %block = phi i64 [ %first, %entry ], [ %next, %finish ]
  %in.row = sub i64 %block, %row.begin
  %column = mul i64 %in.row, {size}
  %offset = add i64 %row.offset, %column
  %rest = sub i64 %length, %column
  %count = call i64 @llvm.umin(i64 %rest, i64 {size})
  %short = icmp ult i64 %count, {size}
  {begin}
  br i1 %short, label %copy.in, label %compute
copy.in:
  {copy_in}
  br label %compute
compute:
  {compute}
  br i1 %short, label %copy.out, label %finish
copy.out:
  {copy_out}
  br label %finish
finish:
  %next = add i64 %block, 1
  %all = icmp eq i64 %next, %end
  br i1 %all, label %return, label %begin
return:
  ret void
}}
"""


def row_function(program: Program) -> str:
    """The function `@row`, which `handler.ll` calls."""
    parts = _Row(program).parts
    return _FUNCTION.format(size=BLOCK, **{k: "\n  ".join(lines) for k, lines in parts.items()})


class _Row:
    """Writes the `parts` of `_FUNCTION`. Operands are known by their nodes, results by number."""

    def __init__(self, program: Program) -> None:
        self.parts = {x: list[str]() for x in ("entry", "begin", "copy_in", "compute", "copy_out")}
        self._build, self._known = Builder(), dict[Node, Vector]()
        self._in_memory: dict[Node, tuple[np.dtype, str]] = {}
        for i, (node, dtype) in enumerate(zip(program.reads, program.dtypes, strict=True), 1):
            self._read(node, dtype, self._buffer(i))
        places = []
        for i, output in enumerate(program.outputs, 1 + len(program.reads)):
            base, is_block = self._buffer(i), output.layout == "block"
            places.append(base if is_block else self._block_of(output.dtype, base, "copy_out"))
        for node in reachable([x.node for x in program.outputs]):
            if node not in self._known:
                self._known[node] = self._computed(node)
        build = self._in("compute")  # An array may be written over, so all loads come first.
        for output, place in zip(program.outputs, places, strict=True):
            value = build.convert(self._known[output.node], output.dtype)
            build.store(value, place, "%block" if output.layout == "block" else None)

    def _in(self, part: str) -> Builder:
        self._build.lines = self.parts[part]
        return self._build

    def _buffer(self, index: int) -> str:
        build = self._in("entry")
        return build.emit(f"load ptr, ptr {build.address(np.dtype(np.intp), '%data', index)}")

    def _on_stack(self, dtype: np.dtype) -> str:
        return self._in("entry").emit(f"alloca [{BLOCK * dtype.itemsize} x i8], align 128")

    def _read(self, node: Node, dtype: np.dtype, base: str) -> None:
        if node.op == "element":
            self._in_memory[node] = dtype, self._block_of(dtype, base, "copy_in")
        else:
            part, index = ("entry", "%member") if node.op == "scalar" else ("begin", "%block")
            build = self._in(part)
            self._known[node] = build.convert(build.load(dtype, base, index), node.dtype)

    def _block_of(self, dtype: np.dtype, base: str, copy: str) -> str:
        """Where to find this block of an array: in place, or on the stack if it is short."""
        padded, build = self._on_stack(dtype), self._in("begin")
        real = build.address(dtype, base, "%offset")
        size = build.emit(f"mul i64 %count, {dtype.itemsize}")
        to, source = (padded, real) if copy == "copy_in" else (real, padded)
        if copy == "copy_in":
            for line in range(0, BLOCK * dtype.itemsize, _CACHE_LINE):
                build.prefetch(real, _BYTES_AHEAD + line)
            # Repeating an element as padding leaves the block's maximum alone.
            build.store(self._in(copy).load(dtype, real, 0), padded)
        self.parts[copy].append(f"call void @llvm.memcpy(ptr {to}, ptr {source}, i64 {size}, i1 0)")
        return self._in("begin").emit(f"select i1 %short, ptr {padded}, ptr {real}")

    def _computed(self, node: Node) -> Vector:
        build = self._in("compute")
        if node in self._in_memory:
            return build.convert(build.load(*self._in_memory[node]), node.dtype)
        if node.op == "constant":
            return build.constant(node.value, node.dtype)
        if node.op == "position":
            columns = build.counting_from(build.emit("trunc i64 %column to i32"))
            return build.operation("add", build.splat("%start", BITS), columns)
        inputs = [self._known[x] for x in node.inputs]
        if node.op == "largest":
            return build.largest(*inputs)
        if node.op in ("convert", "bitcast"):
            return getattr(build, node.op)(inputs[0], node.dtype)
        return build.operation(node.op, *inputs)
