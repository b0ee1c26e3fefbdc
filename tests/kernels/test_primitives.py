"""Each primitive that a kernel takes, against XLA, on values chosen to tell them apart."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_suite as js
from jaxopt_suite.kernels import shards
from jaxopt_suite.kernels.program import reachable
from jaxopt_suite.kernels.rewrites import REWRITES
from jaxopt_suite.kernels.translation import translate
from jaxopt_suite.kernels.vectors import OPERATIONS
from tests.kernels.support import check, like, normal, own_rule
from tests.support import wide

pytestmark = pytest.mark.cpu

SIZES = [
    0,
    6e-8,
    1e-6,
    6.1e-5,
    0.3,
    0.5,
    1,
    1 + 2**-8,
    1 + 3 * 2**-8,
    2.5,
    200,
    65519,
    65520,
    3e9,
    3.4e38,
]
VALUES = np.float32([*SIZES, np.inf, *np.negative([*SIZES[1:], np.inf]), np.nan])
X, Y = np.float32([*itertools.product(VALUES, repeat=2)]).T.reshape(2, 8, 128)


def bits(x, dtype=jnp.uint32):
    return lax.bitcast_convert_type(x, dtype)


def exact(x, y):
    integers = [(bits(x, dtype), bits(y, dtype)) for dtype in (jnp.int32, jnp.uint32)]
    orders = lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    arithmetic = lax.add, lax.sub, lax.mul, lax.max, lax.min
    logic = lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor
    narrow = jnp.bfloat16, jnp.float16, jnp.int8, jnp.uint8, jnp.int16, jnp.uint16, jnp.int32
    return [
        *(op(*pair) for op in arithmetic for pair in [(x, y), *integers]),
        *(op(*pair).astype(jnp.int8) for op in orders for pair in [(x, y), *integers]),
        *(op(*pair).astype(jnp.int32) for op in logic for pair in [(x < 0, y < 1), *integers]),
        *(op(a, jnp.array(5, a.dtype)) for op in shifts for a, _ in integers),
        *(op(a) for op in (lax.neg, lax.abs, lax.sign) for a in (x, integers[0][0])),
        *(op(x) for op in (jnp.floor, jnp.ceil, jnp.round, jnp.square, jnp.sqrt)),
        *(x.astype(dtype) for dtype in narrow),
        *(
            integers[0][0].astype(dtype)
            for dtype in (jnp.int8, jnp.uint16, jnp.uint32, jnp.float32)
        ),
        *(lax.reduce_precision(x, *format) for format in ((8, 7), (5, 10), (4, 3), (8, 23))),
        jnp.where(~jnp.isfinite(x), y, ~integers[0][0]),
        jnp.where(x.astype(bool), jnp.clip(x, -1, 1), lax.clamp(np.float32(0), y, x * x)),
        jnp.maximum(2.0, x),
        x / y,
    ]


def approximate(x, y):
    functions = jnp.exp, jnp.exp2, jnp.log, jnp.tanh, lax.rsqrt, lax.logistic
    return [*(fn(x) for fn in functions), x**y, x**0, x**3, x**-2]


def launched(fn):
    traced = jax.make_jaxpr(fn)(X, Y)

    def run(x, y):
        program, operands, results = translate(
            traced, (x, y), X.shape, [None] * len(traced.out_avals)
        )
        return results(shards.launch(program, jax.typeof(x).sharding.mesh, jax.P(), operands))

    return jax.jit(run)(X, Y)


@pytest.mark.parametrize(("fn", "rtol"), [(exact, 0), (approximate, 1e-5)])
def test_the_results_are_xlas(fn, rtol):
    for i, (x, y) in enumerate(zip(launched(fn), jax.jit(fn)(X, Y), strict=True)):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(wide(x), wide(y), rtol, 1e-37 if rtol else 0, err_msg=str(i))


def test_those_cover_the_tables():
    def both(x, y):
        return exact(x, y) + approximate(x, y)

    used = set()

    def collect(x, y):
        program = translate(
            jax.make_jaxpr(both)(x, y), (x, y), X.shape, [None] * len(both(x, y))
        ).program
        used.update(node.op for node in reachable([output.node for output in program.outputs]))

    jax.eval_shape(collect, X, Y)
    assert OPERATIONS.issubset(used)
    assert all(f"= {name}" in str(jax.make_jaxpr(both)(X, Y)) for name in REWRITES)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("direction", "path"),
    [
        (lambda g, h: jnp.arctan(g), "XLA: uses atan"),
        (lambda g, h: g - g.mean(0), "XLA: uses reduce_sum"),
        (lambda g, h: g[::-1], "XLA: uses rev"),
        (lambda g, h: g.T, "XLA: uses transpose"),
        (lambda g, h: g * jnp.arange(70.0), "XLA: has values per row or column"),
        (lambda g, h: g / h.norm(g), "XLA: takes a norm"),
        (lambda g, h: (g.astype(jnp.bfloat16) * 2).astype(g.dtype), "XLA: computes in bfloat16"),
        (lambda g, h: lax.cond(h.step > 1, jnp.abs, jnp.negative, g), "XLA: uses cond"),
        (lambda g, h: lax.round(g), "XLA: uses this form of round"),
        (lambda g, h: jax.jit(lambda x: None)(h.step) or g, "kernel"),
        (lambda g, h: jnp.ones_like(g), "kernel"),
        (lambda g, h: g * lax.cond(h.step > 1, jnp.arctan, jnp.sin, h.step), "kernel"),
        (lambda g, h: g * np.tri(70, dtype=np.float32), "kernel"),
        (lambda g, h: jax.nn.relu(jax.checkpoint(jnp.negative)(g)), "kernel"),
        (lambda g, h: jnp.where(jax.random.bernoulli(h.key, 0.5, g.shape), g, 0), "kernel"),
    ],
)
def test_describe_says_which_path_a_users_rule_takes(direction, path):
    def make(fused):
        return own_rule(lambda g, slots, h: (-0.1 * direction(g, h), {"momentum": g}), fused=fused)

    params = {"w": normal(0, (70, 70))}
    assert js.describe(make(True), params).rows["w"].path == path
    assert bool(check(make, params, [like(1, params), like(2, params)])) == (path == "kernel")


def test_describe_traces_a_rule_with_standard_promotion():
    opt = own_rule(lambda g, slots, h: (g * (g > 0), slots), fused=True)
    with jax.numpy_dtype_promotion("strict"):
        assert js.describe(opt, {"w": (9, 9)}).rows["w"].path == "kernel"


def test_a_rule_with_an_effect_has_it_once():
    calls = []

    def rule(grad, slots, h):
        jax.debug.callback(calls.append, h.step)
        return -grad, slots

    opt, w = own_rule(rule, fused=True), jnp.ones(100)
    assert js.describe(opt, w).rows[""].path == "XLA: has a side effect"
    assert not opt.apply(w, opt.init(w), w)[0].any()
    jax.effects_barrier()
    assert calls == [1]
