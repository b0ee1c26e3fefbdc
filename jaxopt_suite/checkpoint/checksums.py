"""The list of a checkpoint's files, and reading them so that any damage shows.

Files that several checkpoints use lie in the folder `shared`, beside theirs. Where there are hard
links, each checkpoint also has them under the same names within its own folder.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from jaxopt_suite.checkpoint.errors import damaged
from jaxopt_suite.checkpoint.stores import Store

MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"
SHARED = "shared"

_LINE = r"([0-9a-f]{64})  ([!-~]+)\n"

T = TypeVar("T")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_shared(name: str) -> bool:
    return name.startswith(f"{SHARED}/")


def write(folder: Store, digests: Mapping[str, str], manifest: bytes) -> None:
    """Write the manifest, and list it last, so that a list which was cut short is noticed."""
    folder.write(MANIFEST, manifest)
    lines = (f"{x}  {name}\n" for name, x in {**digests, MANIFEST: digest(manifest)}.items())
    folder.write(CHECKSUMS, "".join(lines).encode())


def listed(folder: Store) -> dict[str, str]:
    """Each file's checksum."""
    try:
        text = folder.read(CHECKSUMS).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        text = ""
    if not re.fullmatch(f"(?:{_LINE})+", text) or not text.endswith(f"  {MANIFEST}\n"):
        raise damaged(folder, f"{CHECKSUMS} is missing or unreadable")
    return {name: x for x, name in re.findall(_LINE, text)}


def read(folder: Store, name: str, expected: str | None) -> bytes:
    data = _found(folder, name, lambda store: store.read(name))
    _compare(folder, name, digest(data), expected)
    return data


def verify(folder: Store, name: str, expected: str) -> None:
    _compare(folder, name, _found(folder, name, lambda store: store.digest(name)), expected)


def _found(folder: Store, name: str, get: Callable[[Store], T]) -> T:
    for store in (folder, folder.parents[0])[: 1 + is_shared(name)]:
        try:
            return get(store)
        except (FileNotFoundError, NotADirectoryError):
            continue
    hint = f". A copy of a run needs its folder {SHARED!r} too" * is_shared(name)
    raise damaged(folder, f"{name} is missing{hint}")


def _compare(folder: Store, name: str, found: str, expected: str | None) -> None:
    if found != expected:
        raise damaged(folder, f"{name} does not match its checksum")
