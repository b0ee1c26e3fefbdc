"""The name of a run, which it keeps in its directory. It stays when moved, but not when copied."""

import contextlib
import os
import uuid
from pathlib import Path

from jaxopt_suite.checkpoint.stores import Folder, Store

_FILE = "run-name"


def run_name(directory: Store) -> str:
    name, home = _read(directory)
    if not name or home != str(directory):
        if not (name and _has_moved(name, home, directory)):
            name = uuid.uuid4().hex[:12]
        directory.remove(_FILE)
        directory.write(_FILE, os.fsencode(f"{name}\n{directory}\n"))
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
        name, _, home = os.fsdecode(directory.read(_FILE)).partition("\n")
    except FileNotFoundError:
        return "", ""
    return name if name.isascii() and name.isalnum() else "", home[:-1]
