"""Equinox and NNX models, and meshes with Explicit axes, as their users write them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import jaxopt_suite as js
from tests.sampling import covering
from tests.support import assert_close, types


class Model(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    label: str


def equinox_model(dtype=None):
    mlp = eqx.nn.MLP(2, 1, 3, 1, dtype=dtype, key=jax.random.key(0))
    return Model(mlp, eqx.nn.Dropout(0.5), "a model")


def gradient(model):
    return eqx.filter_grad(lambda m: m.mlp(jnp.ones(2, jnp.bfloat16)).sum().astype(float))(model)


def arrays(model):
    return eqx.filter(model, eqx.is_array)


@pytest.mark.halved
@covering(
    filtered=[False, True], opt=[js.adamw(0.1), js.clip(optax.adamw(0.1), norm=1e9)], strength=1
)
def test_an_equinox_model_with_functions_and_settings(opt, filtered):
    model, theirs = equinox_model(), optax.adamw(0.1)
    grads, state = gradient(model), opt.init(arrays(model) if filtered else model)
    expected = theirs.update(grads, theirs.init(arrays(model)), arrays(model))[0]
    assert_close(opt.update(grads, state, model)[0], expected)
    new, _ = eqx.filter_jit(opt.apply)(grads, state, model)
    assert_close(arrays(new), arrays(eqx.apply_updates(model, expected)))
    assert eqx.filter(new, eqx.is_array, inverse=True) == eqx.filter(model, eqx.is_array, True)


def test_weights_that_equinox_has_widened_are_explained():
    model, opt = equinox_model(jnp.bfloat16), js.adam(0.1)
    updates, state = opt.update(gradient(model), opt.init(arrays(model)), arrays(model))
    model = eqx.apply_updates(model, updates)
    with pytest.raises(ValueError, match=r"eqx\.apply_updates.*use js\.apply_updates"):
        opt.update(gradient(model), state, arrays(model))


@pytest.mark.halved
@pytest.mark.cpu
@covering(
    kind=[AxisType.Auto, AxisType.Explicit],
    opt=[js.adam(0.125, state_dtype="int8"), js.accumulate(js.novograd(0.125 * 8192**0.5), 1)],
    strength=1,
)
def test_nnx_with_state_that_is_not_shaped_like_its_split_weight(opt, kind):
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (kind,))):
        model = nnx.Dict(kernel=nnx.Param(jnp.ones((64, 128)), out_sharding=(None, "model")))
        optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: m.kernel[...].sum())(model))

        step(model, optimizer)
        assert_close(model.kernel[...], np.full((64, 128), 0.875))
        assert model.kernel[...].addressable_data(0).shape == (64, 32)
        params = nnx.state(model)
        state = opt.init(params)
        assert types(opt.update(params, state, params)[1])[0] == types(state)[0]


@pytest.mark.halved
@pytest.mark.cpu
@covering(
    wrap=[lambda x: x, js.skip_nonfinite, lambda x: js.average_weights(js.accumulate(x, 1), 0.999)],
    inner=[js.adamw(0.5, weight_decay=1), optax.adamw(0.5, weight_decay=1)],
    strength=1,
)
def test_on_explicit_axes_arrays_come_back_as_they_went_in(inner, wrap):
    mesh, opt = jax.make_mesh((4,), ("data",), (AxisType.Explicit,)), wrap(inner)
    if not isinstance(opt, js.Optimizer):
        opt = js.freeze(opt, False)
    w = jax.device_put(jnp.ones((8, 4)), jax.NamedSharding(mesh, P()))
    state = js.parallel.init_sharded(opt, w, mesh)
    with jax.set_mesh(mesh):
        for call, expected in ((opt.apply, 0.0), (opt.update, -1.0)):
            result = call(w, state, w)
            assert types(result) == types((w, state))
            assert_close(result[0], np.full((8, 4), expected), atol=1e-5)


@covering(
    filtered=[False, True],
    opt=[js.accumulate(js.adamw(0.5), 1), js.clip(optax.adam(0.5), norm=9)],
    strength=1,
)
def test_an_equinox_model_with_numbers_but_no_functions(opt, filtered):
    model = eqx.nn.Sequential([eqx.nn.Linear(1, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1)])
    grads = eqx.filter_grad(lambda m: m[0].bias.sum())(model)
    updates, _ = opt.update(grads, opt.init(arrays(model) if filtered else model), model)
    assert_close(updates[0].bias, np.array([-0.5]), rtol=1e-3)


def test_a_thawed_nnx_weight_has_its_own_bias_correction(tmp_path):
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    frozen = nnx.Optimizer(model, js.freeze(js.adam(0.5), "bias"), wrt=nnx.Param)
    js.checkpoint.save(tmp_path, js.set_step_count(frozen.opt_state, 2000))
    optimizer = nnx.Optimizer(model, js.adam(0.5), wrt=nnx.Param)
    with pytest.warns(js.checkpoint.CheckpointWarning):
        optimizer.opt_state = js.checkpoint.restore(tmp_path, optimizer.opt_state)
    optimizer.update(model, nnx.grad(lambda m: m.bias.sum())(model))
    assert_close(model.bias[...], np.array([-0.5]))
