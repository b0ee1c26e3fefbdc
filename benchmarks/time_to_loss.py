"""How soon each rule reaches the held-out loss of tuned optax AdamW, on the example language model.

Every rule gets the same search for its peak rate and its warm-up. A run's loss depends on where its
rate ends, so a shorter run is trained anew with a shorter schedule, and never read off a longer
one. Each run is kept in `--results` and not repeated, so the whole can be made in pieces.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxopt_suite as js
from benchmarks.harness import Contender, PyTree, Race, jitted, optimizer_step, time_race

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import language_model

BASELINE, RULES = "optax.adamw", ("muon", "soap", "schedule_free_adamw")
SEEDS, POINTS = (0, 1, 2), 5
RATES = tuple(0.01 * 2.0**power for power in range(-5, 6))
WARMUPS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
MODEL = language_model.Transformer()


class Setting(NamedTuple):
    """A run but for its seed. `warmup` is a share of `steps`, and `small` means 8 and 16 bits."""

    rule: str
    steps: int
    rate: float = 0.01
    warmup: float = 0.2
    small: bool = False
    batch: int = 16

    def optimizer(self) -> optax.GradientTransformation:
        rise = round(self.warmup * self.steps)
        up = optax.linear_schedule(self.rate / rise, self.rate, rise - 1)
        down = optax.linear_schedule(self.rate, 0, self.steps - rise)
        rate = optax.join_schedules([up, down], [rise])
        if self.rule == BASELINE:
            return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, weight_decay=0.1))
        options: dict[str, Any] = {"learning_rate": rate, "weight_decay": 0.1}
        if self.rule == "schedule_free_adamw":
            options |= {"learning_rate": self.rate, "warmup_steps": rise}
        if self.small:
            options |= {"state_dtype": "int8"}
        return js.clip(getattr(js, self.rule)(**options), global_norm=1.0)


Curves = Callable[[Setting, int], list[float]]
"""The held-out losses at evenly spaced steps of the run with a setting and a seed."""


@functools.cache
def text() -> tuple[PyTree, PyTree]:
    train, validation = language_model.load_text()
    return train, {"bytes": validation["bytes"][::8][:768]}


@jax.jit
def loss(params: PyTree, batch: PyTree) -> jax.Array:
    return MODEL.loss(optax.tree.cast(params, jnp.float32), batch).value


@functools.lru_cache(maxsize=1)
def learner(setting: Setting) -> tuple[Callable[[int], PyTree], Callable[..., PyTree]]:
    """The first weights and state for a seed, and the step, which the seeds share."""
    opt = setting.optimizer()

    def start(seed: int) -> PyTree:
        params = MODEL.init_params(jax.random.key(seed))
        params = optax.tree.cast(params, jnp.bfloat16) if setting.small else params
        return params, opt.init(params)

    def step(carry: PyTree, batch: PyTree) -> PyTree:
        return optimizer_step(opt)(carry, jax.grad(loss)(carry[0], batch))

    return start, jax.jit(step, donate_argnums=0)


def train(setting: Setting, seed: int) -> list[float]:
    """The seed alone decides the first weights and the batches."""
    (start, step), (examples, held_out) = learner(setting), text()
    carry, data = start(seed), js.batches(examples, setting.batch, seed=seed, drop_remainder=True)
    stream, curve = itertools.chain.from_iterable(map(data.epoch, itertools.count())), []
    for _ in range(POINTS):
        for batch in itertools.islice(stream, setting.steps // POINTS):
            carry = step(carry, batch)
        curve.append(float(loss(js.eval_params(carry[1], carry[0]), held_out)))
    return curve


def kept_in(folder: Path) -> Curves:
    def curve(setting: Setting, seed: int) -> list[float]:
        path = folder / f"{'-'.join(map(str, (*setting, seed)))}.json"
        if not path.exists():
            path.write_text(json.dumps(losses := train(setting, seed)))
            print(f"{setting}, seed {seed}: {losses[-1]:.4f}", flush=True)
        return np.nan_to_num(json.loads(path.read_text()), nan=np.inf).tolist()

    return curve


def tuned(setting: Setting, curves: Curves) -> Setting:
    """A setting that ends lower on the first seed than those next to it in rate and in warm-up."""

    def neighbours(name: str, grid: tuple[float, ...]) -> Iterator[Setting]:
        i = grid.index(getattr(setting, name))
        values: tuple[Any, ...] = grid[max(i - 1, 0) : i + 2]
        return (setting._replace(**{name: value}) for value in values)

    nearby = setting, *neighbours("rate", RATES), *neighbours("warmup", WARMUPS)
    best = min(nearby, key=lambda other: curves(other, SEEDS[0])[-1])
    return setting if best == setting else tuned(best, curves)


def final_loss(setting: Setting, curves: Curves) -> float:
    return statistics.mean(curves(setting, seed)[-1] for seed in SEEDS)


def shortest(setting: Setting, target: float, curves: Curves, unit: int = 50) -> Setting:
    """The setting with the fewest units of steps that reach `target`, or 40 if none do."""

    def reaches(steps: int) -> bool:
        return final_loss(setting._replace(steps=steps), curves) <= target

    steps = next(filter(reaches, range(setting.steps, 40 * unit, 4 * unit)), 40 * unit)
    while steps > unit and reaches(steps) and reaches(steps - unit):
        steps -= unit
    return setting._replace(steps=steps)


def contender(setting: Setting) -> Contender:
    start, step = learner(setting)
    batch = jax.device_put({"bytes": text()[0]["bytes"][: setting.batch]})
    return jitted(setting.rule, step, start(0), batch, calls=10)  # SOAP refreshes once in 10.


def report(settings: list[Setting], curves: Curves, plot: Path) -> None:
    timings = time_race(Race("step", lambda: [contender(x) for x in settings]), rounds=21)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    by_steps, by_clock = figure.subplots(1, 2, sharey=True)
    print(f"{'':20}{'rate':>7}{'warm-up':>9}{'steps':>7}{'ms each':>9}{'sooner':>8}  final losses")
    for setting, timing in zip(settings, timings, strict=True):
        losses = np.array([curves(setting, seed) for seed in SEEDS])
        steps = np.linspace(0, setting.steps, POINTS + 1)[1:]
        for axes, x in ((by_steps, steps), (by_clock, steps * timing.seconds)):
            axes.plot(x, losses.mean(0), "o-", label=setting.rule)
            axes.fill_between(x, losses.min(0), losses.max(0), alpha=0.15)
        sooner = settings[0].steps / (setting.steps * (timing.ratio or 1))
        print(
            f"{setting.rule:20}{setting.rate:7}{setting.warmup:9.0%}{setting.steps:7}"
            f"{1e3 * timing.seconds:9.1f}{sooner:7.2f}×  {losses[:, -1].mean():.4f}, the mean of",
            *(f"{x:.4f}" for x in losses[:, -1]),
        )
    for axes, unit in ((by_steps, "steps"), (by_clock, "seconds of training")):
        axes.axhline(final_loss(settings[0], curves), color="gray", linestyle=":")
        axes.set(xlabel=unit, xlim=(0, None))
        axes.grid(alpha=0.3)
    by_steps.set(ylabel="held-out loss, nats per byte")
    by_clock.legend()
    figure.savefig(plot, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("build/time_to_loss"), metavar="DIR")
    parser.add_argument("--plot", type=Path, default=Path("docs/time_to_loss.png"), metavar="PNG")
    parser.add_argument("--steps", type=int, default=1000, help="AdamW's; a multiple of 100")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    args = parser.parse_args()
    if args.steps < 100 or args.steps % 100 or args.batch_size < 1:
        parser.error("--steps must be a positive multiple of 100, and --batch-size positive")
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent}")
    args.results.mkdir(parents=True, exist_ok=True)
    curves = kept_in(args.results)

    baseline = tuned(Setting(BASELINE, args.steps, batch=args.batch_size), curves)
    target, unit = final_loss(baseline, curves), args.steps // 20
    starts = (Setting(rule, 12 * unit, batch=args.batch_size) for rule in args.rules)
    found = {x.rule: shortest(tuned(x, curves), target, curves, unit) for x in starts}
    report([baseline, *found.values()], curves, args.plot)
    if muon := found.get("muon"):
        wide, small = (final_loss(muon._replace(small=x), curves) for x in (False, True))
        print(f"Muon with int8 state and bfloat16 weights: {small:.4f}, {small / wide - 1:+.2%}")


if __name__ == "__main__":
    main()
