"""Claiming a directory of checkpoints for one writer, and naming the run that saves there."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxopt_suite.checkpoint import folders
from jaxopt_suite.checkpoint.errors import CheckpointError

_RUN_NAME = "run-name"
_held: set[Path] = set()


@contextlib.contextmanager
def held(directory: Path) -> Iterator[None]:
    """Be the only writer to `directory` in this process."""
    if directory in _held:
        raise CheckpointError(
            f"cannot save in {directory} while fit or another save is writing there. From a "
            "callback, save to another directory."
        )
    _held.add(directory)
    try:
        yield
    finally:
        _held.remove(directory)


def run_name(directory: Path) -> str:
    """The name of the run that saves here. A directory keeps it when moved, but not when copied."""
    folders.make(directory)
    name, home = _read(directory)
    with tempfile.TemporaryFile(dir=directory):  # Fail now if saving would.
        if not name or home != directory:
            if not name or (_read(home)[0] == name and not home.samefile(directory)):
                name = uuid.uuid4().hex[:12]
            (directory / _RUN_NAME).write_bytes(os.fsencode(f"{name}\n{directory}\n"))
    return name


def _read(directory: Path) -> tuple[str, Path]:
    """The run's name, or `""` if it has none, and where the directory was when it was last used."""
    try:
        name, _, home = os.fsdecode((directory / _RUN_NAME).read_bytes()).partition("\n")
    except (OSError, ValueError):
        return "", directory
    return name if name.isascii() and name.isalnum() else "", Path(home[:-1] or directory)
