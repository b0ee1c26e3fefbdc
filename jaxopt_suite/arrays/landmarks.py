"""Functions that stay recognisable in a jaxpr, so that a kernel can do their work its own way."""

from collections.abc import Callable
from typing import Any

import jax


def landmark(fn: Callable[..., jax.Array], static: tuple[int, ...] = ()) -> Any:
    """`fn`, jitted under a name that no other function has."""
    fn.__name__ = f"jaxopt_suite_{fn.__name__}"
    return jax.jit(fn, static_argnums=static)
