"""Printing and drawing results, and naming what they were measured on."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks.harness import Timing

PEERS = ("optax", "PyTorch", "flashoptim")
"""How the names of other libraries' contenders start. The rest are variants of our own."""

HEADER = f"  {'':<30}{'time':>11}{'ratio':>9}{'state':>11}{'scratch':>11}{'bandwidth':>18}  target"


def hardware() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}"


def versions() -> dict[str, str]:
    names = "jax", "optax", "torch", "flashoptim-jax"
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    return {name: package.version for name, package in found.items() if package}


def line(timing: Timing, copy_speed: float) -> str:
    """A contender's row. Bandwidth is useful bytes per second, and their share of a copy's."""

    def megabytes(size: int | None) -> str:
        return "" if size is None else f"{size / 1e6:.1f} MB"

    ratio = "" if timing.ratio is None else f"{timing.ratio:.2f}×"
    speed = timing.bytes_per_second
    bandwidth = "" if speed is None else f"{speed / 1e9:.1f} GB/s {speed / copy_speed:4.0%}"
    target = (
        ""
        if timing.target is None
        else f"{timing.target:g}× {'MISSED' if timing.missed else 'met'}"
    )
    return (
        f"  {timing.contender:<30}{timing.seconds * 1e3:>8.2f} ms{ratio:>9}"
        f"{megabytes(timing.state_bytes):>11}{megabytes(timing.scratch_bytes):>11}"
        f"{bandwidth:>18}  {target}"
    ).rstrip()


def chart(timings: Sequence[Timing], title: str, path: Path) -> None:
    """A bar for each peer in each race: to the right where we are faster, to the left where not."""
    from matplotlib.figure import Figure

    others = [t for t in timings if t.ratio is not None]
    peers = [t for t in others if t.contender.startswith(PEERS)]
    rows = [(f"{t.race}  vs  {t.contender}", t.ratio) for t in peers or others]
    labels, ratios = [label for label, _ in rows], [ratio for _, ratio in rows]
    figure = Figure((11, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:red" if r < 0.95 else "tab:blue" if r > 1.05 else "tab:gray" for r in ratios]
    bars = axes.barh(range(len(rows)), [r - 1 for r in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{r:.3g}×" for r in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xscale="log", xlabel="the peer's time over ours", ylim=(len(rows), -1))
    axes.set_xlim(min(1, *ratios) / 2.5, max(1, *ratios) * 2.5)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=100)
