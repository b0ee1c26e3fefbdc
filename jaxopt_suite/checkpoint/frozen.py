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
from typing import Any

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


def frozen_paths(state: PyTree, opt: optax.GradientTransformation | None) -> set[str]:
    """The paths, within `state.params`, of the weights that neither `opt` nor the model changes."""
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
    places = zip(tree.names, variables.places(params), strict=True)
    return untrained & {name for name, place in places if not place.is_carried()}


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


def link(partial: Path, keys: Collection[str]) -> bool:
    """Give `partial` the newest checkpoint's frozen arrays, if they are intact and these."""
    source = together.on_first(lambda: _holder_of(partial.parent, keys))
    if source is None:
        return False
    folder = partial.parent / source
    if not all(together.on_each(lambda: _is_intact(folder))):
        return False
    return together.on_first(lambda: _linked(folder / FOLDER, partial / FOLDER))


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


def _holder_of(directory: Path, keys: Collection[str]) -> str | None:
    """The name of the newest checkpoint, if its frozen arrays are these."""
    for _, name in folders.listing(directory)[-1:]:
        trees: Mapping[str, Any] = folders.peek(directory / name).get("trees", {})
        records = (x for tree in trees.values() for x in tree["leaves"].values())
        if {x["array"] for x in records if x.get("folder") == FOLDER} == set(keys):
            return name
    return None


def _is_intact(folder: Path) -> bool:
    try:
        folders.verify(folder, slice(jax.process_index(), None, jax.process_count()))
    except (CheckpointError, OSError):
        return False
    return True


def _linked(source: Path, target: Path) -> bool:
    try:
        shutil.copytree(source, target, copy_function=os.link)
    except OSError:  # This file system has no hard links.
        shutil.rmtree(target, ignore_errors=True)
        return False
    return True
