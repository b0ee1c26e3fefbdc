"""Taking only the weights from a checkpoint."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxopt_suite.arrays.storage import Stored
from jaxopt_suite.checkpoint import arrays
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.names import Leaf, named_leaves, rebuild
from jaxopt_suite.checkpoint.reading import Saved
from jaxopt_suite.checkpoint.restoring import like_dtype, mismatch
from jaxopt_suite.checkpoint.writing import STATE
from jaxopt_suite.core.evaluation import OFFSET, shifted
from jaxopt_suite.core.tree import PyTree, show, some
from jaxopt_suite.modules import variables


def as_dicts(saved: Saved, *, for_eval: bool) -> PyTree:
    """The weights in nested dicts, one level for each part of their paths."""
    weights = _weights(saved)
    values = _read(saved, {name: (leaf, None) for name, leaf in weights.items()}, for_eval)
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


def shaped_like(
    saved: Saved, like: PyTree, *, strict: bool, for_eval: bool
) -> tuple[PyTree, list[str]]:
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
            sources[leaf.name] = source
    if problems and (strict or not sources):
        more = f" and {len(problems) - 3} more" if len(problems) > 3 else ""
        hint = " With strict=False, such leaves keep the values given." if sources else ""
        raise CheckpointError(
            f"the checkpoint {saved.folder} does not fit these weights: "
            f"{'; '.join(problems[:3])}{more}. It has {some(weights)}.{hint}"
        )
    likes = {leaf.name: leaf.value for leaf in leaves}
    wanted = {k: (x, arrays.reading_sharding(likes[k], x.value.dtype)) for k, x in sources.items()}
    values = _read(saved, wanted, for_eval)
    converted = []
    for name, value in values.items():
        if (dtype := like_dtype(likes[name])) is not None and dtype != value.dtype:
            converted.append(name)
            value = arrays.converted(name, value, dtype)
        likes[name] = arrays.place(name, value, likes[name])
    notes = [f"{problem}, so it keeps the value given" for problem in problems]
    notes += [f"converted to the dtype given: {some(converted)}"] if converted else []
    return variables.tied(rebuild(like, list(likes.values()))), notes


def _weights(saved: Saved) -> dict[str, Leaf]:
    """The leaves under `params`, or if there are none, all those outside an optimizer's state."""
    plain = {name: x for name, x in saved.leaves(STATE).items() if x.kind == "plain"}
    inside = [x._replace(path=x.path[1:]) for x in plain.values() if x.path[:1] == ("params",)]
    if not plain:
        raise CheckpointError(f"the checkpoint {saved.folder} holds no weights")
    return {show(x.path): x for x in inside} or plain


def _read(saved: Saved, wanted: Mapping[str, tuple[Leaf, Any]], for_eval: bool) -> dict[str, Any]:
    """Each weight, with its sharding or on the host, and `for_eval` with its offset added."""
    values = saved.read({name: (leaf.value, where) for name, (leaf, where) in wanted.items()})
    stored = saved.leaves(STATE)
    offsets = _offsets(saved) if for_eval else {}
    for name, (leaf, where) in wanted.items():
        if (offset := offsets.get(leaf.name)) is None:
            continue
        of_weight = offset._replace(within=offset.within.partition("/")[2])
        parts = {
            offset.name: where,
            offset.sibling("scales"): None,
            of_weight.sibling("residual"): where,
        }
        read = saved.read({k: (stored[k].value, x) for k, x in parts.items() if k in stored})
        _, scales, residual = map(read.get, parts)
        with jax.enable_x64():  # A 64-bit weight keeps its digits.
            value = shifted(values[name], Stored(read[offset.name], scales), residual)
        values[name] = value if where is not None else np.asarray(value)
    return values


def _offsets(saved: Saved) -> dict[str, Leaf]:
    """For the name of each weight that has an offset for evaluation, that offset."""
    leaves, found = saved.leaves(STATE).values(), dict[str, Leaf]()
    weights = {x.name: x.value.shape for x in leaves if x.kind == "plain"}
    for offset in leaves:
        slot, _, path = offset.within.partition("/")
        if (offset.kind, slot) != ("slots", OFFSET):
            continue
        names = [f"params/{path}".rstrip("/")]
        if names[0] not in weights:
            fitting = (name for name, shape in weights.items() if shape == offset.value.shape)
            names = [name for name in fitting if not path or f"/{name}".endswith(f"/{path}")]
        if len(names) > 1:
            raise CheckpointError(
                f"in the checkpoint {saved.folder}, the optimizer's {path!r} could be any of "
                f"{some(names)}. Restore the whole state, and call js.eval_params on it."
            )
        found |= dict.fromkeys(names, offset)
    return found


def _without_narrowing(value: np.ndarray) -> jax.Array | np.ndarray:
    """A JAX array, unless that would cut 64 bits down to 32."""
    if value.dtype.hasobject:
        return value.item()
    return jax.device_put(value) if arrays.device_dtype(value.dtype) == value.dtype else value
