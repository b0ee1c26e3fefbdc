"""A checkpoint on disk, checked and ready to be read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxopt_suite.checkpoint import arrays, folders, together
from jaxopt_suite.checkpoint.names import Leaf


class OnDisk(NamedTuple):
    """The `value` of a leaf that is still on disk.

    An empty array has no key. Nor has an integer of over 64 bits, which the manifest holds itself.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    key: str | None
    integer: int = 0
    folder: str = arrays.FOLDER


class Saved:
    """One checkpoint, all of whose files match their checksums."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        together.on_each(self._open)

    def _open(self) -> None:
        self.manifest = folders.read_manifest(self.folder)
        folders.verify(self.folder, slice(jax.process_index(), -1, jax.process_count()))

    def leaves(self, tree: str) -> dict[str, Leaf]:
        records = self.manifest["trees"][tree]["leaves"]
        return {name: _leaf(name, record) for name, record in records.items()}

    def absent(self, tree: str) -> set[str]:
        """The roles that some part of the optimizer had no array for, as under `freeze`."""
        return set(self.manifest["trees"][tree]["absent"])

    def read(self, wanted: Mapping[str, tuple[OnDisk, Sharding | None]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for folder in sorted({s.folder for s, _ in wanted.values()}):
            keys = {s.key: how for s, how in wanted.values() if s.key and s.folder == folder}
            values |= arrays.read(self.folder / folder, keys)
        return {
            name: np.full(s.shape, s.integer, s.dtype) if s.key is None else values[s.key]
            for name, (s, _) in wanted.items()
        }


def find(directory: Path, step: int | None) -> Path:
    """The folder of the checkpoint of `step`, or of the newest."""
    saved = dict(folders.listing(directory))
    if not saved:
        is_one = (directory / folders.MANIFEST).exists()
        hint = "; that is one checkpoint, so pass the folder above it, and step=" if is_one else ""
        raise FileNotFoundError(f"there is no checkpoint in {directory}{hint}")
    if step is not None and step not in saved:
        raise FileNotFoundError(f"{directory} has no step {step}; it has {list(saved)}")
    return directory / saved[max(saved) if step is None else step]


def _leaf(name: str, record: Mapping[str, Any]) -> Leaf:
    plain = {"role": name, "kind": "plain", "group": "", "owner": "", "within": name}
    integer = int(record.get("integer", "0"), 16)
    shape, dtype = tuple(record["shape"]), jnp.dtype(record["dtype"])
    value = OnDisk(shape, dtype, record["array"], integer, record.get("folder", arrays.FOLDER))
    parts = {k: record.get(k, default) for k, default in plain.items()}
    return Leaf(name, value=value, path=tuple(record.get("path", ())), **parts)
