"""What `fit` costs over a bare loop, in time and in memory.

`python -m benchmarks.loop` measures the memory; the races run with the others.
"""

import argparse
import gc
import importlib
import itertools
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jaxopt_suite as js
from benchmarks.harness import Contender, Race

BATCH = 64
STEPS = 100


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


def races(scale: int) -> Iterator[Race]:
    yield Race("loop/fit on MNIST, with logs", overhead, rounds=15)


class Memory(js.callbacks.Callback):
    """Prints the memory in use after each evaluation."""

    def on_eval(self, run: js.callbacks.Run, metrics: Any) -> None:
        import psutil  # It comes with Orbax, which the races do not need.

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
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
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
