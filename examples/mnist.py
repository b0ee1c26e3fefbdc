"""Train a CNN on MNIST, print its test accuracy and plot its curves."""

import argparse
import time
from pathlib import Path

import jax
import mnist_data
import numpy as np
from matplotlib.figure import Figure
from mnist_model import init_params, loss_fn
from tqdm import tqdm

import jaxopt_suite as js

# A peak rate that suits each rule on this model.
RATES = {
    "rmsprop": 2e-3, "sgd": 0.2, "adam": 3e-3, "adamw": 3e-3, "amsgrad": 3e-3, "nadam": 3e-3,
    "adamax": 1e-2, "adagrad": 0.1, "adadelta": 2.0, "lion": 5e-4, "lamb": 2e-2, "lars": 2.0,
    "novograd": 2e-2,
}  # fmt: skip


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    mnist_data.add_arguments(parser)
    parser.add_argument("--optimizer", choices=RATES, default="rmsprop")
    parser.add_argument("--learning-rate", type=float, help="the peak of a cosine decay")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="the compute dtype; float16 brings a dynamic loss scale",
    )
    parser.add_argument("--microbatches", type=positive, default=1)
    parser.add_argument("--clip", type=float, metavar="NORM", help="the largest gradient norm")
    parser.add_argument("--epochs", type=positive, default=8)
    parser.add_argument("--batch-size", type=positive, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("mnist.png"), metavar="PNG")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    data = mnist_data.from_arguments(args)
    print(data.description)
    size = len(data.train["label"])
    steps = args.epochs * -(-size // args.batch_size)

    peak = RATES[args.optimizer] if args.learning_rate is None else args.learning_rate
    opt = getattr(js, args.optimizer)(js.schedules.cosine(peak, steps))
    if args.clip is not None:
        opt = js.clip(opt, global_norm=args.clip)
    trainer = js.Trainer(loss_fn, opt, compute_dtype=args.precision, microbatches=args.microbatches)
    init_key, dropout_key = jax.random.split(jax.random.key(args.seed))
    state = trainer.init(init_params(init_key), key=dropout_key)

    test = [jax.tree.map(lambda x, i=i: x[i : i + 500], data.test) for i in range(0, 10000, 500)]
    rng, losses, start = np.random.default_rng(args.seed), [], time.perf_counter()
    for _ in tqdm(range(args.epochs)):
        order = rng.permutation(size)
        for i in range(0, size, args.batch_size):
            batch = {k: x[order[i : i + args.batch_size]] for k, x in data.train.items()}
            state, metrics = trainer.step(state, batch)
            losses.append(metrics["loss"])
    jax.block_until_ready(state)
    seconds = time.perf_counter() - start
    print(f"Test accuracy {trainer.evaluate(state, test)['accuracy']:.2%} after {seconds:.0f} s")
    figure = Figure()
    figure.subplots().semilogy(jax.device_get(losses))
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
