"""A training step with optax alone, sharded as an expert would shard it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.harness import PyTree, optimizer_step


@dataclasses.dataclass(frozen=True)
class ByHand:
    """What a `Trainer` with these options does, for batches that the micro-batches divide.

    Attributes:
        loss: Makes the loss, given the mesh axis to which to pin the activations, or `None`.
    """

    loss: Callable[[str | None], Callable[..., Any]]
    opt: optax.GradientTransformation
    mesh: Mesh
    compute_dtype: str | None = None
    microbatches: int = 1
    shard: str | None = None

    def build(self, params: PyTree, model_state: PyTree = None) -> tuple[Any, PyTree]:
        """The step, and the shapes of its carry. `shard` splits them where it would split ours."""
        split = js.parallel.init_sharded(optax.trace(0), params, self.mesh).trace
        params = split if self.shard == "parameters" else params
        state = jax.eval_shape(self.opt.init, params)
        if self.shard:
            state = js.parallel.init_sharded(self.opt, params, self.mesh)
        layout = _specs((params, state))
        while_updating = _specs(split if self.shard else params)

        def step(carry: PyTree, batch: PyTree) -> PyTree:
            params, state, model_state = carry
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                (loss, grads), model_state = self._gradient(params, model_state, batch, layout[0])
                grads = optax.tree.cast_like(grads, params)
                params, grads = (_pinned(x, while_updating) for x in (params, grads))
                trained = _pinned(optimizer_step(self.opt)((params, state), grads), layout)
            return (*trained, model_state), loss

        return step, (params, state, model_state)

    def _gradient(self, params: PyTree, model_state: PyTree, batch: PyTree, specs: PyTree) -> Any:
        """The batch's mean loss and gradient, and the next model state."""
        params = optax.tree.cast(params, self.compute_dtype)
        # Each device sums its own micro-batches' gradients, unless that would make batch
        # statistics local, or hold all of FSDP's weights at once.
        if self.microbatches == 1 or model_state is not None or self.shard == "parameters":
            loss = self.loss("data" if self.mesh.size > 1 else None)
            return self._mean(loss, _pinned(params, specs), model_state, batch, specs)

        @jax.shard_map(in_specs=(P(), P("data")), out_specs=P("data"), check_vma=False)
        def shares(params: PyTree, batch: PyTree) -> PyTree:
            means, _ = self._mean(self.loss(None), params, None, batch, None)
            return jax.tree.map(lambda x: x[None], means)

        return jax.tree.map(lambda x: x.mean(0), shares(params, batch)), None

    def _mean(
        self, loss: Any, params: PyTree, model_state: PyTree, batch: PyTree, specs: PyTree
    ) -> Any:
        def objective(params: PyTree, model_state: PyTree, batch: PyTree) -> Any:
            if model_state is None:
                return loss(params, batch), None
            result = loss(params, batch, model_state)
            return result.value, result.model_state

        def gradient(model_state: PyTree, batch: PyTree) -> Any:
            (value, model_state), grads = jax.value_and_grad(objective, has_aux=True)(
                params, model_state, batch
            )
            return (
                value,
                _pinned(grads, specs) if self.shard == "parameters" else grads,
            ), model_state

        def add_next(carry: PyTree, micro_batch: PyTree) -> tuple[PyTree, None]:
            means, model_state = gradient(carry[1], micro_batch)
            return (optax.tree.add(carry[0], means), model_state), None

        def dealt(x: jax.Array) -> jax.Array:  # No example leaves its device.
            return x.reshape(-1, self.microbatches, *x.shape[1:]).swapaxes(0, 1)

        if self.microbatches == 1:
            return gradient(model_state, batch)
        zeros = optax.tree.zeros_like((0.0, params), jnp.float32)
        (sums, model_state), _ = lax.scan(
            add_next, (zeros, model_state), jax.tree.map(dealt, batch)
        )
        return optax.tree.scale(1 / self.microbatches, sums), model_state


def _specs(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: getattr(x.sharding, "spec", P()), tree)


_pinned = lax.with_sharding_constraint
