"""A weight as the model sees it, after casts and other operations that keep its shape."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from jaxopt_suite.autodiff.jaxprs import name_of

# A lookup skips these, so that the compiler may fetch rows from wherever the table lies.
_HINTS = {"copy", "name", "CheckpointName", "sharding_constraint", "layout_constraint"}
# These copy nothing or change the table's type, so a lookup has to repeat them.
_PLACEMENTS = {"stop_gradient", "pvary", "reshard", "mesh_cast", "device_put"}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class View:
    """The position of a weight, and the operations that have been applied to it or hold it."""

    weight: int
    history: tuple[JaxprEqn, ...] = ()

    def after(self, eqn: JaxprEqn) -> "View":
        return View(self.weight, (*self.history, eqn))

    @property
    def is_trained(self) -> bool:
        """Whether a gradient for this view is a gradient for the weight."""
        return all(eqn.primitive is not primitives.stop_gradient_p for eqn in self.history)

    @property
    def is_direct(self) -> bool:
        """Whether this is still the weight itself, at most in another dtype or place."""
        return all(map(keeps_values, self.history))

    @property
    def casts(self) -> list[Any]:
        return [eqn.params["new_dtype"] for eqn in self.history if _is_cast(eqn)]

    @property
    def placements(self) -> list[JaxprEqn]:
        return [eqn for eqn in self.history if name_of(eqn) in _PLACEMENTS]


def keeps_values(eqn: JaxprEqn) -> bool:
    """Whether `eqn` only casts, places or annotates one array, which is no use of it."""
    return len(eqn.invars) == 1 and (_is_cast(eqn) or name_of(eqn) in _HINTS | _PLACEMENTS)


def _is_cast(eqn: JaxprEqn) -> bool:
    is_conversion = eqn.primitive is primitives.convert_element_type_p
    return is_conversion and jnp.issubdtype(eqn.params["new_dtype"], jnp.inexact)
