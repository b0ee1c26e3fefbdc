"""A compiled program's HLO text, parsed just enough to count what it does."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"^\s+(ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)\n]*)\)(.*)$", re.MULTILINE
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\](?:\{([^}]*)\})?")
_CALLED = re.compile(r"(?:body|calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    """An array's type on one device. `dtype` and `layout` are as HLO spells them."""

    dtype: str
    shape: tuple[int, ...]
    layout: str = ""

    @property
    def itemsize(self) -> float:
        return 1 if self.dtype == "pred" else int(re.findall(r"\d+", self.dtype)[0]) / 8

    @property
    def on_chip(self) -> bool:
        """Whether a TPU keeps it in one of its small memories, which layouts mark `S(n)`."""
        return "S(" in self.layout

    @property
    def nbytes(self) -> float:
        """Its size, with the padding that fills a TPU's tiles."""
        shape = list(self.shape)
        if tile := re.match(r"([\d,]+):T\(([\d,]+)\)", self.layout):
            for axis, step in zip(_integers(tile[1]), _integers(tile[2])[::-1], strict=False):
                shape[axis] = -(-shape[axis] // step) * step
        return math.prod(shape) * self.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One line of HLO.

    Attributes:
        op: Its opcode, such as `"fusion"`.
        results: The arrays that it gives; several for a tuple.
        operands: The instructions whose results it takes.
        attributes: The rest of the line.
        called: The bodies of a fusion, a loop or a conditional's branches.
        trips: How often a loop runs its body, if that is known; otherwise 1.
    """

    op: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str
    called: list["Computation"]
    trips: int


class Computation(NamedTuple):
    """A program, or a body that an instruction calls."""

    instructions: list[Instruction]
    parameters: list[Instruction]
    root: Instruction

    def walk(self) -> Iterator[Instruction]:
        """Every instruction here and in all that is called from here."""
        for instruction in self.instructions:
            yield instruction
            for body in instruction.called:
                yield from body.walk()


def parse(compiled: Any) -> Computation:
    """The entry computation of what `jax.jit(fn).lower(...).compile()` returned."""
    found = _COMPUTATION.findall(compiled.as_text())
    texts = {name: text for _, name, text in found}

    def trips(attributes: str) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes):
            return int(known[1])
        # A TPU's compiler does not say, but the condition of a `scan` is `counter < constant`.
        condition = texts[re.findall(r"condition=%([\w.-]+)", attributes)[0]]
        limits = re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)
        return int(limits[0]) if len(limits) == 1 and "direction=LT" in condition else 1

    @functools.cache
    def computation(name: str) -> Computation:
        named: dict[str, Instruction] = {}
        parameters: dict[int, Instruction] = {}
        for is_root, own, types, op, operands, attributes in _INSTRUCTION.findall(texts[name]):
            named[own] = Instruction(
                op=op,
                results=[Array(d, _integers(s), layout) for d, s, layout in _ARRAY.findall(types)],
                operands=[named[x] for x in _NAME.findall(operands)],
                attributes=attributes,
                called=[*map(computation, _NAME.findall(" ".join(_CALLED.findall(attributes))))],
                trips=trips(attributes) if op == "while" else 1,
            )
            if op == "parameter":
                parameters[int(operands)] = named[own]
            if is_root:
                root = named[own]
        return Computation([*named.values()], [parameters[i] for i in sorted(parameters)], root)

    return computation(next(name for is_entry, name, _ in found if is_entry))


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(x) for x in text.split(",") if x)
