"""Every rule takes every format, on any shape, with sparse rows and on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from tests.sampling import covering, rotating
from tests.support import KINDS, RULES, assert_equal, for_tables, train, types, wide

STEPS = 6
TOUCHED = 48  # The other rows of a table never get a gradient.
ARGUMENTS = {"sgd": (0.02, 0.9), "lars": (2.0,), "adadelta": (1.0,)}
SMALLEST = dict(state_dtype="int8", rounding="stochastic")


def make(name, **options):
    return RULES[name](*ARGUMENTS.get(name, (0.02,)), **for_tables(name), **options)


def problem(shape, dtype, *, sparse):
    """Weights and gradients with few enough bits that every dtype holds them exactly."""
    rng = np.random.default_rng(0)

    def draw(shape):
        return (rng.integers(-100, 128, shape) / 256).astype(dtype)

    def gradient():
        if not sparse:
            return draw(shape)
        return js.SparseRows(np.r_[rng.integers(0, TOUCHED, 63), -1], draw((64, *shape[1:])), shape)

    return jnp.asarray(draw(shape)), [gradient() for _ in range(STEPS)]


@functools.cache
def in_float32(name, shape, sparse):
    return train(make(name), *problem(shape, "float32", sparse=sparse))[0]


def check(name, dtype, shape=(64, 64), *, sparse, **options):
    """The weights move as in float32, but for noise that has no bias."""
    opt, (start, gradients) = make(name, **options), problem(shape, dtype, sparse=sparse)
    first, reference = opt.init(start), in_float32(name, shape, sparse)
    params, state = train(opt, start, gradients, first)
    assert types((params, state)) == types((start, first))
    moved, expected = (np.ravel(wide(x) - wide(start)) for x in (params, reference))
    assert moved @ expected / (expected @ expected) == pytest.approx(1, abs=0.03)
    rounding = STEPS**0.5 * float(jnp.finfo(dtype).eps) / 2 * np.linalg.norm(reference)
    assert np.linalg.norm(moved - expected) < 0.15 * np.linalg.norm(expected) + rounding
    if sparse:
        now, then = ((w, js.slots(s)) for w, s in ((params, state), (start, first)))
        assert_equal(*jax.tree.map(lambda x: wide(x)[TOUCHED:] if x.ndim else 0, (now, then)))


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(RULES, 5))
def test_every_rule_in_8_bits_with_sparse_rows(name):
    check(name, "bfloat16", sparse=True, **SMALLEST)


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(RULES, 5))
def test_every_rule_in_16_bits(name):
    check(name, "float16", sparse=False, state_dtype="bfloat16")


@pytest.mark.halved
@covering(
    state_dtype=[None, "bfloat16", "int8"],
    dtype=["float32", "bfloat16", "float16"],
    rounding=["compensated", "stochastic", "nearest"],
    valid=lambda dtype, rounding: dtype != "float32" or rounding == "stochastic",
)
def test_every_combination(state_dtype, dtype, rounding):
    check("adamw", dtype, sparse=True, state_dtype=state_dtype, rounding=rounding)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("shape", "sparse"),
    rotating([((4099,), True), ((509, 131), False), ((67, 3, 23), True), ((2051, 2), False)], 2),
)
def test_odd_shapes(shape, sparse):
    check("adamw", "float16", shape, sparse=sparse, state_dtype="int8")


def test_accumulated_rows_are_stored_like_sparse_ones():
    opt, (start, gradients) = (
        make("adamw", **SMALLEST),
        problem((256, 256), "bfloat16", sparse=True),
    )
    params, state = train(js.accumulate(opt, 2), start, [gradients[0]] * 2)
    expected, expected_state = train(opt, start, gradients[:1])
    assert np.mean(params != expected) < 1e-3
    for name, slot in js.slots(expected_state).items():
        assert np.mean(~np.isclose(js.slots(state)[name], slot, 1e-5, 0)) < 1e-3


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "axis_type", "spec"),
    [
        *((name, AxisType.Auto, P("data")) for name in rotating([*KINDS, "lamb"], 3)),
        ("adamw", AxisType.Auto, P(None, "data")),
        ("adamw", AxisType.Explicit, P("data")),
        ("adamw", AxisType.Explicit, P(None, "data")),
    ],
)
def test_sharded_state_stays_where_it_is_and_gets_the_same_bits(name, axis_type, spec):
    opt, (start, gradients) = make(name, **SMALLEST), problem((16, 256), "bfloat16", sparse=False)
    sharding = NamedSharding(jax.make_mesh((4,), ("data",), (axis_type,)), spec)
    params, grads = jax.device_put((start, gradients[0]), sharding)
    state = opt.init(params)
    step = jax.jit(opt.apply).lower(grads, state, params).compile()
    assert not any(op in step.as_text() for op in ("all-gather", "all-to-all", "collective-perm"))
    result = step(grads, state, params)
    alone = train(opt, start, gradients[:1])
    for x, y in zip(jax.tree.leaves(result), jax.tree.leaves(alone), strict=True):
        if x.ndim:
            assert x.sharding.is_equivalent_to(sharding, x.ndim)
            # A norm summed in another order can tip a rare rounding.
            assert np.mean(~np.isclose(wide(x), wide(y), 1e-5, 0)) < 1e-3


@pytest.mark.halved
@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_blocks_may_straddle_devices(axis_type):
    opt, (start, gradients) = (
        make("adamw", **SMALLEST),
        problem((32, 200), "bfloat16", sparse=False),
    )
    sharding = NamedSharding(jax.make_mesh((4,), ("data",), (axis_type,)), P(None, "data"))
    params, state = train(opt, *jax.device_put((start, gradients), sharding))
    assert params.sharding.is_equivalent_to(sharding, 2)
    first = opt.init(params)
    assert types((state.slots, state.scales)) == types((first.slots, first.scales))
    assert np.mean(wide(params) != wide(train(opt, start, gradients)[0])) < 1e-3
