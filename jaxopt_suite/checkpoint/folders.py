"""A directory of checkpoints: their names, their checksums, and changing it atomically.

A checkpoint is written in a hidden folder and renamed when it is whole and on disk. It is renamed
again before it is deleted. So a crash never leaves a partial folder under a checkpoint's name.
"""

import concurrent.futures
import hashlib
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

from jaxopt_suite.checkpoint.errors import CheckpointError, DamagedCheckpointError

FORMAT = "jaxopt_suite checkpoint"
VERSION = 2
MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"

_NAME = re.compile(r"step_([0-9]{8,})(?:\.([0-9]+))?")  # A step saved again gets a revision.
_PARTIAL = ".partial-"


def listing(directory: Path) -> list[tuple[int, str]]:
    """Each checkpoint's step and the name of its folder, oldest first."""
    return [(step, name) for step, _, name in _revisions(directory)]


def any_from_fit(directory: Path) -> bool:
    return any("loop" in peek(directory / name) for _, name in listing(directory))


def make(directory: Path) -> None:
    """Make a directory for checkpoints, unless that would put them inside one."""
    for folder in (directory, *directory.parents):
        if (folder / CHECKSUMS).exists() and (_NAME.fullmatch(folder.name) or peek(folder)):
            raise CheckpointError(
                f"{folder} is one checkpoint, so pass the folder above it. To go on from an "
                "earlier step, copy that step's folder into a new directory, and pass that."
            )
    directory.mkdir(parents=True, exist_ok=True)


def begin(directory: Path, step: int) -> str:
    """Make the hidden folder in which to write a checkpoint, and return its name."""
    if (saved := listing(directory)) and saved[-1][0] > step:
        raise CheckpointError(
            f"cannot save step {step} in {directory}: it holds the later step {saved[-1][0]}, "
            "which restore would take instead. Remove that one, or save to another directory."
        )
    make(directory)
    for left_over in directory.glob(_PARTIAL + "[0-9a-f]" * 32):
        shutil.rmtree(left_over, ignore_errors=True)
    name = _PARTIAL + uuid.uuid4().hex
    (directory / name).mkdir()
    return name


def commit(partial: Path, step: int, manifest: str) -> None:
    """Add the manifest and the checksums, and give the folder its name."""
    directory = partial.parent
    (partial / MANIFEST).write_text(manifest, encoding="utf-8")
    # The manifest comes last, so that a truncated list of checksums can be detected.
    files = [p for p in sorted(partial.rglob("*")) if p.is_file() and p != partial / MANIFEST]
    files.append(partial / MANIFEST)
    names = (p.relative_to(partial).as_posix() for p in files)
    lines = (f"{digest}  {name}\n" for digest, name in zip(_digests(files), names, strict=True))
    (partial / CHECKSUMS).write_bytes("".join(lines).encode())
    for path in [*partial.rglob("*"), partial]:
        _sync(path)
    earlier = [revision for saved, revision, _ in _revisions(directory) if saved == step]
    partial.rename(directory / (f"step_{step:08d}" + (f".{earlier[-1] + 1}" if earlier else "")))
    _sync(directory)


def prune(directory: Path, keep: int | None, *, by_fit: bool) -> None:
    """Remove all but the last revisions of the last `keep` steps.

    A folder is removed only if its manifest is ours, and only `fit` removes checkpoints of `fit`.
    """
    saved = [
        (step, name) for step, name in listing(directory) if not keep or peek(directory / name)
    ]
    kept = list(dict(saved).values())[-keep if keep else 0 :]
    for folder in [directory / name for _, name in saved if name not in kept]:
        if (manifest := peek(folder)) and (by_fit or "loop" not in manifest):
            hidden = folder.rename(directory / (_PARTIAL + uuid.uuid4().hex))
            shutil.rmtree(hidden, ignore_errors=True)


def set_aside(folder: Path) -> None:
    """Take a damaged checkpoint out of the listing, without destroying it."""
    folder.rename(folder.with_name(f"{folder.name}.damaged-{uuid.uuid4().hex[:6]}"))


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, if it is intact and of a known version."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["version"] > VERSION
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} is missing or unreadable") from error
    if newer:  # Checked first, since a later format may have other checksums.
        raise CheckpointError(
            f"the checkpoint {folder} has format version {manifest['version']}, but this "
            f"jaxopt_suite reads up to version {VERSION}. Upgrade it to open this one."
        )
    verify(folder, slice(-1, None))
    return manifest


def verify(folder: Path, share: slice) -> None:
    """Raise unless the files in the slice `share` of the checksum list match their checksums."""
    try:
        text = (folder / CHECKSUMS).read_bytes().decode(errors="replace")
    except FileNotFoundError:
        text = ""
    line = r"([0-9a-f]{64})  ([!-~]+)\n"
    if not re.fullmatch(f"(?:{line})+", text) or not text.endswith(f"  {MANIFEST}\n"):
        raise _damaged(folder, f"{CHECKSUMS} is missing or unreadable")
    listed = re.findall(line, text)[share]
    for _, name in listed:
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
    found = _digests([folder / name for _, name in listed])
    for (expected, name), digest in zip(listed, found, strict=True):
        if digest != expected:
            raise _damaged(folder, f"{name} does not match its checksum")


def peek(folder: Path) -> dict[str, Any]:
    """The manifest, unchecked. It is empty unless the folder is evidently a checkpoint of ours."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest if manifest["format"] == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _damaged(folder: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {folder} is damaged or truncated: {reason}")


def _revisions(directory: Path) -> list[tuple[int, int, str]]:
    try:
        names = os.listdir(directory)
    except FileNotFoundError:
        return []
    return sorted((int(m[1]), int(m[2] or 0), m[0]) for m in map(_NAME.fullmatch, names) if m)


def _digests(files: list[Path]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(digest, files))


def _sync(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if path.is_file():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
