"""Race jaxopt_suite against its peers on whatever device JAX finds."""

import argparse
import dataclasses
import json
import os
import re
from pathlib import Path

from benchmarks import (
    dense,
    devices,
    fused,
    loop,
    low_precision,
    report,
    small_leaves,
    sparse,
    training,
)
from benchmarks.harness import copy_bandwidth, time_race
from benchmarks.workloads import filling_scale

TOPICS = (dense, small_leaves, training, sparse, low_precision, fused, loop)
DEVICES = "devices/bytes held and sent"


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the races that match")
    parser.add_argument("--list", action="store_true", help="name the races and stop")
    parser.add_argument("--rounds", type=int, default=41, help="timed rounds (default: 41)")
    parser.add_argument("--scale", type=int, help="model width / 512 (default: fill the device)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="draw the ratios here")
    args = parser.parse_args(argv)
    args.scale = filling_scale() if args.scale is None else args.scale
    if args.rounds < 1 or args.scale < 1:
        parser.error("--rounds and --scale must be at least 1")
    for path in filter(None, (args.json, args.chart)):  # Before the run, not after it.
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    try:
        wanted = re.compile(args.only).search
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    args.races = [race for topic in TOPICS for race in topic.races(args.scale) if wanted(race.name)]
    args.devices = bool(wanted(DEVICES))
    if not args.races and not args.devices:
        parser.error(f"no race matches {args.only!r}; --list names them")
    return args


def main(argv: list[str] | None = None) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    args = parse_arguments(argv)
    if args.list:
        print(*(race.name for race in args.races), *[DEVICES] * args.devices, sep="\n")
        return

    copy_speed = copy_bandwidth(2**28 * args.scale**2, args.rounds)
    setting = {"hardware": report.hardware(), **report.versions(), "scale": args.scale}
    title = ", ".join(f"{key}: {value}" for key, value in setting.items())
    print(title)
    print(f"A copy moves {copy_speed / 1e9:.1f} GB/s. A ratio is a peer's time over ours.\n")
    print(report.HEADER)
    timings = []
    for race in args.races:
        results = time_race(race, args.rounds)
        print(race.name, *(report.line(t, copy_speed) for t in results), sep="\n", flush=True)
        timings += results
    if args.chart and timings:
        report.chart(timings, title, args.chart)
    sizes = devices.rows() if args.devices else []
    if sizes:
        print(f"\n{DEVICES}", *devices.lines(sizes), sep="\n")
    if args.json:
        rows = [dataclasses.asdict(timing) for timing in timings]
        record = {**setting, "copy_bytes_per_second": copy_speed, "races": rows, "devices": sizes}
        args.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
