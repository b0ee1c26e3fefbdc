"""A run's checkpoints: finding the one to resume from, and saving the next in the background."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.checkpoint import arrays, claims, folders, together
from jaxopt_suite.checkpoint.errors import (
    CheckpointError,
    CheckpointWarning,
    DamagedCheckpointError,
)
from jaxopt_suite.checkpoint.reading import Saved
from jaxopt_suite.checkpoint.restoring import Restoring, report
from jaxopt_suite.checkpoint.writing import STATE, Saving, cannot_save
from jaxopt_suite.core import modules
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import optimizer_of
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.step.state import TrainState
from jaxopt_suite.wrappers.skip_nonfinite import SkipNonfinite


class Resumed(NamedTuple):
    """The newest state, and the rest from the newest checkpoint that `fit` saved, if any."""

    state: TrainState
    memories: Mapping[str, PyTree] = {}
    loop: dict[str, Any] | None = None
    loop_step: int | None = None
    iterator_state: Any = None
    fingerprints: Any = None


class RunCheckpoints:
    """The `checkpoint_dir` of one run. At most one save is in progress."""

    def __init__(
        self, directory: Path, opt: optax.GradientTransformation, keep: int | None
    ) -> None:
        arrays.orbax()
        self._directory, self._opt, self._keep = directory, _without_added_guard(opt), keep
        self._saving: Saving | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[str]:
        """Claim the directory, failing now if saving would, and yield the run's name for logs."""
        with claims.held(self._directory):
            try:
                name = together.on_first(lambda: claims.run_name(self._directory))
            except OSError as error:
                raise cannot_save(self._directory, error) from error
            try:
                yield name
            finally:
                if self._saving is not None:  # The run has failed, but its last save may succeed.
                    self._saving.join()

    def resume(self, given: TrainState, memories: Mapping[str, PyTree]) -> Resumed | None:
        """Where the run stands, or `None` if it never saved."""
        intact = self._intact_checkpoints()
        if (newest := next(intact, None)) is None:
            return None
        # Only a fresh state shows the code's hyperparameters: a callback may have changed others'.
        is_fresh = int(given.batches_seen) == 0
        restoring = Restoring(newest, STATE, given, self._opt, follow_like=is_fresh)
        resumed, notes = Resumed(restoring.tree), restoring.notes
        _check_order(newest, given, resumed.state)
        own: Saved | None = newest
        any_from_fit = functools.partial(folders.any_from_fit, self._directory)
        if "loop" not in newest.manifest and together.on_first(any_from_fit):
            own = next((saved for saved in intact if "loop" in saved.manifest), None)
        if own is not None and "loop" in own.manifest:
            loop, remembered = own.manifest["loop"], _memories(own, memories, notes)
            iterator_state = _own_iterator_state(loop["bookmarks"], notes)
            prints, step = _own(loop.get("fingerprints", ())), own.manifest["step"]
            resumed = Resumed(resumed.state, remembered, loop, step, iterator_state, prints)
        if notes:
            _warn(report(newest.folder, notes))
        return resumed

    def save(
        self,
        step: int,
        state: TrainState,
        memories: Mapping[str, PyTree],
        loop: Mapping[str, Any],
        iterator_state: Any,
        fingerprints: Any,
    ) -> None:
        self.wait()
        trees = {STATE: state} | {_tree(name): x for name, x in memories.items() if x}
        bookmarks, prints = zip(
            *together.on_each(lambda: (iterator_state, fingerprints)), strict=True
        )
        notes = {"extra": None, "loop": {**loop, "bookmarks": bookmarks, "fingerprints": prints}}
        self._saving = Saving(self._directory, step, trees, self._opt, notes, self._keep)

    def poll(self) -> None:
        """Raise if the last save has failed. Several processes learn of it at the next save."""
        if self._saving is not None and self._saving.failed and jax.process_count() == 1:
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait()

    def _intact_checkpoints(self) -> Iterator[Saved]:
        """The intact checkpoints, newest first. Damaged ones passed on the way are set aside."""
        names = [name for _, name in together.on_first(lambda: folders.listing(self._directory))]
        damaged: dict[str, DamagedCheckpointError] = {}
        for name in reversed(names):
            try:
                saved = Saved(self._directory / name)
            except DamagedCheckpointError as error:
                damaged[name] = error
                continue
            for other, damage in damaged.items():
                _warn(f"{damage}. It is set aside, and the run resumes from {name}.")
                together.on_first(functools.partial(folders.set_aside, self._directory / other))
            damaged.clear()
            yield saved
        if damaged:
            raise DamagedCheckpointError(
                f"fit: no checkpoint of this run in {self._directory} is sound, and it will not "
                "start again over them; move them away to do that. The newest: "
                f"{next(iter(damaged.values()))}"
            )


def _check_order(saved: Saved, given: TrainState, restored: TrainState) -> None:
    """Raise or warn if resuming would lose what the caller has done, or could not save."""
    seen, given_seen = int(restored.batches_seen), int(given.batches_seen)
    if (step := saved.manifest["step"]) > seen:
        raise CheckpointError(
            f"fit: {saved.folder} was saved as step {step}, but its state has seen {seen} batches, "
            "so it would hide the checkpoints to come. Restore it, and use another checkpoint_dir."
        )
    advice = (
        "To go on from the given state, first call js.checkpoint.save(checkpoint_dir, state), or "
        "use another checkpoint_dir. To go on from the checkpoint, pass a state from trainer.init."
    )
    if given_seen > seen:
        raise CheckpointError(
            f"fit: the given state has seen {given_seen} batches, but the newest checkpoint, "
            f"{saved.folder}, only {seen}. {advice}"
        )
    if given_seen == seen > 0 and not _equal(*modules.split((given, restored))[0]):
        _warn(f"fit: the given state differs from {saved.folder}, which replaces it. {advice}")


@jax.jit
def _equal(a: PyTree, b: PyTree) -> jax.Array | bool:
    if len(jax.tree.leaves(a)) != len(jax.tree.leaves(b)):  # A restore may add missed updates.
        return False
    same = jax.tree.map(lambda x, y: ((x == y) | (x != x) & (y != y)).all(), a, b)
    return jax.tree.reduce(jnp.logical_and, same)


def _memories(saved: Saved, first: Mapping[str, PyTree], notes: list[str]) -> dict[str, PyTree]:
    """Each callback's memory that was saved and still fits. The others are added to `notes`."""
    trees, memories = saved.manifest["trees"], {}
    for name in (name for name in first if _tree(name) in trees):
        try:
            memories[name] = Restoring(saved, _tree(name), first[name], None).tree
        except CheckpointError:
            notes.append(f"the memory of the {_tree(name)} has another form, so it starts anew")
    known = [STATE, *map(_tree, first)]
    notes += [f"the memory of the {name} is dropped" for name in trees if name not in known]
    return memories


def _own(by_process: Sequence[Any]) -> Any:
    return by_process[jax.process_index()] if len(by_process) == jax.process_count() else None


def _own_iterator_state(by_process: list[Any], notes: list[str]) -> Any:
    if len(by_process) != jax.process_count() and any(x is not None for x in by_process):
        notes.append("the number of processes differs, so the data is skipped forward")
    return _own(by_process)


def _without_added_guard(opt: optax.GradientTransformation) -> optax.GradientTransformation:
    """`opt` without the `skip_nonfinite` that a `Trainer` puts around it."""
    stage = stage_of("fit", opt)
    if isinstance(stage, SkipNonfinite) and not stage.inner.is_guarded():
        return optimizer_of(stage.inner)
    return opt


def _tree(callback: str) -> str:
    return f"callback {callback}"


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)
