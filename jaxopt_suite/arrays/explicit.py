"""Running code that knows nothing of sharding on arrays that Explicit mesh axes split."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def on_auto_axes(fn: Callable[..., Any], *args: Any, like: Any) -> Any:
    """`fn(*args)`, with the compiler left to lay out what happens in between.

    An Explicit axis is part of an array's type. It would spread from split state to whole weights,
    and a gather or a scatter would have to be told where its result lies. Here each result lies as
    the array at its place in `like` does, and is replicated if there is none of its shape.
    """
    found = (jax.typeof(x).sharding for x in jax.tree.leaves(args))
    mesh = next((sharding.mesh for sharding in found if any(sharding.spec)), None)
    if mesh is None:
        return fn(*args)
    models, whole = dict(jax.tree.leaves_with_path(like)), NamedSharding(mesh, P())

    def sharding(path: tuple[Any, ...], result: jax.ShapeDtypeStruct) -> NamedSharding:
        if path not in models or np.shape(models[path]) != result.shape:
            return whole
        return NamedSharding(mesh, jax.typeof(models[path]).sharding.spec)

    # Traced once, though we ask for its shapes before we run it.
    run = jax.sharding.auto_axes(jax.jit(fn), axes=mesh.explicit_axes)
    with explaining(), jax.disable_jit(False):  # Only a program can mix axis types.
        shapes = jax.eval_shape(lambda: run(*args, out_sharding=whole))
        return run(*args, out_sharding=jax.tree.map_with_path(sharding, shapes))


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
