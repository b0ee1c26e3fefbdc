"""Bytes that each device holds and sends in data-parallel training, read from compiled steps.

Nothing is allocated or timed, so simulated CPU devices serve.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.collectives import collectives
from benchmarks.harness import PyTree
from benchmarks.workloads import abstract_tree, transformer_shapes

Row = dict[str, Any]

DEVICE_COUNTS = (1, 2, 4, 8)
SHARDS = (None, "optimizer", "parameters")
MICROBATCHES = 4
PLATFORMS = ("tpu", "cuda")

SMALL_SHAPES = {**transformer_shapes(1), "blocks": transformer_shapes(1)["blocks"][:1]}
"""The races' transformer with one block, so that nineteen steps compile in little time."""

_LAYERS, _WIDTH, _HIDDEN, _VOCABULARY = 32, 4096, 11008, 32000
LARGE_SHAPES = {
    "embedding": (_VOCABULARY, _WIDTH),
    "layers": {
        "norm1": (_LAYERS, _WIDTH),
        **dict.fromkeys(("query", "key", "value", "out"), (_LAYERS, _WIDTH, _WIDTH)),
        "norm2": (_LAYERS, _WIDTH),
        **dict.fromkeys(("gate", "up"), (_LAYERS, _WIDTH, _HIDDEN)),
        "down": (_LAYERS, _HIDDEN, _WIDTH),
    },
    "head": (_WIDTH, _VOCABULARY),
}
"""A decoder of 6.74 billion weights, the size that is called 7B."""

LARGE_SETTINGS = (
    *((shard, "float32", None) for shard in SHARDS),
    ("parameters", "bfloat16", "int8"),
)


def rows() -> list[Row]:
    """Every row, JSON-ready. A fresh process makes them, since it needs eight CPU devices."""
    command = [sys.executable, "-m", "benchmarks.devices", "--json"]
    root, environment = Path(__file__).parents[1], {**os.environ, "JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output(command, cwd=root, env=environment))


def compiled_row(shapes: PyTree, devices: int, shard: Any, per_device: bool) -> Row:
    """One AdamW update from four micro-batches of 1,024 tokens."""
    mesh = js.parallel.data_mesh(jax.devices()[:devices])
    options: Row = dict(shard=shard, per_device=per_device)
    trainer = js.Trainer(_loss, js.adamw(1e-3), mesh=mesh, microbatches=MICROBATCHES, **options)
    state = trainer.init(abstract_tree(shapes, "float32"))
    batch = trainer.place(jnp.zeros((8 * MICROBATCHES, 129), jnp.int32))
    step = jax.jit(trainer.step).lower(state, batch).compile()
    sent = sum(collective.bytes_sent(devices) for collective in collectives(step) if devices > 1)
    return {"model": "small", "devices": devices, **options, **_held(state), "sent": round(sent)}


def lowered_row(shard: Any, dtype: str, state_dtype: str | None) -> Row:
    """The large model's step, lowered for each platform on 64 devices that need not exist."""
    mesh = AbstractMesh((64,), ("data",))
    opt = js.clip(js.adamw(3e-4, state_dtype=state_dtype), global_norm=1.0)
    trainer = js.Trainer(
        _large_loss, opt, compute_dtype="bfloat16", microbatches=2, mesh=mesh, shard=shard
    )
    state = trainer.init(abstract_tree(LARGE_SHAPES, dtype))
    batch = jax.ShapeDtypeStruct((128, 2049), jnp.int32, sharding=NamedSharding(mesh, P("data")))
    traced = jax.jit(trainer.step).trace(state, batch)
    lowered = [
        platform
        for platform in PLATFORMS
        if "num_partitions = 64" in traced.lower(lowering_platforms=(platform,)).as_text()
    ]
    setting = {"shard": shard, "dtype": dtype, "state_dtype": state_dtype}
    return {"model": "7B", "devices": 64, **setting, **_held(state), "lowered_for": lowered}


def lines(results: Sequence[Row]) -> Iterator[str]:
    """The two tables, as text."""
    yield f"7.3M weights, AdamW, {MICROBATCHES} micro-batches: MB per device, and sent per update"
    yield f"  {'devices':<9}{'shard':<12}{'per_device':<12}{'weights':>9}{'state':>9}{'sent':>9}"
    for row in (row for row in results if row["model"] == "small"):
        sizes = "".join(f"{row[name] / 1e6:>9.1f}" for name in ("weights", "state", "sent"))
        yield f"  {row['devices']:<9}{row['shard']!s:<12}{row['per_device']!s:<12}{sizes}"
    yield "6.74B weights, AdamW, an abstract mesh of 64 devices: GB per device"
    yield f"  {'shard':<12}{'dtype':<10}{'state_dtype':<11}{'weights':>9}{'state':>9}  lowered for"
    for row in (row for row in results if row["model"] == "7B"):
        setting = f"{row['shard']!s:<12}{row['dtype']:<10}{row['state_dtype']!s:<11}"
        sizes = "".join(f"{row[name] / 1e9:>9.2f}" for name in ("weights", "state"))
        yield f"  {setting}{sizes}  {', '.join(row['lowered_for'])}"


def _held(state: js.TrainState) -> Row:
    def per_device(tree: PyTree) -> int:
        leaves = jax.tree.leaves(tree)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    return {"weights": per_device(state.params), "state": per_device(state.opt_state)}


def _attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    heads = (x.reshape(*x.shape[:-1], -1, 64) for x in (query, key, value))
    return jax.nn.dot_product_attention(*heads, is_causal=True).reshape(query.shape)


def _next_token_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _loss(params: PyTree, tokens: jax.Array) -> jax.Array:
    def dense(layer: PyTree, x: jax.Array) -> jax.Array:
        return x @ layer["kernel"] + layer["bias"]

    def norm(layer: PyTree, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * layer["scale"] + layer["bias"]

    x = params["embedding"][tokens[:, :-1]]
    for block in params["blocks"]:
        projected = dense(block["qkv"], norm(block["norm1"], x))
        x += dense(block["out"], _attend(*jnp.split(projected, 3, -1)))
        x += dense(block["down"], jax.nn.relu(dense(block["up"], norm(block["norm2"], x))))
    return _next_token_loss(x @ params["embedding"].T, tokens)


def _large_loss(params: PyTree, tokens: jax.Array) -> jax.Array:
    @jax.checkpoint
    def layer(x: jax.Array, w: PyTree) -> tuple[jax.Array, None]:
        h = jax.nn.standardize(x) * w["norm1"]
        x += _attend(h @ w["query"], h @ w["key"], h @ w["value"]) @ w["out"]
        h = jax.nn.standardize(x) * w["norm2"]
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    x, _ = jax.lax.scan(layer, params["embedding"][tokens[:, :-1]], params["layers"])
    return _next_token_loss(x @ params["head"], tokens)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON, in bytes")
    parser.add_argument("--devices", type=int, nargs="+", default=DEVICE_COUNTS, metavar="N")
    args = parser.parse_args()
    if min(args.devices) < 1:
        parser.error("--devices must be at least 1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(args.devices))

    results = [
        compiled_row(SMALL_SHAPES, devices, shard, per_device)
        for devices in args.devices
        for shard in (SHARDS if devices > 1 else SHARDS[:1])
        for per_device in ((False, True) if devices > 1 else (False,))
    ]
    results += [lowered_row(*setting) for setting in LARGE_SETTINGS]
    print(json.dumps(results) if args.json else "\n".join(lines(results)))


if __name__ == "__main__":
    main()
