"""Running a section in processes of its own until a deadline, and keeping what they finish."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.first_run import Result

ROOT = Path(__file__).parents[2]
SECONDS_TO_DIE = 2  # A process that is stuck in a driver may never die.
START = "starting"


@dataclasses.dataclass
class Progress:
    """What is known of a section so far.

    Attributes:
        share: Its part of the time, relative to the other sections'.
        pending: The jobs still to run, or `None` until a worker has named them.
        errors: For each job that ended its worker, the end of that worker's output.
    """

    title: str
    module: str
    share: float
    note: str = ""
    columns: Sequence[str] = ()
    pending: list[str] | None = None
    results: dict[str, Result] = dataclasses.field(default_factory=dict)
    errors: dict[str, str] = dataclasses.field(default_factory=dict)
    seconds: float = 0

    @property
    def wrong(self) -> list[str]:
        return [name for name, result in self.results.items() if not result.ok]

    @property
    def unreached(self) -> list[str]:
        return ["the whole section"] if self.pending is None else self.pending

    def advance(self, small: bool, deadline: float) -> None:
        """Run pending jobs until `deadline`. A new worker takes over from one that fails."""
        while self.unreached and (start := time.monotonic()) < deadline:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                record, log = Path(folder, "record"), Path(folder, "log")
                record.touch()
                try:
                    status = launch([self.module, small, self.pending, str(record)], log, deadline)
                finally:
                    self._read(record)
                    self.seconds += time.monotonic() - start
                if status is None and self.pending:
                    self.pending.append(self.pending.pop(0))  # It may hang, so the rest go first.
                elif status is not None and self.unreached:
                    self._fail(status, log)

    def _read(self, record: Path) -> None:
        whole_lines = record.read_text("utf-8").split("\n")[:-1]
        if whole_lines:
            (self.note, self.columns, names), *results = map(json.loads, whole_lines)
            self.results |= {name: Result(*x) for name, x in zip(names, results, strict=False)}
            self.pending = names[len(results) :]

    def _fail(self, status: int, log: Path) -> None:
        name, *self.pending = self.pending or [START]
        output = log.read_text("utf-8", "replace")[-4000:]
        self.errors[name] = f"{output.rstrip()}\nExit status {status}".lstrip()

    def markdown(self) -> Iterator[str]:
        """The section's paragraphs."""
        yield f"## {self.title}"
        yield self.note
        rows = [
            [name if result.ok else f"**WRONG: {name}**", *row]
            for name, result in self.results.items()
            for row in result.rows
        ]
        if rows:
            table = [self.columns, ["---"] * len(self.columns), *rows]
            yield "\n".join(f"| {' | '.join(row)} |" for row in table)
        for name, output in self.errors.items():
            yield f"**FAILED: {name}**\n\n```text\n{output}\n```"
        if self.unreached:
            yield f"**Not reached:** {'; '.join(self.unreached)}."
        yield f"This section took {self.seconds:.0f} s."


def launch(arguments: list[Any], log: Path, deadline: float) -> int | None:
    """A worker's exit status, or `None` if it was stopped at `deadline`."""
    command = [sys.executable, "-m", "benchmarks.first_run.worker", json.dumps(arguments)]
    # JAX then takes memory as it needs it, up to 75% of the card, and PyTorch can have the rest.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with log.open("wb") as output:
        worker = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    try:
        return worker.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        worker.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(SECONDS_TO_DIE)
