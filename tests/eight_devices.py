"""A decoder in each layout on eight devices, beside optax on one. It needs a process of its own."""

import jax
import numpy as np
import optax
from jax.sharding import AxisType

import jaxopt_suite as js
from benchmarks.decoder import Decoder
from tests.support import assert_close

MODEL = Decoder(layers=4, width=16, hidden=32, heads=4, key_heads=2, vocabulary=24)
LAYOUTS = {  # The mesh, how the user splits the weights, and the Trainer's options.
    "FSDP": (dict(data=8), {}, dict(shard="parameters")),
    "FSDP by hand, with tensor parallelism": (
        dict(data=4, model=2),
        dict(fsdp="data", model="model"),
        {},
    ),
    "tensor parallelism, with FSDP added": (
        dict(batch=4, model=2),
        dict(model="model"),
        dict(data_axis="batch", shard="parameters", microbatches=2),
    ),
    "replicas of FSDP": (
        dict(replica=2, fsdp=4),
        {},
        dict(data_axis=("replica", "fsdp"), shard="parameters", per_device=True),
    ),
    "ZeRO-1 on two data axes, with tensor parallelism": (
        dict(replica=2, fsdp=2, model=2),
        dict(model="model"),
        dict(data_axis=("replica", "fsdp"), shard="optimizer"),
    ),
    "a pipeline": (dict(data=2, stage=4), dict(stage="stage"), {}),
    "a pipeline, with FSDP and tensor parallelism": (
        dict(stage=2, data=2, model=2),
        dict(stage="stage", model="model"),
        dict(shard="parameters"),
    ),
}


def main():
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / 4), MODEL.shapes())
    batches = rng.integers(0, MODEL.vocabulary, (2, 16, 5))
    theirs = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, eps=1e-3))
    ours = js.clip(js.adamw(0.01, eps=1e-3), global_norm=0.5)

    @jax.jit
    def step(params, state, batch):
        updates, state = theirs.update(jax.grad(MODEL.loss())(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    expected, _ = step(*step(params, theirs.init(params), batches[0]), batches[1])
    for name, (sizes, axes, options) in LAYOUTS.items():
        mesh = jax.make_mesh((*sizes.values(),), (*sizes,), (AxisType.Auto,) * len(sizes))
        loss = MODEL.loss(mesh=mesh, microbatches=4) if "stage" in sizes else MODEL.loss()
        given = jax.tree.map(lambda x: x.sharding, MODEL.laid_out(mesh, **axes))
        trainer = js.Trainer(loss, ours, mesh=mesh, **options)
        state = trainer.init(jax.device_put(params, given))
        for batch in batches:
            state, _ = trainer.step(state, batch)
        assert_close(state.params, expected)
        if options.get("shard") != "parameters":
            assert jax.tree.map(lambda x: x.sharding, state.params) == given
        print(name, "equals one device")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
