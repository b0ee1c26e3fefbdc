"""The decoder's data-parallel step, with micro-batches and with sharded weights."""

import functools

import jax

import jaxopt_suite as js
from benchmarks.first_run import Section, steps
from benchmarks.first_run.races import racing, scale_for
from benchmarks.harness import Contender

MICROBATCHES = 4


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
        with jax.set_mesh(mesh):
            stack = tokens.reshape(microbatches, -1, tokens.shape[1])
            batch = jax.device_put(stack, jax.P(None, "data"))
            return [ours, steps.by_hand(model.loss("data"), weights, [batch], dtype)]

    races = {
        f"{MICROBATCHES} micro-batches": functools.partial(race, MICROBATCHES, None),
        '`shard="parameters"`': functools.partial(race, 1, "parameters"),
    }
    note = f"On {count} devices. Only optax's step has its activations pinned. {words}"
    return racing(note, dict([*races.items()][:1]) if small else races)
