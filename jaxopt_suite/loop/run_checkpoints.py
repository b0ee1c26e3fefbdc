"""A run's checkpoints: finding the one to resume from, and saving the next in the background."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.checkpoint import (
    CheckpointError,
    CheckpointWarning,
    DamagedCheckpointError,
    together,
)
from jaxopt_suite.checkpoint.errors import saving_in
from jaxopt_suite.checkpoint.matching.restoring import restored, warn_of
from jaxopt_suite.checkpoint.names import STATE, NamedLeaf, named_leaves, rebuild
from jaxopt_suite.checkpoint.reading import Saved, opened
from jaxopt_suite.checkpoint.stores import Store, folders, leases
from jaxopt_suite.checkpoint.writing import AUTHOR, Contents, Saving
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import optimizer_of
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.loop.history import Row
from jaxopt_suite.loop.history_files import HistoryFiles, whole_rows
from jaxopt_suite.loop.monitoring import Watched
from jaxopt_suite.loop.run_names import run_name
from jaxopt_suite.modules import models
from jaxopt_suite.wrappers.skip_nonfinite import SkipNonfinite

T = TypeVar("T")

_BY_PROCESS = ("bookmarks", "fingerprints")
"""The keys of `Moment.loop` under which each process has its own value."""


class Moment(NamedTuple):
    """A run between two steps, as a checkpoint holds it.

    Attributes:
        memories: Each callback's memory.
        loop: The rest, as JSON data. On resuming, it and `memories` are from the newest checkpoint
            that `fit` saved, whose `"step"` it gains, or are empty if there is none.
    """

    step: int
    state: PyTree
    memories: Mapping[str, PyTree]
    loop: Mapping[str, Any]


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
        self._directory, self._keep = directory, keep
        self._opt = opt and _without_added_guard(opt)
        self._evaluated = opt and ("averaged_params" if averaged else "eval_params")
        self._watched, self._best = watched, watched.worst if watched else 0.0
        self._saving: Saving | None = None
        self._history_files = HistoryFiles()
        self.new_best: dict[str, Any] | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[str]:
        """Claim the directory, failing now if saving would, and yield the run's name for logs."""
        with leases.held(self._directory) as self._check_lease:
            name, resumes = self._on_first(run_name), bool(self._on_first(folders.listing))
            token = AUTHOR.set(folders.Author(name, self._directory, resumes))
            try:
                yield name
            finally:
                AUTHOR.reset(token)
                if self._saving is not None:  # The run has failed, but its last save may succeed.
                    self._saving.join()

    def resume(
        self, given: PyTree, memories: Mapping[str, PyTree], given_step: int | None = None
    ) -> Moment | None:
        """Where the run stands, or `None` if it never saved.

        Args:
            given_step: The step that `given` stands at, or `None` if its `batches_seen` says so.
        """
        names = [name for _, name in together.on_first(lambda: folders.listing(self._directory))]
        if not names:
            return None
        given_seen = int(given.batches_seen) if given_step is None else given_step
        notes: list[str] = []

        def newest(saved: Saved) -> tuple[Saved, PyTree, Any]:
            like = given if given_step is None else _typed_as_saved(given, saved)
            # Only a fresh state shows the code's hyperparameters: a callback may change them.
            state, notes[:] = restored(saved, STATE, like, self._opt, follow_like=given_seen == 0)
            return saved, state, _progress(saved, memories, notes)

        def is_from_fit(name: str) -> bool:
            return folders.DOCUMENT in folders.peek(self._directory / name)

        saved, state, (remembered, loop) = self._first_sound(names, newest)
        seen = int(state.batches_seen) if given_step is None else saved.manifest["step"]
        _check_order(saved, state, seen, given, given_seen)
        while not loop and together.on_first(lambda: any(map(is_from_fit, names))):
            remembered, loop = self._first_sound(names, lambda x: _progress(x, memories, notes))
        self._resume_best(notes)
        warn_of(saved, notes)
        return Moment(seen, state, remembered, loop)

    def evaluated(self, row: Row) -> None:
        if (watched := self._watched) and watched.gain(self._best, value := watched.value(row)) > 0:
            self._best = value
            self.new_best = {"metric": watched.metric, "mode": watched.mode, "value": value}

    def save(self, moment: Moment) -> None:
        """Start a save."""
        self.wait()
        step, state, memories, loop = moment
        trees = {STATE: state} | {_tree(name): x for name, x in memories.items() if x}
        files, rest = self._history_files.split(loop["history"], may_be_edited=bool(memories))
        document = {**loop, "history": rest, "history_files": [*files]}
        for key in _BY_PROCESS:
            document[key] = together.on_each(functools.partial(loop.get, key))
        contents = Contents(step, trees, self._opt, document, files, self._evaluated, self.new_best)
        self._saving = Saving(self._directory, self._check_lease, contents, self._keep, copy=True)
        self.new_best = None

    def mark_if_best(self, step: int) -> None:
        """For an evaluation that follows the checkpoint of its step, as the run's last may."""

        def mark(directory: Store) -> None:
            if name := dict(folders.listing(directory)).get(step):
                self._check_lease()
                folders.mark_best(directory, name, record)
                folders.prune(directory, step, self._keep, documented=True)

        if record := self.new_best or {}:
            self._on_first(mark)

    def poll(self) -> None:
        """Raise if the last save has failed. Several processes learn of it at the next save."""
        if self._saving and self._saving.error and jax.process_count() == 1:
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait()

    def _on_first(self, write: Callable[[Store], T]) -> T:
        with saving_in(self._directory):
            return together.on_first(lambda: write(self._directory))

    def _resume_best(self, notes: list[str]) -> None:
        watched = self._watched
        if watched and (best := together.on_first(lambda: folders.best(self._directory))):
            if (before := (best["metric"], best["mode"])) == (watched.metric, watched.mode):
                self._best = best["value"]
            else:
                notes.append(f"keep_best was {before}, so the best starts anew")

    def _first_sound(self, names: list[str], use: Callable[[Saved], T]) -> T:
        """`use` of the newest that is not damaged. It takes those that it tries from `names`."""
        damaged: dict[str, str] = {}
        while names:
            name = names.pop()
            try:
                result = use(opened(self._directory / name))
            except DamagedCheckpointError as error:
                damaged[name] = str(error)
                continue
            for other, damage in damaged.items():
                _warn(f"{damage}. It is set aside, and the run resumes from {name}.")
                self._on_first(functools.partial(folders.set_aside, name=other))
            return result
        raise DamagedCheckpointError(
            f"fit: no checkpoint of this run in {self._directory} is sound, and it will not start "
            f"again over them; move them away to do that. The newest: "
            + next(iter(damaged.values()))
        )


def _progress(saved: Saved, memories: Mapping[str, PyTree], notes: list[str]) -> tuple[Any, Any]:
    """The `memories` and the `loop` of a `Moment`, which are empty if `fit` did not save it."""
    if (loop := saved.document) is None:
        return {}, {}
    try:
        loop["history"] = together.each_alone(saved.history)
    except DamagedCheckpointError as error:  # The earlier checkpoints share that file.
        loop["history"] = whole_rows(loop["history"])
        notes.append(f"the history has lost its older rows ({error})")
    remembered, bookmarks = _memories(saved, memories, notes), loop["bookmarks"]
    if len(bookmarks) != jax.process_count() and any(x is not None for x in bookmarks):
        notes.append("the number of processes differs, so the data is skipped forward")
    for key in _BY_PROCESS:
        each = loop.get(key, ())
        loop[key] = each[jax.process_index()] if len(each) == jax.process_count() else None
    return remembered, loop | {"step": saved.manifest["step"]}


def _typed_as_saved(given: PyTree, saved: Saved) -> PyTree:
    """`given`, with each Python number or weakly typed array as the step function has left it."""
    stored = saved.leaves(STATE)

    def typed(leaf: NamedLeaf) -> Any:
        is_weak = getattr(leaf.value, "weak_type", type(leaf.value) in (bool, int, float, complex))
        found = stored[leaf.name].value if is_weak and leaf.name in stored else None
        if found is None or found.weak_type is None:
            return leaf.value
        sharding = leaf.value.sharding if getattr(leaf.value, "committed", False) else None
        return jax.ShapeDtypeStruct(*found[:2], sharding=sharding, weak_type=found.weak_type)

    return rebuild(given, [*map(typed, named_leaves(given))])


def _check_order(saved: Saved, state: PyTree, seen: int, given: PyTree, given_seen: int) -> None:
    """Raise or warn if resuming would lose what the caller has done, or could not save."""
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
    if given_seen == seen > 0 and not _equal(*models.split((given, state))[0]):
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
            memories[name] = restored(saved, _tree(name), first[name], None)[0]
        except DamagedCheckpointError:
            raise
        except CheckpointError:
            notes.append(f"the memory of the {_tree(name)} has another form, so it starts anew")
    known = [STATE, *map(_tree, first)]
    notes += [f"the memory of the {name} is dropped" for name in trees if name not in known]
    return memories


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
