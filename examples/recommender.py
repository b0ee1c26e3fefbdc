"""Train a wide-and-deep click model with million-row tables, on generated clicks.

The model is plain Flax. `sparse="embedding"` alone makes a step cost only the rows that it reads.
With --processes 2, each of two CPU processes holds and updates half the rows of every table.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from processes import launch, say

import jaxopt_suite as js

Clicks = dict[str, np.ndarray]


def generate_clicks(count: int, rows: int, seed: int) -> Clicks:
    """Made-up impressions, in which an id's share falls as 1 / rank, as in Zipf's law.

    The odds of a click depend on the user, on the item, and on how well their hidden tastes agree.
    """
    rng = np.random.default_rng(seed)

    def draw() -> tuple[np.ndarray, np.ndarray]:
        ranks = ((rows + 1) ** rng.random(count)).astype(np.int32) - 1
        ids = rng.permutation(rows).astype(np.int32)[ranks]
        return ids, rng.standard_normal((rows, 5), np.float32)[ids]

    (user, tastes), (item, traits) = draw(), draw()
    logit = tastes[:, 0] + traits[:, 0] + np.sum(tastes[:, 1:] * traits[:, 1:], axis=1) / 2 - 1
    return {"user": user, "item": item, "click": np.float32(rng.logistic(size=count) < logit)}


class WideAndDeep(nn.Module):
    """A weight for each user, item and hashed pair, plus a network on their embeddings."""

    rows: int
    width: int = 32

    @nn.compact
    def __call__(self, user: jax.Array, item: jax.Array) -> jax.Array:
        def look_up(name: str, ids: jax.Array, width: int, spread: float) -> jax.Array:
            init = nn.initializers.normal(spread)
            return nn.Embed(self.rows, width, embedding_init=init, name=name)(ids)

        pair = (jnp.uint32(user) * np.uint32(2654435761) + jnp.uint32(item)) % self.rows
        features = {"wide_user": user, "wide_item": item, "wide_pair": pair}
        wide = sum(look_up(name, ids, 1, 0.0) for name, ids in features.items())

        users = look_up("deep_user", user, self.width, 0.05)
        items = look_up("deep_item", item, self.width, 0.05)
        hidden = nn.relu(nn.Dense(64)(jnp.concatenate([users, items, users * items], axis=-1)))
        return (wide + nn.Dense(1)(hidden))[:, 0]


def make_trainer(model: WideAndDeep, sparse: str | None) -> js.Trainer:
    def loss_fn(params: Any, batch: Clicks) -> jax.Array:
        logits = model.apply(params, batch["user"], batch["item"])
        return optax.sigmoid_binary_cross_entropy(logits, batch["click"]).mean()

    # A row's gradient is its share of a mean over the batch, so the sums of squares start small.
    wide = js.ftrl(0.2, initial_accumulator_value=1e-6, l1=1e-4)
    deep = js.adagrad(0.05, initial_accumulator_value=1e-6, eps=1e-12)
    opt = js.partition({"wide": ("wide_", wide), "deep": (True, deep)})
    if jax.process_count() == 1:
        return js.Trainer(loss_fn, opt, sparse=sparse)
    return js.Trainer(loss_fn, opt, sparse=sparse, mesh=js.parallel.data_mesh(), shard="parameters")


def seconds_per_step(trainer: js.Trainer, params: Any, batches: Sequence[Clicks]) -> float:
    state, times = trainer.init(params), []
    for batch in batches:
        start = time.perf_counter()
        state, _ = jax.block_until_ready(trainer.step(state, batch))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # The first step compiles.


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6, help="in each of the five tables")
    parser.add_argument("--clicks", type=int, default=10**6, help="impressions to generate")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args(argv)
    if args.processes < 1 or args.rows % args.processes:
        parser.error("--processes must be at least 1, and divide --rows")
    if min(args.rows, args.batch_size, args.epochs) < 1 or args.seed < 0:
        parser.error("--rows, --batch-size and --epochs must be at least 1, and --seed at least 0")
    if args.clicks < 10 * args.batch_size:
        parser.error("--clicks must be at least 10 times --batch-size")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    if args.processes == 1:
        return run(args)
    launch(functools.partial(run, args), args.processes)


def run(args: argparse.Namespace) -> None:
    clicks, held_out = generate_clicks(args.clicks, args.rows, args.seed), args.clicks // 10
    test = {name: x[:held_out] for name, x in clicks.items()}
    train = {name: x[held_out:] for name, x in clicks.items()}
    say(f"{args.clicks:,} generated impressions with skewed ids; tables of {args.rows:,} rows")

    model = WideAndDeep(args.rows)
    trainer = make_trainer(model, sparse="embedding")
    ids = train["user"][:1]
    state = trainer.init(lambda: model.init(jax.random.key(args.seed), ids, ids))
    if args.processes > 1:
        table = state.params["params"]["deep_user"]["embedding"]
        say(f"Each process holds {len(table.addressable_data(0)):,} rows of each table")
    data = js.batches(train, args.batch_size, seed=args.seed)
    state, history = js.fit(
        trainer, state, data, epochs=args.epochs, eval_data=js.batches(test, held_out)
    )
    rate = train["click"].mean()
    baseline = -np.log(np.where(test["click"], rate, 1 - rate)).mean()
    loss = history["eval"]["loss"][-1]
    say(f"Held-out log loss {loss:.3f}, against {baseline:.3f} from the mean click rate")

    sample = list(itertools.islice(data, 8))
    sparse = seconds_per_step(trainer, state.params, sample)
    dense = seconds_per_step(make_trainer(model, sparse=None), state.params, sample)
    say(
        f"A step takes {sparse * 1e3:.1f} ms, against {dense * 1e3:.1f} ms with dense gradients: "
        f"a speed-up of {dense / sparse:.1f}×"
    )


if __name__ == "__main__":
    main()
