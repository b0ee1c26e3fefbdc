"""The small CNN, and its loss, that the MNIST examples share."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxopt_suite as js


class CNN(nn.Module):
    """Two convolutions of 16 and 32 channels, then a dense layer of 128 with dropout."""

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        for channels in (16, 32):
            x = nn.Conv(channels, (3, 3))(x)
            n, height, width, _ = x.shape
            # The same as nn.max_pool, whose gradient is several times slower on a CPU.
            x = nn.relu(x.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4)))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.3, deterministic=not train)(x))


def init_params(key: jax.Array) -> Any:
    return jax.jit(lambda: CNN().init(key, jnp.zeros((1, 28, 28, 1)), train=False))()["params"]


def loss_fn(params: Any, batch: dict[str, jax.Array], key: jax.Array | None) -> js.Loss:
    """Cross-entropy and accuracy. `Trainer.evaluate` passes no key, which turns dropout off."""
    images = batch["image"].astype(params["Conv_0"]["kernel"].dtype)  # The compute dtype.
    rngs = None if key is None else {"dropout": key}
    logits = CNN().apply({"params": params}, images, train=key is not None, rngs=rngs)
    logits = logits.astype(jnp.float32)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    return js.Loss(loss, metrics={"accuracy": jnp.mean(logits.argmax(-1) == batch["label"])})
