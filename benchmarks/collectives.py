"""Reading the communication of a compiled program from its HLO text."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from benchmarks import hlo

_KIND = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?"
)


@dataclasses.dataclass(frozen=True)
class Collective:
    """One array that devices exchange.

    Attributes:
        kind: The operation, such as `"all-reduce"`.
        dtype: The dtype as HLO spells it, such as `"f32"`.
        shape: The shape of the result on one device.
        repeats: How many times the loops around it run it.
        in_branch: Whether it is inside a conditional.
        group: How many devices exchange it with one another, if the program says.
    """

    kind: str
    dtype: str
    shape: tuple[int, ...]
    repeats: int
    in_branch: bool
    group: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bytes_sent(self, devices: int) -> float:
        """What each of `devices` sends for it in all, with the usual ring algorithms."""
        devices = self.group or devices
        itemsize = hlo.Array(self.dtype, self.shape).itemsize
        others = (devices - 1) / devices
        passes = {"all-reduce": 2 * others, "reduce-scatter": devices - 1, "collective-permute": 1}
        return self.repeats * self.size * itemsize * passes.get(self.kind, others)


def is_collective(instruction: hlo.Instruction) -> bool:
    return bool(_KIND.fullmatch(instruction.op))


def _group(collective: hlo.Instruction) -> int | None:
    """HLO spells the groups as lists, as the shape of a table of them, or as axes of a mesh."""
    text = (collective.operands[0] if collective.op.endswith("-done") else collective).attributes
    if listed := re.search(r"replica_groups=\{\{([\d,]+)", text):
        return listed[1].count(",") + 1
    if table := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(table[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return None


def collectives(compiled: Any) -> list[Collective]:
    """Everything that a compiled function may exchange, in any branch of its conditionals."""

    def within(body: hlo.Computation, repeats: int, in_branch: bool) -> Iterator[Collective]:
        for instruction in body.instructions:
            if kind := _KIND.fullmatch(instruction.op):
                for x in instruction.results:
                    yield Collective(
                        kind[1], x.dtype, x.shape, repeats, in_branch, _group(instruction)
                    )
            branches = in_branch or instruction.op == "conditional"
            for called in instruction.called:
                yield from within(called, repeats * instruction.trips, branches)

    return list(within(hlo.parse(compiled), 1, False))
