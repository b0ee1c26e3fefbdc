"""Counting what a scheduled program does on one device. These are counts, not times."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import hlo
from benchmarks.collectives import Collective, collectives, is_collective
from benchmarks.hlo import Computation, Instruction

_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency"
    r"|partition-id|replica-id|.*-done"
)
_FREE_CALLS = re.compile(r'custom_call_target="(ConcatBitcast|AllocateBuffer)"')
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=|ensions":)([{[][^]}]*)')
_CUDNN = re.compile(r'dim_labels=\w+_(\w+)->.*custom_call_target="__cudnn\$conv(\w+)"')
_PREFETCHES = ("copy-start", "slice-start")
_LOOKUPS = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


@dataclasses.dataclass(frozen=True)
class Counts:
    """One call of a program. A loop's body counts once per trip, and a conditional as one branch.

    Attributes:
        moved: The bytes that kernels read from and write to the device's main memory.
        copied: The part of `moved` that belongs to plain copies.
        flops: The floating-point operations of its matrix products and convolutions.
        sent: The bytes that it sends to other devices, if every collective runs.
        kernels: How many kernels are launched.
        conditionals: How many conditionals the program has.
        loops: How many loops it has.
        collectives: The arrays that it exchanges with other devices.
        scratch: The bytes of temporary memory.
        peak: The bytes of arguments, results and scratch, with a donated buffer counted once.
    """

    moved: float
    copied: float
    flops: float
    sent: float
    kernels: int
    conditionals: int
    loops: int
    collectives: list[Collective]
    scratch: int
    peak: int


def count(compiled: Any, branch: Callable[..., Any] = max) -> Counts:
    """The counts, along each conditional's heaviest branch or, with `min`, its lightest."""

    def work(body: Computation) -> Counter[str]:
        total: Counter[str] = Counter()
        for step in body.instructions:
            if step.op in ("conditional", "while", "call"):
                taken = branch(map(work, step.called), key=lambda part: part["moved"])
                total.update({name: step.trips * value for name, value in taken.items()})
            elif not _FREE.fullmatch(step.op) and not _FREE_CALLS.search(step.attributes):
                moved = bytes_moved(step)
                total.update(moved=moved, copied=moved * _is_copy(step))
                total.update(kernels=_is_kernel(step), flops=_flops(step))
        return total

    program, memory = hlo.parse(compiled), compiled.memory_analysis()
    total, ops = work(program), Counter(instruction.op for instruction in program.walk())
    exchanged, devices = collectives(compiled), _devices(compiled)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Counts(
        moved=total["moved"],
        copied=total["copied"],
        flops=total["flops"],
        sent=sum(x.bytes_sent(devices) for x in exchanged),
        kernels=total["kernels"],
        conditionals=ops["conditional"],
        loops=ops["while"],
        collectives=exchanged,
        scratch=memory.temp_size_in_bytes,
        peak=held + memory.temp_size_in_bytes,
    )


def _devices(compiled: Any) -> int:
    return max(x.num_devices for x in jax.tree.leaves(compiled.output_shardings))


def bytes_moved(kernel: Instruction) -> float:
    """What one kernel reads and writes, if it moves each element that it needs once."""
    if kernel.op in _PREFETCHES:  # Its results are its source, its destination and a flag.
        source, destination = kernel.results[:2]
        return min(source.nbytes, destination.nbytes) * (2 - source.on_chip - destination.on_chip)
    if kernel.op.endswith("-start") or is_collective(kernel):
        return 0
    reads = (_read(x, [kernel]) for x in set(kernel.operands) if _size(x, main_memory=True))
    return sum(reads) + sum(
        size for size, x in zip(_written(kernel), kernel.results, strict=True) if not x.on_chip
    )


def _flops(kernel: Instruction) -> float:
    """Two for each term of a product: a cuBLAS or cuDNN call, a dot, or a TPU's convolution."""
    if kernel.op == "fusion":
        return sum(map(_flops, kernel.called[0].instructions))
    if cudnn := _CUDNN.search(kernel.attributes):
        return _cudnn_flops(kernel, *cudnn.groups())
    if kernel.op == "convolution":  # The kernel's axis "i" is the one that a dot contracts.
        side, axes = 1, [re.findall(r"dim_labels=\w+_(\w+)->", kernel.attributes)[0].index("i")]
    elif found := _CONTRACTED.search(kernel.attributes):
        side, axes = 0, [int(axis) for axis in re.findall(r"\d+", found[1])]
    else:
        return 0
    shape = kernel.operands[side].results[0].shape
    return 2 * math.prod(kernel.results[0].shape) * math.prod(shape[axis] for axis in axes)


def _cudnn_flops(call: Instruction, filter_axes: str, kind: str) -> float:
    """Each backward convolution has as many terms as the forward one."""
    first, second, result = (x.results[0].shape for x in (*call.operands[:2], call))
    backward = {"BackwardInput": (first, second), "BackwardFilter": (second, result)}
    output, filters = backward.get(kind, (result, second))
    return 2 * math.prod(output) * math.prod(filters) / filters[filter_axes.index("o")]


def _read(value: Instruction, scope: list[Instruction]) -> float:
    """How much of `value` the instructions in `scope` read: a lookup takes only a part."""

    def through(user: Instruction, position: int) -> float:
        if user.op == "fusion":
            (body,) = user.called
            return _read(body.parameters[position], body.instructions)
        if user.op == "bitcast":
            return _read(user, scope) or _size(value)
        if position == 0 and user.op in _LOOKUPS:
            return _size(user)
        if position == 0 and user.op in _UPDATE_OPERAND:
            adds = user.op == "scatter" and user.called[0].root.op != "parameter"
            return sum(_written(user)) * adds
        return _size(value)

    uses = (through(x, i) for x in scope for i, y in enumerate(x.operands) if y is value)
    return min(sum(uses), _size(value))


def _written(value: Instruction) -> list[float]:
    """How much of each result is written: an update in place touches only its own part."""
    if value.op == "fusion":
        return _written(value.called[0].root)
    if value.op in ("tuple", "bitcast"):
        return [size for x in value.operands for size in _written(x)]
    if value.op in _UPDATE_OPERAND and len(value.results) == 1:
        return [_size(value.operands[_UPDATE_OPERAND[value.op]])]
    return [x.nbytes for x in value.results]


def _size(value: Instruction, main_memory: bool = False) -> float:
    return sum(x.nbytes for x in value.results if not (main_memory and x.on_chip))


def _is_kernel(step: Instruction) -> bool:
    """A TPU's prefetches and unfused scalar arithmetic are none."""
    arrays = any(x.shape for value in (step, *step.operands) for x in value.results)
    return step.op not in _PREFETCHES and (arrays or step.op in ("fusion", "copy"))


def _is_copy(kernel: Instruction) -> bool:
    """Whether `kernel` only moves or lays out its operand anew, within main memory."""
    if kernel.op == "copy-start":
        return not any(x.on_chip for x in kernel.results[:2])
    inside = kernel.called[0].instructions if kernel.op == "fusion" else [kernel]
    ops = {x.op for x in inside if not _FREE.fullmatch(x.op)}
    return bool(ops) and ops <= {"copy", "reshape", "transpose"}
