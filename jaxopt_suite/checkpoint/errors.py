"""What can go wrong with a checkpoint."""

import contextlib
import errno
from collections.abc import Iterator


class CheckpointError(ValueError):
    """A checkpoint does not fit the state or this version, or its directory cannot take a save."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not those that were written."""


class CheckpointWarning(UserWarning):
    """What was restored differs from what was saved."""


@contextlib.contextmanager
def saving_in(directory: object) -> Iterator[None]:
    """Say of any `OSError` that it has prevented a save."""
    try:
        yield
    except OSError as error:
        message = f"cannot save a checkpoint in {directory}: {error.strerror or error}."
        number = error.errno or errno.EIO
        raise OSError(number, f"{message} Earlier checkpoints are untouched.") from error


def damaged(folder: object, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {folder} is damaged or truncated: {reason}")
