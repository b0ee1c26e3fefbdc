"""Storing a run's frozen weights once.

They go into a folder of their own within each checkpoint, whose files are hard links to those of
the checkpoint before. So every checkpoint is whole by itself. An array's key there is a checksum
of its content, so weights that were changed in spite of being frozen are written again.
"""

import collections
import hashlib
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxopt_suite.arrays.rounding import mix, random_bits
from jaxopt_suite.checkpoint import folders, together
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.names import Leaf, named_leaves
from jaxopt_suite.core import modules, variables
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.states import DECLARED
from jaxopt_suite.core.tree import PyTree, Tree

FOLDER = "frozen"
_SEEDS = np.array([0x243F6A88, 0x85A308D3], np.uint32)


class Plan(NamedTuple):
    """Which leaves go into the folder for frozen weights.

    Attributes:
        keys: For each tree, by a leaf's name, its key there.
        source: The checkpoint whose folder already holds them all, if there is one.
    """

    keys: dict[str, dict[str, str]]
    source: Path | None


def plan(directory: Path, leaves: Mapping[str, list[Leaf]], paths: Collection[str]) -> Plan:
    """The plan for trees with these leaves, in which the weights at `paths` are frozen."""
    keys = {tree: _keys_of(found, paths) for tree, found in leaves.items()}
    frozen = ((keys[tree].get(x.name), x.value) for tree, found in leaves.items() for x in found)
    if not (sizes := {key: value.nbytes for key, value in frozen if key}):
        return Plan(keys, None)
    name, held = together.on_first(lambda: _newest(directory))
    unchanged = sizes.keys() & held
    is_most = 2 * sum(sizes[key] for key in unchanged) > sum(sizes.values())
    if not (is_most and all(together.on_each(lambda: _is_intact(directory / name)))):
        return Plan(keys, None)
    kept = {tree: {k: x for k, x in own.items() if x in unchanged} for tree, own in keys.items()}
    return Plan(kept, directory / name)


def link(source: Path, partial: Path) -> bool:
    """Give one checkpoint the frozen arrays of another, if the file system has hard links."""
    try:
        shutil.copytree(source / FOLDER, partial / FOLDER, copy_function=os.link)
    except OSError:
        shutil.rmtree(partial / FOLDER, ignore_errors=True)
        return False
    return True


def frozen_paths(state: PyTree, opt: optax.GradientTransformation | None) -> set[str]:
    """The paths, within `state.params`, of the leaves that are not expected to change."""
    params = state.get("params") if isinstance(state, dict) else getattr(state, "params", None)
    tree = Tree(params := modules.split(params)[0])
    try:
        trainers = stage_of("save", opt).trainers(tree) if opt is not None else None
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


def _keys_of(leaves: list[Leaf], paths: Collection[str]) -> dict[str, str]:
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


def _newest(directory: Path) -> tuple[str, list[str]]:
    """The name of the newest checkpoint, and the keys of its frozen arrays."""
    for _, name in folders.listing(directory)[-1:]:
        trees = folders.peek(directory / name).get("trees", {})
        records = (x for tree in trees.values() for x in tree["leaves"].values())
        return name, [x["array"] for x in records if x.get("folder") == FOLDER]
    return "", []


def _is_intact(folder: Path) -> bool:
    try:
        folders.verify(folder, slice(jax.process_index(), None, jax.process_count()))
    except (CheckpointError, OSError):
        return False
    return True
