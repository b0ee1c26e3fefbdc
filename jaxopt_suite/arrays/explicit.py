"""Running sharding-unaware code on arrays that are sharded over Explicit mesh axes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def on_auto_axes(fn: Callable[..., Any], *args: Any, like: Any) -> Any:
    """`fn(*args)` under Auto axes, so that the compiler shards the intermediate values.

    An Explicit axis is part of an array's type. It would spread from sharded state to replicated
    weights, and every gather and scatter would need an `out_sharding`. Here each result is sharded
    like the array at the same path in `like`, or replicated if that is missing or of another shape.
    """
    mesh = _explicit_mesh(args)
    return fn(*args) if mesh is None else on_auto_axes_of(mesh, fn, *args, like=like)


def on_auto_axes_of(mesh: Any, fn: Callable[..., Any], *args: Any, like: Any) -> Any:
    """Like `on_auto_axes`, for a mesh with Explicit axes, even if no argument is sharded."""
    # `jit` traces `fn` once for both `eval_shape` and the real call.
    run = jax.sharding.auto_axes(jax.jit(fn), axes=mesh.explicit_axes)
    with explaining(), jax.disable_jit(False):  # Eager mode cannot mix axis types.
        shapes = jax.eval_shape(lambda: run(*args, out_sharding=NamedSharding(mesh, P())))
        return run(*args, out_sharding=_shardings(shapes, like, mesh))


def keeping_types(fn: Callable[..., Any], *args: Any, like: Any) -> Any:
    """Like `on_auto_axes`, but only if need be: under it, `fn` can close over no sharded array."""
    mesh = _explicit_mesh(args)
    if mesh is None:
        return fn(*args)
    try:
        results = fn(*args)
    except Exception:  # JAX's errors for a clash of shardings share no type. Any other recurs.
        results = None
    if results is None:
        return on_auto_axes_of(mesh, fn, *args, like=like)

    def moved(x: jax.Array, sharding: NamedSharding) -> jax.Array:
        same = jax.typeof(x).sharding.spec == sharding.spec
        return x if same else jax.sharding.reshard(x, sharding)

    return jax.tree.map(moved, results, _shardings(results, like, mesh))


def _explicit_mesh(tree: Any) -> Any:
    found = (jax.typeof(x).sharding for x in jax.tree.leaves(tree))
    return next((sharding.mesh for sharding in found if any(sharding.spec)), None)


def _shardings(results: Any, like: Any, mesh: Any) -> Any:
    templates = dict(jax.tree.leaves_with_path(like))

    def sharding(path: tuple[Any, ...], result: Any) -> NamedSharding:
        if path not in templates or np.shape(templates[path]) != result.shape:
            return NamedSharding(mesh, P(*[None] * result.ndim))
        return NamedSharding(mesh, jax.typeof(templates[path]).sharding.spec)

    return jax.tree.map_with_path(sharding, results)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Add the remedy to JAX's error for an array that kept its Explicit axes among Auto ones."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        if "Explicit" in str(error):
            error.add_note(
                "jaxopt_suite runs your code with Auto axes, where JAX refuses an array that it "
                "closes over if that lies on an Explicit mesh, as all made under jax.set_mesh do. "
                "Close over jax.device_get(array), pass it as an argument (to a Trainer, in "
                "model_state or as a frozen weight), or use js.parallel.data_mesh()."
            )
        raise


def unsharded(x: jax.Array) -> jax.Array:
    """`x` with no Explicit sharding in its type, and on the current mesh if there is one."""
    sharding, current = jax.typeof(x).sharding, jax.sharding.get_abstract_mesh()
    mesh = sharding.mesh if current.empty else current
    if sharding.mesh.empty or (sharding.mesh == mesh and not any(sharding.spec)):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, P()))
