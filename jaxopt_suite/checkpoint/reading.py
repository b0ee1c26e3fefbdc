"""Finding a checkpoint, and reading the parts of it that this process needs."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxopt_suite.arrays.host import aligned_empty
from jaxopt_suite.checkpoint import checksums, folders, history_files, parts, together
from jaxopt_suite.checkpoint.checksums import MANIFEST
from jaxopt_suite.checkpoint.errors import CheckpointError, DamagedCheckpointError, damaged
from jaxopt_suite.checkpoint.extras import require
from jaxopt_suite.checkpoint.history_files import Segment
from jaxopt_suite.checkpoint.names import Leaf
from jaxopt_suite.checkpoint.parts import Box
from jaxopt_suite.checkpoint.stores import Store

Step = int | Literal["best"] | None

T = TypeVar("T")


class OnDisk(NamedTuple):
    """The `value` of a leaf that is still on disk.

    An empty array has no key. Nor has an integer of over 64 bits, which the manifest holds itself.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    key: str | None
    integer: int = 0
    folder: str = "arrays"  # Before version 3.


class Saved:
    """One checkpoint. Whatever is read from it has been checked against its checksum.

    Args:
        together: Whether all processes read it, and so must learn of each other's failures.
    """

    def __init__(self, folder: Store, *, together: bool = True) -> None:
        self.folder, self._together, self._verified = folder, together, False
        self._agreeing(self._open)

    def leaves(self, tree: str) -> dict[str, Leaf]:
        records = self.manifest["trees"][tree]["leaves"]
        return {name: _leaf(name, record) for name, record in records.items()}

    def absent(self, tree: str) -> set[str]:
        """The roles that some part of the optimizer had no array for, as under `freeze`."""
        return set(self.manifest["trees"][tree]["absent"])

    def history(self) -> tuple[dict[str, Any], list[Segment]]:
        """The history of a checkpoint from `fit`, and the files that hold its older rows."""
        loop = self.manifest["loop"]
        names = loop.get("history_files", ())
        segments = self._agreeing(lambda: [Segment.parse(x, self._file(x)) for x in names])
        return history_files.whole(loop["history"], segments), segments

    def read(self, wanted: Mapping[str, tuple[OnDisk, Sharding | None]]) -> dict[str, Any]:
        """Each array with its sharding, or as a NumPy array if that is `None`."""
        stored = {x.key: (x, sharding) for x, sharding in wanted.values() if x.key}
        buffers = {key: _buffers(*how) for key, how in stored.items()}
        if self.manifest["version"] >= 3:
            self._agreeing(lambda: parts.fill(buffers, self.manifest["files"], self._file))
        else:
            self._verify_all()
            for key, (array, _) in stored.items():
                self._agreeing(functools.partial(self._from_orbax, array, buffers[key]))
        values = {key: _assembled(buffers.pop(key), *how) for key, how in stored.items()}
        return {
            name: np.full(x.shape, x.integer, x.dtype) if x.key is None else values[x.key]
            for name, (x, _) in wanted.items()
        }

    def _open(self) -> None:
        try:
            self.manifest = json.loads(content := self.folder.read(MANIFEST))
            newer = self.manifest["version"] > folders.VERSION
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise damaged(self.folder, f"{MANIFEST} is missing or unreadable") from error
        if newer:  # Checked first, since a later format may have other checksums.
            raise CheckpointError(
                f"the checkpoint {self.folder} has format version {self.manifest['version']}, but "
                f"this jaxopt_suite reads up to version {folders.VERSION}. Upgrade it to open this "
                "one."
            )
        self.digests = checksums.listed(self.folder)
        if checksums.digest(content) != self.digests[MANIFEST]:
            raise damaged(self.folder, f"{MANIFEST} does not match its checksum")

    def _file(self, name: str) -> bytes:
        return checksums.read(self.folder, name, self.digests.get(name))

    def _verify_all(self) -> None:
        """Before version 3, any file may hold any array. The processes share the work."""
        share = [*self.digests.items()][jax.process_index() :: jax.process_count()]
        if not self._verified:
            self._agreeing(
                lambda: parts.in_parallel(lambda x: checksums.verify(self.folder, *x), share)
            )
        self._verified = True

    def _from_orbax(self, stored: OnDisk, buffers: Mapping[Box, np.ndarray]) -> None:
        """Orbax wrote each array in Zarr's format, into an OCDBT database."""
        base = (self.folder / stored.folder).kvstore()
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": stored.key}}
        tensorstore = require("tensorstore", "checkpoints of versions 1 and 2")
        try:
            array = tensorstore.open(spec, write=False).result()
            for box, buffer in buffers.items():
                buffer[...] = array[tuple(slice(*bounds) for bounds in box)].read().result()
        except ValueError as error:  # The files are sound, so it is the store that has failed.
            raise OSError(f"cannot read {self.folder}/{stored.folder}: {error}") from error

    def _agreeing(self, work: Callable[[], T]) -> T:
        return together.each_alone(work) if self._together else work()


def using(directory: Store, step: Step, use: Callable[[Saved], T], *, with_all: bool = True) -> T:
    """`use(checkpoint)`. If a run prunes that one meanwhile, it is looked for again."""
    first = together.on_first if with_all else lambda work: work()
    while True:
        name = first(lambda: _find(directory, step))
        try:
            return use(Saved(directory / name, together=with_all))
        except DamagedCheckpointError:
            if name in [x for _, x in first(lambda: folders.listing(directory))]:
                raise


def _find(directory: Store, step: Step) -> str:
    """The name of the checkpoint of `step`, or of the newest."""
    # A listing takes time, so it may see the new checkpoint too early and the old too late.
    if not (saved := dict(folders.listing(directory) or folders.listing(directory))):
        is_one = MANIFEST in directory.names(MANIFEST)
        hint = "; that is one checkpoint, so pass the folder above it, and step=" if is_one else ""
        raise FileNotFoundError(f"there is no checkpoint in {directory}{hint}")
    if step == "best":
        if (best := folders.best(directory) or folders.best(directory)) is None:
            raise FileNotFoundError(
                f"{directory} has no best step; fit marks one if given keep_best="
            )
        return best["name"]
    if step is not None and step not in saved:
        raise FileNotFoundError(f"{directory} has no step {step}; it has {list(saved)}")
    return saved[max(saved) if step is None else step]


def _buffers(stored: OnDisk, sharding: Sharding | None) -> dict[Box, np.ndarray]:
    """Memory for each distinct shard of this process, which a CPU device takes over as it is."""
    indices: Any = [[slice(None)] * len(stored.shape)]
    if sharding is not None:
        indices = sharding.addressable_devices_indices_map(stored.shape).values()
    boxes = {parts.box_of(index, stored.shape) for index in indices}
    return {box: aligned_empty(parts.shape_of(box), stored.dtype) for box in boxes}


def _assembled(buffers: dict[Box, np.ndarray], stored: OnDisk, sharding: Sharding | None) -> Any:
    if sharding is None:
        return buffers.popitem()[1]
    return jax.make_array_from_callback(
        stored.shape, sharding, lambda index: buffers[parts.box_of(index or (), stored.shape)]
    )


def _leaf(name: str, record: Mapping[str, Any]) -> Leaf:
    plain = {"role": name, "kind": "plain", "group": "", "owner": "", "within": name}
    integer = int(record.get("integer", "0"), 16)
    shape, dtype = tuple(record["shape"]), jnp.dtype(record["dtype"])
    value = OnDisk(shape, dtype, record["array"], integer, record.get("folder", "arrays"))
    parts = {k: record.get(k, default) for k, default in plain.items()}
    return Leaf(name, value=value, path=tuple(record.get("path", ())), **parts)
