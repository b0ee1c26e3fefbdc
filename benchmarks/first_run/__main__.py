"""Check and time jaxopt_suite on this machine's card, and write a Markdown report."""

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.first_run.progress import Progress

SECTIONS = {  # Each module's title, and its share of the time.
    "machine": ("Machine", 30),
    "rules": ("Rules against float64", 110),
    "wrappers": ("Wrappers against float64", 50),
    "precision": ("Low precision against float64", 40),
    "mnist": ("MNIST", 55),
    "updates": ("Optimizer steps beside optax", 100),
    "pytorch": ("Optimizer steps beside PyTorch", 40),
    "training": ("Training steps", 55),
    "devices": ("Several devices", 60),
}
SECONDS = 470  # Which leaves ten of the eight minutes to start and to stop.
FAILED, INCOMPLETE = 1, 3


def verdict(sections: Sequence[Progress]) -> tuple[int, str]:
    """The exit status, and the same in words."""

    def listed(label: str, names: list[str]) -> list[str]:
        return [f"**{label}:** {'; '.join(names)}."] if names else []

    wrong = listed("Wrong", [f"{s.title}: {name}" for s in sections for name in s.wrong])
    failed = listed("Failed", [f"{s.title}: {name}" for s in sections for name in s.errors])
    unfinished = listed("Unfinished", [s.title for s in sections if s.unreached])
    status = FAILED if wrong or failed else INCOMPLETE if unfinished else 0
    return status, " ".join(wrong + failed + unfinished) or "Everything ran, and all checks passed."


def device(sections: Sequence[Progress]) -> str:
    found = sections[0].results.get("Device")
    return found.rows[0][0] if found else "an unknown device"


def write(sections: Sequence[Progress], path: Path) -> None:
    paragraphs = [f"# First run on {device(sections)}", verdict(sections)[1]]
    paragraphs += [x for section in sections for x in section.markdown() if x]
    path.write_text("\n\n".join(paragraphs) + "\n", "utf-8")


def run(sections: Sequence[Progress], path: Path, small: bool, seconds: float) -> int:
    """Give each section its share of the time that is left, and then the unfinished ones again."""
    end = time.monotonic() + seconds
    write(sections, path)
    try:
        while time.monotonic() < end and (queue := [s for s in sections if s.unreached]):
            for i, section in enumerate(queue):
                where = "" if section is sections[0] else f", on {device(sections)}"
                print(section.title + where, flush=True)
                now, part = time.monotonic(), section.share / sum(s.share for s in queue[i:])
                section.advance(small, deadline=now + part * (end - now))
                write(sections, path)
    except KeyboardInterrupt:
        write(sections, path)
    status, words = verdict(sections)
    print(words.replace("**", ""), f"The report is in {path}", sep="\n")
    return status


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_run", description=__doc__)
    parser.add_argument("--output", type=Path, default="first-run.md", metavar="FILE")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="sections")
    parser.add_argument("--seconds", type=int, default=SECONDS, help=f"(default: {SECONDS})")
    parser.add_argument("--small", action="store_true", help="a few jobs, on toy sizes")
    args = parser.parse_args(argv)
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    if args.output.is_dir() or not args.output.parent.is_dir():
        parser.error(f"--output must name a file in a folder that exists, got {args.output}")
    sections = [
        Progress(title, f"benchmarks.first_run.{name}", share)
        for name, (title, share) in SECTIONS.items()
        if name == "machine" or name in args.only
    ]
    return run(sections, args.output, args.small, args.seconds)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the worker too.
    sys.exit(main())
