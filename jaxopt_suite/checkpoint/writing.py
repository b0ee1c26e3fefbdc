"""Saving a checkpoint in the background."""

import collections
import errno
import json
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxopt_suite.arrays.host import has_data
from jaxopt_suite.checkpoint import arrays, folders, frozen, together
from jaxopt_suite.checkpoint.names import Leaf, named_leaves
from jaxopt_suite.checkpoint.settings import settings_of
from jaxopt_suite.config import to_config
from jaxopt_suite.core.tree import PyTree

STATE = "state"
_POLL_SECONDS = 0.01


class Saving:
    """A save in progress. Once it is constructed, the trees' arrays may be donated.

    Args:
        trees: The state, under the name `STATE`, and other trees, such as callbacks' memories.
        notes: JSON-ready entries for the manifest.
    """

    def __init__(
        self,
        directory: Path,
        step: int,
        trees: Mapping[str, PyTree],
        opt: optax.GradientTransformation | None,
        notes: Mapping[str, Any],
        keep: int | None,
    ) -> None:
        arrays.orbax()
        self._directory, self._step, self._keep = directory, step, keep
        self._by_fit = "loop" in notes
        values: dict[str, dict[str, Any]] = {arrays.FOLDER: {}}  # By folder, and then by key.
        leaves = {name: named_leaves(tree) for name, tree in trees.items()}
        keys, source = frozen.plan(directory, leaves, frozen.frozen_paths(trees[STATE], opt))
        indices = {name: _index(found, keys[name], values) for name, found in leaves.items()}
        manifest = {
            "format": folders.FORMAT,
            "version": 2 if frozen.FOLDER in values else 1,  # The oldest that can hold it.
            "step": step,
            "optimizer": _config(opt),
            "settings": settings_of(opt),
            "trees": indices,
            **notes,
        }
        self._manifest = json.dumps(manifest, default=_array_to_json)
        json.loads(json.dumps(notes["extra"], default=_array_to_json), object_pairs_hook=_distinct)
        self._error: Exception | None = None
        try:
            self._partial = directory / together.on_first(lambda: folders.begin(directory, step))
            if source and together.on_first(lambda: frozen.link(source, self._partial)):
                del values[frozen.FOLDER]
            together.on_each(lambda: self._start(values))
        except OSError as error:
            raise cannot_save(directory, error) from error
        self._thread = threading.Thread(target=self._finish, name="checkpoint", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def join(self) -> None:
        """Wait for the save to end, without raising or communicating with other processes."""
        self._thread.join()

    def wait(self) -> None:
        """Return once the checkpoint is whole and on disk, or raise in every process."""
        together.on_each(self._outcome)

    def _outcome(self) -> None:
        self.join()
        if self._error is not None:
            raise cannot_save(self._directory, self._error) from self._error

    def _start(self, values: Mapping[str, Any]) -> None:
        if not self._partial.is_dir():
            raise OSError(f"process {jax.process_index()} does not see what process 0 writes there")
        # Each process's marker file is made now and only renamed later, which works on a full disk.
        self._marker(jax.process_index(), "writing").touch()
        self._writings = [arrays.Writing(self._partial / name, x) for name, x in values.items()]

    def _finish(self) -> None:
        process = jax.process_index()
        for writing in self._writings:
            try:
                writing.wait()
            except Exception as error:
                self._error = error
        try:
            outcome = "failed" if self.failed else "done"
            self._marker(process, "writing").rename(self._marker(process, outcome))
            if process == 0 and self._all_succeeded():
                for writing in self._writings:
                    writing.finalize()
                folders.commit(self._partial, self._step, self._manifest)
                folders.prune(self._directory, self._keep, by_fit=self._by_fit)
        except Exception as error:
            self._error = self._error or error
        if process == 0:
            shutil.rmtree(self._partial, ignore_errors=True)

    def _all_succeeded(self) -> bool:
        while True:
            markers = [p for p in self._partial.iterdir() if p.suffix in (".done", ".failed")]
            if len(markers) == jax.process_count():
                break
            time.sleep(_POLL_SECONDS)
        for marker in markers:
            marker.unlink()
        return all(marker.suffix == ".done" for marker in markers)

    def _marker(self, process: int, stage: str) -> Path:
        return self._partial / f"{process}.{stage}"


def cannot_save(directory: Path, error: Exception) -> OSError:
    """One clear error for the many ways in which Orbax and the system report a failed write."""
    number = getattr(error, "errno", None)
    if number is None and (code := re.search(r"os_error_code='([0-9]+)'", str(error))):
        number = int(code[1])
    reason = os.strerror(number) if number else str(error)
    return OSError(
        number or errno.EIO,
        f"cannot save a checkpoint in {directory}: {reason}. Earlier checkpoints are untouched.",
    )


def _index(
    found: list[Leaf], frozen_keys: dict[str, str], values: dict[str, Any]
) -> dict[str, Any]:
    """The manifest's record of a tree. Its arrays go into `values`, under the keys recorded."""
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
            record |= {"array": key, "folder": frozen.FOLDER}
            values.setdefault(frozen.FOLDER, {})[key] = leaf.value
        elif math.prod(shape):  # Orbax refuses an empty array.
            record["array"] = key = str(len(values[arrays.FOLDER]))
            values[arrays.FOLDER][key] = leaf.value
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


def _array_to_json(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"extra must be JSON data, but it holds a {type(value).__name__}")
