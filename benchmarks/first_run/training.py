"""Whole steps of clipped AdamW on one device: a decoder's, and a large table's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.first_run import Section, steps
from benchmarks.first_run.races import racing, scale_for
from benchmarks.harness import Contender, PyTree
from benchmarks.workloads import random_tree

IDS, WIDTH = 4096, 64


def lookups(rows: int) -> list[Contender]:
    def loss(params: PyTree, ids: jax.Array) -> jax.Array:
        return jnp.mean((params["table"][ids] @ params["head"] - 1) ** 2)

    params = random_tree({"table": (rows, WIDTH), "head": (WIDTH,)}, 0, 0.1)
    batches = np.random.default_rng(0).integers(rows, size=(64, IDS), dtype=np.int32)
    return [
        steps.ours(loss, params, batches, sparse="table"),
        steps.by_hand(jax.value_and_grad(loss), params, jax.device_put([*batches]), "float32"),
    ]


def section(small: bool) -> Section:
    scale = scale_for(small)
    model, params, tokens, words = steps.decoder(scale)
    rows, dtype = 10**6 * scale or IDS, steps.compute_dtype()

    def decoding() -> list[Contender]:
        return [
            steps.ours(model.loss(), params, [tokens], compute_dtype=dtype),
            steps.by_hand(jax.value_and_grad(model.loss()), params, [jnp.asarray(tokens)], dtype),
        ]

    races = {f"{IDS:,} rows of a {rows:,}×{WIDTH} table": functools.partial(lookups, rows)}
    note = (
        "Gradients and clipped AdamW. Ours also guards each step, and optax does not. Of the "
        f"table, ours updates the rows that were looked up, and optax every row. {words}"
    )
    return racing(note, races if small else races | {"decoder": decoding})
