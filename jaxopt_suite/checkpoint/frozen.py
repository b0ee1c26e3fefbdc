"""Storing a run's frozen weights once.

They go into shared files, which each later checkpoint lists as its own. An array's key is a
checksum of its content, so weights that were changed in spite of being frozen are written again.
"""

import collections
import hashlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxopt_suite.arrays.rounding import mix, random_bits
from jaxopt_suite.checkpoint import checksums, folders, parts, together
from jaxopt_suite.checkpoint.checksums import SHARED
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.names import Leaf, named_leaves
from jaxopt_suite.checkpoint.parts import Record
from jaxopt_suite.checkpoint.reading import Saved
from jaxopt_suite.checkpoint.stores import Store
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.states import DECLARED
from jaxopt_suite.core.tree import PyTree, Tree
from jaxopt_suite.modules import models, variables

_SEEDS = np.array([0x243F6A88, 0x85A308D3], np.uint32)


class Stored(NamedTuple):
    """Shared files that a new checkpoint takes over: their records, and their checksums."""

    files: dict[str, list[Record]]
    digests: dict[str, str]

    def keys(self) -> set[str]:
        return {key for records in self.files.values() for key, _, _ in records}


def already_stored(directory: Store, keys: Collection[str]) -> Stored:
    """The newest checkpoint's files for those of `keys` whose files are all sound."""
    newest = together.on_first(lambda: folders.listing(directory)[-1:]) if keys else ()
    if not newest:
        return Stored({}, {})
    try:
        saved = Saved(directory / newest[0][1])
    except CheckpointError:
        return Stored({}, {})
    files = {
        name: own
        for name, records in saved.manifest.get("files", {}).items()
        if checksums.is_shared(name) and (own := [x for x in records if x[0] in keys])
    }
    unsound = together.on_each(lambda: _unsound(directory, {x: saved.digests[x] for x in files}))
    lost = {key for names in unsound for name in names for key, _, _ in files[name]}
    kept = {name: [x for x in records if x[0] not in lost] for name, records in files.items()}
    kept = {name: records for name, records in kept.items() if records}
    return Stored(kept, {name: saved.digests[name] for name in kept})


def _unsound(directory: Store, digests: Mapping[str, str]) -> list[str]:
    """Each process reads again the files that it wrote, except in a bucket, which checks them."""
    present = {f"{SHARED}/{name}" for name in (directory / SHARED).names()}

    def is_sound(name: str) -> bool:
        is_own = int(name.split("-")[1]) % jax.process_count() == jax.process_index()
        is_read = directory.is_local and is_own
        return name in present and (not is_read or directory.digest(name) == digests[name])

    sound = parts.in_parallel(is_sound, [*digests])
    return [name for name, ok in zip(digests, sound, strict=True) if not ok]


def frozen_paths(state: PyTree, opt: optax.GradientTransformation | None) -> set[str]:
    """The paths, within `state.params`, of the leaves that are not expected to change."""
    params = state.get("params") if isinstance(state, dict) else getattr(state, "params", None)
    tree = Tree(params := models.split(params)[0])
    try:
        trainers = stage_of("save", opt).trained_by(tree) if opt is not None else None
    except (TypeError, ValueError):  # Its selectors are for another tree than this one.
        trainers = None
    if trainers is None:
        untrained = _without_slots(state)
    else:
        untrained = {name for name, stage in zip(tree.names, trainers, strict=True) if not stage}
    leaves = zip(tree.names, variables.places(params), variables.sources(params), strict=True)
    return {
        name
        for name, place, source in leaves
        if (place.is_carried() or tree.names[source] in untrained) and not place.always_changes()
    }


def keys_of(leaves: list[Leaf], paths: Collection[str]) -> dict[str, str]:
    """By name, a key for each leaf that is one of those weights, or a wrapper's copy of one."""
    copying = {x.name for x in DECLARED.values() if x.starts_from == "weights"}

    def is_frozen(leaf: Leaf) -> bool:
        if leaf.kind == "plain":
            return leaf.path[:1] == ("params",) and leaf.name.removeprefix("params/") in paths
        return leaf.kind in copying and leaf.within in paths

    arrays = {x.name: x.value for x in leaves if is_frozen(x) and _has_checksum(x.value)}
    sums = jax.device_get({name: _checksum(x, _SEEDS) for name, x in arrays.items()})
    described = {k: (k, x.shape, x.dtype.name, sums[k].tolist()) for k, x in arrays.items()}
    return {k: hashlib.sha256(repr(x).encode()).hexdigest()[:32] for k, x in described.items()}


def _without_slots(state: PyTree) -> set[str]:
    """The weights for which the optimizer has a place in its state, but no array."""
    held: dict[str, bool] = collections.defaultdict(bool)
    for leaf in named_leaves(state):
        if leaf.kind in ("slots", "foreign"):
            path = leaf.within.partition("/")[2] if leaf.kind == "slots" else leaf.within
            held[path] |= leaf.value is not None
    return {path for path, has_array in held.items() if not has_array}


def _has_checksum(x: Any) -> bool:
    if not isinstance(x, jax.Array) or x.is_deleted() or not x.size or jnp.iscomplexobj(x):
        return False
    return jnp.issubdtype(x.dtype, jnp.number) and jax.dtypes.itemsize_bits(x.dtype) >= 8


@jax.jit
def _checksum(x: jax.Array, seeds: jax.Array) -> jax.Array:
    """64 bits that depend on every bit of `x` and its position, and not on the sharding."""
    unsigned = jnp.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}")
    bits = lax.bitcast_convert_type(x, unsigned).astype(jnp.uint32)
    mixed = (mix(bits ^ random_bits(seed, bits.shape)) for seed in seeds)
    return jnp.stack([part.sum(dtype=jnp.uint32) for part in mixed])
