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


def fsdp(chip: str, by: str) -> Measured:
    """FSDP over 4 devices with tensor parallelism over 2, laid out `by` "hand" or by "Trainer"."""
    mesh = grid(chip, data=4, model=2)
    params = SMALL.laid_out(mesh, model="model", fsdp="data" if by == "hand" else None)
    return _ours(mesh, SMALL.loss("data"), params, (16, 512), shard="parameters")


def fsdp_with_optax(chip: str) -> Measured:
    """The same step with optax alone, with the state and the results sharded like the weights."""
    mesh, opt = grid(chip, data=4, model=2), optax.adamw(1e-3)
    opt = optax.chain(optax.clip_by_global_norm(1.0), opt)
    params = SMALL.laid_out(mesh, model="model", fsdp="data")
    state = optax.tree.map_params(opt, lambda _, w: w, jax.eval_shape(opt.init, params), params)
    specs = jax.tree.map(lambda x: getattr(x.sharding, "spec", P()), (params, state))

    def step(carry: PyTree, tokens: jax.Array) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            loss, grads = jax.value_and_grad(SMALL.loss("data"))(carry[0], tokens)
            return jax.lax.with_sharding_constraint(optimizer_step(opt)(carry, grads), specs), loss

    return _measured(mesh, step, (params, state), (16, 512))


def pipeline(chip: str, stages: int, data: int = 1, remat: bool = True, **options: Any) -> Measured:
    """16 sequences for each replica, one to a micro-batch."""
    mesh = grid(chip, data=data, stage=stages)
    loss = SMALL.loss(mesh=mesh, microbatches=MICROBATCHES, remat=remat)
    params = SMALL.laid_out(mesh, stage="stage")
    return _ours(mesh, loss, params, (MICROBATCHES * data, 512), **options)


def large(chip: str) -> Measured:
    """70.6 billion weights on 256 chips, with a sequence of 2,048 tokens for each four."""
    mesh = grid(chip, data=64, model=4)
    params, options = LARGE.laid_out(mesh, model="model"), dict(compute_dtype="bfloat16")
    return _ours(mesh, LARGE.loss("data"), params, (64, 2048), shard="parameters", **options)


def _ours(
    mesh: Mesh, loss: Any, params: PyTree, batch: tuple[int, int], **options: Any
) -> Measured:
    trainer = js.Trainer(loss, js.clip(js.adamw(1e-3), global_norm=1.0), mesh=mesh, **options)
    return _measured(mesh, trainer.step, trainer.init(params), batch)


def _measured(mesh: Mesh, step: Any, state: PyTree, batch: tuple[int, int]) -> Measured:
    shape, start = (batch[0], batch[1] + 1), time.perf_counter()
    tokens = jax.ShapeDtypeStruct(shape, "int32", sharding=NamedSharding(mesh, P("data")))
    compiled = compile_for(mesh, step, state, tokens)
    seconds = time.perf_counter() - start
    stacks = (x for path, x in jax.tree.leaves_with_path(state) if "layers" in str(path))
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in stacks)
    return Measured(count(compiled), held, seconds)


ROWS = {
    "FSDP and tensor parallelism, optax by hand": fsdp_with_optax,
    "  Trainer, laid out by hand": lambda chip: fsdp(chip, "hand"),
    "  Trainer, which adds the data axis": lambda chip: fsdp(chip, "Trainer"),
    **{
        f"pipeline, {stages} stages{'' if remat else ', no remat'}": (
            lambda chip, stages=stages, remat=remat: pipeline(chip, stages, remat=remat)
        )
        for stages in (1, 2, 4, 8)
        for remat in (True, False)
    },
    "pipeline, 4 stages × 2 replicas": lambda chip: pipeline(chip, 4, 2),
    "  with per_device=True": lambda chip: pipeline(chip, 4, 2, per_device=True),
    "70B on 256 chips": large,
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
