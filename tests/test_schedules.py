"""Schedules against Keras's recordings, optax and their formulas in float64."""

import json
import math
import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_suite import schedules as s
from jaxopt_suite.compat._keras_schedules import schedule as from_keras
from tests import reference
from tests.support import assert_close

LAST = 2**31 - 1
STEPS = np.array([*range(120), 2**24 + 1, LAST - 1, LAST])
RECORDED = reference.load("schedules")


def wave(x):
    return (1 + math.cos(math.pi * min(x, 1))) / 2


def restarts(k, length, growth, peak=1.0):
    """Walk through the periods in exact arithmetic."""
    length, height = Fraction(length), 1.0
    while k >= length:
        k, length, height = k - length, length * Fraction(str(growth)), height * peak
    return height * wave(k / length)


def plateau(shape):
    return lambda k: 0.2 + 0.16 * k if k < 5 else 0.1 + 0.9 * shape(np.clip((k - 25) / 41, 0, 1))


def stable_decay(shape):
    return s.warmup_stable_decay(1, 5, 20, 41, init_value=0.2, end_value=0.1, shape=shape)


FORMULAS = [
    (s.constant(0.3), lambda k: 0.3),
    (s.exponential(2, 41, 0.5, 3, True), lambda k: 2 * 0.5 ** (max(k - 3, 0) // 41)),
    (s.inverse_time(2, 41, 0.5, staircase=True), lambda k: 2 / (1 + 0.5 * (k // 41))),
    (s.inverse_time(s.cosine(1, 50), 1, 0.1), lambda k: wave(k / 50) / (1 + 0.1 * k)),
    (s.piecewise_constant([], [3]), lambda k: 3),
    (s.piecewise_constant((5, LAST), np.array([3, 2, 1])), lambda k: 3 - (k >= 5) - (k == LAST)),
    (s.polynomial(1, 0, 0.1, 41), lambda k: max(1 - k / 41, 0) ** 0.1),
    (
        s.polynomial(1, 0, 0.1, 41, cycle=True),
        lambda k: (1 - k / (41 * max(1, math.ceil(k / 41)))) ** 0.1,
    ),
    (s.cosine(2, 41, transition_begin=9), lambda k: 2 * wave(max(k - 9, 0) / 41)),
    (s.cosine_restarts(1, 41, period_factor=1), lambda k: wave(k % 41 / 41)),
    (s.cosine_restarts(1, 10, period_factor=1.1), lambda k: restarts(k, 10, 1.1)),
    (s.cosine_restarts(1, 1, peak_factor=0.9), lambda k: restarts(k, 1, 2, 0.9)),
    (s.inverse_polynomial(2, 0.5, 2, 50), lambda k: 2 / (1 + k / 50) ** 2),
    (s.inverse_polynomial(1, 1e-5, 0.1, 50), lambda k: (1 + 1e50 * k / 50) ** -0.1),
    (s.inverse_polynomial(2, 2, 1, 50), lambda k: 2),
    (s.transformer(4, 25), lambda k: min((k + 1) / 125, (k + 1) ** -0.5) / 2),
    (
        s.transformer(4, 25, scale=10, max_value=0.9),
        lambda k: min(0.9, (k + 1) / 25, 5 * (k + 1) ** -0.5),
    ),
    (stable_decay("linear"), plateau(lambda x: 1 - x)),
    (stable_decay("cosine"), plateau(wave)),
    (stable_decay("sqrt"), plateau(lambda x: 1 - x**0.5)),
    (s.warmup(2, 10, init_value=1), lambda k: min(1 + k / 10, 2)),
    (s.warmup(s.cosine(1, 50), 0), lambda k: wave(k / 50)),
    (s.warmup(s.cosine(1, 50), 10, overlap=True), lambda k: min(k / 10, 1) * wave(k / 50)),
    (s.strided(s.cosine(1, 90), 3, 2), lambda k: wave((3 * k + 2) / 90)),
]
EXAMPLES = {schedule.name: schedule for schedule, _ in FORMULAS}
every_kind = pytest.mark.parametrize("schedule", EXAMPLES.values(), ids=list(EXAMPLES))


def assert_values(schedule, steps, expected):
    """Check it both ways: the compiler turns a division into a product, which rounds otherwise."""
    for function in (schedule, jax.jit(schedule)):
        np.testing.assert_allclose(function(np.array(steps)), expected, rtol=1e-5, atol=3e-7)


def test_every_constructor_has_a_formula_here():
    assert {*EXAMPLES, "Schedule"} == set(s.__all__)


@pytest.mark.halved
@pytest.mark.parametrize(("schedule", "formula"), FORMULAS, ids=[x.name for x, _ in FORMULAS])
def test_follows_its_formula_up_to_the_last_step(schedule, formula):
    assert_values(schedule, STEPS, [formula(k) for k in STEPS.tolist()])


@pytest.mark.halved
@pytest.mark.parametrize("case", RECORDED.values(), ids=list(RECORDED))
def test_follows_keras(case):
    values = jax.jit(from_keras(case["config"]))(np.array(case["steps"]))
    np.testing.assert_allclose(values, case["values"], rtol=1e-4, atol=1e-6)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("ours", "theirs", "arguments"),
    [
        (s.exponential, optax.exponential_decay, (1.0, 16, 0.5, 7, False, 0.1)),
        (s.exponential, optax.exponential_decay, (1.0, 16, 1.5, 7, True, 4.0)),
        (s.polynomial, optax.polynomial_schedule, (1.0, 0.1, 2.0, 64, 7)),
        (s.cosine, optax.cosine_decay_schedule, (2.0, 64, 0.1, 1.5)),
    ],
)
def test_takes_the_arguments_of_its_optax_twin(ours, theirs, arguments):
    assert_values(ours(*arguments), STEPS, theirs(*arguments)(jnp.array(STEPS)))


def test_warmup_goes_before_an_optax_schedule():
    theirs = optax.warmup_cosine_decay_schedule(0.1, 1.0, 10, 60)
    ours = s.warmup(optax.cosine_decay_schedule(1.0, 50), 10, init_value=0.1)
    assert_values(ours, STEPS, theirs(jnp.array(STEPS)))


@pytest.mark.parametrize(
    ("inner", "expected"),
    [(6.0, [3, 2, 6]), (optax.linear_schedule(0.0, 10.0, 10), [1, 2 / 3, 7])],
    ids=["number", "optax"],
)
def test_combining_takes_any_schedule_or_a_number(inner, expected):
    combined = s.warmup(inner, 4, overlap=True), s.inverse_time(inner, 1, 1), s.strided(inner, 3, 1)
    assert_close(jax.jit(lambda k: [schedule(k) for schedule in combined])(2), expected)


def test_boundaries_are_exact_where_float32_cannot_tell_steps_apart():
    n = 2**28 + 3
    assert_values(s.exponential(1, n, 0.5, staircase=True), [3 * n - 1, 3 * n], [0.25, 0.125])
    assert_values(s.cosine_restarts(1, n, period_factor=1), [3 * n - 1, 3 * n], [0, 1])
    assert_values(s.cosine_restarts(1, n), [3 * n - 1, 3 * n], [0, 1])
    assert_values(s.polynomial(1, 0, 0.1, n, cycle=True), [n, n + 1], [0, 0.5**0.1])


@pytest.mark.halved
@every_kind
def test_takes_any_kind_of_step(schedule):
    for step, same in [(np.uint8(200), 200), (7.0, 7), (-3, 0), (10**30, LAST)]:
        value = schedule(step)
        assert (value.shape, value.dtype, value.weak_type) == ((), jnp.float32, False)
        np.testing.assert_allclose(value, schedule(jnp.int32(same)), rtol=1e-6)
    assert jax.eval_shape(schedule, np.zeros((2, 3), np.int32)).shape == (2, 3)


def test_is_float64_when_jax_is():
    with jax.enable_x64():
        value = jax.jit(s.warmup(s.cosine_restarts(1, 10, period_factor=1.5), 3))(np.int32(40))
        np.testing.assert_allclose(value, restarts(37, 10, 1.5), rtol=1e-12)


def rebuild(plain):
    arguments = plain["arguments"].items()
    return getattr(s, plain["name"])(
        **{key: rebuild(value) if isinstance(value, dict) else value for key, value in arguments}
    )


@every_kind
def test_is_a_value(schedule):
    text = json.dumps(schedule, default=lambda x: {"name": x.name, "arguments": x.arguments})
    copies = {schedule, rebuild(json.loads(text)), eval(repr(schedule), vars(s))}
    assert copies == {pickle.loads(pickle.dumps(schedule))}
    assert sum(schedule == other for other, _ in FORMULAS) == 1


@pytest.mark.halved
@pytest.mark.parametrize(
    "make",
    [
        s.constant,
        lambda x: s.exponential(x, 4, 0.5, end_value=x / 10),
        lambda x: s.inverse_time(x, 4, x),
        lambda x: s.piecewise_constant([3], [1, x]),
        lambda x: s.polynomial(x, 0, x, 9),
        lambda x: s.strided(s.warmup(s.cosine(x, 9, x), 2, init_value=x), 2),
        lambda x: s.cosine_restarts(x, 4, peak_factor=x),
        lambda x: s.inverse_polynomial(x, 0.1, x, 9),
        lambda x: s.transformer(4, 9, scale=x),
        lambda x: s.warmup_stable_decay(x, 1, 2, 9),
    ],
)
def test_vmap_sweeps_a_rate(make):
    swept = jax.jit(jax.vmap(lambda rate: make(rate)(5)))(np.array([0.25, 0.5]))
    np.testing.assert_allclose(swept, [make(0.25)(5), make(0.5)(5)], rtol=1e-5)


@pytest.mark.parametrize(
    "make", [lambda x: s.exponential(1, 9, x), lambda x: s.cosine_restarts(1, 9, period_factor=x)]
)
def test_the_two_static_values_cannot_be_traced(make):
    with pytest.raises(TypeError, match="static"):
        jax.eval_shape(lambda x: make(x)(0), 2.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: s.constant(math.nan), "constant: value must be in"),
        (lambda: s.constant(1)("3"), "takes a step or an array of steps, got '3'"),
        (lambda: s.cosine("0.1", 9), "cosine: init_value must be a number"),
        (lambda: s.cosine(1, 0), "decay_steps must be a whole number of at least 1, got 0"),
        (lambda: s.cosine(1, 9.5), "decay_steps must be a whole number"),
        (lambda: s.cosine(1, 2**31), "decay_steps must be at most 2147483647"),
        (lambda: jax.jit(lambda n: s.cosine(1, n)(0))(9), "decay_steps is static"),
        (lambda: s.exponential(1, 9, 0), r"decay_rate must be in \(0, inf\), got 0"),
        (lambda: s.piecewise_constant([5, 3], [1, 2, 3]), "ascending order"),
        (lambda: s.piecewise_constant([3, 5], [1, 2]), "2 boundaries need 3 values, got 2"),
        (lambda: s.piecewise_constant(0.1, {3: 0.5}), "boundaries must be a list"),
        (lambda: s.piecewise_constant([3], [1, None]), r"values\[1\] must be a number"),
        (lambda: s.cosine_restarts(1, 9, period_factor=0.5), "period_factor must be 1, or"),
        (lambda: s.inverse_polynomial(1, 2, 1, 9), r"end_value must be in \(0, 1\], got 2"),
        (lambda: stable_decay("square"), "shape must be one of 'linear'"),
        (lambda: s.warmup(100, s.constant(1)), "warmup: steps must be a number"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def keras_cosine(**arguments):
    config = {"initial_learning_rate": 0.1, "decay_steps": 9, **arguments}
    return {"class_name": "CosineDecay", "config": config}


def test_keras_tuples_and_arrays_are_unwrapped():
    config = {
        "boundaries": {"class_name": "__tuple__", "config": {"value": [2, 4.5]}},
        "values": {"class_name": "__numpy__", "config": {"value": [3, 2, 1], "dtype": "int64"}},
    }
    converted = from_keras({"class_name": "PiecewiseConstantDecay", "config": config})
    assert converted(np.arange(6)).tolist() == [3, 3, 3, 2, 2, 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"decay_steps": 9}, "with the keys 'class_name' and 'config'"),
        (keras_cosine() | {"class_name": "Mine"}, "one of 'CosineDecay'.*got 'Mine'"),
        (keras_cosine() | {"alpha": 0.1}, "serialised CosineDecay has no key 'alpha'"),
        (keras_cosine() | {"module": None, "registered_name": "My>CosineDecay"}, "custom schedule"),
        (keras_cosine() | {"config": {"decay_steps": 9}}, "needs the key 'initial_learning_rate'"),
        (keras_cosine(beta=1), "CosineDecay has no key 'beta'"),
        (keras_cosine(decay_steps=-1), "Keras's CosineDecay.*decay_steps must be a whole number"),
    ],
)
def test_a_bad_keras_dict_is_explained(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_keras(config)
