"""Choosing between a kernel and XLA's own code, at the last moment: when a program is lowered.

Only then is it known for which platform that is, and whether XLA is to split it between devices. So
a kernel costs nothing on a platform that does not use it, and a derivative never meets one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


class Target(NamedTuple):
    """What a program is lowered for. It is `partitioned` if XLA splits it between devices."""

    platform: str
    partitioned: bool


def kernel_or(plain: Callable[..., Any], kernel: Callable[..., Any], *args: Any) -> Any:
    """`kernel(target, *args)`, which must equal `plain(*args)`. It may be `None`, to decline."""
    traced, described = jax.make_jaxpr(plain, return_shape=True)(*args)
    leaves, structure = jax.tree.flatten(args)

    def attempt(target: Target, *flat: jax.Array) -> Sequence[jax.Array]:
        return jax.tree.leaves(kernel(target, *jax.tree.unflatten(structure, flat)))

    if traced.effects or any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        results = jaxpr_as_fun(traced)(*leaves)
    else:
        results = _choice.bind(*leaves, plain=traced, kernel=attempt)
    return jax.tree.unflatten(jax.tree.structure(described), results)


def _lower(context: Any, *args: Any, plain: Any, kernel: Callable[..., Any]) -> Any:
    module, axes = context.module_context, context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = math.prod(
            n for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes
        )
    else:
        devices = axes.num_devices
    chosen = plain
    if not module.lowering_parameters.for_export:  # That must run in a process without the kernel.
        # Which values vary under `shard_map` has been checked already.
        types = [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in context.avals_in]
        run = functools.partial(kernel, Target(module.platforms[0], devices > 1))
        if (traced := jax.make_jaxpr(run)(*types)).out_avals:
            chosen, context = traced, context.replace(avals_in=types)
    return mlir.lower_fun(jaxpr_as_fun(chosen), multiple_results=True)(context, *args)


def _differentiate(primals: Any, tangents: Any, *, plain: Any, **_: Any) -> Any:
    return jax.jvp(jaxpr_as_fun(plain), [*primals], [*map(ad.instantiate_zeros, tangents)])


def _batch(args: Any, axes: Any, *, plain: Any, kernel: Callable[..., Any]) -> Any:
    def batched(target: Target, *flat: jax.Array) -> Sequence[jax.Array]:
        return jax.vmap(functools.partial(kernel, target), tuple(axes))(*flat)

    traced = jax.make_jaxpr(jax.vmap(jaxpr_as_fun(plain), tuple(axes)))(*args)
    return _choice.bind(*args, plain=traced, kernel=batched), [0] * len(traced.out_avals)


_choice = Primitive("kernel_or_xla")
_choice.multiple_results = True
_choice.def_impl(lambda *args, plain, **_: jaxpr_as_fun(plain)(*args))
_choice.def_abstract_eval(lambda *_, plain, **__: plain.out_avals)
mlir.register_lowering(_choice, _lower)
ad.primitive_jvps[_choice] = _differentiate
batching.primitive_batchers[_choice] = _batch
