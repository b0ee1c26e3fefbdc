"""The decoder's data-parallel step, with micro-batches and with sharded weights."""

import functools

import jax
import optax
from jax import lax

import jaxopt_suite as js
from benchmarks.first_run import Section, steps
from benchmarks.first_run.races import racing, scale_for
from benchmarks.harness import Contender, PyTree

MICROBATCHES = 4


def _reduced_once(loss: steps.Loss) -> steps.Gradient:
    """Each device sums its own micro-batches in float32. This would not do for batch norm."""

    @jax.shard_map(in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), check_vma=False)
    def gradient(params: PyTree, batch: jax.Array) -> PyTree:
        def add(total: PyTree, part: jax.Array) -> tuple[PyTree, None]:
            return optax.tree.add(total, jax.value_and_grad(loss)(params, part)), None

        zeros = optax.tree.zeros_like((0.0, params), "float32")
        total, _ = lax.scan(add, zeros, batch.reshape(MICROBATCHES, -1, batch.shape[1]))
        return lax.pmean(optax.tree.scale(1 / MICROBATCHES, total), "data")

    return gradient


def section(small: bool) -> Section:
    count = 2 ** (jax.device_count().bit_length() - 1)  # So that it divides each matrix.
    if count == 1:
        return Section("Skipped, since there is one device.", (), {})
    mesh = js.parallel.data_mesh(jax.devices()[:count])
    model, params, tokens, words = steps.decoder(scale_for(small), count * MICROBATCHES)
    dtype = steps.compute_dtype()

    def race(microbatches: int, shard: str | None) -> list[Contender]:
        options = dict(compute_dtype=dtype, microbatches=microbatches, mesh=mesh, shard=shard)
        ours = steps.ours(model.loss(), params, [tokens], **options)
        layout = jax.tree.map(lambda x: x.sharding, model.laid_out(mesh, fsdp=shard and "data"))
        weights = jax.device_put(params, layout)
        gradient = jax.value_and_grad(model.loss("data")) if shard else _reduced_once(model.loss())
        with jax.set_mesh(mesh):
            batch = jax.device_put(tokens, jax.P("data"))
            return [ours, steps.by_hand(gradient, weights, [batch], dtype)]

    races = {
        f"{MICROBATCHES} micro-batches": functools.partial(race, MICROBATCHES, None),
        '`shard="parameters"`': functools.partial(race, 1, "parameters"),
    }
    note = (
        f"On {count} devices. Optax's step sums its micro-batches in a `shard_map`, and with "
        f"sharded weights has its activations pinned. Ours has no such help. {words}"
    )
    return racing(note, dict([*races.items()][:1]) if small else races)
