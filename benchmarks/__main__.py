"""Race jaxopt_suite against its peers on whatever device JAX finds."""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import math
import os
import platform
import re
from pathlib import Path

import jax
import optax

from benchmarks import report
from benchmarks.harness import copy_bandwidth, time_race

TOPICS = ("dense", "small_leaves", "training", "sparse", "low_precision", "loop")


def hardware() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}"


def filling_scale() -> int:
    """The widest model for which the largest race, some 35 copies of it, fits on the device."""
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    return 1 if memory is None else max(1, math.isqrt(memory // (35 * 118 * 10**6)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the races that match")
    parser.add_argument("--list", action="store_true", help="name the races and stop")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds (default: 15)")
    parser.add_argument("--scale", type=int, help="model width / 512 (default: fill the device)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    args = parser.parse_args()
    scale = filling_scale() if args.scale is None else args.scale
    if args.rounds < 1 or scale < 1:
        parser.error("--rounds and --scale must be at least 1")

    modules = [
        importlib.import_module(f"benchmarks.{topic}")
        for topic in TOPICS
        if importlib.util.find_spec(f"benchmarks.{topic}")
    ]
    races = [r for module in modules for r in module.races(scale) if re.search(args.only, r.name)]
    if not races:
        parser.error(f"no race matches {args.only!r}; --list names them")
    if args.list:
        print(*(race.name for race in races), sep="\n")
        return

    copy_speed = copy_bandwidth(2**28 * scale**2, args.rounds)
    setting = {
        "hardware": hardware(),
        "jax": jax.__version__,
        "optax": optax.__version__,
        "scale": scale,
    }
    print(", ".join(f"{key}: {value}" for key, value in setting.items()))
    print(f"A copy moves {copy_speed / 1e9:.1f} GB/s. A ratio is a peer's time over ours.\n")
    print(report.HEADER)
    timings = []
    for race in races:
        results = time_race(race, args.rounds)
        print(race.name, *(report.line(t, copy_speed) for t in results), sep="\n", flush=True)
        timings += results
    if args.json:
        rows = [dataclasses.asdict(timing) for timing in timings]
        record = {**setting, "copy_bytes_per_second": copy_speed, "results": rows}
        args.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
