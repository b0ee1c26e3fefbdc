"""What a rule declares about each array of its state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxopt_suite.arrays import storage
from jaxopt_suite.arrays.dtypes import FLOAT_NAMES, real_dtype, wide_dtype, widen
from jaxopt_suite.arrays.storage import Stored
from jaxopt_suite.core import checks
from jaxopt_suite.core.values import ByValue

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Slot(ByValue):
    """One array of state that a rule keeps for each leaf.

    Attributes:
        initial: Its first value: a number, or a function from the weight to an array.
        kind: `"signed"` may hold any value that the weight can. `"magnitude"` is real and never
            negative, like a mean of squares, which doubles the range of its 8-bit code. `"scalar"`
            is one real number for the whole leaf.
        dtype: How it is stored, whatever `state_dtype` says. `"wide"` means float32 or wider,
            for a slot that cannot tolerate rounding noise.
        axes: For each axis of the slot, the axis of the weight whose length and sharding it takes,
            or `None` if `initial` decides its length. It may be a function from the weight's shape
            to such a tuple. By default the slot has the weight's shape.

    Example:
        >>> per_row = js.Slot(kind="magnitude", axes=(0,))
        >>> square = js.Slot(lambda w: jnp.eye(w.shape[1]), axes=(None, None))
    """

    initial: ArrayLike | Callable[[jax.Array], ArrayLike] = 0.0
    kind: Literal["signed", "magnitude", "scalar"] = "signed"
    dtype: DTypeLike | None = None
    axes: Sequence[int | None] | Callable[[Shape], Sequence[int | None]] | None = None

    def __post_init__(self) -> None:
        checks.choice("Slot", "kind", self.kind, ("signed", "magnitude", "scalar"))
        if self.dtype != "wide":
            checks.dtype_name("Slot", "dtype", self.dtype, ("wide", *FLOAT_NAMES))
        if self.kind == "scalar" and self.axes is not None:
            raise ValueError(f"Slot: a scalar slot has no axes, got axes={self.axes!r}")


def followed_axes(slot: Slot, shape: Shape) -> Axes:
    """`slot.axes` for a weight of this shape, as a tuple with no negative axis."""
    if slot.axes is None:
        return () if slot.kind == "scalar" else tuple(range(len(shape)))
    given = slot.axes(shape) if callable(slot.axes) else slot.axes
    valid = (None, *range(-len(shape), len(shape)))
    if isinstance(given, tuple | list) and all(axis in valid for axis in given):
        axes = tuple(None if axis is None else axis % len(shape) for axis in given)
        if all(axis is None or axes.count(axis) == 1 for axis in axes):
            return axes
    raise ValueError(
        f"axes must be a tuple of None and of distinct axes of the weight, got {given!r} for a "
        f"weight of shape {shape}. For weights of several ranks, give a function of the shape."
    )


def follows_rows(slot: Slot, shape: Shape) -> bool:
    """Whether row i of the slot belongs to row i of the weight."""
    first_axis = (0,) if shape else ()  # A weight with no axes counts as one row.
    return slot.kind != "scalar" and followed_axes(slot, shape)[:1] == first_axis


def check_shape(slot: Slot, shape: Shape, value: jax.Array, what: str) -> None:
    """Raise unless `value` fits the slot of a weight of this shape. `what` starts the error."""
    wanted = tuple(None if axis is None else shape[axis] for axis in followed_axes(slot, shape))
    message = f"{what} the shape {value.shape}, but `axes` calls for {wanted}"
    chex.assert_shape(
        value,
        wanted,
        custom_message=message,
        include_default_message=False,
        exception_type=ValueError,
    )


def first_value(slot: Slot, param: jax.Array, state_dtype: str | None) -> Stored:
    """The slot's first value for this weight, in the format in which it is stored."""
    axes = followed_axes(slot, param.shape)
    if not callable(slot.initial):
        if None in axes:
            raise ValueError("an axis of None needs a function as `initial`, to give its length")
        like = jnp.zeros(()) if slot.kind == "scalar" else _along(param, axes)
        return storage.full_like(like, slot.initial, _dtype(slot, like.shape, param, state_dtype))
    if isinstance(param, jax.ShapeDtypeStruct):
        raise ValueError("`initial` needs the weight's values; use jax.eval_shape(opt.init, ...)")
    value = jnp.array(slot.initial(widen(param)))  # A copy, so that both can be donated.
    check_shape(slot, param.shape, value, "`initial` gave")
    return storage.encode(value, _dtype(slot, value.shape, param, state_dtype))


def _along(param: jax.Array, axes: Any) -> jax.Array:
    """An array with only those axes of `param`, in that order, and with their sharding."""
    if axes == tuple(range(param.ndim)):
        return param
    others = tuple(axis for axis in range(param.ndim) if axis not in axes)
    return jnp.zeros_like(param, bool).any(others).transpose([*map(sorted(axes).index, axes)])


def _dtype(slot: Slot, shape: Shape, param: jax.Array, state_dtype: str | None) -> np.dtype:
    signed = slot.kind == "signed"
    wide = wide_dtype(param.dtype) if signed else real_dtype(param.dtype)
    if slot.kind == "scalar" or slot.dtype == "wide" or wide.kind == "c":
        return wide
    if slot.dtype is not None:
        return jax.dtypes.canonicalize_dtype(slot.dtype)
    if len(shape) < param.ndim:  # There is little to save, and a block would span a table's rows.
        return wide
    return storage.storage_dtype(state_dtype, shape, wide, signed=signed)
