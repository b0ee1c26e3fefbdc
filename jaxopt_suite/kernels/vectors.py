"""LLVM's text for operations on a block as one vector: what a CPU does for each primitive."""

import itertools
import struct
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_suite.arrays.blocks import BLOCK

BITS, MASK = np.dtype(np.uint32), np.dtype(bool)

FUNCTIONS = "sqrt", "floor", "ceil", "exp", "log", "pow", "tanh"
SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}

# An operation's instruction for floats, for signed integers, and for unsigned ones or booleans.
_INSTRUCTIONS = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv",),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{x: (f"fcmp o{x}", f"icmp s{x}", f"icmp u{x}") for x in ("lt", "le", "gt", "ge")},
    **{x: (x,) * 3 for x in ("and", "or", "xor")},
    **{x: (instruction,) * 3 for x, instruction in SHIFTS.items()},
    "neg": ("fneg",),
    "abs": ("llvm.fabs",),
    "max": ("", "llvm.smax", "llvm.umax"),
    "min": ("", "llvm.smin", "llvm.umin"),
    "round": ("llvm.roundeven",),
    **{x: (f"llvm.{x}",) for x in FUNCTIONS},
}
OPERATIONS = {*_INSTRUCTIONS, "select_n", "not"}


class Vector(NamedTuple):
    """A register's name, or a constant."""

    text: str
    dtype: np.dtype


class Builder:
    """Appends instructions to `lines`."""

    def __init__(self) -> None:
        self.lines, self._numbers = list[str](), itertools.count()

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def operation(self, op: str, *inputs: Vector) -> Vector:
        x, dtype = inputs[0], inputs[-1].dtype
        if op == "select_n":
            return Vector(self.emit(f"select {self._typed(x, inputs[2], inputs[1])}"), dtype)
        if op == "not":
            return self.operation("xor", x, self.constant(-1, dtype))
        if op in ("neg", "abs") and dtype.kind != "f":
            negated = self.operation("sub", self.constant(0, dtype), x)
            return negated if op == "neg" else self.operation("max", x, negated)
        if op in ("max", "min") and dtype.kind == "f":
            # A NaN wins. With a constant first, all this is one instruction.
            a, b = sorted(inputs, key=lambda x: x.text.startswith("%"))
            beyond = self.operation("gt" if op == "max" else "lt", a, b)
            wins = self.operation("or", beyond, self.operation("ne", a, a))
            return self.operation("select_n", wins, b, a)
        instruction = _INSTRUCTIONS[op][{"f": 0, "i": 1}.get(dtype.kind, 2)]
        if instruction.startswith("llvm."):
            text = f"call {self._type(dtype)} @{instruction}({self._typed(*inputs)})"
        else:
            text = f"{instruction} {self._type(dtype)} {', '.join(x.text for x in inputs)}"
        return Vector(self.emit(text), MASK if "cmp" in instruction else dtype)

    def convert(self, x: Vector, dtype: np.dtype) -> Vector:
        """A bfloat16 is the upper half of a float32, which must need no rounding to become one."""
        if x.dtype == dtype:
            return x
        sixteen = self.constant(16, BITS)
        if x.dtype == jnp.bfloat16:
            wide = self._cast("zext", x, BITS)
            return self.bitcast(self.operation("shift_left", wide, sixteen), dtype)
        if dtype == jnp.bfloat16:
            upper = self.operation("shift_right_logical", self.bitcast(x, BITS), sixteen)
            return self._cast("trunc", upper, dtype)
        return self._cast(_conversion(x.dtype, dtype), x, dtype)

    def bitcast(self, x: Vector, dtype: np.dtype) -> Vector:
        return self._cast("bitcast", x, dtype)

    def constant(self, value: float, dtype: np.dtype) -> Vector:
        text = f"0x{struct.pack('>d', value).hex()}" if dtype.kind == "f" else int(value)
        return Vector(f"splat ({scalar_type(dtype)} {text})", dtype)

    def splat(self, scalar: str, dtype: np.dtype) -> Vector:
        vector = self._type(dtype)
        first = self.emit(f"insertelement {vector} poison, {scalar_type(dtype)} {scalar}, i32 0")
        zeros = f"{self._type(BITS)} zeroinitializer"
        return Vector(self.emit(f"shufflevector {vector} {first}, {vector} poison, {zeros}"), dtype)

    def counting_from(self, first: str) -> Vector:
        steps = Vector(f"<{', '.join(f'i32 {i}' for i in range(BLOCK))}>", BITS)
        return self.operation("add", self.splat(first, BITS), steps)

    def largest(self, x: Vector) -> Vector:
        """The largest of the non-negative `x`, in every lane. Their bits compare faster."""
        bits = self.emit(f"call i32 @llvm.vector.reduce.umax({self._typed(self.bitcast(x, BITS))})")
        return self.bitcast(self.splat(bits, BITS), x.dtype)

    def address(self, dtype: np.dtype, base: str, index: int | str) -> str:
        return self.emit(f"getelementptr [{dtype.itemsize} x i8], ptr {base}, i64 {index}")

    def load(self, dtype: np.dtype, base: str, index: int | str | None = None) -> Vector:
        """The block at `base`, or else the one value at `index`, in every lane."""
        if dtype == MASK:
            return self.convert(self.load(np.dtype(np.uint8), base, index), MASK)
        if index is None:
            return Vector(self.emit(f"load {self._type(dtype)}, ptr {base}, align 1"), dtype)
        address = self.address(dtype, base, index)
        return self.splat(self.emit(f"load {scalar_type(dtype)}, ptr {address}, align 1"), dtype)

    def store(self, x: Vector, base: str, index: str | None = None) -> None:
        """All of `x` at `base`, or else one of its lanes at `index`."""
        x = self.convert(x, np.dtype(np.uint8)) if x.dtype == MASK else x
        value = self._typed(x)
        if index is not None:
            value = f"{scalar_type(x.dtype)} {self.emit(f'extractelement {value}, i32 0')}"
            base = self.address(x.dtype, base, index)
        self.lines.append(f"store {value}, ptr {base}, align 1")

    def prefetch(self, base: str, offset: int) -> None:
        """It is harmless beyond an array's end."""
        address = self.address(np.dtype(np.uint8), base, offset)
        self.lines.append(f"call void @llvm.prefetch(ptr {address}, i32 0, i32 3, i32 1)")

    def _cast(self, how: str, x: Vector, dtype: np.dtype) -> Vector:
        return Vector(self.emit(f"{how} {self._typed(x)} to {self._type(dtype)}"), dtype)

    def _type(self, dtype: np.dtype) -> str:
        return f"<{BLOCK} x {scalar_type(dtype)}>"

    def _typed(self, *vectors: Vector) -> str:
        return ", ".join(f"{self._type(x.dtype)} {x.text}" for x in vectors)


def scalar_type(dtype: np.dtype) -> str:
    """A bfloat16 is only ever moved, as an integer."""
    if dtype.kind == "f" and dtype != jnp.bfloat16:
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == MASK else f"i{8 * dtype.itemsize}"


def _conversion(before: np.dtype, after: np.dtype) -> str:
    if scalar_type(before) == scalar_type(after):
        return "bitcast"
    grows = before == MASK or before.itemsize < after.itemsize
    if before.kind == "f":
        return {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[after.kind]
    if after.kind == "f":
        return "sitofp" if before.kind == "i" else "uitofp"
    return ("sext" if before.kind == "i" else "zext") if grows else "trunc"
