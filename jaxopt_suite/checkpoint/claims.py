"""Claiming a directory of checkpoints for one writer, and naming the run that saves there."""

import contextlib
import contextvars
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxopt_suite.checkpoint import folders, together
from jaxopt_suite.checkpoint.errors import CheckpointError, cannot_save
from jaxopt_suite.checkpoint.leases import Lease
from jaxopt_suite.checkpoint.stores import Folder, Store

_RUN_NAME = "run-name"
_held: set[Store] = set()


class Claim(NamedTuple):
    """A directory that this job may write to. Process 0 holds the lease for all."""

    directory: Store
    lease: Lease | None


class Resumable(NamedTuple):
    """A run that may take steps again: its name, where it saves, and whether it has resumed."""

    name: str
    directory: Store
    has_resumed: bool

    def has_undone(self, directory: Store, later: Mapping[str, Any]) -> bool:
        """Whether a callback saved this manifest, in steps that the run has lost.

        Within the run's folder it may bear another name, as in a copy, or be too old to bear one.
        """
        if not later or "loop" in later or (name := later.get("run", "")) is None:
            return False
        return name == self.name or (self.has_resumed and self.directory in directory.parents)


RUNNING = contextvars.ContextVar[Resumable | None]("running", default=None)
"""The run from whose callback `save` is being called, if any."""


@contextlib.contextmanager
def held(directory: Store) -> Iterator[Claim]:
    """Be the only writer to `directory`. It fails now if saving would."""
    if directory in _held:
        raise CheckpointError(
            f"cannot save in {directory} while fit or another save is writing there. From a "
            "callback, save to another directory."
        )
    lease = None

    def take() -> None:
        nonlocal lease
        folders.check_not_inside_one(directory)
        lease = Lease(directory)

    _held.add(directory)
    try:
        try:
            together.on_first(take)
        except OSError as error:
            raise cannot_save(directory, error) from error
        yield Claim(directory, lease)
    finally:
        _held.remove(directory)
        if lease is not None:
            lease.release()


def run_name(directory: Store) -> str:
    """The name of the run that saves here. A folder keeps it when moved, but not when copied."""
    name, home = _read(directory)
    if not name or home != str(directory):
        if not (name and _has_moved(name, home, directory)):
            name = uuid.uuid4().hex[:12]
        directory.remove(_RUN_NAME)
        directory.write(_RUN_NAME, os.fsencode(f"{name}\n{directory}\n"))
    return name


def _has_moved(name: str, home: str, directory: Store) -> bool:
    """To or from a bucket, a run is taken to have been copied, which harms no other run's logs."""
    if not (isinstance(directory, Folder) and os.path.isabs(home)):
        return False
    with contextlib.suppress(OSError, ValueError):
        return _read(Folder(Path(home)))[0] != name or directory.path.samefile(home)
    return True


def _read(directory: Store) -> tuple[str, str]:
    """The run's name, or `""` if it has none, and where the directory was when it was last used."""
    try:
        name, _, home = os.fsdecode(directory.read(_RUN_NAME)).partition("\n")
    except FileNotFoundError:
        return "", ""
    return name if name.isascii() and name.isalnum() else "", home[:-1]
