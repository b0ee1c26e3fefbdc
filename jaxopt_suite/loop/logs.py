"""TensorBoard scalars, in files that can be rewound to a checkpoint.

Each start of a run writes one file, named for the run and the number of that start. A checkpoint
holds a mark: which file was open, and its length. Rewinding removes what came after, so no reader
ever meets a step twice.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxopt_suite.checkpoint.extras import require

Mark = list[int]

_SECONDS_BETWEEN_FLUSHES = 5.0
_DIGITS = "[0-9]" * 6


class Logs:
    """The logs of the run named `run`, from `step` on. Other runs' files are left alone."""

    def __init__(self, directory: Path, run: str, step: int, mark: Mark | None) -> None:
        records = require("tensorboardX.record_writer", "TensorBoard logs")
        self._events = require("tensorboardX.proto.event_pb2", "TensorBoard logs")
        self._directory = directory
        with self._naming_directory():
            directory.mkdir(parents=True, exist_ok=True)
            self._number = _rewind(directory, run, mark)
            name = f"events.out.tfevents.{int(time.time())}.{run}.{self._number:06d}"
            self._path = directory / name
            self._writer = records.RecordWriter(str(self._path))
        self._next_flush = time.monotonic() + _SECONDS_BETWEEN_FLUSHES
        self._write(file_version="brain.Event:2")
        if self._number:  # This makes a running TensorBoard forget what was rewound.
            restart = self._events.SessionLog(status=self._events.SessionLog.START)
            self._write(step=step + 1, session_log=restart)

    def write(self, table: str, row: Mapping[str, Any]) -> None:
        """Log a row's scalars, tagged as in `train/loss`."""
        values = [
            {"tag": f"{table}/{name}", "simple_value": x}
            for name, x in row.items()
            if name != "step" and isinstance(x, int | float)
        ]
        self._write(step=row["step"], summary={"value": values})

    def mark(self) -> Mark:
        with self._naming_directory():
            self._writer.flush()
            return [self._number, self._path.stat().st_size]

    def close(self) -> None:
        with self._naming_directory():
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        event = self._events.Event(wall_time=time.time(), **fields)
        with self._naming_directory():
            self._writer.write(event.SerializeToString())
            if time.monotonic() >= self._next_flush:
                self._writer.flush()
                self._next_flush = time.monotonic() + _SECONDS_BETWEEN_FLUSHES

    @contextlib.contextmanager
    def _naming_directory(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write logs in {self._directory}: {error.strerror}"
            raise OSError(error.errno, message) from error


def _rewind(directory: Path, run: str, mark: Mark | None) -> int:
    """Remove what the run logged after `mark`, and return the number of its next file."""
    files = {int(p.suffix[1:]): p for p in directory.glob(f"events.out.tfevents.*.{run}.{_DIGITS}")}
    marked, length = mark or (-1, 0)
    for number, path in files.items():
        if number > marked:
            path.unlink()
        elif number == marked and path.stat().st_size > length:
            os.truncate(path, length)
    return max([marked, *files]) + 1
