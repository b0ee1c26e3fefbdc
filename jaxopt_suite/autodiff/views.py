"""A table as the model sees it, after casts and other operations that keep its rows in place."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jaxopt_suite.autodiff.jaxprs import bind, context_of, describe, name_of

# A lookup skips these, so that the compiler may fetch rows from wherever the table lies.
_HINTS = {"copy", "name", "CheckpointName", "sharding_constraint", "layout_constraint"}
# These copy nothing or change the table's type, so a lookup has to repeat them.
_PLACEMENTS = {"stop_gradient", "pvary", "reshard", "mesh_cast", "device_put"}


class DenseUseError(ValueError):
    """The gradient reaches a table other than through a lookup."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A leaf that gets a sparse gradient, and its path."""

    name: str
    array: jax.Array


@dataclasses.dataclass(frozen=True)
class View:
    """A table and the operations applied to it, which are deferred until rows are looked up."""

    table: Table
    history: tuple[JaxprEqn, ...] = ()

    @property
    def is_trained(self) -> bool:
        """Whether a gradient for this view is a gradient for the table."""
        return all(eqn.primitive is not primitives.stop_gradient_p for eqn in self.history)

    @property
    def casts(self) -> list[Any]:
        return [eqn.params["new_dtype"] for eqn in self.history if _is_cast(eqn)]

    def after(self, eqn: JaxprEqn) -> Self | None:
        """The view that `eqn` makes of this one, or None if its result is something else."""
        keeps_rows = _is_cast(eqn) or name_of(eqn) in _HINTS | _PLACEMENTS
        if not keeps_rows or len(eqn.invars) != 1:
            return None
        return dataclasses.replace(self, history=(*self.history, eqn))

    def uncast(self) -> jax.Array:
        """The array to look rows up in. Pass them through `cast`."""
        return self._replay([eqn for eqn in self.history if eqn.primitive.name in _PLACEMENTS])

    def cast(self, rows: jax.Array) -> jax.Array:
        for dtype in self.casts:
            rows = lax.convert_element_type(rows, dtype)
        return rows

    def whole(self) -> jax.Array:
        """The array that this view stands for, for a use that gives it no gradient."""
        return self._replay(list(self.history))

    def forbid_gradient(self, eqn: JaxprEqn) -> None:
        """Raise if a gradient that `eqn` gives the whole view would reach the table."""
        if self.is_trained:
            raise DenseUseError(
                f"value_and_grad: the leaf {self.table.name!r} cannot have a sparse gradient, "
                f"because {describe(eqn)} uses it other than by looking up rows. If the whole "
                "table needs a gradient (as tied output weights or a penalty on it do), leave it "
                "out of `sparse`. Otherwise look the rows up first and apply the operation to "
                "them, or give it jax.lax.stop_gradient(table). JAX drops a slice that spans the "
                "table, so where table[:n] may do that, write table[jnp.arange(n)]."
            )

    def _replay(self, eqns: list[JaxprEqn]) -> jax.Array:
        array = self.table.array
        for eqn in eqns:
            with context_of(eqn):
                (array,) = bind(eqn, [array])
        return array


def _is_cast(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.convert_element_type_p and jnp.issubdtype(
        eqn.params["new_dtype"], jnp.inexact
    )
