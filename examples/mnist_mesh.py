"""Train the MNIST CNN on every device that JAX finds, in one process or across a cluster."""

import argparse

import jax
import mnist_data
from mnist import Parser, count
from mnist_model import init_params, loss_fn
from processes import say

import jaxopt_suite as js


def add_arguments(parser: argparse.ArgumentParser, cpu_devices: int) -> None:
    mnist_data.add_arguments(parser)
    parser.add_argument("--shard", choices=["optimizer", "parameters"], help="what else to split")
    parser.add_argument("--per-device", action="store_true", help="reduce gradients once per step")
    parser.add_argument("--microbatches", type=count, default=1)
    parser.add_argument("--epochs", type=count, default=8)
    parser.add_argument("--steps", type=count, help="train on this many batches, not for --epochs")
    parser.add_argument("--batch-size", type=count, default=64, help="over all devices")
    parser.add_argument(
        "--cpu-devices",
        type=count,
        default=cpu_devices,
        metavar="N",
        help="how many devices each process simulates if it finds no accelerator",
    )


def train(args: argparse.Namespace) -> None:
    data, mesh = mnist_data.from_arguments(args), js.parallel.data_mesh()
    say(data.description)
    say(f"Devices: {mesh.size} ({jax.default_backend()}). Processes: {jax.process_count()}.")
    batches = js.batches(data.train, args.batch_size, seed=0)  # Each process gets its own part.
    steps = args.steps or args.epochs * len(batches)

    trainer = js.Trainer(
        loss_fn,
        js.rmsprop(js.schedules.cosine(2e-3, steps)),
        microbatches=args.microbatches,
        mesh=mesh,
        shard=args.shard,
        per_device=args.per_device,
    )
    # Given a function, each device makes only the part of the weights that it keeps.
    state = trainer.init(lambda: init_params(jax.random.key(0)), key=jax.random.key(1))
    for name, tree in {"weights": state.params, "optimizer state": state.opt_state}.items():
        held = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(tree))
        say(f"Each device holds {held / 1e3:.0f} kB of {name}")

    test = js.batches(data.test, 400)
    state, history = js.fit(trainer, state, batches, steps=steps, eval_data=test)
    say(f"Test accuracy {history['eval']['accuracy'][-1]:.2%} after {steps:,} steps")


def main() -> None:
    parser = Parser(description=__doc__)
    add_arguments(parser, cpu_devices=4)
    parser.add_argument(
        "--cluster",
        action="store_true",
        help="join the other processes of a Slurm or Open MPI job, or of a TPU pod",
    )
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.cluster:
        jax.distributed.initialize()
    train(args)


if __name__ == "__main__":
    main()
