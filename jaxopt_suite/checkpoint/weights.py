"""Taking only the weights from a checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite.checkpoint import arrays
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.names import Leaf, named_leaves, rebuild
from jaxopt_suite.checkpoint.reading import Saved
from jaxopt_suite.checkpoint.restoring import like_dtype, mismatch
from jaxopt_suite.checkpoint.writing import STATE
from jaxopt_suite.core.tree import PyTree, show, some


def as_dicts(saved: Saved) -> PyTree:
    """The weights in nested dicts, one level for each part of their paths."""
    weights = _weights(saved)
    values = saved.read({name: (leaf.value, None) for name, leaf in weights.items()})
    tree: dict[str, Any] = {}
    for name, value in values.items():
        if not weights[name].path:
            return _without_narrowing(value)
        *parents, last = weights[name].path
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = _without_narrowing(value)
    return tree


def shaped_like(saved: Saved, like: PyTree, *, strict: bool) -> tuple[PyTree, list[str]]:
    """The weights in the form of `like`, and a sentence for each way in which they differ."""
    leaves, weights = named_leaves(like), _weights(saved)
    sources, problems = {}, []
    for leaf in (leaf for leaf in leaves if leaf.value is not None):
        # Flax's variables, saved bare, have a level named "params" of their own.
        source = weights.get(leaf.name) or weights.get(leaf.name.removeprefix("params/"))
        if source is None:
            problems.append(f"it has no weight {leaf.name!r}")
        elif problem := mismatch(leaf, source):
            problems.append(problem)
        else:
            sources[leaf.name] = source.value
    if problems and (strict or not sources):
        more = f" and {len(problems) - 3} more" if len(problems) > 3 else ""
        hint = " With strict=False, such leaves keep the values given." if sources else ""
        raise CheckpointError(
            f"the checkpoint {saved.folder} does not fit these weights: "
            f"{'; '.join(problems[:3])}{more}. It has {some(weights)}.{hint}"
        )
    likes = {leaf.name: leaf.value for leaf in leaves}
    values = saved.read(
        {name: (x, arrays.reading_sharding(likes[name], x.dtype)) for name, x in sources.items()}
    )
    converted = []
    for name, value in values.items():
        if (dtype := like_dtype(likes[name])) is not None and dtype != value.dtype:
            converted.append(name)
            value = arrays.converted(name, value, dtype)
        likes[name] = arrays.place(name, value, likes[name])
    notes = [f"{problem}, so it keeps the value given" for problem in problems]
    notes += [f"converted to the dtype given: {some(converted)}"] if converted else []
    return rebuild(like, list(likes.values())), notes


def _weights(saved: Saved) -> dict[str, Leaf]:
    """The leaves under `params`, or if there are none, all those outside an optimizer's state."""
    plain = {name: x for name, x in saved.leaves(STATE).items() if x.kind == "plain"}
    inside = [x._replace(path=x.path[1:]) for x in plain.values() if x.path[:1] == ("params",)]
    if not plain:
        raise CheckpointError(f"the checkpoint {saved.folder} holds no weights")
    return {show(x.path): x for x in inside} or plain


def _without_narrowing(value: np.ndarray) -> jax.Array | np.ndarray:
    """A JAX array, unless that would cut 64 bits down to 32."""
    if value.dtype.hasobject:
        return value.item()
    return jnp.array(value) if arrays.device_dtype(value.dtype) == value.dtype else value
