"""What can go wrong with a checkpoint, apart from what the operating system reports."""


class CheckpointError(ValueError):
    """A checkpoint does not fit the state, or is of a format that this version cannot read."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not those that were written."""


class CheckpointWarning(UserWarning):
    """What was restored differs from what was saved."""
