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
    """

    kind: str
    dtype: str
    shape: tuple[int, ...]
    repeats: int
    in_branch: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bytes_sent(self, devices: int) -> float:
        """What each of `devices` sends for it in all, with the usual ring algorithms."""
        itemsize = hlo.Array(self.dtype, self.shape).itemsize
        others = (devices - 1) / devices
        passes = {"all-reduce": 2 * others, "reduce-scatter": devices - 1, "collective-permute": 1}
        return self.repeats * self.size * itemsize * passes.get(self.kind, others)


def collectives(compiled: Any) -> list[Collective]:
    """Everything that a compiled function may exchange, in any branch of its conditionals."""

    def within(body: hlo.Computation, repeats: int, in_branch: bool) -> Iterator[Collective]:
        for instruction in body.instructions:
            if kind := _KIND.fullmatch(instruction.op):
                for array in instruction.results:
                    yield Collective(kind[1], array.dtype, array.shape, repeats, in_branch)
            branches = in_branch or instruction.op == "conditional"
            for called in instruction.called:
                yield from within(called, repeats * instruction.trips, branches)

    return list(within(hlo.parse(compiled), 1, False))
