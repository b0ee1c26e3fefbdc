"""What can go wrong with a checkpoint."""

import errno


class CheckpointError(ValueError):
    """A checkpoint does not fit the state or this version, or its directory cannot take a save."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not those that were written."""


class CheckpointWarning(UserWarning):
    """What was restored differs from what was saved."""


def cannot_save(directory: object, error: OSError) -> OSError:
    reason = error.strerror or error
    return OSError(
        error.errno or errno.EIO,
        f"cannot save a checkpoint in {directory}: {reason}. Earlier checkpoints are untouched.",
    )


def damaged(folder: object, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {folder} is damaged or truncated: {reason}")
