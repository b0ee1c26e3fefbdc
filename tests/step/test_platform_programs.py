"""The steps in which an accelerator's code asks for a layout still export, and still shard."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_suite as js
from benchmarks.collectives import collectives
from tests.platforms import code_for
from tests.sampling import rotating

pytestmark = pytest.mark.cpu

MODELS = ["scanned", "narrow table"]


def step_and_arguments(model, shard):
    def loss(params, ids):
        x = params["table"][ids]
        if "layers" in params:
            x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])
        return jnp.mean(x**2)

    shapes = {"table": (2**16, 16)}
    if model == "scanned":
        shapes = {"table": (16, 256), "layers": (3, 256, 256)}
    mesh = js.parallel.data_mesh()
    trainer = js.Trainer(loss, js.adam(0.1), mesh=mesh, shard=shard, microbatches=2, sparse="table")
    state = trainer.init({name: jax.ShapeDtypeStruct(x, "float32") for name, x in shapes.items()})
    return jax.jit(trainer.step), (state, trainer.place(jnp.arange(16)))


@pytest.mark.halved
@pytest.mark.parametrize("model", MODELS)
def test_export(model):
    step, arguments = step_and_arguments(model, "optimizer")
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(*arguments)
    assert exported.nr_devices == 4


@pytest.mark.parametrize("model", rotating(MODELS, 1))
@pytest.mark.parametrize("shard", rotating(["optimizer", "parameters"], 1, "shard"))
def test_devices_exchange_no_more_than_with_the_cpus_code(model, shard):
    def bytes_sent(platform):
        with code_for(platform):
            step, arguments = step_and_arguments(model, shard)
            return sum(c.bytes_sent(4) for c in collectives(step.lower(*arguments).compile()))

    assert max(bytes_sent("cuda"), bytes_sent("tpu")) <= 1.01 * bytes_sent("cpu")
