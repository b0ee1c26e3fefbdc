"""Training a small CNN on MNIST with `fit`. It is in plain JAX, since Flax may be absent."""

import functools
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxopt_suite as js
from benchmarks.first_run import Result, Section
from benchmarks.harness import PyTree
from benchmarks.workloads import random_tree

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import mnist_data

SHAPES = {"convolutions": [(5, 5, 1, 16), (5, 5, 16, 32)], "hidden": (512, 128), "head": (128, 10)}
LAYOUT = "NHWC", "HWIO", "NHWC"
SETTINGS = {
    "float32": {},
    "float16, 2 micro-batches": {"compute_dtype": "float16", "microbatches": 2},
}


def loss(params: PyTree, batch: PyTree) -> js.Loss:
    x = batch["image"].astype(params["head"].dtype)
    for kernel in params["convolutions"]:
        x = lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=LAYOUT)
        n, height, width, channels = x.shape
        x = jax.nn.relu(x.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4)))
    x = jax.nn.relu(x.reshape(len(x), -1) @ params["hidden"])
    logits = (x @ params["head"]).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    accuracy = jnp.mean(logits.argmax(-1) == batch["label"])
    return js.Loss(losses.mean(), metrics={"accuracy": accuracy})


def train(data: mnist_data.Mnist, steps: int, least: float, **options: Any) -> Result:
    start = time.perf_counter()
    opt = js.clip(js.adamw(js.schedules.cosine(5e-3, steps)), global_norm=1.0)
    trainer = js.Trainer(loss, opt, **options)
    state = trainer.init(random_tree(SHAPES, 0, 0.1))
    batches = js.batches(data.train, 50, seed=0)
    state, _ = js.fit(trainer, state, batches, steps=steps, progress=False)
    accuracy = trainer.evaluate(state, js.batches(data.test, 500))["accuracy"]
    row = [f"{accuracy:.2%}", f"{least:.0%}", f"{time.perf_counter() - start:.1f} s"]
    return Result([row], ok=bool(accuracy >= least))


def section(small: bool) -> Section:
    try:
        data, source = mnist_data.load(mnist_data.cache()), "the examples' download"
    except mnist_data.DataError:
        data, source = mnist_data.load(), "the repository's subset"
    if small:
        data = data._replace(test={name: x[:500] for name, x in data.test.items()})
    steps, least = (30, 0.7) if small else (600, 0.96)
    note = (
        f"A CNN takes {steps} steps of clipped AdamW, in batches of 50, on {source} of "
        f"{len(data.train['label']):,} digits. It is tested on {len(data.test['label']):,} others."
    )
    in_software = jax.default_backend() == "cpu"  # Where float16 would take minutes.
    jobs = {
        name: functools.partial(train, data, steps, least, **SETTINGS[name])
        for name in (["float32"] if small or in_software else SETTINGS)
    }
    return Section(note, ("Compute", "Test accuracy", "At least", "Time, with compilation"), jobs)
