"""What the compilers are given, and what they may not do to it."""

import re

import jax
import jax.numpy as jnp
import pytest
from mnist_model import init_params, loss_fn

import jaxopt_suite as js
from benchmarks.accelerators.counts import count
from benchmarks.harness import optimizer_step
from jaxopt_suite.arrays.platforms import row_major
from tests.accelerators.support import array, compiled, each_chip
from tests.support import RULES, assert_equal


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("rule", RULES)
def test_the_cpus_loops_and_branches_reach_no_other_compiler(rule, platform):
    opt = js.loss_scale(js.clip(RULES[rule](0.1, state_dtype="bfloat16"), global_norm=1.0))
    params = {"w": array(512, 512, dtype="bfloat16")}
    step = jax.jit(optimizer_step(opt)).trace((params, jax.eval_shape(opt.init, params)), params)

    def control_flow(platform, traced=step):
        text = traced.lower(lowering_platforms=(platform,)).as_text("hlo")
        return set(re.findall(r"\b(while|conditional|opt-barrier)\(", text))

    assert control_flow("cpu") == {"while", "conditional", "opt-barrier"}
    expected = set()
    if rule == "soap":  # Its refresh is a branch, and JAX's own `eigh` for a TPU has loops.
        eigh = jax.jit(jnp.linalg.eigh).trace(array(512, 512))
        expected = {"conditional"} | control_flow(platform, eigh)
    assert control_flow(platform) == expected


def test_a_layout_constraint_changes_no_value_or_derivative():
    x = jnp.arange(24.0).reshape(2, 3, 4)
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: jnp.sum(row_major(x.T) ** 2)), 1, 1))
    assert "LayoutConstraint" in slopes.lower(x).as_text()
    assert_equal(slopes(x), 2 * x)


@each_chip
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_mnist_example_compiles(chip, precision):
    opt = js.rmsprop(js.schedules.cosine(2e-3, 1000))
    trainer = js.Trainer(loss_fn, opt, compute_dtype=precision)
    state = jax.eval_shape(lambda key: trainer.init(init_params(key), key=key), jax.random.key(0))
    batch = {"image": array(64, 28, 28, 1), "label": array(64, dtype=jnp.int32)}
    counts = count(compiled(chip, trainer.step, state, batch))
    assert counts.kernels > 0
    assert counts.conditionals == 0
