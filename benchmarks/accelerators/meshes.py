"""What a compiler makes of a scanned decoder on meshes of several axes. Nothing is allocated."""

import argparse
import dataclasses
import math
import time
from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.accelerators.by_hand import sharded_like
from benchmarks.accelerators.compilers import CHIPS, compile_for, mesh_of
from benchmarks.accelerators.counts import Counts, count
from benchmarks.decoder import Decoder
from benchmarks.harness import PyTree, optimizer_step

SMALL = Decoder(layers=16, width=2048, hidden=5632, heads=16, key_heads=8, vocabulary=32000)
LARGE = Decoder(layers=80, width=8192, hidden=28672, heads=64, key_heads=8, vocabulary=128256)
MICROBATCHES = 16


@dataclasses.dataclass(frozen=True)
class Measured:
    """One device's counts, the bytes of the layers' weights and state on it, and compile time."""

    counts: Counts
    layers: int
    seconds: float


def grid(chip: str, **sizes: int) -> Mesh:
    devices = mesh_of(chip, math.prod(sizes.values())).devices
    return Mesh(devices.reshape(*sizes.values()), (*sizes,))


def fsdp(chip: str, by: str, pinned: bool = True) -> Measured:
    """FSDP over 4 devices and tensor parallelism over 2, `by` "optax", "hand" or "Trainer"."""
    mesh = grid(chip, data=4, model=2)
    params = SMALL.laid_out(mesh, model="model", fsdp=None if by == "Trainer" else "data")
    problem = mesh, SMALL.loss("data" if pinned else None), params, (16, 512)
    return _optaxs(*problem) if by == "optax" else _ours(*problem, shard="parameters")


def pipeline(
    chip: str, stages: int, data: int = 1, remat: bool = True, by: str = "Trainer", **options: Any
) -> Measured:
    """16 sequences for each replica, one to a micro-batch."""
    mesh = grid(chip, data=data, stage=stages)
    loss = SMALL.loss(mesh=mesh, microbatches=MICROBATCHES, remat=remat)
    problem = mesh, loss, SMALL.laid_out(mesh, stage="stage"), (MICROBATCHES * data, 512)
    return _optaxs(*problem) if by == "optax" else _ours(*problem, **options)


def large(chip: str, by: str = "Trainer") -> Measured:
    """70.6 billion weights on 256 chips, with a sequence of 2,048 tokens for each four."""
    mesh = grid(chip, data=64, model=4)
    params = LARGE.laid_out(mesh, model="model", fsdp=None if by == "Trainer" else "data")
    problem = mesh, LARGE.loss("data"), params, (64, 2048)
    if by == "optax":
        return _optaxs(*problem, compute_dtype="bfloat16")
    return _ours(*problem, compute_dtype="bfloat16", shard="parameters")


def _ours(
    mesh: Mesh, loss: Any, params: PyTree, batch: tuple[int, int], **options: Any
) -> Measured:
    trainer = js.Trainer(loss, js.clip(js.adamw(1e-3), global_norm=1.0), mesh=mesh, **options)
    return _measured(mesh, trainer.step, trainer.init(params), batch)


def _optaxs(
    mesh: Mesh, loss: Any, params: PyTree, batch: tuple[int, int], compute_dtype: str | None = None
) -> Measured:
    """The same step with optax alone, with the state and the results sharded like the weights."""
    opt = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    state = optax.tree.map_params(opt, lambda _, w: w, jax.eval_shape(opt.init, params), params)
    gradient = jax.value_and_grad(lambda w, x: loss(optax.tree.cast(w, compute_dtype), x))

    def step(carry: PyTree, tokens: jax.Array) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            value, grads = gradient(carry[0], tokens)
            return sharded_like(optimizer_step(opt)(carry, grads), (params, state)), value

    return _measured(mesh, step, (params, state), batch)


def _measured(mesh: Mesh, step: Any, state: PyTree, batch: tuple[int, int]) -> Measured:
    shape, start = (batch[0], batch[1] + 1), time.perf_counter()
    tokens = jax.ShapeDtypeStruct(shape, "int32", sharding=NamedSharding(mesh, P("data")))
    compiled = compile_for(mesh, step, state, tokens)
    seconds = time.perf_counter() - start
    stacks = (x for path, x in jax.tree.leaves_with_path(state) if "layers" in str(path))
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in stacks)
    return Measured(count(compiled), held, seconds)


ROWS = {
    "FSDP and tensor parallelism, optax by hand": lambda chip: fsdp(chip, "optax"),
    "  Trainer, laid out by hand": lambda chip: fsdp(chip, "hand"),
    "  Trainer, which adds the data axis": lambda chip: fsdp(chip, "Trainer"),
    "  the same with no pinned activations": lambda chip: fsdp(chip, "Trainer", pinned=False),
    **{
        f"pipeline, {stages} stages{'' if remat else ', no remat'}": (
            lambda chip, stages=stages, remat=remat: pipeline(chip, stages, remat=remat)
        )
        for stages in (1, 2, 4, 8)
        for remat in (True, False)
    },
    "pipeline, 4 stages × 2 replicas": lambda chip: pipeline(chip, 4, 2),
    "  with per_device=True": lambda chip: pipeline(chip, 4, 2, per_device=True),
    "  optax by hand": lambda chip: pipeline(chip, 4, 2, by="optax"),
    "70B on 256 chips": large,
    "  optax, sharded by hand": lambda chip: large(chip, "optax"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accelerators.meshes", description=__doc__
    )
    parser.add_argument("--chip", choices=CHIPS, default="h100")
    chip = parser.parse_args().chip
    print(f"JAX {jax.__version__}, {CHIPS[chip]}. The compiler's counts for one device, in GB.")
    columns = ("layers", "peak", "moved", "sent", "TFLOP", "compile, s")
    print(" " * 44 + "".join(f"{name:>11}" for name in columns))
    for name, measure in ROWS.items():
        row = measure(chip)
        sizes = (
            row.layers,
            row.counts.peak,
            row.counts.moved,
            row.counts.sent,
            row.counts.flops / 1e3,
        )
        figures = "".join(f"{size / 1e9:>11.2f}" for size in sizes)
        print(f"{name:<44}{figures}{row.seconds:>11.0f}", flush=True)


if __name__ == "__main__":
    main()
