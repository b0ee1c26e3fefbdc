"""A run of a step function resumes bit for bit, whatever pytree its state is."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxopt_suite as js
from tests.fit_support import bits

DATA = [np.float32([0.1 * n, 1 / 3]) for n in range(1, 8)]
SCHEDULED = js.accumulate(js.adam(js.schedules.cosine(0.1, 9)), 2)
OPTIMIZERS = SCHEDULED, SCHEDULED, optax.adam(0.1), optax.sgd(0.1, momentum=0.5)


def optimizers():
    """Alike states side by side in a tuple, of which only the first has a factor on its rate."""

    @jax.jit
    def update(state, batch):
        new = []
        for n, (opt, w, opt_state) in enumerate(zip(OPTIMIZERS, *state, strict=True)):
            updates, opt_state = opt.update(jnp.sin(w + n) * batch, opt_state, w)
            new.append((w + updates, opt_state))
        return tuple(zip(*new, strict=True))

    def step(state, batch):
        weights, (first, *others) = update(state, batch)
        if batch[0] == DATA[1][0]:
            first = js.set_hyperparams(first, learning_rate_scale=0.5)
        return (weights, (first, *others)), {}

    w = jnp.ones(2)
    return step, ((w,) * 4, tuple(opt.init(w) for opt in OPTIMIZERS))


def numbers():
    """Python numbers and weak types, of which the step turns some into ordinary arrays."""

    def step(state, batch):
        x = jnp.sum(batch)
        return {
            "count": state["count"] + 1,
            "python": state["python"] / 3,
            "mean": state["mean"] / 3 / 7 + x,
            "rate": state["rate"] * 0.9,
            "strengthened": state["strengthened"] + x,
            "product": state["strengthened"] * state["w"],
            "w": state["w"] * state["rate"],
        }, {}

    weak = {"rate": jnp.full(2, 0.7), "strengthened": jnp.asarray(0.0)}
    arrays = {"w": jnp.ones(2, jnp.bfloat16), "product": jnp.ones(2)}
    return step, {"count": 0, "python": 1.0, "mean": 0.0, **weak, **arrays}


def modules():
    def step(state, batch):
        key, noise = jax.random.split(state[0])
        ours = nnx.clone(state[1])
        ours.w[...] += jax.random.normal(ours.rngs(), (2,))
        bias = state[2][0].bias + jax.random.normal(noise, (2,))
        return [key, ours, eqx.tree_at(lambda x: x[0].bias, state[2], bias)], {}

    ours = nnx.Dict(w=nnx.Param(jnp.zeros(2)), rngs=nnx.Rngs(0))
    theirs = eqx.nn.LayerNorm(2), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.25)
    return step, [jax.random.key(0), ours, theirs]


def exactly(state):
    def plain(x):
        is_key = jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
        return x if callable(x) else bits(jax.random.key_data(x) if is_key else x)

    return [(path, plain(x)) for path, x in jax.tree.leaves_with_path(state)]


@pytest.mark.halved
@pytest.mark.parametrize("make", [optimizers, numbers, modules])
def test_it_resumes_bit_for_bit(make, tmp_path):
    step, state = make()
    for steps in (3, 6):
        options = {"steps": steps, "checkpoint_dir": tmp_path, "progress": False}
        resumed, _ = js.fit(step, make()[1], DATA, **options)
    for batch in DATA[:6]:
        state, _ = step(state, batch)
    assert js.checkpoint.steps(tmp_path) == [3, 6]
    assert exactly(resumed) == exactly(state)
