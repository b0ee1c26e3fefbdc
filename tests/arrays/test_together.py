"""Scalars that are ready at once on a CPU, and are otherwise as they were."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxopt_suite as js
from benchmarks.harness import optimizer_step
from jaxopt_suite.arrays.derivatives import has_tangent
from jaxopt_suite.arrays.together import together
from tests.compiler import FULL


def pair(a, b):
    return tuple(together({"a": a, "b": b}).values())


def test_no_scalar_takes_on_anothers_tangent():
    def fn(a):
        a, b = pair(a, jnp.float32(3))
        assert not has_tangent(b)
        return a * a * b

    assert jax.jit(jax.value_and_grad(fn))(jnp.float32(2)) == (12, 12)


def test_no_scalar_takes_on_anothers_mapped_axis():
    a, b = jax.jit(jax.vmap(pair, (0, None), (0, None)))(jnp.arange(2.0), jnp.float32(3))
    assert (a.tolist(), b) == ([0, 1], 3)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_no_scalar_takes_on_anothers_varying_axes(kind):
    def on_each(a, b):
        a, b = pair(a[0], b)
        return a[None], b

    specs = jax.P("x"), jax.P()
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,))):
        args = jax.device_put((jnp.arange(2.0), jnp.float32(3)), specs)
        a, b = jax.jit(jax.shard_map(on_each, in_specs=specs, out_specs=specs))(*args)
        assert (a.tolist(), jax.jit(pair)(b, 2 * b)) == ([0, 1], (3, 6))


@pytest.mark.cpu
@pytest.mark.cpu_code
def test_both_of_adams_moments_wait_for_the_same_scalars():
    opt, weight = js.adam(1e-3), jax.ShapeDtypeStruct((256, 256), jnp.float32)
    step = jax.jit(optimizer_step(opt), donate_argnums=0)
    text = step.lower((weight, jax.eval_shape(opt.init, weight)), weight).compile(FULL).as_text()
    passes = re.findall(r"f32\[256,256\]\S* fusion\((.*?%grads.*?)\)", text)
    first, second = ({*re.findall(r"%(?!carry|grads)[\w.]+", operands)} for operands in passes)
    assert first == second != set()


def test_it_can_be_transposed():
    assert jax.linear_transpose(pair, 0.0, 0.0)((2.0, 3.0)) == (2, 3)
