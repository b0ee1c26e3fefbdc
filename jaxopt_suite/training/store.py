"""A run's checkpoints: finding the one to resume from, and saving the next in the background."""

import functools
import tempfile
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.training.checkpoint import arrays, folders, together
from jaxopt_suite.training.checkpoint.errors import CheckpointWarning, DamagedCheckpointError
from jaxopt_suite.training.checkpoint.reading import Saved
from jaxopt_suite.training.checkpoint.restoring import Restoring, report
from jaxopt_suite.training.checkpoint.writing import STATE, Saving, cannot_save
from jaxopt_suite.training.state import TrainState

_RUN_NAME = "run-name"


class Resumed(NamedTuple):
    """What a checkpoint holds. `loop` is `None` if it was not `fit` that saved it."""

    state: TrainState
    memories: dict[str, PyTree]
    loop: dict[str, Any] | None
    bookmark: Any


class Store:
    """The `checkpoint_dir` of one run. At most one save is in progress."""

    def __init__(
        self, directory: Path, opt: optax.GradientTransformation, keep: int | None
    ) -> None:
        arrays.orbax()
        self._directory, self._opt, self._keep = directory, opt, keep
        self._saving: Saving | None = None

    def claim(self) -> str:
        """Fail now if saving would, and return the name that tells this run's logs from others."""

        def claim() -> str:
            path = self._directory / _RUN_NAME
            self._directory.mkdir(parents=True, exist_ok=True)
            name = path.read_text(errors="replace").strip() if path.exists() else ""
            with tempfile.TemporaryFile(dir=self._directory):
                if not (name.isascii() and name.isalnum()):
                    path.write_text((name := uuid.uuid4().hex[:12]) + "\n")
            return name

        try:
            return together.on_first(claim)
        except OSError as error:
            raise cannot_save(self._directory, error) from error

    def resume(self, like: TrainState, memories: Mapping[str, PyTree]) -> Resumed | None:
        """The newest sound checkpoint, or `None` if there never was one."""
        names = [name for _, name in together.on_first(lambda: folders.listing(self._directory))]
        damaged: dict[str, DamagedCheckpointError] = {}
        for name in reversed(names):
            try:
                saved = Saved(self._directory / name)
            except DamagedCheckpointError as error:
                damaged[name] = error
                continue
            resumed = self._restore(saved, like, memories)
            for other, damage in damaged.items():
                _warn(f"{damage}. It is set aside, and the run resumes from {name}.")
                together.on_first(functools.partial(folders.set_aside, self._directory / other))
            return resumed
        if damaged:
            raise DamagedCheckpointError(
                f"fit: no checkpoint in {self._directory} is sound, and it will not start again "
                f"over them; move them away to do that. The newest: {damaged[names[-1]]}"
            )
        return None

    def save(
        self,
        step: int,
        state: TrainState,
        memories: Mapping[str, PyTree],
        loop: Mapping[str, Any],
        bookmark: Any,
    ) -> None:
        self.wait()
        trees = {STATE: state} | {_tree(name): x for name, x in memories.items() if x}
        notes = {"extra": None, "loop": {**loop, "bookmarks": together.on_each(lambda: bookmark)}}
        self._saving = Saving(self._directory, step, trees, self._opt, notes, self._keep)

    def poll(self) -> None:
        """Raise if the last save has failed. Several processes learn of it at the next save."""
        if self._saving is not None and self._saving.failed and jax.process_count() == 1:
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait()

    def close(self) -> None:
        """Let a save end when the run has failed for another reason."""
        if self._saving is not None:
            self._saving.join()

    def _restore(self, saved: Saved, like: TrainState, memories: Mapping[str, PyTree]) -> Resumed:
        restoring = Restoring(saved, STATE, like, self._opt)
        notes, trees, loop = restoring.notes, saved.manifest["trees"], saved.manifest.get("loop")
        restored = {
            name: Restoring(saved, _tree(name), memory, None).tree
            for name, memory in memories.items()
            if _tree(name) in trees
        }
        known = [STATE, *map(_tree, memories)]
        notes += [f"the memory of the {name} is dropped" for name in trees if name not in known]
        bookmarks = loop["bookmarks"] if loop else [None]
        if len(bookmarks) != jax.process_count():
            if any(bookmarks):
                notes.append("the number of processes differs, so the data is skipped forward")
            bookmarks = [None] * jax.process_count()
        if notes:
            _warn(report(saved.folder, notes))
        return Resumed(restoring.tree, restored, loop, bookmarks[jax.process_index()])


def _tree(callback: str) -> str:
    return f"callback {callback}"


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)
