"""A lease on a directory, so that only one job writes there.

A lease is a file whose name holds its owner's token and its expiry, and the owner replaces it
every few seconds. A job writes its own and then lists the others, so of two that start together at
least one sees the other. The owner also locks a temporary file. By that, a job on the same machine
knows at once whether the owner lives; any other must wait to see the lease renewed or run out.
"""

import contextlib
import hashlib
import os
import random
import re
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import IO

from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.stores import Store

if os.name == "posix":
    import fcntl

SECONDS = 15.0
_RENEWALS = 5  # In each `SECONDS`.
_PREFIX = ".lease-"
_NAME = re.compile(re.escape(_PREFIX) + r"([0-9a-f]{32})-([0-9]+)")

_locked: set[IO[bytes]] = set()


class Lease:
    """Takes the lease, or raises `CheckpointError` if a living job holds it."""

    def __init__(self, directory: Store) -> None:
        self._directory, self._token, self._name = directory, uuid.uuid4().hex, ""
        self._renewing, self._released, self._lost = threading.Lock(), threading.Event(), False
        self._witness = _lock(self._witness_path(self._token), "xb")
        try:
            self._acquire()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def check(self) -> None:
        """Renew the lease now, or raise if it has passed to another job."""
        self._renew(self._directory)
        if self._lost:
            raise CheckpointError(
                f"this job has lost its lease on {self._directory}, so it saves no more there. "
                "Another job has taken the folder while this one was stalled, or it was deleted."
            )

    def release(self) -> None:
        self._released.set()
        with self._renewing, contextlib.suppress(OSError):  # It will run out by itself.
            for name in self._directory.impatient().names(_PREFIX + self._token):
                self._directory.impatient().remove(name)
        _unlock(self._witness)

    def _acquire(self) -> None:
        first_seen: dict[str, tuple[str, float]] = {}

        def is_over(token: str, name: str, expiry: float) -> bool:
            earlier, since = first_seen.setdefault(token, (name, time.monotonic()))
            if (lives := _lives(self._witness_path(token))) or name != earlier:
                raise CheckpointError(
                    f"another job is saving in {self._directory}. Stop that one, or give this one "
                    "a folder of its own."
                )
            return lives is False or time.time() > expiry or time.monotonic() - since > SECONDS

        while True:
            others = self._others()
            latest = {token: (token, name, expiry) for name, (token, expiry) in others.items()}
            if all([is_over(*lease) for lease in latest.values()]):  # noqa: C419
                self._name = self._write(self._directory)
                for name in others:
                    self._directory.remove(name)
                if not self._others():
                    return
                self._directory.remove(self._name)
            time.sleep(random.SystemRandom().uniform(0.1, 0.4))

    def _others(self) -> dict[str, tuple[str, float]]:
        """By name, each other lease's token and expiry. A token's latest comes last."""
        found = map(_NAME.fullmatch, sorted(self._directory.names(_PREFIX)))
        return {x[0]: (x[1], int(x[2]) / 1e6) for x in found if x and x[1] != self._token}

    def _write(self, store: Store) -> str:
        store.mark(name := f"{_PREFIX}{self._token}-{int((time.time() + SECONDS) * 1e6)}")
        return name

    def _keep(self) -> None:
        while not self._released.wait(SECONDS / _RENEWALS):
            with contextlib.suppress(OSError):  # A save reports it, if the store stays down.
                self._renew(self._directory.impatient())

    def _renew(self, store: Store) -> None:
        with self._renewing:
            if self._lost or self._released.is_set():
                return
            new = self._write(store)
            own = store.names(_PREFIX + self._token)
            self._lost, self._name = self._name not in own, new  # Whoever takes over removes it.
            for name in own if self._lost else own - {new}:
                store.remove(name)

    def _witness_path(self, token: str) -> Path:
        """A copy of the directory has other ones, so a lease that was copied with it runs out."""
        digest = hashlib.sha256(os.fsencode(f"{token} {self._directory}")).hexdigest()
        return Path(tempfile.gettempdir(), f"jaxopt_suite-{digest[:32]}.lock")


def _lock(path: Path, mode: str) -> IO[bytes] | None:
    """The file, open and locked, or `None` if this system cannot do that."""
    if os.name != "posix":
        return None
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(file := stack.enter_context(path.open(mode)), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            return None
        stack.pop_all()
    _locked.add(file)
    return file


def _unlock(file: IO[bytes] | None) -> None:
    if file is not None:
        with contextlib.suppress(OSError):
            os.unlink(file.name)
        _locked.discard(file)
        file.close()


def _lives(witness: Path) -> bool | None:
    """Whether the process that locked the file still runs; `None` if it was on another machine."""
    try:
        file = _lock(witness, "rb")
    except BlockingIOError:
        return True
    _unlock(file)
    return None if file is None else False


def _forget_locks() -> None:
    """A loader's forked workers may outlive a killed job, and must not speak for it."""
    while _locked:
        _locked.pop().close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_locks)
