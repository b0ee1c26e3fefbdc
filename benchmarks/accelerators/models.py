"""The models whose whole steps are compiled, as shapes and losses in plain JAX."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxopt_suite as js
from benchmarks.decoder import Decoder, pinned
from benchmarks.harness import PyTree
from benchmarks.workloads import abstract_tree


@dataclasses.dataclass(frozen=True)
class Model:
    """A model and its data.

    Attributes:
        params: The shapes of its weights.
        loss: Makes its loss, given the mesh axis to which to pin the activations, or `None`.
        example: The shapes of one example.
        examples: How many of those each device gets in a step.
        state: The shapes of its running statistics, if it has any.
    """

    params: PyTree
    loss: Callable[[str | None], Callable[..., Any]]
    example: PyTree
    examples: int
    state: PyTree = None


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _tokens(context: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((context + 1,), jnp.int32)


def _labelled(*shape: int) -> PyTree:
    return jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)


def _stack_loss(axis: str | None) -> Callable[..., jax.Array]:
    @jax.checkpoint
    def layer(x: jax.Array, w: PyTree) -> tuple[jax.Array, None]:
        hidden = pinned(jax.nn.gelu(pinned(x, axis) @ w["up"]), axis)
        return pinned(x + hidden @ w["down"], axis), None

    def loss(params: PyTree, tokens: jax.Array) -> jax.Array:
        x, _ = lax.scan(layer, pinned(params["embedding"][tokens[:, :-1]], axis), params["layers"])
        return _cross_entropy(pinned(x @ params["head"], axis), tokens[:, 1:])

    return loss


def _mlp_loss(axis: str | None) -> Callable[..., jax.Array]:
    def dense(w: PyTree, x: jax.Array) -> jax.Array:
        return pinned(x.astype(w["kernel"].dtype) @ w["kernel"] + w["bias"], axis)

    def loss(params: PyTree, batch: PyTree) -> jax.Array:
        x, labels = batch
        for w in params[:-1]:
            x = jax.nn.gelu(dense(w, x))
        return _cross_entropy(dense(params[-1], x), labels)

    return loss


CONVOLUTIONS = {  # Each one's kernel, as height × width × inputs per group × outputs, and stride.
    "patches": ((16, 16, 3, 1024), 16),
    "plain": ((3, 3, 1024, 1024), 1),
    "strided": ((3, 3, 1024, 2048), 2),
    "depthwise": ((3, 3, 1, 2048), 1),
    "pointwise": ((1, 1, 2048, 2048), 1),
}


def _convolved(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return lax.conv_general_dilated(
        x.astype(kernel.dtype),
        kernel,
        (stride, stride),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def _batch_normed(x: jax.Array, w: PyTree, running: PyTree) -> tuple[jax.Array, PyTree]:
    """By the statistics of all devices' examples, in `shard_map` too."""
    wide = x.astype(jnp.float32)
    moments = wide.mean((0, 1, 2)), jnp.mean(wide**2, (0, 1, 2))
    mean, square = lax.pmean(moments, jax.sharding.get_abstract_mesh().manual_axes)
    variance = square - mean**2
    normed = (wide - mean) * lax.rsqrt(variance + 1e-5) * w["scale"] + w["bias"]
    running = optax.incremental_update({"mean": mean, "variance": variance}, running, 0.1)
    return normed.astype(x.dtype), running


def _convnet_loss(axis: str | None) -> Callable[..., js.Loss]:
    def loss(params: PyTree, batch: PyTree, model_state: PyTree) -> js.Loss:
        (x, labels), running = batch, {}
        for name, (_, stride) in CONVOLUTIONS.items():
            x = pinned(_convolved(x, params[name]["kernel"], stride), axis)
            x, running[name] = _batch_normed(x, params[name], model_state[name])
            x = pinned(jax.nn.relu(x), axis)
        logits = pinned(x.mean((1, 2)) @ params["head"], axis)
        return js.Loss(_cross_entropy(logits, labels), model_state=running)

    return loss


def _convnet() -> Model:
    params: PyTree = {"head": (2048, 1000)}
    state = {}
    for name, (kernel, _) in CONVOLUTIONS.items():
        params[name] = {"kernel": kernel, "scale": kernel[-1:], "bias": kernel[-1:]}
        state[name] = dict.fromkeys(("mean", "variance"), kernel[-1:])
    params, state = (abstract_tree(shapes, "float32") for shapes in (params, state))
    return Model(params, _convnet_loss, _labelled(224, 224, 3), 16, state)


def _mlp(*widths: int) -> Model:
    shapes = [{"kernel": (m, n), "bias": (n,)} for m, n in itertools.pairwise(widths)]
    return Model(abstract_tree(shapes, "float32"), _mlp_loss, _labelled(widths[0]), 512)


_STACK = {
    "embedding": (32000, 2048),
    "layers": {"up": (16, 2048, 8192), "down": (16, 8192, 2048)},
    "head": (2048, 32000),
}
STACK = Model(abstract_tree(_STACK, "float32"), _stack_loss, _tokens(256), 8)
"""668M weights in 16 scanned and rematerialised MLP layers, between two tables."""

MLP = _mlp(1024, 4096, 4096, 4096, 1000)
"""42M weights in four unscanned layers with biases."""

_DECODER = Decoder(8, width=2048, hidden=5632, heads=16, key_heads=8, vocabulary=32000, tied=True)
DECODER = Model(_DECODER.shapes(), _DECODER.loss, _tokens(512), 8)
"""443M weights in eight scanned and rematerialised layers with attention, and a tied table."""

CONVNET = _convnet()
"""35M weights in five convolutions, each with a batch norm, and a linear head."""
