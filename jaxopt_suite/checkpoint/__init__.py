"""Checkpoints that are atomic, checked for damage, and keyed by name.

With several processes, all must save and restore together, in a directory that they share.
"""

import os
import warnings
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import optax

from jaxopt_suite.arrays.counts import LAST
from jaxopt_suite.arrays.host import has_data
from jaxopt_suite.checkpoint import claims, folders, together, weights
from jaxopt_suite.checkpoint.errors import (
    CheckpointError,
    CheckpointWarning,
    DamagedCheckpointError,
)
from jaxopt_suite.checkpoint.paths import local_path
from jaxopt_suite.checkpoint.reading import Saved, find
from jaxopt_suite.checkpoint.restoring import Restoring, report
from jaxopt_suite.checkpoint.writing import STATE, Saving
from jaxopt_suite.core import checks, states
from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.step.state import TrainState

__all__ = [
    "CheckpointError",
    "CheckpointWarning",
    "DamagedCheckpointError",
    "metadata",
    "restore",
    "restore_params",
    "save",
    "steps",
]

S = TypeVar("S")


def save(
    directory: str | os.PathLike[str],
    state: PyTree,
    *,
    opt: optax.GradientTransformation | None = None,
    extra: Any = None,
    keep: int | None = 3,
    step: int | None = None,
) -> int:
    """Save a checkpoint atomically, and return its step once it is on disk.

    Args:
        directory: The folder of this run's checkpoints. It is made if need be.
        state: A `TrainState`, an optimizer's state, or any pytree of arrays and numbers.
        opt: The optimizer. Its config is stored if it has one, and its arguments in any case, so
            that `restore` can tell which have changed.
        extra: JSON data of your own, which `metadata` gives back.
        keep: How many checkpoints to keep, or `None` for all. Those of `fit` are never removed.
        step: By default `batches_seen`, or else the optimizer's step count, or else one more than
            the newest checkpoint's. Saving a step again replaces it.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     step = js.checkpoint.save(folder, {"w": jnp.arange(3.0)})
        ...     restored = js.checkpoint.restore(folder, {"w": jnp.zeros(3)})
        >>> restored["w"].tolist()
        [0.0, 1.0, 2.0]
    """
    path = local_path(directory)
    keep = None if keep is None else checks.count("save", "keep", keep)
    step = _step_of(state, path) if step is None else checks.count("save", "step", step, minimum=0)
    with claims.held(path):
        Saving(path, step, {STATE: state}, opt, {"extra": extra}, keep).wait()
    return step


def restore(
    directory: str | os.PathLike[str],
    like: S,
    *,
    step: int | None = None,
    opt: optax.GradientTransformation | None = None,
) -> S:
    """The newest checkpoint, or that of `step`, with the structure, dtypes and devices of `like`.

    Where the code has changed since the save, the code wins, and one `CheckpointWarning` lists
    the differences. Wrappers may be added or removed, and values from `set_hyperparams` survive.

    Args:
        directory: The folder that was given to `save` or `fit`.
        like: The state as the code makes it now, as from `trainer.init`. It is left as it is.
        step: The step of the checkpoint to restore.
        opt: The optimizer, to compare what a state does not show: schedules and options.

    Raises:
        FileNotFoundError: There is no such checkpoint.
        DamagedCheckpointError: A file is missing, truncated or altered.
        CheckpointError: A leaf is missing or misshapen, or the format is newer than this library.
    """
    saved = _open("restore", directory, step)
    restoring = Restoring(saved, STATE, like, opt)
    _warn(saved, restoring.notes)
    return restoring.tree


def restore_params(
    directory: str | os.PathLike[str],
    like: PyTree = None,
    *,
    step: int | None = None,
    strict: bool = True,
    for_eval: bool = False,
) -> PyTree:
    """Only the weights, as for fine-tuning: those that `like` has, or all as nested dicts.

    With `strict=False`, a leaf of `like` that is missing or has another shape, such as a new
    head, keeps its value, with a warning. Without `like`, a 64-bit leaf that JAX would cut to 32
    bits is returned as a NumPy array. With `for_eval=True` they are the weights that `eval_params`
    gives, which is what you want to export or serve after `schedule_free_adamw`.
    """
    saved = _open("restore_params", directory, step)
    if like is None:
        return weights.as_dicts(saved, for_eval=for_eval)
    if isinstance(like, TrainState):
        raise TypeError("restore_params: like must be the weights; pass state.params")
    params, notes = weights.shaped_like(saved, like, strict=strict, for_eval=for_eval)
    _warn(saved, notes)
    return params


def metadata(directory: str | os.PathLike[str], *, step: int | None = None) -> dict[str, Any]:
    """A checkpoint's metadata, without reading or checking its arrays.

    The keys are `version`, `step`, `optimizer` (its config, or `None`), `extra`, `history` (from
    `fit`, or `None`) and `leaves` (the `shape` and `dtype` for each name).
    """
    manifest = folders.read_manifest(_find("metadata", directory, step))
    leaves = manifest["trees"][STATE]["leaves"]
    return {
        **{key: manifest[key] for key in ("version", "step", "optimizer", "extra")},
        "history": manifest.get("loop", {}).get("history"),
        "leaves": {k: {"shape": tuple(x["shape"]), "dtype": x["dtype"]} for k, x in leaves.items()},
    }


def steps(directory: str | os.PathLike[str]) -> list[int]:
    """The steps that have a checkpoint, oldest first; none if there is no such directory."""
    return list(dict(folders.listing(local_path(directory))))


def _find(owner: str, directory: str | os.PathLike[str], step: int | None) -> Path:
    step = None if step is None else checks.count(owner, "step", step, minimum=0)
    return find(local_path(directory), step)


def _open(owner: str, directory: str | os.PathLike[str], step: int | None) -> Saved:
    name = together.on_first(lambda: _find(owner, directory, step).name)
    return Saved(local_path(directory) / name)


def _step_of(state: PyTree, directory: Path) -> int:
    if isinstance(state, TrainState):
        counts = [state.batches_seen]
    else:
        counts = [count for count, _ in states.counts(state)]
    if counts and all(map(has_data, counts)):
        return max(LAST if np.min(count) < 0 else int(np.max(count)) for count in counts)
    return together.on_first(lambda: max(steps(directory), default=-1) + 1)


def _warn(saved: Saved, notes: list[str]) -> None:
    if notes:
        warnings.warn(report(saved.folder, notes), CheckpointWarning, stacklevel=3)
