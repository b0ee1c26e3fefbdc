"""Saving a checkpoint, in the background if need be."""

import collections
import contextlib
import dataclasses
import json
import math
import threading
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax

from jaxopt_suite.arrays.host import has_data
from jaxopt_suite.checkpoint import arrays, checksums, claims, folders, frozen, parts, together
from jaxopt_suite.checkpoint.checksums import SHARED
from jaxopt_suite.checkpoint.claims import Claim
from jaxopt_suite.checkpoint.errors import CheckpointError, cannot_save
from jaxopt_suite.checkpoint.history_files import Segment, as_json
from jaxopt_suite.checkpoint.names import Leaf, named_leaves
from jaxopt_suite.checkpoint.parts import Piece
from jaxopt_suite.checkpoint.settings import settings_of
from jaxopt_suite.config import to_config
from jaxopt_suite.core.tree import PyTree

STATE = "state"
_POLL_SECONDS = 0.02
_LONGEST_POLL = 2.0
_LAST_CHANCE = 60.0  # Seconds for which a run that has failed waits for the others' part of a save.


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a checkpoint is to hold.

    Attributes:
        trees: The state, under the name `STATE`, and other trees, such as callbacks' memories.
        notes: JSON-ready entries for the manifest.
        history: The files with the older rows of a run's history.
        best: If this step is the best so far, the record of that.
    """

    step: int
    trees: Mapping[str, PyTree]
    opt: optax.GradientTransformation | None
    notes: Mapping[str, Any]
    history: Sequence[Segment] = ()
    best: Mapping[str, Any] | None = None


class Saving:
    """A save in progress. Each process writes its own files, and the first then adds the manifest.

    Args:
        copy: Whether the arrays may be donated once it is constructed, and not only after `wait`.
    """

    def __init__(self, claim: Claim, contents: Contents, keep: int | None, *, copy: bool) -> None:
        (self._directory, self._lease), self._keep = claim, keep
        self._contents = dataclasses.replace(contents, trees={})
        self._error: Exception | None = None
        self._written, self._abandoned = threading.Event(), threading.Event()
        own, shared = self._describe(contents)
        try:
            self._stored = frozen.already_stored(self._directory, shared.keys())
            self.name = together.on_first(self._begin)
            together.on_each(self._check_visible)
        except OSError as error:
            raise cannot_save(self._directory, error) from error
        shared = {key: shared[key] for key in sorted(shared.keys() - self._stored.keys())}
        prefixes = {"arrays": own, f"{SHARED}/{uuid.uuid4().hex}": shared}
        self._files: dict[str, list[Piece]] = {
            f"{prefix}-{jax.process_index()}-{i}.bin": pieces
            for prefix, values in prefixes.items()
            for i, pieces in enumerate(parts.own_files(values, copy=copy))
        }
        self._thread = threading.Thread(target=self._finish, name="checkpoint", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def join(self) -> None:
        """Wait for the save to end, without raising or communicating with other processes."""
        self._written.wait()
        self._thread.join(_LAST_CHANCE if jax.process_count() > 1 else None)
        self._abandoned.set()
        self._thread.join()

    def wait(self) -> None:
        """Return once the checkpoint is whole and stored, or raise in every process."""
        try:
            self._agree_after(self._written.wait)
            self._agree_after(self._thread.join)
        finally:
            self._abandoned.set()
            self._thread.join()

    def _agree_after(self, wait: Any) -> None:
        def outcome() -> None:
            wait()
            if self._error is not None:
                raise self._error

        try:
            together.on_each(outcome)
        except OSError as error:
            raise cannot_save(self._directory, error) from error

    def _describe(self, contents: Contents) -> tuple[dict[str, Any], dict[str, Any]]:
        """Make the manifest. Returns by key the arrays of this checkpoint, and the frozen ones."""
        own, shared, trees = dict[str, Any](), dict[str, Any](), {}
        paths = frozen.frozen_paths(contents.trees[STATE], contents.opt)
        for name, tree in contents.trees.items():
            leaves = named_leaves(tree)
            trees[name] = _index(leaves, frozen.keys_of(leaves, paths), own, shared)
        running = claims.RUNNING.get()
        manifest = {
            "format": folders.FORMAT,
            "version": folders.VERSION,
            "step": contents.step,
            "run": running and running.name,
            "optimizer": _config(contents.opt),
            "settings": settings_of(contents.opt),
            "trees": trees,
            **contents.notes,
        }
        self._manifest = json.dumps(manifest, default=as_json)  # The caller may change the notes.
        extra = json.dumps(contents.notes["extra"], default=as_json)
        json.loads(extra, object_pairs_hook=_distinct)
        return own, shared

    def _begin(self) -> str:
        running = claims.RUNNING.get()

        def is_undone(later: Mapping[str, Any]) -> bool:
            return running is not None and running.has_undone(self._directory, later)

        assert self._lease is not None
        self._lease.check()
        return folders.begin(self._directory, self._contents.step, is_undone)

    def _check_visible(self) -> None:
        if jax.process_index() and not self._directory.names(self.name + folders.INCOMPLETE):
            raise OSError(f"process {jax.process_index()} does not see what process 0 writes there")

    def _finish(self) -> None:
        folder, committing = self._directory / self.name, False
        try:
            written = dict(parts.in_parallel(self._write, [*self._files]))
            if self._lease is None:
                folder.write(_report(jax.process_index()), json.dumps(written).encode())
                return
            self._written.set()
            if (others := self._reports()) is not None:
                self._complete(written | others)
                committing = True
                folders.commit(self._directory, self.name)
                by_fit = "loop" in self._contents.notes
                folders.prune(self._directory, self._contents.step, self._keep, by_fit=by_fit)
        except Exception as error:
            self._error = error
        finally:
            self._files.clear()
            self._written.set()
        owns_folder = self._lease is not None and not isinstance(self._error, CheckpointError)
        if owns_folder and not committing:
            with contextlib.suppress(OSError):  # The next save tries again.
                folders.abandon(self._directory.impatient(), self.name)

    def _write(self, name: str) -> tuple[str, Any]:
        content, records = parts.joined(self._files.pop(name))
        folder = self._directory if checksums.is_shared(name) else self._directory / self.name
        folder.write(name, content)
        return name, (checksums.digest(content), records)

    def _reports(self) -> dict[str, Any] | None:
        """What the other processes wrote, once they all have; `None` if the save is abandoned."""
        folder, pause = self._directory / self.name, _POLL_SECONDS
        names = [*map(_report, range(1, jax.process_count()))]
        written: dict[str, Any] = {}
        while names:
            try:
                written |= json.loads(folder.read(names[-1]))
                folder.remove(names.pop())
            except (FileNotFoundError, ValueError):  # It is not there yet, or not all of it.
                if self._abandoned.wait(pause := min(1.2 * pause, _LONGEST_POLL)):
                    return None
        return written

    def _complete(self, written: Mapping[str, Any]) -> None:
        directory, contents = self._directory, self._contents
        digests = self._stored.digests | {name: digest for name, (digest, _) in written.items()}
        files = self._stored.files | {name: records for name, (_, records) in written.items()}
        present = (directory / SHARED).names() if contents.history else ()
        for segment in contents.history:
            if segment.name.removeprefix(f"{SHARED}/") not in present:
                directory.write(segment.name, segment.content())
            digests[segment.name] = segment.digest
        assert self._lease is not None
        self._lease.check()
        manifest = json.dumps(json.loads(self._manifest) | {"files": files})
        checksums.write(directory / self.name, digests, manifest.encode())
        for name in filter(checksums.is_shared, digests):
            directory.link(name, f"{self.name}/{name}")
        if contents.best is not None:
            folders.mark_best(directory, self.name, contents.best)


def _report(process: int) -> str:
    return f"written-by-{process}.json"


def _index(
    found: list[Leaf], frozen_keys: dict[str, str], own: dict[str, Any], shared: dict[str, Any]
) -> dict[str, Any]:
    """The manifest's record of a tree. Its arrays go into `own` or `shared`, by their keys."""
    leaves: dict[str, dict[str, Any]] = {}
    absent = set()
    for leaf in found:
        if leaf.value is None:
            absent.add(leaf.role)
            continue
        if not has_data(leaf.value):
            raise ValueError(
                f"the leaf {leaf.name!r} has no data to save. If this state was passed to a step, "
                "it was donated: save the one that the step returned."
            )
        shape, dtype = arrays.describe(leaf.value)
        record = leaves[leaf.name] = {"shape": shape, "dtype": dtype.name, "array": None}
        if dtype.hasobject:
            record["integer"] = hex(leaf.value)
        elif key := frozen_keys.get(leaf.name):
            record["array"], shared[key] = key, leaf.value
        elif math.prod(shape):
            record["array"] = key = str(len(own))
            own[key] = leaf.value
        if leaf.kind == "plain":
            record["path"] = leaf.path
        else:
            record |= {k: getattr(leaf, k) for k in ("role", "kind", "group", "owner", "within")}
    return {"leaves": leaves, "absent": sorted(absent)}


def _config(opt: optax.GradientTransformation | None) -> dict[str, Any] | None:
    try:
        return None if opt is None else to_config(opt)
    except (TypeError, ValueError):  # It holds a function, or an optax transformation.
        return None


def _distinct(items: list[tuple[str, Any]]) -> None:
    for key, count in collections.Counter(key for key, _ in items).items():
        if count > 1:
            raise ValueError(f"two keys in extra are both {key!r} in JSON; rename one")
