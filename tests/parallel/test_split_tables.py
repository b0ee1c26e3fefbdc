"""A table whose rows lie in two real processes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from benchmarks import hlo
from benchmarks.collectives import collectives
from tests.children import children, last_words
from tests.parallel_support import fetched, own
from tests.support import assert_close

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

ROWS, WIDTH, GROWN = 4000, 8, 4400
OPT = js.clip(js.adam(0.1, eps=1e-3), global_norm=0.5)
IDS = [  # Spread out, all in one device's rows, all the same, and then among new rows too.
    np.arange(16) * 266,
    np.arange(16) % 5,
    np.full(16, ROWS - 1),
    np.arange(16) * 293,
    np.arange(16) * 30 + 3900,
]


def loss_fn(params, ids):
    return jnp.mean((params["table"][ids] @ params["head"] - ids % 3) ** 2)


def make_params(rows=ROWS):
    return {
        "table": jnp.sin(jnp.arange(rows * WIDTH).reshape(rows, WIDTH)),
        "head": jnp.ones(WIDTH),
    }


def trained(trainer, state, batches):
    for ids in batches:
        state, _ = trainer.step(state, own(ids))
    return state


def grown(state):
    table = jax.jit(lambda old: make_params(GROWN)["table"].at[:ROWS].set(old))(
        state.params["table"]
    )
    return js.resize_state(OPT, state, {**state.params, "table": table})


def work(send, folder):
    """Go on from one process's checkpoint, save, grow the table, and save again."""
    mesh = js.parallel.data_mesh()
    trainer = js.Trainer(loss_fn, OPT, sparse="table", mesh=mesh, shard="parameters")
    state = js.checkpoint.restore(folder, trainer.init(make_params))
    batch = js.parallel.shard_batch(own(IDS[0]), mesh)
    step = jax.jit(trainer.step, donate_argnums=0).lower(state, batch).compile()
    copies = [x.results[0].shape for x in hlo.parse(step).walk() if x.op == "copy"]
    largest = max(np.prod(x) for x in [*copies, *(c.shape for c in collectives(step))])
    state = trained(trainer, state, IDS[1:3])
    js.checkpoint.save(folder, state)
    state = trained(trainer, grown(state), IDS[3:4])
    js.checkpoint.save(folder, state)
    held = (state.params["table"], js.slots(state)["momentum"]["table"])
    rows = [sorted(shard.index[0].start for shard in x.addressable_shards) for x in held]
    scratch = step.memory_analysis().temp_size_in_bytes
    send((rows, largest, scratch, fetched(state.params, mesh)))


def test_two_processes_train_as_one_and_their_checkpoints_move_between_them(tmp_path):
    trainer = js.Trainer(loss_fn, OPT, sparse="table")
    expected = trained(trainer, trainer.init(make_params), IDS[:1])
    js.checkpoint.save(tmp_path, expected)
    with children(2, work, tmp_path) as group:
        words = last_words(group)

    expected = trained(trainer, expected, IDS[1:3])
    assert_close(js.checkpoint.restore(tmp_path, expected, step=3), expected)
    expected = trained(trainer, grown(expected), IDS[3:4])
    for index, (rows, largest, scratch, params) in enumerate(words):
        assert rows == [[2200 * index, 2200 * index + 1100]] * 2
        assert largest <= 16 * WIDTH
        assert scratch < ROWS * WIDTH  # The bytes of one device's rows.
        assert_close(params, expected.params)
    restored = js.checkpoint.restore(tmp_path, trainer.init(make_params(GROWN)))
    assert_close(*(trained(trainer, state, IDS[4:]) for state in (restored, expected)))
