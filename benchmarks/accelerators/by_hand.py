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
from benchmarks.accelerators.models import Model
from benchmarks.harness import PyTree, optimizer_step

Gradient = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
"""`(params, model_state, batch) -> ((loss, grads), model_state)`."""


@dataclasses.dataclass(frozen=True)
class ByHand:
    """What a `Trainer` with these options does, for batches that the micro-batches divide."""

    model: Model
    opt: optax.GradientTransformation
    mesh: Mesh
    compute_dtype: str | None = None
    microbatches: int = 1
    shard: str | None = None

    def build(self) -> tuple[Callable[..., PyTree], PyTree]:
        """The step, and the shapes of its carry."""
        params = self.model.params
        state, updated = jax.eval_shape(self.opt.init, params), params
        if self.shard:
            updated = self._split(self._for_muon(params) if _is_muon(state) else params)
            state = js.parallel.init_sharded(self.opt, updated, self.mesh)
        if self.shard == "parameters":
            params = self._split(params)

        def step(carry: PyTree, batch: PyTree) -> PyTree:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                narrow = sharded_like(optax.tree.cast(carry[0], self.compute_dtype), params)
                (loss, grads), model_state = self._gradient(params)(narrow, carry[2], batch)
                grads = optax.tree.cast_like(sharded_like(grads, updated), params)
                own = sharded_like(carry[0], updated if self.shard == "optimizer" else params)
                trained = optimizer_step(self.opt)((own, carry[1]), grads)
                trained = sharded_like(trained, (params, state))
            return (*trained, model_state), loss

        return step, (params, state, self.model.state)

    def _split(self, params: PyTree) -> PyTree:
        """Each weight split along the dimension that `Trainer` would choose, unless it is split."""
        return js.parallel.init_sharded(optax.trace(0), params, self.mesh).trace

    def _for_muon(self, params: PyTree) -> PyTree:
        """Each stack split by layer, so that a device orthogonalises whole matrices."""
        by_layer = jax.NamedSharding(self.mesh, P("data"))
        return jax.tree.map(lambda x: x.update(sharding=by_layer) if x.ndim == 3 else x, params)

    def _gradient(self, layout: PyTree) -> Gradient:
        """Each device keeps its own sum, unless that would defeat FSDP."""
        is_fsdp = self.shard == "parameters"
        if self.microbatches > 1 and not is_fsdp:
            return _per_device(_averaged(_of(self.model.loss(None)), self.microbatches))
        loss = self.model.loss("data" if self.mesh.size > 1 else None)
        gradient = _of(loss, layout if is_fsdp else None)
        return _averaged(gradient, self.microbatches) if self.microbatches > 1 else gradient


def _of(loss: Callable[..., Any], layout: PyTree = None) -> Gradient:
    def objective(params: PyTree, model_state: PyTree, batch: PyTree) -> Any:
        params = params if layout is None else sharded_like(params, layout)
        if model_state is None:
            return loss(params, batch), None
        result = loss(params, batch, model_state)
        return result.value, result.model_state

    def gradient(*arguments: PyTree) -> Any:
        (value, model_state), grads = jax.value_and_grad(objective, has_aux=True)(*arguments)
        return (value, grads), model_state

    return gradient


def _averaged(gradient: Gradient, count: int) -> Gradient:
    """Over micro-batches, in float32. They are dealt so that no example leaves its device."""

    def averaged(params: PyTree, model_state: PyTree, batch: PyTree) -> Any:
        def add_next(carry: PyTree, micro_batch: PyTree) -> tuple[PyTree, None]:
            means, model_state = gradient(params, carry[1], micro_batch)
            return (optax.tree.add(carry[0], means), model_state), None

        dealt = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        zeros = optax.tree.zeros_like((0.0, params), jnp.float32)
        (sums, model_state), _ = lax.scan(add_next, (zeros, model_state), dealt)
        return optax.tree.scale(1 / count, sums), model_state

    return averaged


def _per_device(gradient: Gradient) -> Gradient:
    @jax.shard_map(in_specs=(P(), P(), P("data")), out_specs=P("data"), check_vma=False)
    def shares(*arguments: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[None], gradient(*arguments))

    return lambda *arguments: jax.tree.map(lambda x: x.mean(0), shares(*arguments))


def sharded_like(tree: PyTree, shapes: PyTree) -> PyTree:
    """`tree`, constrained to the shardings of `shapes`. A leaf without one is replicated."""
    specs = jax.tree.map(lambda x: getattr(x.sharding, "spec", P()), shapes)
    return lax.with_sharding_constraint(tree, specs)


def _is_muon(state: PyTree) -> bool:
    return bool(optax.tree.get_all_with_path(state, "MuonState"))
