"""What a model changes as it runs, and a step threads through its micro-batches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.arrays.dtypes import is_inexact, is_key, widen
from jaxopt_suite.core.tree import PyTree, Tree, leaves_with_paths
from jaxopt_suite.modules import variables
from jaxopt_suite.step.state import TrainState


class Carried(NamedTuple):
    """The model state, and by position the leaves of NNX modules that are not weights.

    Attributes:
        model_state: That of the `TrainState`.
        statistics: Batch statistics and the like, which a skipped batch must not change.
        streams: Random streams, which every batch advances. A key is held as its raw data.
    """

    model_state: PyTree
    statistics: dict[int, jax.Array]
    streams: dict[int, jax.Array]

    @classmethod
    def of(cls, state: TrainState) -> "Carried":
        carried = cls(state.model_state, {}, {})
        leaves = Tree(state.params).leaves
        places, copies = variables.places(state.params), variables.copies(state.params)
        for i, (leaf, place) in enumerate(zip(leaves, places, strict=True)):
            if leaf is not None and place.is_carried() and not copies[i]:
                part = carried.streams if place.is_stream() else carried.statistics
                part[i] = _raw(leaf)
        return carried

    def into(self, params: PyTree) -> PyTree:
        """`params`, with these statistics and streams."""
        tree, own = Tree(params), self.statistics | self.streams

        def typed(i: int, like: Any) -> Any:
            return jax.random.wrap_key_data(own[i], dtype=like.dtype) if is_key(like) else own[i]

        return tree.unflatten(typed(i, x) if i in own else x for i, x in enumerate(tree.leaves))

    def collected(self, given: Tree, model: PyTree, model_state: PyTree) -> "Carried":
        """What `model` holds now that it has run. Its leaves were those of `given` before."""
        if not (self.statistics or self.streams):
            return self._replace(model_state=model_state)
        after = dict(leaves_with_paths(model))

        def current(i: int, old: jax.Array) -> jax.Array:
            new = after.get(given.paths[i])
            if new is None or new is given.leaves[i]:
                return old
            given.check_shape(i, new, "the model after the loss function")
            check_not_truncated(f"the model's variable {given.names[i]!r}", old, new)
            return jnp.asarray(_raw(new), old.dtype)

        parts = ({i: current(i, x) for i, x in part.items()} for part in self[1:])
        return Carried(model_state, *parts)

    def undone_unless(self, counts: Any, before: "Carried") -> "Carried":
        """This if `counts` holds, and otherwise `before` with these streams."""
        model_state, statistics = optax.tree.where(counts, self[:2], before[:2])
        return Carried(model_state, statistics, self.streams)

    def stays_finite(self, before: "Carried") -> jax.Array:
        """Whether no entry has become an inf or a NaN. A running minimum may start at inf."""
        pairs = zip(*map(jax.tree.leaves, (before, self)), strict=True)
        kept = [jnp.isfinite(widen(y)) | ~jnp.isfinite(x) for x, y in pairs if is_inexact(x)]
        return jnp.array([x.all() for x in kept], bool).all()

    def stored(self, state: TrainState) -> TrainState:
        """`state`, holding these values."""
        params = variables.tied(self.into(state.params))
        return state._replace(params=params, model_state=self.model_state)


def check_not_truncated(what: str, old: Any, new: Any) -> None:
    if is_inexact(new) and old is not None and not is_inexact(old):
        raise TypeError(
            f"loss_fn returns floats for {what}, which began as {old.dtype} and would truncate "
            "them. Give init a float, such as 0.0."
        )


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
