"""Reading and running the equations of a jaxpr, in the same way on every supported JAX."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, primitives

T = TypeVar("T")

_BODIES = {
    primitives.jit_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
}


def callee(eqn: JaxprEqn) -> Any:
    """The jaxpr that `eqn` runs exactly once on its operands, or None if it is no such call."""
    if is_checkpoint(eqn):
        return parameters(eqn)["jaxpr"]
    return eqn.params.get(_BODIES[eqn.primitive]) if eqn.primitive in _BODIES else None


def is_checkpoint(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.remat_p or name_of(eqn) == "RematTraced"


def is_high_level(eqn: JaxprEqn) -> bool:
    """Whether `eqn` holds an object that expands to other operations, as under `jax_remat3`."""
    return "_prim" in eqn.params


def name_of(eqn: JaxprEqn) -> str:
    return type(eqn.params["_prim"]).__name__ if is_high_level(eqn) else eqn.primitive.name


def parameters(eqn: JaxprEqn) -> dict[str, Any]:
    return eqn.params["_prim"].params if is_high_level(eqn) else eqn.params


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """Every jaxpr among the parameters of `eqn`, whatever its primitive."""
    values = (y for x in parameters(eqn).values() for y in (x if type(x) is tuple else (x,)))
    opened = (jaxpr_and_consts(jaxpr_and_consts(x)[0])[0] for x in values)  # A trace, or closed.
    return [x for x in opened if isinstance(x, Jaxpr)]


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
    return f"`{name_of(eqn)}`" + (f" at {line}" if line else "")
