"""The extra arguments that optax transformations take by convention.

They are the loss as `value`, its gradient as `grad`, and `value_fn` (or `obj_fn`) and `grad_fn`,
which compute those for other weights.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxopt_suite.arrays.dtypes import widen
from jaxopt_suite.arrays.sparse import dense
from jaxopt_suite.core.call import Call, only
from jaxopt_suite.core.tree import PyTree, Tree

_UNASKED = {"value", "weight", "flush"}  # `Trainer` passes these to every optimizer.


def update_with(
    transformation: optax.GradientTransformation,
    args: Sequence[Any],
    extra: Mapping[str, Any],
    spare: Mapping[str, Any],
) -> tuple[PyTree, Any]:
    """`update(*args, **extra)`, less what it refuses of ours and plus what it asks for of `spare`.

    `optax.chain` hides its members' signatures, so only an error tells what they take.
    """
    try:
        return optax.with_extra_args_support(transformation).update(*args, **extra)
    except (TypeError, ValueError) as error:
        words = set(re.findall(r"\w+", str(error).lower()))
        if "unexpected" in words and (refused := words & _UNASKED & extra.keys()):
            extra = {name: x for name, x in extra.items() if name not in refused}
        elif asked := words & spare.keys() - extra.keys():
            extra = {**extra, **{name: spare[name] for name in asked}}
        else:
            raise
    return update_with(transformation, args, extra, spare)


def restricted(extra: Mapping[str, Any], tree: Tree, seen: Sequence[bool]) -> dict[str, Any]:
    """`extra` for a transformation that sees only some of the leaves, as under `freeze`."""
    if all(kept or leaf is None for kept, leaf in zip(seen, tree.leaves, strict=True)):
        return dict(extra)

    def part_of(grad: PyTree) -> PyTree:
        return tree.unflatten(only(tree.flatten(grad, "the extra gradient"), seen))

    def on_part(fn: Callable[..., Any], finish: Callable[[Any], Any]) -> Callable[..., Any]:
        @functools.wraps(fn)  # Line searches read the signature.
        def call(part: PyTree, *args: Any, **kwargs: Any) -> Any:
            pairs = zip(tree.flatten(part, "the trained weights"), tree.leaves, strict=True)
            whole = tree.unflatten(fixed if x is None else x for x, fixed in pairs)
            return finish(fn(whole, *args, **kwargs))

        return call

    convert: dict[str, Callable[[Any], Any]] = {
        "grad": part_of,
        **dict.fromkeys(["value_fn", "obj_fn"], functools.partial(on_part, finish=lambda x: x)),
        "grad_fn": functools.partial(on_part, finish=part_of),
    }
    return {k: convert[k](x) if k in convert and x is not None else x for k, x in extra.items()}


def loss_of(call: Call) -> jax.Array | None:
    """The call's `value`, if it is a scalar."""
    value = call.extra.get("value")
    return value.astype(float) if isinstance(value, jax.Array) and not value.ndim else None


def combined(call: Call, loss: jax.Array | None) -> Call:
    """A call whose gradient combines those of several, with `value` and `grad` to match."""
    extra = {**call.extra} if loss is None else {**call.extra, "value": loss}
    if "grad" in extra:
        extra["grad"] = call.tree.unflatten(g if g is None else dense(g) for g in call.gradients())
    return call.replace(extra=extra, spare={}, unclipped=None)


def reads_loss(transformation: optax.GradientTransformation, params: PyTree) -> bool:
    """Whether the update or the new state may depend on `value`."""

    def update(value: jax.Array, params: PyTree) -> Any:
        params = jax.tree.map(widen, params)
        spare: dict[str, Any] = {
            "grad": params,
            "value_fn": lambda *_, **__: value,
            "grad_fn": lambda p, *_: p,
        }
        args = (params, transformation.init(params), params)
        try:
            return update_with(transformation, args, {"value": value}, spare)
        except TypeError as error:  # It may name required arguments of its own.
            spare = dict.fromkeys(re.findall(r"'(\w+)'", str(error)), 1.0) | spare
            return update_with(transformation, args, {"value": value}, spare)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    try:
        traced = jax.make_jaxpr(update)(jax.ShapeDtypeStruct((), jnp.float32), shapes)
    except Exception:  # It needs arguments or mesh axes that only the user's own call has.
        return True
    return dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))[1][0]
