"""A scanned Llama-style decoder in plain JAX, and the layout that its author would give it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.harness import PyTree


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Its sizes. `key_heads` of the `heads` have keys and values of their own.

    If it is `tied`, its embedding table is also its head.
    """

    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool = False

    def shapes(self) -> PyTree:
        width, keys = self.width, self.width // self.heads * self.key_heads
        layer = {
            **dict.fromkeys(("norm1", "norm2"), (width,)),
            **dict.fromkeys(("query", "out"), (width, width)),
            **dict.fromkeys(("key", "value"), (width, keys)),
            **dict.fromkeys(("gate", "up"), (width, self.hidden)),
            "down": (self.hidden, width),
        }
        shapes: PyTree = {"embedding": (self.vocabulary, width)}
        if not self.tied:
            shapes["head"] = (width, self.vocabulary)
        shapes["layers"] = {name: (self.layers, *shape) for name, shape in layer.items()}
        as_array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
        return jax.tree.map(as_array, shapes, is_leaf=lambda x: isinstance(x, tuple))

    def laid_out(self, mesh: Any, **axes: Any) -> PyTree:
        """The shapes, with the shardings of `specs`."""
        return jax.tree.map(
            lambda x, spec: x.update(sharding=NamedSharding(mesh, spec)),
            self.shapes(),
            {name: spec for name, spec in specs(**axes).items() if name in self.shapes()},
        )

    def layer(self, w: PyTree, x: jax.Array) -> jax.Array:
        h = _normed(x) * w["norm1"]
        size = self.width // self.heads
        heads = (
            (h @ w[name]).reshape(*x.shape[:2], -1, size) for name in ("query", "key", "value")
        )
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ w["out"]
        h = _normed(x) * w["norm2"]
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    def loss(self, data_axis: Any = None, **pipeline: Any) -> Callable[..., jax.Array]:
        """The loss. It pins the activations to `data_axis`, and given options it is a pipeline."""

        def layer(w: PyTree, x: jax.Array) -> jax.Array:
            return pinned(self.layer(w, pinned(x, data_axis)), data_axis)

        def loss(params: PyTree, tokens: jax.Array) -> jax.Array:
            x = pinned(params["embedding"][tokens[:, :-1]], data_axis)
            if pipeline:
                x = js.parallel.pipeline(layer, params["layers"], x, **pipeline)
            else:
                scanned = jax.checkpoint(lambda x, w: (layer(w, x), None), prevent_cse=False)
                x, _ = lax.scan(scanned, x, params["layers"])
            head = params["embedding"].T if self.tied else params["head"]
            logits = (_normed(x) @ head).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        return loss


def specs(fsdp: Any = None, model: Any = None, stage: Any = None) -> PyTree:
    """Megatron's layout over `model`, with each matrix's other side over `fsdp`."""
    layers = {
        **dict.fromkeys(("norm1", "norm2"), P(stage, None)),
        **dict.fromkeys(("query", "key", "value", "gate", "up"), P(stage, fsdp, model)),
        **dict.fromkeys(("out", "down"), P(stage, model, fsdp)),
    }
    return {"embedding": P(model, fsdp), "head": P(fsdp, model), "layers": layers}


def pinned(x: jax.Array, data_axis: Any) -> jax.Array:
    """`x`, with its examples split over `data_axis` unless that is `None`."""
    return x if data_axis is None else lax.with_sharding_constraint(x, P(data_axis))


def _normed(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True) + 1e-6).astype(
        x.dtype
    )
