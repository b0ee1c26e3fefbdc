"""A user's loss function, called in the compute dtype and checked."""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_suite.arrays.dtypes import is_inexact, widen
from jaxopt_suite.core.tree import PyTree, Tree
from jaxopt_suite.parallel.batches import batch_size
from jaxopt_suite.step.microbatches import Piece
from jaxopt_suite.step.state import Loss

LossFn = Callable[..., ArrayLike | Loss]

_OWN_METRICS = ("loss", "grad_norm", "learning_rate", "loss_scale", "skipped", "empty")


class Inputs(NamedTuple):
    """What all the micro-batches of a step share: the weights, the loss scale and a key."""

    params: PyTree
    scale: jax.Array | None = None
    key: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """`fn` as a function from one micro-batch to a `Piece` whose means are its metrics."""

    name: str
    fn: LossFn
    compute_dtype: str | None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"Trainer: {self.name} must be a function, got {self.fn!r}")

    def accepts(self, keyword: str) -> bool:
        try:
            inspect.signature(self.fn).bind_partial(**{keyword: None})
        except TypeError:
            return False
        except ValueError:  # It has no signature, so only calling it will tell.
            pass
        return True

    def __call__(
        self, params: PyTree, batch: PyTree, model_state: PyTree, **keywords: Any
    ) -> Piece:
        if model_state is not None and self.accepts("model_state"):
            keywords["model_state"] = model_state
        result = self.fn(jax.tree.map(self._cast, params), batch, **keywords)
        loss = result if isinstance(result, Loss) else Loss(result)
        metrics = {"loss": self._scalar("the loss", loss.value), **self._metrics(loss)}
        if not all(isinstance(name, str) for name in metrics):
            metrics = collections.OrderedDict(metrics)  # JAX would sort a plain dict's keys.
        weight = batch_size(batch) if loss.weight is None else loss.weight
        weight = self._scalar("the weight", weight).astype(float)
        weight = jnp.where(weight < 0, jnp.nan, weight)  # Or a sum of weights would hide it.
        return Piece(weight, metrics, self._model_state(loss, model_state))

    def ascent_direction(self, grad: jax.Array) -> jax.Array:
        """The direction of steepest ascent, given JAX's gradient for one of the weights."""
        if jnp.iscomplexobj(grad):
            return jnp.conj(grad)
        if self.compute_dtype != "float16" or grad.dtype == jnp.float16:
            return grad
        # It was computed in float16, and must overflow even if XLA drops that cast.
        if grad.dtype == jnp.float32:
            return grad.astype(jnp.float16)
        return jnp.where(jnp.abs(grad) > 2.0**16, jnp.inf, grad)

    def _cast(self, leaf: Any) -> Any:
        floating = is_inexact(leaf) and not jnp.iscomplexobj(leaf)
        return leaf.astype(self.compute_dtype) if floating and self.compute_dtype else leaf

    def _scalar(self, what: str, value: Any) -> jax.Array:
        if value is None or isinstance(value, tuple | list | dict):
            raise TypeError(
                f"{self.name} must return a scalar loss or js.Loss(loss, metrics=...), but {what} "
                f"is a {type(value).__name__}"
            )
        if jnp.shape(value) != () or jnp.iscomplexobj(value):
            raise ValueError(
                f"{self.name}: {what} must be a real scalar, got {jnp.result_type(value)} of shape "
                f"{jnp.shape(value)}. Reduce it over the batch, as in loss.mean()."
            )
        return _as_float(value)

    def _metrics(self, loss: Loss) -> dict[str, jax.Array]:
        if not isinstance(loss.metrics, Mapping | None):
            raise TypeError(f"{self.name}: metrics must be a dict by name, got {loss.metrics!r}")
        metrics = dict(sorted((loss.metrics or {}).items(), key=lambda item: str(item[0])))
        if taken := [name for name in metrics if name in _OWN_METRICS]:
            raise ValueError(
                f"{self.name}: Trainer reports {taken[0]!r} itself; rename your metric"
            )
        return {name: jax.tree.map(_as_float, x) for name, x in metrics.items()}

    def _model_state(self, loss: Loss, before: PyTree) -> PyTree:
        if loss.model_state is None:
            return before
        if before is None:
            raise ValueError(
                f"{self.name} returns a model state, but there is none to replace: pass the first "
                "one as Trainer.init(params, model_state=...)"
            )
        tree = Tree(before, "the arrays given to init")
        after = tree.flatten(loss.model_state, "the arrays of the new model state")
        tree.check_shapes(after, "the new model state")
        for name, old, new in zip(tree.names, tree.leaves, after, strict=True):
            if is_inexact(new) and old is not None and not is_inexact(old):
                raise TypeError(
                    f"{self.name} returns floats for the model state's leaf {name!r}, which began "
                    f"as {old.dtype} and would truncate them. Give init a float, such as 0.0."
                )
        return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), before, loss.model_state)


def _as_float(x: ArrayLike) -> jax.Array:
    if isinstance(x, int | np.integer | np.ndarray) and not is_inexact(x):
        x = np.asarray(x, float)  # JAX would cut an integer to 32 bits.
    return widen(x) if is_inexact(x) else jnp.asarray(x).astype(float)
