"""Compile our steps and optax's for an H100 and a TPU v5e, and count what the programs do."""

import argparse
import dataclasses
import importlib.metadata
import json
import re
from pathlib import Path

from benchmarks.accelerators.cases import CASES
from benchmarks.accelerators.compilers import CHIPS
from benchmarks.accelerators.counts import Counts

LEGEND = """\
These are the compilers' counts, not times. Sizes are one device's bytes per weight of the whole
model or, for a sparse step, per weight that is looked up. "Flops" are those of matrix products, per
weight too. "Collectives" counts the arrays that are exchanged, and in brackets those inside a
conditional.
"""
HEADER = (
    f"  {'':<22}{'moved':>10}{'copied':>9}{'scratch':>9}{'peak':>9}{'sent':>8}{'flops':>8}"
    f"{'kernels':>9}{'conditionals':>14}{'loops':>7}{'collectives':>13}"
)


def line(label: str, counts: Counts) -> str:
    exchanged = sum(c.repeats for c in counts.collectives)
    in_branches = sum(c.repeats for c in counts.collectives if c.in_branch)
    return (
        f"  {label:<22}{counts.moved:>10.2f}{counts.copied:>9.2f}{counts.scratch:>9.2f}"
        f"{counts.peak:>9.2f}{counts.sent:>8.2f}{counts.flops:>8.0f}{counts.kernels:>9}"
        f"{counts.conditionals:>14}{counts.loops:>7}{f'{exchanged} ({in_branches})':>13}"
    )


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python run.py accelerators", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="compile the steps that match")
    parser.add_argument("--list", action="store_true", help="name the steps and stop")
    parser.add_argument("--chip", choices=CHIPS, help="default: both")
    parser.add_argument("--devices", type=int, choices=(1, 8), help="default: both")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the counts here too")
    args = parser.parse_args(argv)
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, got {args.json}")
    try:
        wanted = re.compile(args.only).search
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    args.chips = [args.chip] if args.chip else list(CHIPS)
    args.cases = {
        name: case
        for name, case in CASES.items()
        if wanted(name) and args.devices in (None, *case.devices)
    }
    if not args.cases:
        parser.error(f"no step matches {args.only!r} on those devices; --list names them")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if args.list:
        print(*args.cases, sep="\n")
        return
    packages = ["jax", "optax", *(["libtpu"] if "tpu" in args.chips else [])]
    versions = {name: importlib.metadata.version(name) for name in packages}
    print(", ".join(map(" ".join, versions.items())), LEGEND, HEADER, sep="\n")
    rows = []
    for name, case in args.cases.items():
        print(name)
        libraries = {"ours": case.ours} | ({"optax": case.optax} if case.optax else {})
        for devices in [args.devices] if args.devices else case.devices:
            for chip in args.chips:
                for library, opt in libraries.items():
                    counts = case.measure(opt, chip, devices)
                    print(line(f"{devices} × {CHIPS[chip]}, {library}", counts), flush=True)
                    row = {"step": name, "chip": chip, "devices": devices, "library": library}
                    rows.append(row | dataclasses.asdict(counts))
    if args.json:
        args.json.write_text(json.dumps({**versions, "counts": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
