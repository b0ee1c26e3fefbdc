"""Models whose pytrees also hold functions and settings, as Equinox's do."""

import sys
from typing import Any

import jax
import numpy as np

from jaxopt_suite.core.tree import PyTree, Tree, leaves_with_paths


def is_equinox(tree: PyTree) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(tree, equinox.Module)


def arrays_of(model: PyTree, grads: PyTree | None = None, state: Any = None) -> PyTree:
    """`model`, with `None` in place of its functions and of its Equinox modules' other settings.

    A Python number in a module is a weight if it has a gradient or a place in `state`. Without
    `grads`, it is one unless the model holds functions, which `jax.grad` would refuse.
    """
    tree = Tree(model)
    marked = jax.tree.map(
        lambda node: jax.tree.map(lambda _: is_equinox(node), node), model, is_leaf=is_equinox
    )
    in_module = jax.tree.leaves(marked, lambda x: x is None)
    if grads is None:
        trained = [not any(map(callable, tree.leaves))] * len(tree.leaves)
    elif len(given := Tree(grads).leaves) == len(tree.leaves):
        held = (path for path, x in leaves_with_paths(state) if x is not None)
        endings = {path[i:] for path in held for i in range(len(path))}
        trained = [
            x is not None or path in endings for x, path in zip(given, tree.paths, strict=True)
        ]
    else:
        return model  # The caller's check of the structures will say how they differ.

    def kept(leaf: Any, inside: bool, is_trained: bool) -> Any:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
            return leaf
        is_weight = is_trained and isinstance(leaf, int | float | complex)
        return None if callable(leaf) or (inside and not is_weight) else leaf

    leaves = [*map(kept, tree.leaves, in_module, trained)]
    return tree.unflatten(leaves) if any(x is not None for x in leaves) else model
