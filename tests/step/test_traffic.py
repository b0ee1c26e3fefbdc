"""What four devices exchange in a step, read from the compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.collectives import collectives
from tests.parallel import random_models
from tests.parallel.random_models import LAYERS, WIDTH, WRAPPERS
from tests.sampling import rotating
from tests.support import assert_close

pytestmark = pytest.mark.cpu

MESH = js.parallel.data_mesh()
BATCH = np.random.default_rng(0).normal(size=(60, 7, WIDTH)).astype(np.float32)
# These exchange statistics or examples themselves, or their gradients are no linear sums.
SPECIAL = {"batch norm", "of the mean", "gated by the batch", "strided", "adapted", "shifted"}
SPECIAL |= {"clipped weight gradient", "custom_vjp"}
BLOCKS = [[x] for x in LAYERS if x not in SPECIAL]
BLOCKS += [["dense", x] for x in WRAPPERS if x not in SPECIAL]


def model(*blocks):
    """The loss and the weights of some blocks in a row."""
    shapes, layers = zip(*map(random_models.block, blocks), strict=True)

    def loss(params, x):
        for w, layer in zip(params, layers, strict=True):
            x = layer(w, x)
        return jnp.mean(x**2)

    return loss, [[jnp.full(shape, 0.1) for shape in own] for own in shapes]


def started(loss, params, mesh=MESH, **options):
    trainer = js.Trainer(loss, js.sgd(1.0), mesh=mesh, **options)
    return trainer, trainer.init(params)


def exchanged(trainer, state, batch=BATCH):
    """The collectives on anything but scalars."""
    compiled = jax.jit(trainer.step).lower(state, trainer.place(batch)).compile()
    return [x for x in collectives(compiled) if x.size > 1]


def holds_examples(collective):
    return any(n % 15 == 0 for n in collective.shape)


@pytest.mark.parametrize("block", rotating(BLOCKS, 4), ids=" in ".join)
def test_no_gradient_is_reduced_inside_the_loop(block):
    trainer, state = started(*model(block), microbatches=3)
    assert {x.repeats for x in exchanged(trainer, state)} <= {1}
    assert trainer.fallback_leaves(state, BATCH) == {}


@pytest.mark.parametrize(
    ("layer", "cause"), [("clipped weight gradient", "`min`"), ("custom_vjp", "`integer_pow`")]
)
def test_a_gradient_that_is_needed_whole_falls_back_alone(layer, cause):
    trainer, state = started(*model([layer], ["tied"]), microbatches=3)
    repeats = {x.size: x.repeats for x in exchanged(trainer, state)}
    assert repeats == {WIDTH * WIDTH: 3, WIDTH * 16: 1}
    ((name, operation),) = trainer.fallback_leaves(state, BATCH).items()
    assert name == "0/0"
    assert operation.startswith(cause)
    assert "random_models.py" in operation


def test_examples_that_a_reshape_hides_are_named_as_the_cause():
    def loss(w, x):
        return jnp.mean((x.swapaxes(0, 1).reshape(-1, WIDTH) @ w["kernel"]) ** 2)

    for options in (dict(microbatches=3), dict(shard="parameters")):
        trainer, state = started(loss, {"kernel": jnp.eye(WIDTH)}, **options)
        assert trainer.fallback_leaves(state, BATCH)["kernel"].startswith("`reshape`")


@pytest.mark.parametrize("options", [dict(mesh=None), dict(per_device=True)])
def test_nothing_falls_back_where_xla_places_no_collective(options):
    trainer, state = started(*model(["custom_vjp"]), microbatches=3, **options)
    assert trainer.fallback_leaves(state, BATCH) == {}


def test_replicas_of_fsdp_reduce_between_them_once():
    mesh = jax.make_mesh((2, 2), ("replica", "fsdp"))
    options = dict(data_axis=mesh.axis_names, shard="parameters", microbatches=3)
    found = exchanged(*started(*model(["tied"]), mesh, **options))
    halves = [x.repeats for x in found if x.kind == "all-reduce" and x.size == WIDTH * 16 // 2]
    assert halves == [1]


@pytest.mark.parametrize("options", [{}, dict(microbatches=3), dict(per_device=True)])
def test_a_depthwise_kernel_gets_its_gradient_on_a_mesh_with_a_further_axis(options):
    loss, params = model(["depthwise", "remat"])
    expected = jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, BATCH))
    trainer, state = started(loss, params, jax.make_mesh((2, 2), ("model", "data")), **options)
    assert_close(trainer.step(state, BATCH)[0].params, expected, atol=1e-6)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="XLA's gradient is right")
def test_that_gradient_is_refused_where_it_cannot_be_mended():
    loss, params = model(["depthwise"])
    mesh = jax.make_mesh((2, 2), ("model", "data"))
    trainer = js.Trainer(loss, optax.lbfgs(), mesh=mesh)
    with pytest.raises(ValueError, match="grouped convolution inside `while`"):
        trainer.step(trainer.init(params), BATCH)


def wide_loss(w, x):
    return jnp.mean(wide_outputs(w, x) ** 2)


def wide_outputs(w, x):
    """Left alone, XLA splits these activations by feature."""
    layer = jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None))
    return lax.scan(layer, jnp.tile(x[:, 0], 8), w)[0]


def test_fsdp_moves_no_examples_in_training_evaluation_or_prediction(monkeypatch):
    w = np.random.default_rng(0).normal(0, 0.05, (2, 64, 64)).astype(np.float32)
    trainer, state = started(wide_loss, w, shard="parameters")
    found = exchanged(trainer, state)
    assert not any(map(holds_examples, found))
    assert max(x.size for x in found) == w[0].size

    programs, run = [], js.parallel.meshes.compiled

    def recording(*args, **options):
        jitted = run(*args, **options)
        return lambda *xs: programs.append(jitted.lower(*xs).compile()) or jitted(*xs)

    monkeypatch.setattr(js.parallel.meshes, "compiled", recording)
    assert_close(trainer.evaluate(state, [BATCH])["loss"], wide_loss(w, BATCH))
    assert_close(trainer.predict(state, [BATCH], wide_outputs), wide_outputs(w, BATCH), atol=1e-4)
    moved = [[x.repeats for x in collectives(one) if holds_examples(x)] for one in programs]
    assert moved == [[], [1]]  # Every device gets the predictions.


def test_fsdp_gathers_no_weight_that_is_far_larger_than_its_examples():
    def loss(w, x):
        return jnp.mean((jnp.tile(x[:, 0], 64) @ w) ** 2)

    found = exchanged(*started(loss, jnp.zeros((512, 512)), shard="parameters"))
    assert max(x.size for x in found) == 60 * 512


def test_fsdp_gathers_a_recurrent_weight_before_its_loop():
    found = exchanged(*started(*model(["recurrent"]), shard="parameters"))
    assert {x.repeats for x in found if x.kind == "all-gather"} == {1}


def test_fsdp_gathers_one_layer_of_an_indexed_stack():
    found = exchanged(*started(*model(["dense", "fori_loop"]), shard="parameters"))
    assert max(x.size for x in found if x.kind == "all-gather") == WIDTH * WIDTH


def test_fsdp_gathers_no_stack_at_a_barrier():
    def loss(w, x):
        return wide_loss(*lax.optimization_barrier((w, x)))

    found = exchanged(*started(loss, jnp.zeros((2, 64, 64)), shard="parameters"))
    assert max(x.size for x in found) == 64 * 64


def test_a_callback_and_a_mutable_reference_may_take_a_split_weight_and_examples():
    def loss(w, x):
        jax.debug.callback(lambda *_: None, w, x)
        ref = jax.new_ref(jnp.broadcast_to(w, x.shape))
        ref[...] += x
        return jnp.mean(ref[...] ** 2)

    trainer, state = started(loss, jnp.zeros(WIDTH), shard="parameters")
    assert_close(trainer.step(state, BATCH)[0].params, -2 * BATCH.mean((0, 1)) / WIDTH, atol=1e-6)


@pytest.mark.parametrize("layer", ["dense", "depthwise"])
def test_a_step_with_micro_batches_can_be_vmapped(layer):
    trainer, state = started(*model([layer]), microbatches=3, shard="optimizer")
    _, metrics = jax.eval_shape(jax.vmap(trainer.step, (None, 0)), state, np.stack([BATCH] * 2))
    assert metrics["loss"].shape == (2,)


def test_a_check_in_the_loss_is_reported_from_a_later_micro_batch():
    def loss(w, x):
        checkify.debug_check(jnp.all(x < 100), "too large")
        return jnp.mean(x @ w)

    trainer, state = started(loss, jnp.zeros(WIDTH), microbatches=3, shard="optimizer")
    batch = BATCH.copy()
    batch[-1] = 100
    error, _ = jax.jit(checkify.checkify(trainer.step))(state, batch)
    assert "too large" in error.get()


def test_fallbacks_are_named_without_devices_or_arrays():
    loss, params = model(["custom_vjp"], ["tied"])
    params, batch = jax.eval_shape(lambda *xs: xs, params, BATCH)
    mesh = jax.sharding.AbstractMesh((10,), ("data",))
    trainer, state = started(loss, params, mesh, microbatches=3)
    assert list(trainer.fallback_leaves(state, batch)) == ["0/0"]


def test_fsdp_names_a_weight_that_enters_a_while_loop():
    trainer, state = started(*model(["custom_vjp with loops"], ["LoRA"]), shard="parameters")
    ((name, operation),) = trainer.fallback_leaves(state, BATCH).items()
    assert name == "0/0"
    assert operation.startswith("`while`")


def test_experts_stay_on_the_devices_that_their_user_chose():
    def loss(w, x):
        dealt = lax.with_sharding_constraint(x.reshape(4, -1, 4, WIDTH).swapaxes(0, 2), P("data"))
        return jnp.mean(jnp.einsum("etsd,edf->etsf", dealt, w) ** 2)

    w = jax.device_put(jnp.ones((4, WIDTH, 32)), jax.NamedSharding(MESH, P("data")))
    found = exchanged(*started(loss, w, shard="parameters"), BATCH[:, :4])
    assert {x.kind for x in found} == {"all-to-all"}


@pytest.mark.parametrize("weight", [0.0, 0.25])
def test_micro_batches_of_one_constant_weight(weight):
    def loss(w, x):
        return js.Loss(jnp.mean(x @ w) * weight / weight, weight=weight)

    trainer, state = started(loss, jnp.zeros(WIDTH), microbatches=3)
    state, metrics = trainer.step(state, BATCH)
    assert_close(state.params, -BATCH.mean((0, 1)) * (weight > 0), atol=1e-6)
    assert (metrics["empty"], metrics["skipped"]) == (weight == 0, False)
    assert metrics["batch_weight"] == 3 * weight
