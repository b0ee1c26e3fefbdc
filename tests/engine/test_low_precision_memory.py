"""The saving is real: bytes of state, and of the compiler's scratch memory."""

import jax
import jax.numpy as jnp
import language_model
import pytest

import jaxopt_suite as js
from benchmarks.harness import nbytes, optimizer_step
from benchmarks.workloads import transformer_shapes
from tests.compiler import FULL
from tests.sampling import covering, rotating

pytestmark = pytest.mark.cpu


def abstract(shapes, dtype):
    return jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, dtype), shapes, is_leaf=lambda x: isinstance(x, tuple)
    )


def size(params):
    return sum(x.size for x in jax.tree.leaves(params))


def traced(opt, params, grads):
    step = jax.jit(optimizer_step(opt), donate_argnums=0)
    return step.trace((params, jax.eval_shape(opt.init, params)), grads)


def scratch_bytes(opt, params, grads):
    return traced(opt, params, grads).lower().compile(FULL).memory_analysis().temp_size_in_bytes


def guarded(opt):
    return js.skip_nonfinite(js.clip(opt, global_norm=1.0))


@pytest.mark.parametrize(("state_dtype", "limit"), [("bfloat16", 4.01), ("int8", 2.15)])
def test_bytes_of_state(state_dtype, limit):
    params = abstract(transformer_shapes(1), jnp.bfloat16)
    opt = js.adamw(1e-3, state_dtype=state_dtype, rounding="stochastic")
    assert nbytes(jax.eval_shape(opt.init, params)) <= limit * size(params)


@pytest.mark.parametrize(
    ("state_dtype", "dtype", "rounding", "wrap"),
    rotating(
        [
            ("bfloat16", "float32", "compensated", guarded),
            ("int8", "bfloat16", "compensated", guarded),
            ("int8", "bfloat16", "stochastic", lambda opt: opt),
        ],
        1,
    ),
)
@pytest.mark.cpu_code
def test_scratch_is_that_of_one_leaf(state_dtype, dtype, rounding, wrap):
    params = abstract([(256, 256)] * 7, dtype)  # The Transformer's table is a seventh of it too.
    opt = wrap(js.adamw(1e-3, state_dtype=state_dtype, rounding=rounding))
    assert scratch_bytes(opt, params, params) <= 2.2 * size(params)


@pytest.mark.halved
@covering(state_dtype=["bfloat16", "int8"], dtype=["float32", "bfloat16"], strength=1)
@pytest.mark.cpu_code
def test_a_sparse_step_copies_no_table(state_dtype, dtype):
    table = jax.ShapeDtypeStruct((10**6, 64), dtype)
    grads = js.SparseRows(jnp.arange(4096), jnp.ones((4096, 64), dtype), table.shape)
    assert scratch_bytes(guarded(js.adamw(1e-3, state_dtype=state_dtype)), table, grads) <= 32e6


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.cpu_code
def test_accelerators_get_no_loop(platform):
    params = abstract((256, 256), jnp.bfloat16)
    step = traced(js.adamw(1e-3, state_dtype="int8"), params, params)
    assert "stablehlo.while" in step.lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.while" not in step.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("rule", rotating(["adamw", "muon"], 1))
@pytest.mark.slow
def test_the_language_model_example_learns_in_the_smallest_setting(rule, capsys):
    smallest = f"--optimizer {rule} --weights bfloat16 --rounding stochastic --state int8"
    language_model.main(f"{smallest} --width 32 --layers 1 --steps 30 --batch-size 4".split())
    assert float(capsys.readouterr().out.split("Validation loss ")[1].split()[0]) < 4  # From 5.5.
