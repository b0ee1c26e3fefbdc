"""Reading an array of any rank as matrices."""

import dataclasses
import math

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Reading:
    """A leaf as a stack of matrices from inputs to outputs.

    Attributes:
        shape: The leaf's shape.
        axes: For each axis, "s" if it counts matrices, "i" for an input or "o" for an output.
    """

    shape: tuple[int, ...]
    axes: str

    def __str__(self) -> str:
        count, inputs, outputs = self.sizes
        return f"{count} of " * ("s" in self.axes) + f"{inputs}→{outputs}"

    def along(self, kind: str) -> tuple[int, ...]:
        return tuple(axis for axis, letter in enumerate(self.axes) if letter == kind)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of matrices, of inputs and of outputs."""
        return tuple(math.prod(self.shape[axis] for axis in self.along(kind)) for kind in "sio")

    @property
    def _order(self) -> tuple[int, ...]:
        return self.along("s") + self.along("i") + self.along("o")

    def matrices(self, leaf: jax.Array) -> jax.Array:
        """`leaf`, in the shape `sizes`."""
        return leaf.transpose(self._order).reshape(self.sizes)

    def leaf(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `matrices`."""
        ordered = matrices.reshape([self.shape[axis] for axis in self._order])
        return ordered.transpose(np.argsort(self._order).tolist())
