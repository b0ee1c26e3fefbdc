"""Train a byte-level Transformer on Python's standard library, in a precision of your choice.

The smallest setting takes about 6 bytes per parameter for weights, gradients and state:

    python examples/language_model.py --weights bfloat16 --rounding stochastic --state int8
"""

import argparse
import math
import sysconfig
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_suite as js

CONTEXT = 64
HEAD_WIDTH = 32

Examples = dict[str, np.ndarray]


def load_text() -> tuple[Examples, Examples]:
    """Training and validation examples. Every tenth module is held out."""
    folder = Path(sysconfig.get_path("stdlib"))
    modules = sorted(folder.glob("[a-z]*.py"))
    if len(modules) < 10:
        raise FileNotFoundError(f"{folder} lacks the source of the standard library")
    held_out = modules[::10]
    return _examples([path for path in modules if path not in held_out]), _examples(held_out)


def _examples(paths: list[Path]) -> Examples:
    """Paragraphs, cut to fit the context. Zeros pad them, so they differ in their token counts."""
    pieces = [
        paragraph[start : start + CONTEXT]
        for path in paths
        for paragraph in path.read_bytes().split(b"\n\n")
        for start in range(0, len(paragraph), CONTEXT)
    ]
    padded = b"".join(piece.ljust(CONTEXT, b"\0") for piece in pieces)
    return {"bytes": np.frombuffer(padded, np.uint8).reshape(-1, CONTEXT)}


class Transformer(nn.Module):
    """A pre-norm decoder that computes in the dtype of its weights."""

    width: int = 64
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, self.width)(tokens) + nn.Embed(CONTEXT, self.width)(jnp.arange(CONTEXT))
        for _ in range(self.layers):
            qkv = nn.Dense(3 * self.width)(nn.RMSNorm()(x))
            heads = qkv.reshape(*tokens.shape, -1, HEAD_WIDTH).swapaxes(1, 2)
            q, k, v = jnp.split(heads, 3, axis=1)
            scores = (q @ k.mT).astype(jnp.float32) / math.sqrt(HEAD_WIDTH)
            attention = nn.softmax(jnp.where(np.tri(CONTEXT, dtype=bool), scores, -1e9))
            x += nn.Dense(self.width)(
                (attention.astype(x.dtype) @ v).swapaxes(1, 2).reshape(x.shape)
            )
            x += nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(nn.RMSNorm()(x))))
        return nn.Dense(256)(nn.RMSNorm()(x))

    @nn.nowrap
    def init_params(self, key: jax.Array) -> Any:
        return jax.jit(self.init)(key, jnp.zeros((1, CONTEXT), jnp.int32))["params"]

    @nn.nowrap
    def loss(self, params: Any, batch: dict[str, jax.Array]) -> js.Loss:
        """Nats per byte. With the token count as its weight, micro-batches add up exactly."""
        targets = batch["bytes"].astype(jnp.int32)
        inputs = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)))
        logits = self.apply({"params": params}, inputs).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return js.Loss(losses.mean(where=targets != 0), weight=jnp.sum(targets != 0))


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text}")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    floats = ["float32", "bfloat16", "float16"]
    parser.add_argument("--optimizer", choices=["adamw", "muon", "soap"], default="adamw")
    parser.add_argument("--weights", choices=floats, default="float32")
    parser.add_argument("--compute", choices=floats, help="default: the dtype of the weights")
    parser.add_argument("--state", choices=["float32", "bfloat16", "int8"], default="float32")
    parser.add_argument(
        "--rounding", choices=["compensated", "stochastic", "nearest"], default="compensated"
    )
    parser.add_argument("--steps", type=count, default=1000)
    parser.add_argument("--batch-size", type=count, default=16)
    parser.add_argument("--microbatches", type=count, default=2)
    parser.add_argument("--learning-rate", type=float, default=5e-3, help="the peak")
    parser.add_argument("--width", type=count, default=64)
    parser.add_argument("--layers", type=count, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, got {args.width}")
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive and finite, got {args.learning_rate}")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, got {args.seed}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    train, validation = load_text()
    model = Transformer(args.width, args.layers)
    params = optax.tree.cast(model.init_params(jax.random.key(args.seed)), args.weights)

    rate = js.schedules.cosine(args.learning_rate, args.steps)
    rule = getattr(js, args.optimizer)
    opt = rule(rate, weight_decay=0.1, state_dtype=args.state, rounding=args.rounding)
    trainer = js.Trainer(
        model.loss,
        js.clip(opt, global_norm=1.0),
        compute_dtype=args.compute or args.weights,
        microbatches=args.microbatches,
    )
    state = trainer.init(params)

    size = optax.tree.size(params)
    state_bytes = sum(x.nbytes for x in jax.tree.leaves(state.opt_state))
    print(f"{size:,} {args.weights} weights, each with {state_bytes / size:.2f} bytes of state")
    _, history = js.fit(
        trainer,
        state,
        js.batches(train, args.batch_size, seed=args.seed),
        steps=args.steps,
        eval_data=js.batches({"bytes": validation["bytes"][::8]}, 64),
        eval_every=250,
    )
    print(f"Validation loss {history['eval']['loss'][-1]:.4f} nats per byte")


if __name__ == "__main__":
    main()
