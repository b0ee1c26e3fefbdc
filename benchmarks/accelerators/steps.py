"""The steps that are compiled, ours beside optax's. They are shapes: nothing is allocated."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh

import jaxopt_suite as js
from benchmarks.accelerators.by_hand import ByHand
from benchmarks.accelerators.compilers import compile_for
from benchmarks.accelerators.models import STACK, Model
from benchmarks.harness import PyTree, optimizer_step
from benchmarks.workloads import abstract_tree

Optimizer = optax.GradientTransformation

LEAVES = {
    "embedding": (32000, 2048),
    "attention": (4, 2048, 2048),
    "up": (2, 2048, 8192),
    "down": (2, 8192, 2048),
    "norm": (2048,),
    "head": (2048, 32000),
}
"""215M weights, for the optimizer's step alone."""

TABLE, IDS = (1_000_000, 128), 4096


@dataclasses.dataclass(frozen=True)
class Step:
    """A function `(carry, *inputs) -> carry` with the shapes of its arguments, on a mesh.

    Attributes:
        weights: How many weights it trains, or for a sparse step how many it looks up.
    """

    mesh: Mesh
    fn: Callable[..., PyTree]
    arguments: tuple[PyTree, ...]
    weights: int

    def compile(self) -> Any:
        return compile_for(self.mesh, self.fn, *self.arguments)


def update(mesh: Mesh, opt: Optimizer, dtype: str = "float32") -> Step:
    """The optimizer alone. On several devices the weights, gradients and state are all split."""
    params = abstract_tree(LEAVES, dtype)
    carry, grads = _split(((params, jax.eval_shape(opt.init, params)), params), mesh)
    return Step(mesh, optimizer_step(opt), (carry, grads), _size(params))


def in_train_state(mesh: Mesh, opt: Optimizer) -> Step:
    """`apply_gradients` of Flax's `TrainState`."""
    params = abstract_tree(LEAVES, "float32")
    create = functools.partial(TrainState.create, apply_fn=None, tx=opt)
    arguments = _split((jax.eval_shape(create, params=params), params), mesh)
    return Step(mesh, lambda state, g: state.apply_gradients(grads=g), arguments, _size(params))


def in_nnx(mesh: Mesh, opt: Optimizer) -> Step:
    """`update` of `nnx.Optimizer`."""

    def create() -> tuple[nnx.Module, nnx.Optimizer]:
        model = nnx.Dict({name: nnx.Param(jnp.zeros(shape)) for name, shape in LEAVES.items()})
        return model, nnx.Optimizer(model, opt, wrt=nnx.Param)

    pair = nnx.eval_shape(create)
    (graph, state), params = nnx.split(pair), nnx.state(pair[0])

    def step(state: PyTree, grads: PyTree) -> PyTree:
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer))

    return Step(mesh, step, _split((state, params), mesh), _size(params))


def whole(
    mesh: Mesh, opt: Optimizer, model: Model = STACK, dtype: str = "float32", **options: Any
) -> Step:
    """A step of `model`, with weights of `dtype`. `options` are a `Trainer`'s."""
    params = jax.tree.map(lambda x: x.update(dtype=dtype), model.params)
    step = training(mesh, dataclasses.replace(model, params=params), opt, **options)
    return Step(mesh, *step, _size(params))


def lookup(
    mesh: Mesh,
    opt: Optimizer,
    dtype: str = "float32",
    table: tuple[int, int] = TABLE,
    **options: Any,
) -> Step:
    """A step of a linear head on 4,096 rows of a Flax `Embed`, which is sparse for our rules."""
    model = nn.Sequential([nn.Embed(*table, param_dtype=dtype), nn.Dense(1)])
    ids = jax.ShapeDtypeStruct((IDS,), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), ids)

    def loss(params: PyTree, ids: jax.Array) -> jax.Array:
        return jnp.mean(model.apply(params, ids).astype(jnp.float32) ** 2)

    linear = Model(params, lambda _: loss, ids.update(shape=()), IDS // mesh.size)
    sparse = {"sparse": "embedding"} if isinstance(opt, js.Optimizer) else {}
    return Step(mesh, *training(mesh, linear, opt, **sparse, **options), IDS * table[1])


def training(
    mesh: Mesh, model: Model, opt: Optimizer, **options: Any
) -> tuple[Callable[..., PyTree], tuple[PyTree, PyTree]]:
    """A step and its arguments: `Trainer`'s for our optimizer, and one by hand for optax's."""
    size = model.examples * mesh.size
    batch = jax.tree.map(lambda x: x.update(shape=(size, *x.shape)), model.example)
    if not isinstance(opt, js.Optimizer):
        step, carry = ByHand(model, opt, mesh, **options).build()
        return step, (carry, _laid_out(batch, mesh, "data"))
    trainer = js.Trainer(model.loss(None), opt, mesh=mesh if mesh.size > 1 else None, **options)
    init = functools.partial(trainer.init, model_state=model.state)
    if mesh.size == 1:
        return trainer.step, (jax.eval_shape(init, model.params), batch)
    micro_batches = jax.eval_shape(trainer.place, batch)  # As a batch from the host arrives.
    return trainer.step, (init(model.params), _laid_out(micro_batches, mesh, None, "data"))


def _laid_out(tree: PyTree, mesh: Mesh, *spec: str | None) -> PyTree:
    return jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P(*spec))), tree)


def _split(tree: PyTree, mesh: Mesh) -> PyTree:
    """`tree`, with each matrix split over the devices by its rows."""

    def by_rows(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        divides = x.ndim > 1 and x.shape[-2] % mesh.size == 0
        spec = jax.P(*[None] * (x.ndim - 2), "data") if divides else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map(by_rows, tree)


def _size(params: PyTree) -> int:
    return sum(x.size for x in jax.tree.leaves(params))
