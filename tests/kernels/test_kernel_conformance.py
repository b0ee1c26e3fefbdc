"""Every rule, a user's among them, as a kernel, against XLA and NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests import stacks
from tests.kernels.support import (
    SMALLEST,
    assert_agree,
    check,
    launches,
    like,
    normal,
    own_rule,
    step,
)
from tests.sampling import rotating
from tests.support import RULES, assert_close, assert_equal, for_tables, train, wide

pytestmark = pytest.mark.cpu

WITH_NORMS = {"adafactor", "lamb", "lars", "novograd"}


def cautious(grad, slots, h):
    """A user's rule, which treats matrices differently."""
    m = 0.9 * slots["momentum"] + 0.1 * jnp.clip(grad, -2, 2)
    size = jnp.tanh(m) if grad.ndim > 1 else m**3
    return jnp.where(m * grad > 0, -h.learning_rate * size / h.step, 0), {"momentum": m}


def maker(name, **options):
    if name == "own":
        return functools.partial(own_rule, cautious, **options)
    return functools.partial(RULES[name], 0.1, **for_tables(name), **options)


def with_extremes(x):
    values = np.float32([np.inf, -np.inf, np.nan, 0, -0.0, 3e38, -1e30, 1e-30, 1e-40])[: x.size]
    with np.errstate(over="ignore"):
        return x.ravel().at[: len(values)].set(values.astype(x.dtype)).reshape(x.shape)


@pytest.mark.halved
@pytest.mark.parametrize("name", [*rotating(RULES, 4), "own"])
def test_agrees_with_xla(name):
    params = {"wide": normal(0, (9, 131)), "coded": normal(1, (3, 11, 130), "bfloat16")}
    params |= {"empty": jnp.zeros((0, 3)), "scalar": jnp.float32(1)}
    gradients = [like(2, params), like(3, params), jax.tree.map(with_extremes, like(4, params))]
    shapes = check(maker(name, **SMALLEST), params, [*gradients, like(5, params)])
    assert sorted(shapes) == ([] if name in WITH_NORMS else [(3, 11, 130), (9, 131)])


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(sorted(RULES.keys() - WITH_NORMS - {"muon", "soap"}), 8))
def test_follows_numpy_in_double_precision(name):
    with jax.enable_x64(), launches() as shapes:
        params = {"kernel": normal(0, (4, 3), "float64")}
        gradients = [like(seed, params) for seed in range(1, 7)]
        reference, expected = stacks.ref.Rule(name, 0.1), jax.tree.map(wide, params)
        for grads in gradients:
            reference.step(expected, jax.tree.map(wide, grads), {}, 1, False)
        assert_close(train(maker(name)(fused=True), params, gradients)[0], expected, 1e-11, 1e-13)
    assert shapes


@pytest.mark.halved
@pytest.mark.parametrize(
    ("dtype", "options"),
    rotating(
        [
            ("bfloat16", {"state_dtype": "bfloat16"}),
            ("bfloat16", {"rounding": "nearest", "decay_mode": "coupled"}),
            ("float16", {"mu_dtype": "float16", "decay_mode": "before"}),
            ("float16", SMALLEST),
            ("float32", {"state_dtype": "int8"}),
        ],
        3,
    ),
)
def test_each_format(dtype, options):
    params = normal(0, (130, 520), dtype) * np.logspace(-8, 4, 520).astype(jnp.dtype(dtype))
    gradients = [like(1, params), like(2, params), with_extremes(like(3, params))]
    shapes = check(maker("adamw", **options), params, gradients)
    assert shapes == [params.shape]


def test_any_shape():
    vectors = [(2,), (63,), (65,), (4097,)]
    matrices = [(1000, 5), (64, 64), (5000, 1), (2, 3, 5, 7, 20), (70, 3001)]
    shapes = rotating(vectors, 1) + rotating(matrices, 1)
    params = [normal(0, shape, "bfloat16") for shape in shapes]
    found = check(maker("adamw", **SMALLEST), params, [like(1, params), like(2, params)])
    assert sorted(found) == sorted(shapes)


WRAPPERS = {
    "guard": lambda x: js.skip_nonfinite(js.clip(x, global_norm=1.0)),
    "scale": lambda x: js.loss_scale(js.accumulate(js.clip(x, norm=1.0, value=0.5), 2), initial=4),
    "average": lambda x: js.average_weights(
        js.skip_spikes(js.larc(js.freeze(x, "b"), eta=0.1)), 0.5
    ),
    "partition": lambda x: js.constrain(
        js.partition({"a": ("a", x), "b": (True, optax.sgd(0.1))}),
        optax.projections.projection_non_negative,
    ),
}


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(WRAPPERS, 2))
def test_under_wrappers(name):
    params = {"a": normal(0, (40, 128)), "b": normal(1, (3,))}
    gradients = [like(seed, params) for seed in range(2, 7)]
    gradients[2] = {**gradients[2], "a": gradients[2]["a"].at[3, 3].set(np.nan)}
    wrap, make = WRAPPERS[name], maker("adam", state_dtype="int8")
    assert (40, 128) in check(lambda fused: wrap(make(fused=fused)), params, gradients)


def test_a_skipped_step_changes_no_bit():
    opt, params = (
        js.skip_nonfinite(js.adam(0.1, fused=True, **SMALLEST)),
        normal(0, (40, 130), "bfloat16"),
    )
    with launches() as shapes:
        run = step(opt)
        params, state = run(like(1, params), opt.init(params), params)
        after, new = run(with_extremes(like(2, params)), state, params)
    assert shapes
    assert_equal((after, new.inner), (params, state.inner))


def test_update_with_and_without_the_weights():
    params = normal(0, (40, 130), "bfloat16")
    for given, options in ((params, {"weight_decay": 0.1}), (None, {"rounding": "nearest"})):
        with launches() as shapes:
            ours, plain = (js.adam(0.1, fused=x, **options) for x in (True, False))
            results = (x.update(like(1, params), x.init(params), given) for x in (ours, plain))
            assert_agree(*results)
        assert shapes == [params.shape]


def test_stochastic_rounding_is_unbiased():
    """Each step is 1/16 of a bfloat16's spacing, and 0.3 lies between two 8-bit codes."""
    opt, params = (
        js.sgd(2**-12, momentum=0.0, fused=True, **SMALLEST),
        jnp.ones((256, 1024), jnp.bfloat16),
    )
    grads = jnp.full(params.shape, 0.3, jnp.bfloat16).at[:, ::64].set(1)
    with launches() as shapes:
        params, state = train(opt, params, [grads] * 8)
    assert shapes
    rest = np.arange(1024) % 64 > 0
    moved, momentum = 1 - wide(params)[:, rest], wide(js.slots(state)["momentum"])[:, rest]
    assert len(np.unique(momentum)) == 2
    for found, expected in ((moved, 8 * 2**-12), (momentum, 1)):
        assert abs(found.mean() - expected * float(grads[0, 1])) < 4 * found.std() / found.size**0.5


def test_sparse_gradients_and_grown_leaves_run_through_xla():
    table = normal(0, (50, 128))
    rows = js.SparseRows(jnp.array([3, 7]), normal(1, (2, 128)), table.shape)
    assert check(maker("adam"), table, [rows] * 2) == []
    assert check(maker("adam", lazy=False), table, [rows] * 2) == [table.shape]
    ours, plain = (js.adam(0.1, fused=x) for x in (True, False))
    state = js.resize_state(ours, train(plain, table[:40], [table[:40]])[1], table)
    with launches() as shapes:
        assert_agree(*(step(x)(table, state, table) for x in (ours, plain)))
    assert not shapes
