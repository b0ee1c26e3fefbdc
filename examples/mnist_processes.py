"""Run mnist_mesh.py in several CPU processes on this machine, as it would run on several hosts."""

import argparse
import multiprocessing.connection
import os
import signal
import socket
import sys
import traceback

import jax
import mnist_data
import mnist_mesh
from mnist import Parser, count


def work(args: argparse.Namespace, address: str, index: int) -> None:
    jax.config.update("jax_platforms", "cpu")  # Or each would claim all the accelerators.
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    jax.distributed.initialize(
        address,
        args.processes,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    try:
        mnist_mesh.train(args)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait minutes for the other processes.


def main() -> None:
    parser = Parser(description=__doc__)
    mnist_mesh.add_arguments(parser, cpu_devices=1)
    parser.add_argument("--processes", type=count, default=2)
    args = parser.parse_args()
    mnist_data.from_arguments(args)  # Any download, or complaint about the data, happens once.
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=work, args=(args, address, i)) for i in range(args.processes)]
    for worker in workers:
        worker.start()
    try:
        running = {worker.sentinel: worker for worker in workers}
        while running:
            worker = running.pop(multiprocessing.connection.wait(running)[0])
            worker.join()
            if worker.exitcode:
                sys.exit(f"error: process {workers.index(worker)} ended with {worker.exitcode}")
    finally:  # After one has failed, the others would wait for it.
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    main()
