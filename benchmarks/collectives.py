"""Reading the communication of a compiled program from its HLO text."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"(pred|[a-z]+\d+)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


@dataclasses.dataclass(frozen=True)
class Collective:
    """One array that devices exchange.

    Attributes:
        kind: The operation, such as `"all-reduce"`.
        dtype: The dtype as HLO spells it, such as `"f32"`.
        shape: The shape of the result on one device.
        repeats: How many times the loops around it run it.
    """

    kind: str
    dtype: str
    shape: tuple[int, ...]
    repeats: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bytes_sent(self, devices: int) -> float:
        """What each of `devices` sends for it in all, with the usual ring algorithms."""
        itemsize = 1 if self.dtype == "pred" else int(re.sub(r"\D", "", self.dtype)) // 8
        others = (devices - 1) / devices
        passes = {"all-reduce": 2 * others, "reduce-scatter": devices - 1, "collective-permute": 1}
        return self.repeats * self.size * itemsize * passes.get(self.kind, others)


def collectives(compiled: Any) -> list[Collective]:
    """Everything that a compiled function may exchange, in any branch of its conditionals."""
    found = _COMPUTATION.findall(compiled.as_text())
    bodies = {name: body for _, name, body in found}

    def within(name: str, repeats: int) -> Iterator[Collective]:
        for line in bodies[name].splitlines():
            if match := _COLLECTIVE.search(line):
                for dtype, sizes in _ARRAY.findall(match[1]):
                    shape = tuple(int(size) for size in sizes.split(",") if size)
                    yield Collective(match[2], dtype, shape, repeats)
            trips = _TRIPS.search(line)
            for callee in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line))):
                yield from within(callee, repeats * (int(trips[1]) if trips else 1))

    (entry,) = (name for is_entry, name, _ in found if is_entry)
    return list(within(entry, 1))
