"""Writing and reading arrays with Orbax, and placing them on devices."""

import asyncio
import concurrent.futures
import contextlib
import glob
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxopt_suite.arrays.dtypes import is_key
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.extras import require

FOLDER = "arrays"


def orbax() -> Any:
    return require("orbax.checkpoint", "checkpoints")


def describe(value: Any) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype with which a leaf is stored."""
    if is_key(value):
        value = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(value.shape, value.dtype))
    value = value if hasattr(value, "dtype") else np.asarray(value)
    return value.shape, np.dtype(value.dtype)


def split_sharding(like: Any) -> Sharding | None:
    """The sharding of `like`, or `None` if it has none or is fully replicated."""
    sharding = getattr(like, "sharding", None)
    return None if sharding is None or sharding.is_fully_replicated else sharding


def reading_sharding(like: Any, saved: np.dtype) -> Sharding | None:
    """The sharding with which to read a leaf, or `None` if its values must be seen on the host."""
    as_it_is = not is_key(like) and getattr(like, "dtype", None) == saved == device_dtype(saved)
    return split_sharding(like) if as_it_is else None


def device_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype that JAX gives such an array: without `jax_enable_x64`, one of 32 bits."""
    return dtype if dtype.hasobject else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def converted(name: str, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`value` as `dtype`. It may lose digits, but it must not wrap around or overflow."""
    if (value.dtype, dtype) == (np.float32, jnp.bfloat16):  # Their ranges differ only by rounding.
        limit = np.float32(jnp.finfo(dtype).max)
        value = np.where(np.isinf(value), value, np.clip(value, -limit, limit))
    with np.errstate(over="ignore"):
        result = value.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        lost = np.isfinite(value) & ~np.isfinite(result)
    else:
        lost = (result.astype(value.dtype) != value) | ((result < 0) != (value < 0))
    if lost.any():
        raise CheckpointError(
            f"the leaf {name!r} holds {value[lost][0]}, which does not fit in {dtype}. Restore it "
            "into a Python number or a wider NumPy array."
        )
    return result


def place(name: str, value: Any, like: Any) -> Any:
    """`value` as the same kind of leaf as `like`, and on the same devices."""
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        if isinstance(like, np.ndarray | np.generic):
            return np.array(value) if isinstance(like, np.ndarray) else np.asarray(value)[()]
        return np.asarray(value).item()
    uncommitted = like.sharding is None or not getattr(like, "committed", True)
    dtype: Any = like.dtype
    if is_key(like):
        keys = jax.random.wrap_key_data(value, dtype=dtype)
        return keys if uncommitted else jax.jit(lambda x: x, out_shardings=like.sharding)(keys)
    if isinstance(value, jax.Array):
        return value
    if (dtype := device_dtype(value.dtype)) != value.dtype:  # `like` is a 64-bit description.
        with np.errstate(over="ignore"):
            if uncommitted and not np.array_equal(value.astype(dtype), value, equal_nan=True):
                return value
        value = converted(name, value, dtype)
    if uncommitted:
        return jnp.array(value)
    return jax.make_array_from_callback(value.shape, like.sharding, lambda i: np.array(value[i]))


class Writing:
    """A background write. Once it is constructed, the arrays may be donated or changed.

    Orbax's handler is used without its checkpointers, whose barriers would leave the other
    processes waiting when one fails.
    """

    def __init__(self, folder: Path, arrays: Mapping[str, Any]) -> None:
        ocp, self._path = orbax(), _orbax_path(folder)
        self._handler, self._futures = ocp.PyTreeCheckpointHandler(), []
        self._path.mkdir(exist_ok=True)
        if arrays:
            args = ocp.args.PyTreeSave({name: _snapshot(x) for name, x in arrays.items()})
            # In a thread, because a notebook's own event loop would forbid starting another.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                started = pool.submit(asyncio.run, self._handler.async_save(self._path, args=args))
                self._futures = started.result()

    def wait(self) -> None:
        """Wait for this process's share."""
        for future in self._futures:
            future.result()

    def finalize(self) -> None:
        """Merge the processes' shares. One process calls this, after all have waited."""
        if not self._futures:
            return
        with contextlib.ExitStack() as stack:
            path = self._path
            if glob.escape(str(path)) != str(path):  # Orbax would read it as a glob.
                link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "link")
                link.symlink_to(path.parent)
                path = _orbax_path(link / path.name)
            self._handler.finalize(path)
        if not (self._path / "manifest.ocdbt").exists():  # Orbax only logs this failure.
            raise OSError("Orbax did not find the arrays that it wrote")


def _snapshot(value: Any) -> Any:
    value = jax.random.key_data(value) if is_key(value) else value
    if split_sharding(value) is None:
        return np.array(value)
    # From any other device Orbax makes a copy, but from a CPU only a view.
    return jnp.copy(value) if next(iter(value.devices())).platform == "cpu" else value


def read(folder: Path, wanted: Mapping[str, Sharding | None]) -> dict[str, Any]:
    """Read each wanted array with its sharding, or as a NumPy array if that is `None`."""
    ocp = orbax()
    if not wanted:
        return {}
    how = {
        name: ocp.RestoreArgs(np.ndarray) if s is None else ocp.ArrayRestoreArgs(sharding=s)
        for name, s in wanted.items()
    }
    args = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how, partial_restore=True)
    return ocp.PyTreeCheckpointHandler().restore(_orbax_path(folder), args=args)


def _orbax_path(folder: Path) -> Any:
    return require("etils.epath", "checkpoints").Path(folder)
