"""The analysis of how a loss uses a weight, through each of JAX's higher-order primitives."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import primitives

import jaxopt_suite as js
from jaxopt_suite.autodiff.jaxprs import name_of
from jaxopt_suite.autodiff.uses import Kind, analyse
from jaxopt_suite.autodiff.views import View

WEIGHT = jax.ShapeDtypeStruct((4, 3), "float32")


def uses_in(loss):
    return analyse(jax.make_jaxpr(loss)(WEIGHT), [View(0)], has_loss=True).uses


def scanning(w):
    return lax.scan(lambda total, row: (total + row.sum(), None), 0.0, w)[0]


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda x, dx: jax.jvp(fn, x, dx))
    return wrapped


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda w: jax.vjp(fn, w), lambda back, g: back(g))
    return wrapped


def in_a_closed_call(fn):
    """The primitive is `closed_call` in JAX 0.10, and `eval_jaxpr` later."""

    def call(w):
        params = primitives.closed_call_p.get_bind_params({"call_jaxpr": jax.make_jaxpr(fn)(w)})
        return primitives.closed_call_p.bind(w, **params)[0]

    return call


def in_a_shard_map(fn):
    mesh = js.parallel.data_mesh(jax.devices()[:1])
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


def while_below(limit, step, carry):
    return lax.while_loop(lambda carry: carry[0] < limit, step, carry)[0]


TRANSPARENT = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "closed call": in_a_closed_call,
    "cond": lambda fn: lambda w: lax.cond(jnp.ones(()) > 0, lambda _: 0.0, fn, w),
    "scan's constant": lambda fn: lambda w: lax.map(lambda x: x * fn(w), jnp.ones(2)).sum(),
    "scan's carry": lambda fn: lambda w: lax.scan(lambda w, _: (w, fn(w)), w, length=2)[1].sum(),
}
OPAQUE = {
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "shard_map": in_a_shard_map,
    "while's constant": lambda fn: (
        lambda w: while_below(jnp.ones(()), lambda c: (c[0] + fn(w),), (0.0,))
    ),
    "while's test": lambda fn: lambda w: lax.while_loop(lambda x: x < fn(w), jnp.exp, 0.0),
    "while's carry": lambda fn: (
        lambda w: while_below(jnp.ones(()), lambda c: (c[0] + fn(c[1]), c[1]), (0.0, w))
    ),
}


@pytest.mark.parametrize("name", TRANSPARENT)
@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda w: w[1].sum(), Kind.LOOKED_UP),
        (scanning, Kind.SCANNED),
        (lambda w: (w @ jnp.ones(3)).sum(), Kind.OPAQUE),
    ],
)
def test_a_call_a_branch_or_a_scan_is_no_use_itself(name, use, kind):
    (found,) = uses_in(TRANSPARENT[name](use))
    assert (found.kind, found.view, found.has_gradient) == (kind, View(0), True)
    assert len(found.path) == 2


@pytest.mark.parametrize("name", OPAQUE)
def test_other_primitives_are_a_use_and_their_bodies_are_still_read(name):
    outer, inner = uses_in(OPAQUE[name](scanning))
    assert (outer.kind, outer.view.is_direct, outer.has_gradient) == (Kind.OPAQUE, True, True)
    assert (inner.kind, inner.view.is_direct, inner.path[0]) == (Kind.SCANNED, False, *outer.path)


def test_a_carry_that_the_loop_replaces_is_not_the_weight():
    uses = uses_in(lambda w: while_below(1, lambda c: (scanning(c[1]), c[1] * c[0]), (0.0, w)))
    assert [name_of(use.path[-1]) for use in uses] == ["while"]


@pytest.mark.parametrize("fn", [lax.round, jax.jit(lambda w: 2 * w)])
def test_a_weight_is_followed_through_a_function_that_keeps_its_shape(fn):
    first, scan = uses_in(lambda w: scanning(fn(w.astype("bfloat16")).astype("float32")))
    assert (first.view.is_direct, first.view.casts) == (True, [jnp.bfloat16])
    assert (scan.kind, scan.view.is_direct) == (Kind.SCANNED, False)


def test_which_uses_get_a_gradient():
    def loss(w):
        before, after = lax.stop_gradient(w).sum(), lax.stop_gradient(w.sum())
        return before + after + w.argmax() + w.sum(), w.sum()

    assert [use.has_gradient for use in uses_in(loss)] == [False, False, False, True, False]
