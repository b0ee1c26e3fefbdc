"""Printing results."""

from benchmarks.harness import Timing

HEADER = f"  {'':<30}{'time':>11}{'ratio':>9}{'state':>11}{'scratch':>11}{'bandwidth':>18}  target"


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
