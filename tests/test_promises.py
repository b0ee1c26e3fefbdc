"""Sentences of docs/schedules.md and configs.md that no other test holds to."""

import inspect

import jax
import optax
import pytest
from flax.core import FrozenDict

import jaxopt_suite as js
from jaxopt_suite import schedules as s
from tests.support import assert_close


@pytest.mark.parametrize(
    ("inner", "expected"),
    [(6.0, [3, 2, 6]), (optax.linear_schedule(0.0, 10.0, 10), [1, 2 / 3, 7])],
    ids=["number", "optax"],
)
def test_combining_takes_any_schedule_or_a_number(inner, expected):
    combined = s.warmup(inner, 4, overlap=True), s.inverse_time(inner, 1, 1), s.strided(inner, 3, 1)
    assert_close(jax.jit(lambda k: [schedule(k) for schedule in combined])(2), expected)


@pytest.mark.parametrize(
    "make", [lambda x: s.exponential(1, 9, x), lambda x: s.cosine_restarts(1, 9, period_factor=x)]
)
def test_the_two_static_values_cannot_be_traced(make):
    with pytest.raises(TypeError, match="static"):
        jax.eval_shape(lambda x: make(x)(0), 2.0)


def test_a_step_count_must_be_whole():
    with pytest.raises(ValueError, match="whole number"):
        s.cosine(1, 9.5)


def test_a_frozen_dict_cannot_be_stored():
    with pytest.raises(TypeError, match=r"optimizer\.mask"):
        js.to_config(js.adamw(0.1, mask=FrozenDict(w=True)))


def test_to_config_writes_the_defaults_too():
    written = js.to_config(js.adam(0.1))["optimizer"]
    assert written.keys() == {"type", *inspect.signature(js.adam).parameters} - {"fused"}


def test_a_config_may_be_64_levels_deep():
    node = {"type": "sgd", "learning_rate": 1}
    opt = js.sgd(1)
    for _ in range(62):
        node, opt = {"type": "skip_nonfinite", "opt": node}, js.skip_nonfinite(opt)
    assert js.from_config({"version": 1, "optimizer": node}) == opt
    with pytest.raises(ValueError, match="64 levels"):
        js.from_config({"version": 1, "optimizer": {"type": "skip_nonfinite", "opt": node}})
