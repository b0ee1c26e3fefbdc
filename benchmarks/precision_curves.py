"""Learning curves of AdamW in float32, in our smallest setting, and in optax on bfloat16.

Each run is kept in `--results` and not repeated, so the whole can be made in pieces. All settings
compute in float32: they differ only in how weights, gradients and state are stored.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxopt_suite as js
from benchmarks.harness import PyTree, optimizer_step

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import language_model
import mnist_data
import mnist_model

SEEDS = (0, 1, 2)
POINTS = 4
SETTINGS: dict[str, tuple[str, Callable[..., optax.GradientTransformation]]] = {
    "float32": ("float32", js.adamw),
    "smallest": (
        "bfloat16",
        functools.partial(js.adamw, state_dtype="int8", rounding="stochastic"),
    ),
    "optax-bfloat16": ("bfloat16", optax.adamw),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A model, its data, and the score of its weights on held-out data."""

    score_name: str
    init: Callable[[jax.Array], PyTree]
    loss: Callable[[PyTree, PyTree, jax.Array], js.Loss]
    score: Callable[[PyTree], float]
    train: PyTree
    batch_size: int
    steps: int
    peak_rate: float


@functools.cache
def language() -> Task:
    train, validation = language_model.load_text()
    model = language_model.Transformer()
    trainer = js.Trainer(model.loss, js.sgd(0.0))
    held_out = js.batches({"bytes": validation["bytes"][::8][:768]}, 64)
    return Task(
        score_name="validation loss, nats per byte",
        init=model.init_params,
        loss=lambda params, batch, key: model.loss(params, batch),
        score=lambda params: float(trainer.evaluate(trainer.init(params), held_out)["loss"]),
        train=train,
        batch_size=16,
        steps=500,
        peak_rate=5e-3,
    )


@functools.cache
def mnist() -> Task:
    data = mnist_data.load()
    trainer = js.Trainer(mnist_model.loss_fn, js.sgd(0.0))

    def score(params: PyTree) -> float:
        state = trainer.init(params, key=jax.random.key(0))
        return 100 * float(trainer.evaluate(state, js.batches(data.test, 250))["accuracy"])

    return Task(
        score_name="test accuracy, %",
        init=mnist_model.init_params,
        loss=mnist_model.loss_fn,
        score=score,
        train=data.train,
        batch_size=50,
        steps=400,
        peak_rate=3e-3,
    )


TASKS = {"language": language, "mnist": mnist}


@functools.cache
def learner(task: Task, setting: str) -> tuple[optax.GradientTransformation, Callable[..., PyTree]]:
    """The optimizer and the compiled step, which the seeds share."""
    _, adamw = SETTINGS[setting]
    opt = adamw(optax.cosine_decay_schedule(task.peak_rate, task.steps), weight_decay=0.1)

    def step(carry: PyTree, batch: PyTree, key: jax.Array) -> PyTree:
        def loss(params: PyTree) -> jax.Array:
            return task.loss(optax.tree.cast(params, jnp.float32), batch, key).value

        return optimizer_step(opt)(carry, jax.grad(loss)(carry[0]))

    return opt, jax.jit(step, donate_argnums=0)


def run(task: Task, setting: str, seed: int) -> dict[str, Any]:
    """One run. The seed alone decides the first weights, the batches and the dropout."""
    opt, step = learner(task, setting)
    init_key, key = jax.random.split(jax.random.key(seed))
    params = optax.tree.cast(task.init(init_key), SETTINGS[setting][0])
    data = js.batches(task.train, task.batch_size, seed=seed)
    stream = itertools.chain.from_iterable(map(data.epoch, itertools.count()))
    carry, steps, scores = (params, opt.init(params)), [], []
    for n, batch in zip(range(1, task.steps + 1), stream, strict=False):
        carry = step(carry, batch, jax.random.fold_in(key, n))
        if n % (task.steps // POINTS) == 0:
            steps.append(n)
            scores.append(task.score(optax.tree.cast(carry[0], jnp.float32)))
    return {"score_name": task.score_name, "steps": steps, "scores": scores}


def summarise(results: dict[tuple[str, str, int], dict[str, Any]], plot: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for name, axes in zip(TASKS, figure.subplots(1, len(TASKS)), strict=True):
        for setting, style in zip(SETTINGS, ("o-", "x--", "s:"), strict=True):
            runs = [results[name, setting, seed] for seed in SEEDS]
            steps, scores = runs[0]["steps"], np.array([r["scores"] for r in runs])
            axes.plot(steps, scores.mean(0), style, label=setting)
            axes.fill_between(steps, scores.min(0), scores.max(0), alpha=0.15)
            ends = " ".join(f"{x:.4f}" for x in scores[:, -1])
            print(f"{name:9} {setting:15} mean {scores[:, -1].mean():.4f} of {ends}")
        axes.set(title=name, xlabel="steps", ylabel=runs[0]["score_name"])
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(plot, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/curves"), metavar="DIR")
    parser.add_argument("--plot", type=Path, default=Path("docs/precision.png"), metavar="PNG")
    parser.add_argument("--runs", type=int, help="stop after this many new runs")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)

    paths = {
        (name, setting, seed): args.results / f"{name}-{setting}-{seed}.json"
        for name, setting, seed in itertools.product(TASKS, SETTINGS, SEEDS)
    }
    missing = [key for key, path in paths.items() if not path.exists()]
    for name, setting, seed in missing[: args.runs]:
        result = run(TASKS[name](), setting, seed)
        paths[name, setting, seed].write_text(json.dumps(result))
        print(f"{name}, {setting}, seed {seed}: {result['scores'][-1]:.4f}", flush=True)
    if all(path.exists() for path in paths.values()):
        summarise({key: json.loads(path.read_text()) for key, path in paths.items()}, args.plot)


if __name__ == "__main__":
    main()
