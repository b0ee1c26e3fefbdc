"""A run's checkpoints: finding the one to resume from, and saving the next in the background."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.checkpoint import claims, folders, history_files, together
from jaxopt_suite.checkpoint.errors import (
    CheckpointError,
    CheckpointWarning,
    DamagedCheckpointError,
    cannot_save,
)
from jaxopt_suite.checkpoint.reading import Saved
from jaxopt_suite.checkpoint.restoring import Restoring, report
from jaxopt_suite.checkpoint.stores import Store
from jaxopt_suite.checkpoint.writing import STATE, Contents, Saving
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import optimizer_of
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.history import Row
from jaxopt_suite.loop.monitoring import Watched
from jaxopt_suite.modules import models
from jaxopt_suite.wrappers.skip_nonfinite import SkipNonfinite

T = TypeVar("T")


class Resumed(NamedTuple):
    """The newest state, and the rest from the newest checkpoint that `fit` saved, if any."""

    state: PyTree
    step: int
    memories: Mapping[str, PyTree] = {}
    loop: dict[str, Any] | None = None
    loop_step: int | None = None
    iterator_state: Any = None
    fingerprints: Any = None


class RunCheckpoints:
    """The `checkpoint_dir` of one run. At most one save is in progress.

    Args:
        opt: The optimizer, if the step is a `Trainer`'s.
        averaged: Whether the run evaluates the averaged weights. Each checkpoint records that.

    Attributes:
        new_best: The record of the latest evaluation, if that is the best and is still unsaved.
    """

    def __init__(
        self,
        directory: Store,
        opt: optax.GradientTransformation | None,
        keep: int | None,
        watched: Watched | None,
        averaged: bool = False,
    ) -> None:
        self._directory, self._keep, self._averaged = directory, keep, averaged
        self._opt = None if opt is None else _without_added_guard(opt)
        self._watched, self._best = watched, watched.worst if watched else 0.0
        self._saving: Saving | None = None
        self._segments: list[history_files.Segment] = []
        self.new_best: dict[str, Any] | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[str]:
        """Claim the directory, failing now if saving would, and yield the run's name for logs."""
        with claims.held(self._directory) as self._claim:
            name = self._on_first(lambda: claims.run_name(self._directory))
            resumes = self._on_first(lambda: bool(folders.listing(self._directory)))
            running = claims.RUNNING.set(claims.Resumable(name, self._directory, resumes))
            try:
                yield name
            finally:
                claims.RUNNING.reset(running)
                if self._saving is not None:  # The run has failed, but its last save may succeed.
                    self._saving.join()

    def resume(
        self, given: PyTree, memories: Mapping[str, PyTree], given_step: int | None = None
    ) -> Resumed | None:
        """Where the run stands, or `None` if it never saved.

        Args:
            given_step: The step that `given` stands at, or `None` if its `batches_seen` says so.
        """

        def step_of(state: PyTree, otherwise: Any) -> int:
            return int(state.batches_seen) if given_step is None else otherwise

        names = [name for _, name in together.on_first(lambda: folders.listing(self._directory))]
        # Only a fresh state shows the code's hyperparameters: a callback may have changed others'.
        is_fresh = step_of(given, given_step) == 0
        notes: list[str] = []

        def with_loop(saved: Saved, found: Resumed) -> Resumed | None:
            if (loop := saved.manifest.get("loop")) is None:
                return None
            try:
                history, self._segments = saved.history()
            except DamagedCheckpointError as error:  # The earlier checkpoints share that file.
                history, self._segments = history_files.latest(loop["history"]), []
                notes.append(f"the history has lost its older rows ({error})")
            remembered = _memories(saved, memories, notes)
            iterator_state = _own_iterator_state(loop["bookmarks"], notes)
            prints, step = _own(loop.get("fingerprints", ())), saved.manifest["step"]
            loop = loop | {"history": history}
            return Resumed(found.state, found.step, remembered, loop, step, iterator_state, prints)

        def newest(saved: Saved) -> tuple[Saved, Resumed]:
            restoring = Restoring(saved, STATE, given, self._opt, follow_like=is_fresh)
            notes[:] = restoring.notes
            found = Resumed(restoring.tree, step_of(restoring.tree, saved.manifest["step"]))
            return saved, with_loop(saved, found) or found

        if (found := self._first_intact(names, newest)) is None:
            return None
        saved, resumed = found
        _check_order(saved, given, step_of(given, given_step), resumed)
        any_from_fit = functools.partial(folders.any_from_fit, self._directory)
        if resumed.loop is None and together.on_first(any_from_fit):
            bare = resumed
            resumed = self._first_intact(names, lambda x: with_loop(x, bare)) or bare
        self._resume_best(notes)
        if notes:
            _warn(report(saved.folder, notes))
        return resumed

    def evaluated(self, row: Row) -> None:
        if (watched := self._watched) and watched.gain(self._best, value := watched.value(row)) > 0:
            self._best = value
            self.new_best = {"metric": watched.metric, "mode": watched.mode, "value": value}

    def save(
        self,
        step: int,
        state: PyTree,
        memories: Mapping[str, PyTree],
        loop: Mapping[str, Any],
        own_data: tuple[Any, Any],
        *,
        has_callbacks: bool,
    ) -> None:
        """Start a save. `own_data` is this process's iterator state and fingerprints."""
        self.wait()
        trees = {STATE: state} | {_tree(name): x for name, x in memories.items() if x}
        bookmarks, prints = zip(*together.on_each(lambda: own_data), strict=True)
        self._segments, rest = history_files.split(
            loop["history"], self._segments, may_be_edited=has_callbacks
        )
        files = [segment.name for segment in self._segments]
        loop = {**loop, "history": rest, "history_files": files}
        loop |= {"bookmarks": bookmarks, "fingerprints": prints}
        notes: dict[str, Any] = {"extra": None, "loop": loop}
        notes["evaluates_averaged"] = self._averaged
        contents = Contents(step, trees, self._opt, notes, self._segments, self.new_best)
        self._saving, self.new_best = Saving(self._claim, contents, self._keep, copy=True), None

    def mark_if_best(self, step: int) -> None:
        """For an evaluation that follows the checkpoint of its step, as the run's last may."""

        def mark() -> None:
            assert self._claim.lease is not None
            if name := dict(folders.listing(self._directory)).get(step):
                self._claim.lease.check()
                folders.mark_best(self._directory, name, record)
                folders.prune(self._directory, step, self._keep, by_fit=True)

        if record := self.new_best or {}:
            self._on_first(mark)

    def poll(self) -> None:
        """Raise if the last save has failed. Several processes learn of it at the next save."""
        if self._saving is not None and self._saving.failed and jax.process_count() == 1:
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait()

    def _on_first(self, write: Callable[[], T]) -> T:
        try:
            return together.on_first(write)
        except OSError as error:
            raise cannot_save(self._directory, error) from error

    def _resume_best(self, notes: list[str]) -> None:
        watched = self._watched
        if watched and (best := together.on_first(lambda: folders.best(self._directory))):
            if (before := (best["metric"], best["mode"])) == (watched.metric, watched.mode):
                self._best = best["value"]
            else:
                notes.append(f"keep_best was {before}, so the best starts anew")

    def _first_intact(self, names: list[str], use: Callable[[Saved], T | None]) -> T | None:
        """The first result of `use`, from the newest on. Damaged ones on the way are set aside.

        The names that it has tried are removed from `names`.
        """
        damaged: dict[str, DamagedCheckpointError] = {}
        while names:
            try:
                result = use(Saved(self._directory / (name := names.pop())))
            except DamagedCheckpointError as error:
                damaged[name] = error.with_traceback(None)  # Let go of what was read.
                continue
            for other, damage in damaged.items():
                _warn(f"{damage}. It is set aside, and the run resumes from {name}.")
                self._on_first(functools.partial(folders.set_aside, self._directory, other))
            damaged.clear()
            if result is not None:
                return result
        if damaged:
            raise DamagedCheckpointError(
                f"fit: no checkpoint of this run in {self._directory} is sound, and it will not "
                "start again over them; move them away to do that. The newest: "
                f"{next(iter(damaged.values()))}"
            )
        return None


def _check_order(saved: Saved, given: PyTree, given_seen: int, resumed: Resumed) -> None:
    """Raise or warn if resuming would lose what the caller has done, or could not save."""
    restored, seen = resumed.state, resumed.step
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
    if given_seen == seen > 0 and not _equal(*models.split((given, restored))[0]):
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
        except DamagedCheckpointError:
            raise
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
