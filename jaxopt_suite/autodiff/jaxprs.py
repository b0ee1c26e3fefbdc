"""Reading and running the equations of a jaxpr, in the same way on every supported JAX."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, primitives

T = TypeVar("T")

_BODIES = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
}


def callee(eqn: JaxprEqn) -> Any:
    """The jaxpr that `eqn` runs exactly once on its operands, or None if it is no such call."""
    return eqn.params.get(_BODIES[eqn.primitive]) if eqn.primitive in _BODIES else None


def jaxpr_and_consts(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr, closed or not, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_operands(eqn: JaxprEqn, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """One item per operand of a `scan`, split into its constants, carry and scanned inputs."""
    if "num_consts" in eqn.params:  # JAX 0.10
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    else:
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    items = list(items)
    return items[:consts], items[consts : consts + carry], items[consts + carry :]


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """The mesh, settings, name and source line under which `eqn` was traced."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """The results of `eqn` on `operands`, with some of its parameters changed."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def describe(eqn: JaxprEqn) -> str:
    """An operation and the user's line that asked for it, for an error message."""
    line = source_info_util.summarize(eqn.source_info)
    return f"`{eqn.primitive.name}`" + (f" at {line}" if line else "")
