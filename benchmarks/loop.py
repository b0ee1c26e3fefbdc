"""What `fit` costs over a bare loop, in time and in memory.

`python -m benchmarks.loop` measures the memory, or with `--long-run` how the time per step grows.
The races run with the others.
"""

import argparse
import functools
import gc
import importlib
import itertools
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_suite as js
from benchmarks.harness import Contender, Race

BATCH = 64
STEPS = 100
SHORT_STEPS = 2000


def _mnist() -> tuple[js.Trainer, Any, Any]:
    """The trainer of `examples/mnist.py`, a function that makes its state, and its data."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    model, data = map(importlib.import_module, ("mnist_model", "mnist_data"))
    trainer = js.Trainer(model.loss_fn, js.rmsprop(js.schedules.cosine(2e-3, 10_000)))
    params = model.init_params(jax.random.key(0))
    return trainer, lambda: trainer.init(params, key=jax.random.key(1)), data.load().train


def overhead() -> list[Contender]:
    trainer, init, arrays = _mnist()
    data = js.batches(arrays, BATCH, seed=0)
    ready = list(itertools.islice(data, STEPS))  # The bare loop does not even gather its batches.
    logs = tempfile.TemporaryDirectory()

    def fit() -> None:
        state, _ = js.fit(trainer, init(), data, steps=STEPS, log_dir=logs.name, progress=False)
        jax.block_until_ready(state)

    def bare() -> None:
        state = init()
        for batch in ready:
            state, _ = trainer.step(state, batch)
        jax.block_until_ready(state)

    return [
        Contender("jaxopt_suite", fit, STEPS),
        Contender("a bare loop of trainer.step", bare, STEPS, target=1 / 1.05),
    ]


def _mlp() -> tuple[Any, Any, Any]:
    """Four layers of width 32: the loss, a function that makes the weights, and batches of 32."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 32**-0.5, (4, 32, 32)).astype(np.float32)
    x, y = rng.normal(size=(2, 32 * SHORT_STEPS, 32)).astype(np.float32)

    def loss(params: Any, batch: Any) -> jax.Array:
        x, y = batch
        for w, b in params[:-1]:
            x = jax.nn.relu(x @ w + b)
        return jnp.mean((x @ params[-1][0] + params[-1][1] - y) ** 2)

    def params() -> Any:
        return [(jnp.array(w), jnp.zeros(32)) for w in weights]

    return loss, params, js.batches((x, y), 32, seed=0)


def short_steps(arguments: Callable[[], dict[str, Any]] = dict) -> list[Contender]:
    """Both draw the same shuffled batches. Only `fit` guards the step and keeps a history."""
    loss, params, data = _mlp()
    trainer, opt = js.Trainer(loss, js.adam(1e-3)), optax.adam(1e-3)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = opt.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    def fit() -> None:
        options = {"progress": False, **arguments()}
        jax.block_until_ready(js.fit(trainer, trainer.init(params()), data, **options)[0])

    def bare() -> None:
        state = opt.init(weights := params())
        for batch in data:
            weights, state, _ = step(weights, state, batch)
        jax.block_until_ready(weights)

    return [
        Contender("jaxopt_suite", fit, SHORT_STEPS),
        Contender("a bare jitted optax loop", bare, SHORT_STEPS, target=1.0),
    ]


def short_steps_that_are_saved() -> list[Contender]:
    folder = tempfile.TemporaryDirectory()

    def arguments() -> dict[str, Any]:
        run = tempfile.mkdtemp(dir=folder.name)
        return {"checkpoint_dir": run, "log_dir": f"{run}/logs"}

    return short_steps(arguments)


def races(scale: int) -> Iterator[Race]:
    yield Race("loop/fit on MNIST, with logs", overhead, rounds=15)
    yield Race("loop/fit on a small MLP", short_steps)
    yield Race("loop/fit on a small MLP, with logs and a checkpoint", short_steps_that_are_saved)


def long_run(steps: int) -> None:
    """Prints the time per step in each tenth of a run that logs every step and saves 100 times."""
    loss, params, data = _mlp()
    trainer, clocks = js.Trainer(loss, js.adam(1e-3)), []

    def batches() -> Iterator[Any]:
        for step, batch in enumerate(itertools.cycle(data)):
            if step % (steps // 10) == 1:  # The first step compiles.
                clocks.append((time.perf_counter(), time.process_time()))
            yield batch

    with tempfile.TemporaryDirectory() as folder:
        saving = {"checkpoint_dir": folder, "checkpoint_every": steps // 100, "log_dir": folder}
        options = {"steps": steps + 2, "log_every": 1, "progress": False}
        js.fit(trainer, trainer.init(params()), batches(), **saving, **options)
    print(f"{'step':>8} {'µs per step':>12} {'CPU µs':>12}")
    for i, times in enumerate(np.diff(clocks, axis=0) * 1e6 / (steps // 10), 1):
        print(f"{i * (steps // 10):8,}", *(f"{x:12.0f}" for x in times))


class Memory(js.callbacks.Callback):
    """Prints the memory in use after each evaluation."""

    def on_eval(self, run: js.callbacks.Run, metrics: Any) -> None:
        import psutil  # The races do not need it.

        gc.collect()
        columns = [column for table in run.history.values() for column in table.values()]
        history = sum(sys.getsizeof(c) + sum(map(sys.getsizeof, c)) for c in columns)
        sizes = (psutil.Process().memory_info().rss, tracemalloc.get_traced_memory()[0], history)
        print(f"{run.step:8,}", *(f"{size / 1e6:12.2f}" for size in sizes), flush=True)
        if not tracemalloc.is_tracing():  # From here on, when all is imported and compiled.
            tracemalloc.start()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loop", description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="a tenth of the run (default: 300)")
    parser.add_argument("--batch-size", type=int, default=8, help="(default: 8)")
    parser.add_argument("--saves", type=int, default=1, help="checkpoints in all (default: 1)")
    parser.add_argument("--long-run", action="store_true", help="time 100,000 short steps instead")
    args = parser.parse_args()
    if args.long_run:
        return long_run(100_000)
    if min(args.steps, args.batch_size, args.saves) < 1:
        parser.error("each number must be at least 1")
    trainer, init, arrays = _mnist()
    data = js.batches(arrays, args.batch_size, seed=0)
    print(f"{'step':>8} {'resident MB':>12} {'Python, new':>12} {'history':>12}")
    with tempfile.TemporaryDirectory() as folder:
        js.fit(
            trainer,
            init(),
            data,
            steps=10 * args.steps,
            eval_data=[next(iter(data))],
            eval_every=args.steps,
            checkpoint_dir=folder,
            checkpoint_every=max(1, 10 * args.steps // args.saves),
            log_dir=folder,
            callbacks=[Memory()],
            progress=False,
        )


if __name__ == "__main__":
    main()
