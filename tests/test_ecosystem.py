"""Some kinds of rule, bare and wrapped, inside the libraries that take optax transformations."""

import inspect

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import jaxopt_suite as js
from tests.sampling import rotating
from tests.support import KINDS, RULES, assert_close, assert_equal, train

PARAMS = {"bias": np.float32([0.5, -1]), "kernel": np.float32([[1, 2], [3, -4]])}
GRADS = {"bias": np.float32([1, 2]), "kernel": np.float32([[0.5, -1], [2, 1]])}


def make(name, mask="kernel"):
    return js.skip_nonfinite(js.clip(RULES[name](0.1, weight_decay=0.1, mask=mask), global_norm=1))


@pytest.fixture(params=rotating(KINDS, 2))
def name(request):
    return request.param


def expected(name):
    return train(make(name), PARAMS, [GRADS] * 2)[0]


def optax_loop(tx, params=PARAMS, grads=GRADS):
    state = tx.init(params)
    for _ in range(2):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.halved
def test_flax_train_state(name):
    state = train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=make(name))
    restored = flax.serialization.from_bytes(
        state, flax.serialization.to_bytes(state.apply_gradients(grads=GRADS))
    )
    state = restored.apply_gradients(grads=GRADS)
    assert_close(state.params, expected(name))
    assert js.step_count(state) == 2


def nnx_model(dtype=jnp.float32):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0), param_dtype=dtype)
    model.kernel[...], model.bias[...] = (jnp.asarray(PARAMS[k], dtype) for k in ("kernel", "bias"))
    return model


@nnx.jit
def nnx_step(model, optimizer):
    def loss(m):
        return (m.kernel[...] * GRADS["kernel"]).sum() + (m.bias[...] * GRADS["bias"]).sum()

    optimizer.update(model, nnx.grad(loss)(model))


def test_nnx_optimizer(name):
    model = nnx_model()
    optimizer = nnx.Optimizer(model, make(name, mask="^kernel$"), wrt=nnx.Param)
    for _ in range(2):
        nnx_step(model, optimizer)
    assert_close({"bias": model.bias[...], "kernel": model.kernel[...]}, expected(name))


def test_nnx_with_every_kind_of_state():
    groups = {"b": ("bias", optax.sgd(0.5)), "k": (True, js.sgd(0.5, 0.0, state_dtype="int8"))}
    opt = js.loss_scale(
        js.accumulate(js.freeze(js.partition(groups), {"bias": True, "kernel": False}), 2),
        initial=1,
    )
    model = nnx_model(jnp.bfloat16)
    optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
    for _ in range(2):
        nnx_step(model, optimizer)
    assert_equal(model.kernel[...], PARAMS["kernel"] - GRADS["kernel"] / 2)
    assert_equal(model.bias[...], PARAMS["bias"])
    assert js.step_count(optimizer.opt_state) == js.step_count(optimizer) == 1


class Affine(eqx.Module):
    bias: jax.Array
    kernel: jax.Array
    activation: object = jax.nn.relu

    def __call__(self):
        return (self.kernel * GRADS["kernel"]).sum() + (self.bias * GRADS["bias"]).sum()


@eqx.filter_jit
def equinox_step(opt, model, state):
    grads = eqx.filter_grad(lambda m: m())(model)
    updates, state = opt.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state


def test_equinox(name):
    model = Affine(**jax.tree.map(jnp.asarray, PARAMS))
    opt = make(name, mask=Affine(False, True, None))  # A mask that is also callable.
    state = opt.init(eqx.filter(model, eqx.is_array))
    for _ in range(2):
        model, state = equinox_step(opt, model, state)
    assert_close({"bias": model.bias, "kernel": model.kernel}, expected(name))


def test_optax_chain(name):
    rule = RULES[name](0.1, weight_decay=0.1, mask="kernel")
    params, state = optax_loop(optax.chain(optax.clip_by_global_norm(1.0), rule))
    assert_close(params, expected(name))
    assert js.step_count(state) == 2


def test_optax_partition(name):
    # The mask matches only a leaf of the other group, which is no error.
    ours = RULES[name](0.1, weight_decay=0.1, mask="kernel")
    tx = optax.partition({"ours": ours, "sgd": optax.sgd(1.0)}, {"bias": "ours", "kernel": "sgd"})
    params, state = optax_loop(tx)
    assert_close(params["bias"], train(ours, PARAMS, [GRADS] * 2)[0]["bias"])
    assert_close(params["kernel"], PARAMS["kernel"] - 2 * GRADS["kernel"])
    assert js.step_count(state, group="ours") == 2


def test_tree_map_params(name):
    opt = js.accumulate(make(name), 2)
    state = optax.tree_map_params(opt, lambda x: x + 1, opt.init(PARAMS))
    assert_equal(state.total, jax.tree.map(np.ones_like, PARAMS))
    assert_close(js.slots(state), jax.tree.map(lambda x: x + 1, js.slots(opt.init(PARAMS))))
    assert js.step_count(state) == 0


def test_tree_map_params_reaches_scales_and_takes_a_second_tree():
    opt, params = js.adam(0.1, state_dtype="int8"), {"w": jnp.ones((64, 64))}
    state = optax.tree_map_params(opt, lambda _, x: x, opt.init(params), {"w": "seen"})
    assert state.scales["momentum"] == state.slots["momentum"] == {"w": "seen"}


FOREIGN = {
    "adafactor": optax.adafactor(0.1),
    "muon": optax.contrib.muon(0.1),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
}


@pytest.mark.halved
@pytest.mark.parametrize("kind", rotating(FOREIGN, 2))
def test_wrappers_around_foreign_transformations(kind):
    opt = js.loss_scale(js.accumulate(js.clip(FOREIGN[kind], global_norm=1), 2), initial=4)
    grads, bad = jax.tree.map(lambda g: 4 * g, GRADS), jax.tree.map(lambda g: g * np.inf, GRADS)
    halved = jax.tree.map(lambda g: 2 * g, GRADS)
    params, state = train(opt, PARAMS, [grads, bad, halved, halved, halved])
    clipped = optax.clip_by_global_norm(1.0).update(GRADS, ())[0]
    assert_close(params, optax_loop(FOREIGN[kind], grads=clipped)[0])
    assert (js.step_count(state), js.skipped_count(state)) == (2, 1)


def test_extra_arguments_reach_a_foreign_transformation():
    def loss(w):
        return ((w - 3) ** 2).sum()

    opt, w = js.skip_nonfinite(optax.lbfgs()), jnp.zeros(2)
    state = opt.init(w)
    for _ in range(3):
        value, grad = jax.value_and_grad(loss)(w)
        w, state = opt.apply(grad, state, w, value=value, grad=grad, value_fn=loss)
    assert_close(w, np.full(2, 3.0))


def test_a_rule_in_a_chain_in_a_wrapper_still_keeps_the_dropped_bits():
    opt = js.skip_nonfinite(optax.chain(optax.clip(1.0), js.sgd(1e-3)))
    w, _ = train(opt, jnp.ones(1, jnp.bfloat16), [jnp.ones(1)] * 100)
    assert_close(w, np.array([0.9]), rtol=2**-8)


def test_a_rule_in_a_chain_sees_the_windows_weight_not_the_last_calls():
    opt = js.accumulate(optax.chain(js.sgd(1.0)), 2)
    w, state = train(opt, 0.0, [3.0], weight=2)
    assert train(opt, w, [5.0], state, weight=0)[0] == -3


def test_inject_hyperparams(name):
    counts = ["burnin", "min_dim_size_to_factor", "precondition_frequency", "max_precond_dim"]
    taken = inspect.signature(RULES[name]).parameters
    static = [
        x for x in [*counts, "warmup_steps", "r", "weight_lr_power", "dtype_momentum"] if x in taken
    ]
    injected = optax.inject_hyperparams(RULES[name], static_args=static)(learning_rate=0.1)
    step = jax.jit(injected.update)(PARAMS, injected.init(PARAMS), PARAMS)[0]
    opt = RULES[name](0.1)
    assert_close(step, opt.update(PARAMS, opt.init(PARAMS), PARAMS)[0])


def test_extra_arguments_pass_through_multisteps():
    opt, w = js.skip_nonfinite(optax.MultiSteps(optax.polyak_sgd(), 1)), jnp.zeros(())
    assert_close(opt.apply(jnp.array(-6.0), opt.init(w), w, value=9.0)[0], 1.5)


def test_accessors_on_an_nnx_optimizer():
    model = nnx_model()
    optimizer = nnx.Optimizer(model, js.loss_scale(js.adam(0.1), initial=1), wrt=nnx.Param)
    before = jax.tree.structure(optimizer.opt_state)
    state = js.set_hyperparams(js.set_step_count(optimizer.opt_state, 7), learning_rate=0.5)
    assert jax.tree.structure(state) == before
    optimizer.opt_state = state
    optimizer.update(model, nnx.state(model, nnx.Param))
    read = [f(optimizer) for f in (js.step_count, js.current_loss_scale, js.skipped_count)]
    read.append(js.hyperparams(optimizer)["learning_rate"])
    assert read == [8, 1, 0, 0.5]
    assert all(isinstance(x, jax.Array) for x in read)
