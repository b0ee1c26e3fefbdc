"""Taking only the weights from a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_suite.checkpoint import arrays
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.matching.sources import mismatch, weights_of
from jaxopt_suite.checkpoint.names import STATE, NamedLeaf, named_leaves, rebuild
from jaxopt_suite.checkpoint.reading import Saved
from jaxopt_suite.core.evaluation import OFFSET
from jaxopt_suite.core.hyperparams import Hyperparams
from jaxopt_suite.core.rule import RuleState
from jaxopt_suite.core.tree import PyTree, show, some
from jaxopt_suite.modules import variables
from jaxopt_suite.step.evaluation import weights_to_evaluate
from jaxopt_suite.step.state import TrainState
from jaxopt_suite.wrappers.average_weights import AverageState


def as_dicts(saved: Saved, for_eval: bool | None) -> PyTree:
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
    saved: Saved, like: PyTree, strict: bool, for_eval: bool | None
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
        if (dtype := arrays.dtype_of(likes[name])) is not None and dtype != value.dtype:
            converted.append(name)
            value = arrays.converted(name, value, dtype)
        likes[name] = arrays.place(name, value, likes[name])
    notes = [f"{problem}, so it keeps the value given" for problem in problems]
    notes += [f"converted to the dtype given: {some(converted)}"] if converted else []
    return variables.tied(rebuild(like, list(likes.values()))), notes


def _weights(saved: Saved) -> dict[str, NamedLeaf]:
    """The leaves under `params`, or if there are none, all those outside an optimizer's state."""
    plain = {name: x for name, x in saved.leaves(STATE).items() if x.kind == "plain"}
    inside = [x._replace(path=x.path[1:]) for x in plain.values() if x.path[:1] == ("params",)]
    if not plain:
        raise CheckpointError(f"the checkpoint {saved.folder} holds no weights")
    return {show(x.path): x for x in inside} or plain


def _read(
    saved: Saved, wanted: Mapping[str, tuple[NamedLeaf, Any]], for_eval: bool | None
) -> dict[str, Any]:
    """Each weight, with its sharding or on the host: as it is trained, or as it is evaluated.

    For the latter it reads just enough of the state to ask what `Trainer.evaluate` asks.
    """
    values = saved.read({name: (leaf.value, where) for name, (leaf, where) in wanted.items()})
    evaluated = saved.manifest.get("evaluated")
    if not (evaluated if for_eval is None else for_eval):
        return values
    stored, averaged = saved.leaves(STATE), evaluated == "averaged_params"
    by_weight = _averages_or_offsets(saved, averaged)
    found = {name: by_weight[x.name] for name, (x, _) in wanted.items() if x.name in by_weight}

    def read(name_of: Callable[[NamedLeaf], str], *, whole: bool = False) -> dict[str, Any]:
        leaves = {k: stored[name_of(x)].value for k, x in found.items() if name_of(x) in stored}
        return saved.read({k: (x, None if whole else wanted[k][1]) for k, x in leaves.items()})

    kept, zero = read(lambda x: x.name), jnp.int32(0)
    state: Any = AverageState(kept, None)
    if not averaged:
        scales = read(lambda x: x.sibling("scales"), whole=True)
        residual = read(lambda x: x.sibling("residual", x.weight))
        state = RuleState(zero, Hyperparams({}, {}), {OFFSET: kept}, {OFFSET: scales}, residual)
    params = {name: values[name] for name in found}
    with jax.enable_x64():  # A 64-bit weight keeps its digits.
        params = weights_to_evaluate(TrainState(params, state, None, None, zero), averaged)
    return values | {k: np.asarray(x) if wanted[k][1] is None else x for k, x in params.items()}


def _averages_or_offsets(saved: Saved, averaged: bool) -> dict[str, NamedLeaf]:
    """By a weight's name, its outermost average, or else its offset for evaluation."""
    leaves, found = saved.leaves(STATE), dict[str, NamedLeaf]()
    for leaf in leaves.values():
        is_offset = leaf.slot == OFFSET
        if not (leaf.kind == "average_weights" if averaged else is_offset):
            continue
        names = [weight.name for weight in weights_of(leaf, leaves)]
        if len(names) > 1:
            raise CheckpointError(
                f"in the checkpoint {saved.folder}, the optimizer's {leaf.weight!r} could be any "
                f"of {some(names)}. Restore the whole state, and call js.eval_params on it."
            )
        if names:
            found.setdefault(names[0], leaf)
    ties = saved.manifest.get("ties", {})
    return found | {copy: found[source] for copy, source in ties.items() if source in found}


def _without_narrowing(value: np.ndarray) -> jax.Array | np.ndarray:
    """A JAX array, unless that would cut 64 bits down to 32."""
    if value.dtype.hasobject:
        return value.item()
    return jax.device_put(value) if arrays.device_dtype(value.dtype) == value.dtype else value
