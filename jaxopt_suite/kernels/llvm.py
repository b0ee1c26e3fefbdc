"""A program as LLVM's text: a loop over the blocks of a row, in explicit vectors.

Each block is loaded, computed and stored while it is in the nearest cache. If the program needs
block maxima, a first sweep finds them and keeps on the stack what the second one needs. A row's
last block, if it is short, is copied to the stack and back, so that the code is the same for it.
"""

import itertools
import struct

import jax.numpy as jnp
import numpy as np

from jaxopt_suite.arrays.blocks import BLOCK
from jaxopt_suite.kernels.program import Node, Program, reachable

# An operation's instruction for floats, signed integers, and unsigned ones or booleans.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv",),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{x: (f"fcmp o{x}", f"icmp s{x}", f"icmp u{x}") for x in ("lt", "le", "gt", "ge")},
    **{x: (x,) * 3 for x in ("and", "or", "xor")},
    "shift_left": ("shl",) * 3,
    "shift_right_logical": ("lshr",) * 3,
    "shift_right_arithmetic": ("ashr",) * 3,
    "abs": ("llvm.fabs",),
    "max": ("", "llvm.smax", "llvm.umax"),
    "min": ("", "llvm.smin", "llvm.umin"),
    "round": ("llvm.roundeven",),
    **{x: (f"llvm.{x}",) for x in ("sqrt", "floor", "ceil", "exp", "log", "pow", "tanh")},
}


def row_function(program: Program, lanes: int) -> str:
    """The function `@row`, which `handler.ll` calls. A vector has `lanes` elements."""
    return _Writer(program, lanes).text()


def _scalar(dtype: np.dtype) -> str:
    """A bfloat16 is only ever moved, as its bits."""
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == jnp.bool else f"i{8 * dtype.itemsize}"


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8 if dtype == jnp.bool else np.uint16 if dtype == jnp.bfloat16 else dtype)


class _Writer:
    def __init__(self, program: Program, lanes: int) -> None:
        self._program, self._lanes = program, lanes
        self._names = (f"%v{i}" for i in itertools.count())
        self._entry: list[str] = []
        self._lines = self._entry
        self._known: dict[Node, str] = {}
        self._buffers = [(x.op, dtype) for x, dtype in zip(program.reads, program.dtypes, strict=True)]
        self._buffers += [(x.layout, x.dtype) for x in program.outputs]

    def text(self) -> str:
        program, emit = self._program, self._emit
        nodes = reachable([x.node for x in program.outputs])
        starts, *bases = (
            emit(f"load ptr, ptr {self._at('ptr', '%data', i)}") for i in range(len(self._buffers) + 1)
        )
        start = emit(f"load i32, ptr {self._at('i32', starts, '%row')}")
        self._read_uniform("scalar", bases, "%member")

        self._lines = block = []
        self._lines.append("%block = phi i64 [ %first, %entry ], [ %next, %finished ]")
        column = emit(f"mul i64 {emit('sub i64 %block, %row.begin')}, {BLOCK}")
        block.append(f"%count = call i64 @llvm.umin(i64 {emit(f'sub i64 %length, {column}')}, i64 {BLOCK})")
        block.append(f"%short = icmp ult i64 %count, {BLOCK}")
        self._position = emit(f"add i32 {start}, {emit(f'trunc i64 {column} to i32')}")
        offset = emit(f"add i64 {emit('mul i64 %row, %length')}, {column}")
        self._read_uniform("block", bases, "%block")
        self._places, copy_in, copy_out = self._locate(bases, offset)

        first = self._find_maxima(nodes)
        self._lines = last = []
        self._lane = "%last.lane"
        for i, output in enumerate(program.outputs, len(program.reads)):
            vector = self._narrowed(self._value(output.node), output.node.dtype, output.dtype)
            stored = _stored(output.dtype)
            if output.layout == "element":
                self._store(vector, stored, self._places[i])
            else:
                value = emit(f"extractelement {self._type(stored)} {vector}, i32 0")
                last.append(f"store {_scalar(stored)} {value}, ptr {self._at(_scalar(stored), bases[i], '%block')}")

        arguments = ", ".join(f"i64 %{x}" for x in ("member", "row", "length", "row.begin", "first", "end"))
        lines = [
            f"define private void @row(ptr %data, {arguments}) {{",
            *("entry:", *self._entry, "br label %begin"),
            *("begin:", *block, "br i1 %short, label %copy.in, label %ready"),
            *("copy.in:", *copy_in, "br label %ready"),
            "ready:",
            *first,
            *self._sweep("last", last),
            "br i1 %short, label %copy.out, label %finished",
            *("copy.out:", *copy_out, "br label %finished"),
            *("finished:", "%next = add i64 %block, 1", "%all = icmp eq i64 %next, %end"),
            *("br i1 %all, label %return, label %begin", "return:", "ret void", "}"),
        ]
        return "\n".join(lines)

    def _read_uniform(self, layout: str, bases: list[str], index: str) -> None:
        for node, dtype, base in zip(self._program.reads, self._program.dtypes, bases, strict=False):
            if node.op == layout:
                scalar = _scalar(stored := _stored(dtype))
                value = self._emit(f"load {scalar}, ptr {self._at(scalar, base, index)}")
                self._known[node] = self._widened(self._splat(value, stored), dtype, node.dtype)

    def _locate(self, bases: list[str], offset: str) -> tuple[dict[int, str], list[str], list[str]]:
        """Where each array has this block, and the lines that copy a short one in and out."""
        places, copy_in, copy_out = {}, [], []
        for i, (layout, dtype) in enumerate(self._buffers):
            if layout == "element":
                real, spare = self._at(_scalar(_stored(dtype)), bases[i], offset), self._spare(dtype)
                places[i] = self._emit(f"select i1 %short, ptr {spare}, ptr {real}")
                size = self._emit(f"mul i64 %count, {dtype.itemsize}")
                copy = f"call void @llvm.memcpy(ptr {{}}, ptr {{}}, i64 {size}, i1 false)"
                if i < len(self._program.reads):
                    copy_in.append(copy.format(spare, real))
                else:
                    copy_out.append(copy.format(real, spare))
        return places, copy_in, copy_out

    def _find_maxima(self, nodes: list[Node]) -> list[str]:
        """The first sweep. Non-negative floats sort like their bits, which are faster to compare."""
        if not (maxima := [x for x in nodes if x.op == "largest"]):
            return []
        bits, uniform = self._type(np.dtype(np.int32)), set(self._known)
        before, sweep, after = list[str](), list[str](), list[str]()
        self._lines, self._lane = sweep, "%first.lane"
        early = reachable([x.inputs[0] for x in maxima])
        for node in early:
            self._value(node)
        lane = self._emit("trunc i64 %first.lane to i32")
        count = self._splat(self._emit("trunc i64 %count to i32"), np.dtype(np.int32))
        real = self._emit(f"icmp ult {bits} {self._counting_from(lane)}, {count}")
        for node in maxima:
            self._lines, so_far = sweep, self._spare(node.dtype)
            before.append(f"store {bits} zeroinitializer, ptr {so_far}")
            x = self._cast("bitcast", self._known[node.inputs[0]], node.dtype, np.dtype(np.int32))
            x = self._emit(f"select {self._type(np.dtype(bool))} {real}, {bits} {x}, {bits} zeroinitializer")
            x = self._emit(f"call {bits} @llvm.smax({bits} {x}, {bits} {self._emit(f'load {bits}, ptr {so_far}')})")
            sweep.append(f"store {bits} {x}, ptr {so_far}")
            self._lines = after
            top = self._emit(f"call i32 @llvm.vector.reduce.smax({bits} {x})")
            self._known[node] = self._splat(self._emit(f"bitcast i32 {top} to float"), node.dtype)
        later = {x for node in nodes if node not in set(early) and node not in maxima for x in node.inputs}
        later |= {x.node for x in self._program.outputs}
        self._lines, self._kept = sweep, {}
        for node in (x for x in early if x not in uniform):
            value = self._known.pop(node)
            if node in later and node.inputs and node.dtype != jnp.bool:
                self._kept[node] = self._spare(node.dtype)
                self._store(value, node.dtype, self._kept[node])
        return [*before, *self._sweep("first", sweep), *after]

    def _sweep(self, name: str, body: list[str]) -> list[str]:
        return [
            f"br label %{name}.start",
            *(f"{name}.start:", f"br label %{name}.sweep", f"{name}.sweep:"),
            f"%{name}.lane = phi i64 [ 0, %{name}.start ], [ %{name}.next, %{name}.sweep ]",
            *body,
            f"%{name}.next = add i64 %{name}.lane, {self._lanes}",
            f"%{name}.more = icmp ult i64 %{name}.next, %count",
            f"br i1 %{name}.more, label %{name}.sweep, label %{name}.done",
            f"{name}.done:",
        ]

    _kept: dict[Node, str] = {}

    def _value(self, node: Node) -> str:
        if node not in self._known:
            self._known[node] = self._computed(node)
        return self._known[node]

    def _computed(self, node: Node) -> str:
        if node in self._kept:
            return self._load(node.dtype, self._kept[node])
        if node.op == "constant":
            return self._constant(node.value, node.dtype)
        if node.op == "element":
            dtype = self._program.dtypes[i := self._program.reads.index(node)]
            return self._widened(self._load(_stored(dtype), self._places[i]), dtype, node.dtype)
        if node.op == "position":
            lane = self._emit(f"trunc i64 {self._lane} to i32")
            return self._counting_from(self._emit(f"add i32 {self._position}, {lane}"))
        return self._operation(node, [*map(self._value, node.inputs)])

    def _operation(self, node: Node, values: list[str]) -> str:
        op, dtype, emit = node.op, node.inputs[-1].dtype, self._emit
        vector, mask, x = self._type(dtype), self._type(np.dtype(bool)), values[0]
        if op == "select_n":
            return emit(f"select {mask} {x}, {vector} {values[2]}, {vector} {values[1]}")
        if op in ("convert", "bitcast"):
            how = op if op == "bitcast" else _conversion(dtype, node.dtype)
            return self._cast(how, x, dtype, node.dtype)
        if op == "not":
            return emit(f"xor {vector} {x}, splat ({_scalar(dtype)} -1)")
        if op == "neg":
            return emit(f"fneg {vector} {x}" if dtype.kind == "f" else f"sub {vector} zeroinitializer, {x}")
        if op == "abs" and dtype.kind != "f":
            return emit(f"call {vector} @llvm.abs({vector} {x}, i1 false)")
        if op in ("max", "min") and dtype.kind == "f":  # A NaN wins. Against a constant, it is one instruction.
            a, b = values[::-1] if node.inputs[1].op == "constant" else values
            wins = emit(f"fcmp {'ogt' if op == 'max' else 'olt'} {vector} {a}, {b}")
            wins = emit(f"or {mask} {wins}, {emit(f'fcmp uno {vector} {a}, {a}')}")
            return emit(f"select {mask} {wins}, {vector} {a}, {vector} {b}")
        instruction = _INSTRUCTIONS[op][{"f": 0, "i": 1}.get(dtype.kind, 2)]
        if instruction.startswith("llvm."):
            return emit(f"call {vector} @{instruction}({', '.join(f'{vector} {x}' for x in values)})")
        return emit(f"{instruction} {vector} {', '.join(values)}")

    def _widened(self, x: str, dtype: np.dtype, held: np.dtype) -> str:
        if dtype != jnp.bfloat16:
            return self._cast(_conversion(_stored(dtype), held), x, _stored(dtype), held)
        bits = np.dtype(np.uint32)
        x = self._emit(f"shl {self._type(bits)} {self._cast('zext', x, _stored(dtype), bits)}, splat (i32 16)")
        return self._cast("bitcast", x, bits, held)

    def _narrowed(self, x: str, held: np.dtype, dtype: np.dtype) -> str:
        """The value is one that `dtype` can hold, so nothing is rounded."""
        if dtype == jnp.bfloat16:
            x = self._cast("bitcast", x, held, held := np.dtype(np.uint32))
            x = self._emit(f"lshr {self._type(held)} {x}, splat (i32 16)")
        return self._cast(_conversion(held, _stored(dtype)), x, held, _stored(dtype))

    def _constant(self, value: np.generic, dtype: np.dtype) -> str:
        text = f"0x{struct.pack('>d', value).hex()}" if dtype.kind == "f" else int(value)
        return f"splat ({_scalar(dtype)} {text})"

    def _counting_from(self, first: str) -> str:
        bits = np.dtype(np.uint32)
        steps = ", ".join(f"i32 {i}" for i in range(self._lanes))
        return self._emit(f"add {self._type(bits)} {self._splat(first, bits)}, <{steps}>")

    def _splat(self, x: str, dtype: np.dtype) -> str:
        vector, indices = self._type(dtype), self._type(np.dtype(np.int32))
        one = self._emit(f"insertelement {vector} poison, {_scalar(dtype)} {x}, i32 0")
        return self._emit(f"shufflevector {vector} {one}, {vector} poison, {indices} zeroinitializer")

    def _cast(self, how: str, x: str, before: np.dtype, after: np.dtype) -> str:
        return self._emit(f"{how} {self._type(before)} {x} to {self._type(after)}")

    def _load(self, dtype: np.dtype, block: str) -> str:
        place = self._at(_scalar(dtype), block, self._lane)
        return self._emit(f"load {self._type(dtype)}, ptr {place}, align 1")

    def _store(self, x: str, dtype: np.dtype, block: str) -> None:
        place = self._at(_scalar(dtype), block, self._lane)
        self._lines.append(f"store {self._type(dtype)} {x}, ptr {place}, align 1")

    def _spare(self, dtype: np.dtype) -> str:
        """Room for a block on the stack."""
        name = next(self._names)
        self._entry.append(f"{name} = alloca [{BLOCK * dtype.itemsize} x i8], align 128")
        return name

    def _at(self, scalar: str, base: str, index: int | str) -> str:
        return self._emit(f"getelementptr {scalar}, ptr {base}, i64 {index}")

    def _type(self, dtype: np.dtype) -> str:
        return f"<{self._lanes} x {_scalar(dtype)}>"

    def _emit(self, instruction: str) -> str:
        self._lines.append(f"{(name := next(self._names))} = {instruction}")
        return name


def _conversion(before: np.dtype, after: np.dtype) -> str:
    if _scalar(before) == _scalar(after):
        return "bitcast"
    grows = before == jnp.bool or before.itemsize < after.itemsize
    if before.kind == "f":
        return {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[after.kind]
    if after.kind == "f":
        return "sitofp" if before.kind == "i" else "uitofp"
    return ("sext" if before.kind == "i" else "zext") if grows else "trunc"
