"""Checking the paths that a user gives for checkpoints and logs."""

import os
import re
from pathlib import Path


def local_path(directory: str | os.PathLike[str]) -> Path:
    """An absolute path, so that it outlives a change of the working directory."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise TypeError(f"expected the path of a folder, got {directory!r}")
    if re.match(r"[a-z][a-z0-9]+:/", os.fspath(directory)):
        raise ValueError(
            f"{os.fspath(directory)!r} is a URL, but checkpoints and logs need a folder on a "
            "local or mounted file system"
        )
    return Path(directory).expanduser().resolve()
