"""A directory of checkpoints: their names, and adding and removing one without a rename.

While a checkpoint's folder is being written or removed, a marker file beside it says that it is
incomplete. So a crash never leaves a partial folder that passes for a checkpoint.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxopt_suite.checkpoint import checksums
from jaxopt_suite.checkpoint.checksums import CHECKSUMS, MANIFEST, SHARED
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.stores import Store

FORMAT = "jaxopt_suite checkpoint"
VERSION = 3

INCOMPLETE, _DAMAGED, _BEST = ".incomplete", ".damaged", ".best"
_PREFIX = "step_"
_NAME = re.compile(r"step_([0-9]{8,})(?:\.([0-9]+))?")  # A step saved again gets a revision.
_OLD_PARTIAL = re.compile(r"\.partial-[0-9a-f]{32}")  # What versions 1 and 2 wrote in.
_SHARED_FILE = re.compile(r"[0-9a-f]{32}[-0-9]*\.(bin|json)")
_UNREADABLE = FileNotFoundError, NotADirectoryError, PermissionError

Listing = list[tuple[int, str]]


def listing(directory: Store) -> Listing:
    """Each whole checkpoint's step and the name of its folder, oldest first."""
    return _whole(directory.names(_PREFIX))


def any_from_fit(directory: Store) -> bool:
    return any("loop" in peek(directory / name) for _, name in listing(directory))


def check_not_inside_one(directory: Store) -> None:
    for folder in (directory, *directory.parents):
        if _NAME.fullmatch(folder.name) or folder.is_local:
            with contextlib.suppress(OSError):
                if folder.read(CHECKSUMS) and (_NAME.fullmatch(folder.name) or peek(folder)):
                    raise CheckpointError(
                        f"{folder} is one checkpoint, so pass the folder above it. To go on from "
                        "an earlier step, copy that step's folder into a new directory, and pass "
                        "that."
                    )


def begin(directory: Store, step: int, is_undone: Callable[[Mapping[str, Any]], bool]) -> str:
    """Clear away what crashes have left, mark a new folder as incomplete, and return its name.

    Args:
        is_undone: Says of a later step's manifest that its run has gone back to before it.
    """
    names = directory.names(_PREFIX)
    for later, name in reversed(_whole(names)):
        if later > step and not is_undone(peek(directory / name)):
            raise CheckpointError(
                f"cannot save step {step} in {directory}: it holds the later step {later}, which "
                "restore would take instead. Remove that one, or save to another directory."
            )
    left = {name for _, _, name in _revisions(x.removesuffix(INCOMPLETE) for x in names)}
    left = {name for name in left if name + INCOMPLETE in names}
    for name in left:
        abandon(directory, name)
    for name in filter(_OLD_PARTIAL.fullmatch, directory.names(".partial-")):
        directory.remove(name)
    taken = [revision for saved, revision, _ in _revisions(names - left) if saved == step]
    name = f"{_PREFIX}{step:08d}" + (f".{taken[-1] + 1}" if taken else "")
    for marker in {name + _DAMAGED, name + _BEST} & names:  # Their folder was removed by hand.
        directory.remove(marker)
    directory.mark(name + INCOMPLETE)
    return name


def commit(directory: Store, name: str) -> None:
    directory.remove(name + INCOMPLETE)


def abandon(directory: Store, name: str) -> None:
    """Remove a folder that is marked as incomplete, and the shared files that only it used."""
    for entry in (name, name + _BEST):
        directory.remove(entry)
    _remove_unused_shared_files(directory)
    if not (directory / name).names():
        directory.remove(name + INCOMPLETE)


def prune(directory: Store, newest: int, keep: int | None, *, by_fit: bool) -> None:
    """Remove all but the best checkpoint and the last revisions of `keep` steps up to `newest`.

    A folder is removed only if its manifest is ours, and only `fit` removes checkpoints of `fit`.
    """
    saved = listing(directory)
    manifests = {name: peek(directory / name) for _, name in saved} if keep else {}
    current = {step: name for step, name in saved if step <= newest and manifests.get(name, True)}
    kept = {*list(current.values())[-keep if keep else 0 :], (best(directory) or {}).get("name")}
    for name in (name for _, name in saved if name not in kept):
        manifest = manifests.get(name) or peek(directory / name)
        if manifest and (by_fit or "loop" not in manifest):
            directory.mark(name + INCOMPLETE)
            abandon(directory, name)


def set_aside(directory: Store, name: str) -> None:
    """Take a damaged checkpoint out of the listing, without destroying it."""
    directory.mark(name + _DAMAGED)


def mark_best(directory: Store, name: str, record: Mapping[str, Any]) -> None:
    directory.remove(name + _BEST)
    directory.write(name + _BEST, json.dumps(record).encode())


def best(directory: Store) -> dict[str, Any] | None:
    """The record of the newest whole checkpoint that is marked as the best, with its `name`."""
    names = directory.names(_PREFIX)
    for _, name in reversed(_whole(names)):
        if name + _BEST in names:
            with contextlib.suppress(FileNotFoundError, ValueError):  # Pruned, or cut by a crash.
                return json.loads(directory.read(name + _BEST)) | {"name": name}
    return None


def peek(folder: Store) -> dict[str, Any]:
    """The manifest, unchecked. It is empty unless the folder is evidently a checkpoint of ours."""
    try:
        manifest = json.loads(folder.read(MANIFEST))
        return manifest if manifest["format"] == FORMAT else {}
    except (*_UNREADABLE, ValueError, KeyError, TypeError):
        return {}


def _remove_unused_shared_files(directory: Store) -> None:
    if not (unused := {*filter(_SHARED_FILE.fullmatch, (directory / SHARED).names())}):
        return
    for _, _, name in _revisions(directory.names(_PREFIX)):
        try:
            unused -= {x.removeprefix(f"{SHARED}/") for x in checksums.listed(directory / name)}
        except CheckpointError:  # It cannot be restored, so it needs nothing.
            continue
    for name in unused:
        directory.remove(f"{SHARED}/{name}")


def _whole(names: Collection[str]) -> Listing:
    return [
        (step, name)
        for step, _, name in _revisions(names)
        if name + INCOMPLETE not in names and name + _DAMAGED not in names
    ]


def _revisions(names: Any) -> list[tuple[int, int, str]]:
    return sorted((int(m[1]), int(m[2] or 0), m[0]) for m in map(_NAME.fullmatch, names) if m)
