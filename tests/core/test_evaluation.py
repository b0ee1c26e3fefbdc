"""Everything that evaluates or exports a Schedule-Free run uses its average."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxopt_suite as js
from jaxopt_suite.core.evaluation import without_offsets
from tests.support import RULES, assert_close, assert_equal, train, types
from tests.test_errors import raises

PARAMS = {"a": np.zeros(4, "f4"), "b": np.zeros((4, 2), "f4")}
ONES = jax.tree.map(np.ones_like, PARAMS)
FREE = js.schedule_free_adamw(0.5)
# Under a constant gradient z is -0.5, -1 and -1.5, x is their mean, and y is 0.9x + 0.1z.
X, Y = -1.0, -1.05


def filled(value):
    return jax.tree.map(lambda x: np.full(x.shape, value), PARAMS)


def loss_fn(params, batch):
    return sum(x.sum() for x in params.values()) * batch.mean()


def trained(**options):
    trainer = js.Trainer(loss_fn, FREE, **options)
    state = trainer.init(PARAMS)
    for _ in range(3):
        state, _ = trainer.step(state, np.ones(4, "f4"))
    return trainer, state


def test_other_rules_are_evaluated_at_their_weights():
    others = [make(0.1) for name, make in RULES.items() if name != "schedule_free_adamw"]
    for opt in [*others, optax.adam(0.1), js.average_weights(js.sgd(0.1), 0.5)]:
        assert js.eval_params(jax.eval_shape(opt.init, PARAMS), PARAMS) is PARAMS


@pytest.mark.parametrize(
    "opt",
    [
        js.partition({"free": ("a", js.clip(FREE, norm=9)), "rest": (True, js.sgd(0.25))}),
        optax.partition({"free": FREE, "rest": optax.sgd(0.25)}, {"a": "free", "b": "rest"}),
    ],
)
def test_only_its_own_leaves_are_averaged(opt):
    params, state = train(js.skip_nonfinite(opt), PARAMS, [ONES] * 3)
    expected = {"a": filled(X)["a"], "b": filled(-0.75)["b"]}
    assert_close(js.eval_params(state, params), expected)
    assert_close(jax.jit(js.eval_params)(state, params), expected)


def test_16_bit_weights_keep_their_dtype_and_lose_no_small_step():
    opt, w = js.schedule_free_adamw(1e-4, state_dtype="int8"), jnp.ones((64, 64), jnp.bfloat16)
    w, state = jax.lax.fori_loop(
        0, 1999, lambda _, c: opt.apply(jnp.ones_like(w), c[1], c[0]), (w, opt.init(w))
    )
    assert js.slots(state)["averaged_steps"] == 1999
    assert js.eval_params(state, w).dtype == jnp.bfloat16
    assert_close(js.eval_params(state, w).astype(float).mean(), 0.9, atol=5e-3)


def test_nnx():
    model = nnx.Dict({name: nnx.Param(jnp.asarray(x)) for name, x in PARAMS.items()})
    optimizer = nnx.Optimizer(model, FREE, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    nnx.update(model, js.eval_params(optimizer, nnx.state(model, nnx.Param)))
    assert_close(model["a"][...], filled(X)["a"])


def test_errors():
    state = FREE.init(PARAMS)
    with raises("eval_params needs the weights"):
        js.eval_params(state)
    with raises("the order is (state, params)"):
        js.eval_params(PARAMS, state)
    with raises("this state trains a leaf 'a' of shape (4,), which these weights do not have"):
        js.eval_params(state, {"params": PARAMS})


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("shard", ["no mesh", "optimizer", "parameters"])
def test_the_trainer_and_its_checkpoints(shard, tmp_path):
    options = {} if shard == "no mesh" else dict(mesh=js.parallel.data_mesh(), shard=shard)
    trainer, state = trained(**options)
    assert_close(trainer.evaluate(state, [np.ones(4, "f4")])["loss"], 12 * X)
    assert_close(state.params, filled(Y))
    js.checkpoint.save(tmp_path, state)
    restored = js.checkpoint.restore_params(tmp_path, state.params, for_eval=True)
    for weights in (restored, js.eval_params(state)):
        assert_close(weights, filled(X))
        assert weights["b"].sharding == state.params["b"].sharding
    assert_close(js.checkpoint.restore_params(tmp_path), filled(Y))


def test_a_checkpoint_of_ones_own_tree(tmp_path):
    narrow = jax.tree.map(lambda x: jnp.asarray(x + 0.3, jnp.bfloat16), PARAMS)
    params, state = train(js.schedule_free_adamw(0.013), narrow, [ONES] * 9)
    js.checkpoint.save(tmp_path, {"model": params, "opt": state})
    restored = js.checkpoint.restore_params(tmp_path, for_eval=True)["model"]
    assert_equal(restored, js.eval_params(state, params))
    assert types(restored) == types(params)
    js.checkpoint.save(tmp_path, {"model": params, "teacher": params, "opt": state})
    with pytest.raises(js.checkpoint.CheckpointError, match="any of 'model/a', 'teacher/a'"):
        js.checkpoint.restore_params(tmp_path, for_eval=True)


def test_fit_restores_the_weights_that_were_evaluated():
    def distance(params, batch):
        return jnp.abs(params["a"] - X).mean()

    trainer, data = js.Trainer(loss_fn, FREE, eval_fn=distance), [np.ones(4, "f4")]
    stopping = js.callbacks.EarlyStopping(monitor="loss", patience=2, restore_best=True)
    state, history = js.fit(
        trainer, trainer.init(PARAMS), data, steps=9, eval_data=data, eval_every=1,
        callbacks=[stopping], progress=False,
    )  # fmt: skip
    assert_close(np.array(history["eval"]["loss"]), np.array([0.5, 0.25, 0, 0.25, 0.5]))
    assert_close(js.eval_params(state), filled(X))
    assert_close(state.params, filled(X))


def test_a_state_that_cannot_be_read_is_refused():
    opt, model = js.schedule_free_adamw(0.1), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    for wrong in (opt, nnx.state(nnx.Optimizer(model, opt, wrt=nnx.Param))):
        with pytest.raises(TypeError, match="expected a state as init makes it"):
            js.eval_params(wrong, nnx.state(model))


THEIRS = optax.contrib.schedule_free(optax.sgd(0.5), 0.5)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("opt", "b", "dtype"),
    [
        (THEIRS, X, "bfloat16"),
        (js.freeze(optax.chain(optax.clip(9), THEIRS), "b"), 0, "float32"),
        (js.partition({"free": ("a", THEIRS), "rest": (True, js.sgd(0.25))}), -0.75, "float32"),
        (optax.partition({"x": THEIRS, "y": FREE}, {"a": "x", "b": "y"}), X, "float32"),
    ],
    ids=["16-bit", "freeze", "partition", "optax.partition"],
)
def test_the_schedule_free_of_optax_is_evaluated_at_its_average(opt, b, dtype):
    trainer, batch = js.Trainer(loss_fn, opt), np.ones(4, "f4")
    state = trainer.init(optax.tree.cast(PARAMS, jnp.dtype(dtype)))
    for _ in range(3):
        state, _ = trainer.step(state, batch)
    expected = {"a": filled(X)["a"], "b": filled(b)["b"]}
    assert types(js.eval_params(state)) == types(state.params)
    last_place = dict(rtol=float(jnp.finfo(dtype).eps) * (dtype == "bfloat16") + 1e-5)
    assert_close(optax.tree.cast(js.eval_params(state), float), expected, **last_place)
    assert_close(float(trainer.evaluate(state, [batch])["loss"]), 4 * X + 8 * b, **last_place)
    restarted = without_offsets(state._replace(params=js.eval_params(state)))
    assert_equal(js.eval_params(restarted), js.eval_params(state))


def test_sam_is_evaluated_without_its_step_uphill():
    opt, w = optax.contrib.sam(optax.sgd(0.25), optax.sgd(0.5)), jnp.zeros(())
    state, seen = opt.init(w), []
    for _ in range(3):
        update, state = opt.update(jnp.ones(()), state, w)
        w += update
        seen.append((w, js.eval_params(state, w)))
    assert seen == [(0.5, 0), (-0.25, -0.25), (0.25, -0.25)]


def test_lookahead_is_evaluated_at_its_slow_weights():
    pair = optax.LookaheadParams(fast=1.0, slow=2.0)
    assert js.eval_params(optax.lookahead(optax.sgd(1), 2, 0.5).init(pair), pair) == (2, 2)
