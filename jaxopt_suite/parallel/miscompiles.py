"""Ways around what XLA gets wrong before JAX 0.12, on a mesh with axes beside the data axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays.specs import size_of
from jaxopt_suite.autodiff import jaxprs
from jaxopt_suite.autodiff.jaxprs import Body, Values
from jaxopt_suite.autodiff.rebuilding import can_rebuild, rebuilt
from jaxopt_suite.parallel.meshes import Axes


def splitting_axes(size: int, axes: Axes) -> Axes:
    """Those of the data axes that may split a micro-batch of this size, inside a program.

    XLA lets an uneven shard's padding into a scatter, if other axes replicate that shard.
    """
    is_uneven = size % size_of(jax.sharding.get_abstract_mesh(), axes)
    return () if is_uneven and _is_affected(axes) else axes


def with_right_convolutions(fn: Callable[..., Any], axes: Axes, *args: Any) -> Any:
    """`fn(*args)`, in which every device computes the whole gradient of a grouped kernel.

    XLA would add up the devices' parts of that gradient over the other axes too.
    """
    if not _is_affected(axes):
        return fn(*args)
    jitted = jax.jit(fn, inline=True)  # So that it is traced only once.
    jaxpr, like = jax.make_jaxpr(jitted, return_shape=True)(*args)
    body = jaxprs.body_of(jaxpr)
    if not any(map(_holds_one, body.jaxpr.eqns)):
        return jitted(*args)
    return jax.tree.unflatten(jax.tree.structure(like), _run(body, jax.tree.leaves(args)))


def _is_affected(axes: Axes) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.__version_info__ < (0, 12) and 1 < size_of(mesh, axes) < mesh.size


def _is_grouped_gradient(eqn: JaxprEqn) -> bool:
    return eqn.params.get("batch_group_count", 1) > 1


def _holds_one(eqn: JaxprEqn) -> bool:
    if jaxprs.name_of(eqn) == "shard_map":  # XLA does not split what is inside.
        return False
    inside = (x for body in jaxprs.bodies(eqn) for x in body.jaxpr.eqns)
    return _is_grouped_gradient(eqn) or any(map(_holds_one, inside))


def _run(body: Body, args: Values) -> Values:
    return jaxprs.evaluate(body, args, _equation)


def _equation(eqn: JaxprEqn, operands: Values) -> Values:
    if _is_grouped_gradient(eqn):
        whole = functools.partial(lax.with_sharding_constraint, shardings=P())
        return whole(jaxprs.bind(eqn, whole(operands)))
    if not _holds_one(eqn):
        return jaxprs.bind(eqn, operands)
    if not can_rebuild(eqn):
        raise ValueError(
            f"JAX {jax.__version__} computes a wrong gradient for the grouped convolution inside "
            f"{jaxprs.describe(eqn)}, on a mesh with axes beside the data axes. Install JAX 0.12 "
            "or newer, or use a mesh of data axes alone."
        )
    return rebuilt(eqn, [functools.partial(_run, x) for x in jaxprs.bodies(eqn)], operands)
