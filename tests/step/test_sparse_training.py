"""Sparse tables in `Trainer`, on meshes, in other libraries' loops, and in the example."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recommender
from flax import nnx
from flax.training import train_state

import jaxopt_suite as js
from tests.compiler import FULL
from tests.parallel_support import step_once
from tests.sampling import rotating
from tests.sparse_support import SHAPE, lazy_step, random_table
from tests.support import RULES, assert_close, assert_equal

OPT = js.clip(js.adamw(0.1, weight_decay=0.1), global_norm=0.5)
PARAMS = {"embedding": random_table(np.random.default_rng(0))}
MESHES = {
    "replicated": {},
    "optimizer": dict(shard="optimizer"),
    "parameters": dict(shard="parameters"),
    "per_device": dict(per_device=True),
    "per_device, parameters": dict(per_device=True, shard="parameters"),
}


def error_of(rows):
    return jnp.sum((rows.astype(float) - 1) ** 2, -1)


def loss_fn(params, batch):
    table, weights = params["embedding"], batch["weights"]
    errors = error_of(nn.Embed(*table.shape).apply({"params": params}, batch["ids"]))
    return js.Loss(jnp.sum(errors * weights) / weights.sum(), weight=weights.sum())


def batches(size):
    rng = np.random.default_rng(size)
    return [
        {"ids": rng.permutation(np.resize(ids, size)), "weights": rng.uniform(1, 2, size)}
        for ids in ([0, 1, 2], [2, 3, 10], [0, 3, 7])
    ]


def expected(data, table=PARAMS["embedding"]):
    """Lazy steps on a gradient worked out by hand."""
    state = OPT.init(table)
    for batch in data:
        ids, weights = batch["ids"], batch["weights"]
        grad = np.zeros_like(table)
        np.add.at(grad, ids, 2 * (table[ids] - 1) * weights[:, None] / weights.sum())
        table, state = lazy_step(OPT, grad, np.unique(ids), state, table)
    return table


@functools.cache
def trainer_with(opt, **options):
    return js.Trainer(loss_fn, opt, sparse="embedding", **options)


def trained(data, params=PARAMS, opt=OPT, **options):
    trainer = trainer_with(opt, **options)
    state = trainer.init(params)
    for batch in data:
        state, metrics = trainer.step(state, batch)
    return state, metrics


@pytest.mark.halved
@pytest.mark.parametrize(("size", "microbatches"), [(8, 1), (8, 4), (11, 4), (3, 4)])
def test_micro_batches_and_remainders_make_one_lazy_step(size, microbatches):
    state, _ = trained(batches(size), microbatches=microbatches)
    assert_close(state.params["embedding"], expected(batches(size)))


@pytest.mark.parametrize("microbatches", [1, 3])
def test_rows_of_weight_0_are_touched_however_the_batch_is_split(microbatches):
    data = [{"ids": np.array([1, 2, 5, 6, 2, 3, 7]), "weights": np.array([1.0, 2, 0, 0, 3, 1, 0])}]
    state, metrics = trained(data, microbatches=microbatches)
    assert_close(state.params["embedding"], expected(data))
    assert not metrics["skipped"]


def test_the_reported_norm_is_that_of_the_summed_rows():
    batch = batches(8)[0]
    grads = jax.jit(jax.grad(lambda p: loss_fn(p, batch).value))(PARAMS)
    _, metrics = trained([batch], microbatches=4)
    assert_close(metrics["grad_norm"], np.linalg.norm(grads["embedding"]))


def test_an_id_outside_the_table_skips_the_step():
    state, metrics = trained([{"ids": np.array([1, 99]), "weights": np.ones(2)}])
    assert metrics["skipped"]  # Flax reads such a row as NaN.
    assert_equal(state.params, PARAMS)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("dtype", "compute_dtype"),
    rotating(
        [
            ("float32", "float16"),
            ("float32", "bfloat16"),
            ("float16", None),
            ("bfloat16", "float32"),
        ],
        2,
    ),
)
def test_16_bit_tables_and_compute(dtype, compute_dtype):
    table = jnp.asarray(PARAMS["embedding"], dtype)
    opt = js.loss_scale(OPT, initial=256)
    state, _ = trained(
        batches(9), {"embedding": table}, opt, compute_dtype=compute_dtype, microbatches=2
    )
    assert state.params["embedding"].dtype == dtype
    assert_close(state.params["embedding"], expected(batches(9), np.float32(table)), 0.01, 0.01)
    assert_equal(state.params["embedding"][4:7], table[4:7])


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("layout", rotating(MESHES, 2))
def test_a_mesh_makes_the_same_lazy_step(layout):
    table = random_table(np.random.default_rng(1), (4096, 4))
    options = dict(mesh=js.parallel.data_mesh(), microbatches=2, **MESHES[layout])
    state, _ = trained(batches(19), {"embedding": table}, **options)
    assert_close(state.params["embedding"], expected(batches(19), table))


def compiled_step(opt=OPT, dtype="float32", rows=2**18, **options):
    """The step for 64 ids in a large table, which is never allocated."""
    trainer = js.Trainer(loss_fn, opt, sparse="embedding", **options)
    params = {"embedding": jax.ShapeDtypeStruct((rows, 16), dtype)}
    state = trainer.init(params) if "mesh" in options else jax.eval_shape(trainer.init, params)
    return jax.jit(trainer.step, donate_argnums=0).lower(state, batches(64)[0]).compile(FULL)


def assert_in_place(compiled, scratch=2**18):
    assert compiled.memory_analysis().temp_size_in_bytes < scratch
    assert not re.search(r"\[(262144|65536),16\]\S* copy\(", compiled.as_text())


LAZY_RULES = [name for name in RULES if name != "schedule_free_adamw"]


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("name", rotating(LAZY_RULES, 2))
@pytest.mark.cpu_code
def test_no_lazy_rule_copies_the_table(name):
    assert_in_place(compiled_step(RULES[name](0.1, weight_decay=0.1)))


NARROW = {
    "float16 compute": dict(compute_dtype="float16", microbatches=3),
    "float16 table": dict(dtype="float16"),
    "int8 state": dict(opt=js.adam(0.1, state_dtype="int8")),
}


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("name", rotating(NARROW, 2))
@pytest.mark.cpu_code
def test_no_table_sized_scratch(name):
    assert_in_place(compiled_step(**NARROW[name]))


@pytest.mark.cpu
@pytest.mark.parametrize("on_mesh", rotating([False, True], 1))
@pytest.mark.cpu_code
def test_a_bfloat16_table_needs_at_most_an_integer_per_row(on_mesh):
    options = dict(mesh=js.parallel.data_mesh(), shard="parameters") if on_mesh else {}
    assert_in_place(compiled_step(dtype="bfloat16", microbatches=2, **options), scratch=5 * 2**18)


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        *((layout, 2**18) for layout in rotating(MESHES, 1, "compiled")),
        *((layout, 2**18 + 1) for layout in rotating(["optimizer", "parameters"], 1)),
    ],
)
@pytest.mark.cpu_code
def test_devices_exchange_rows_and_not_tables(layout, rows):
    options = dict(mesh=js.parallel.data_mesh(), microbatches=2, **MESHES[layout])
    compiled = compiled_step(rows=rows, **options)
    collective = r"= (.*?) (?:all-\w+|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(re.findall(collective, compiled.as_text())))
    assert 16 <= max(np.prod([*map(int, shape.split(","))]) for shape in shapes) <= 4 * 64 * 16
    assert_in_place(compiled)


def unweighted():
    return [{**batch, "weights": np.ones(6)} for batch in batches(6)]


def test_flax_train_state():
    model = nn.Embed(*SHAPE)

    @jax.jit
    def step(state, ids):
        def loss(params):
            return error_of(state.apply_fn({"params": params}, ids)).mean()

        _, grads = js.value_and_grad(loss, sparse="embedding")(state.params)
        return state.apply_gradients(grads=grads)

    state = train_state.TrainState.create(apply_fn=model.apply, params=PARAMS, tx=OPT)
    for batch in unweighted():
        state = step(state, batch["ids"])
    assert_close(state.params["embedding"], expected(unweighted()))


def test_nnx_optimizer():
    model = nnx.Embed(
        *SHAPE, embedding_init=lambda *_: jnp.array(PARAMS["embedding"]), rngs=nnx.Rngs(0)
    )
    optimizer = nnx.Optimizer(model, OPT, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, ids):
        graph, params = nnx.split(model, nnx.Param)

        def loss(params):
            return error_of(nnx.merge(graph, params)(ids)).mean()

        optimizer.update(model, js.value_and_grad(loss, sparse="embedding")(params)[1])

    for batch in unweighted():
        step(model, optimizer, batch["ids"])
    assert_close(model.embedding[...], expected(unweighted()))


def test_equinox():
    model = eqx.nn.Embedding(weight=jnp.array(PARAMS["embedding"]))

    @eqx.filter_jit
    def step(model, state, ids):
        _, grads = js.value_and_grad(lambda m: error_of(jax.vmap(m)(ids)).mean(), sparse="weight")(
            model
        )
        updates, state = OPT.update(grads, state, model)
        return js.apply_updates(model, updates), state

    state = OPT.init(model)
    for batch in unweighted():
        model, state = step(model, state, batch["ids"])
    assert_close(model.weight, expected(unweighted()))


@pytest.mark.slow
def test_the_recommender_example_learns(capsys):
    recommender.main(["--rows=2000", "--clicks=30000", "--batch-size=256", "--epochs=1"])
    printed = capsys.readouterr().out
    loss, baseline = re.search(r"log loss ([\d.]+), against ([\d.]+)", printed).groups()
    assert float(loss) < float(baseline) - 0.02
    assert "generated" in printed
    assert re.search(r"speed-up of [\d.]+×", printed)


@pytest.mark.cpu
def test_per_device_the_rows_of_a_share_of_weight_0_are_touched():
    def loss(table, ids):
        weight = (ids < 3).sum()
        return js.Loss(0 * table[ids].sum() / weight, weight=weight)

    options = dict(mesh=js.parallel.data_mesh(), per_device=True, sparse=True)
    state, _ = step_once(loss, js.sgd(0.5, weight_decay=1.0), np.ones(5), np.arange(4), **options)
    assert state.params.tolist() == [0.5, 0.5, 0.5, 0.5, 1]


def test_an_id_outside_the_table_decays_no_row_but_a_masked_one_does():
    def loss(table, ids):
        return 0 * jnp.take(table, ids, axis=0, mode="fill", fill_value=0).sum()

    opt = js.sgd(0.5, weight_decay=1.0)
    state, _ = step_once(loss, opt, np.ones(3), np.array([1, 3]), sparse=True)
    assert state.params.tolist() == [1, 0.5, 1]


def test_eval_fn_may_use_a_sparse_table_densely():
    options = dict(eval_fn=lambda t, ids: (t[ids] * t).sum(), sparse=True)
    trainer = js.Trainer(lambda t, ids: t[ids].sum(), js.sgd(1.0), **options)
    assert_equal(trainer.evaluate(trainer.init(np.arange(3.0)), [np.array([2])]), {"loss": 6})
