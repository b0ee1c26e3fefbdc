"""Running a function in several CPU processes on this machine, as it would run on several hosts."""

import multiprocessing.connection
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable

import jax


def launch(work: Callable[[], None], count: int, devices: int = 1) -> None:
    """Run `work` in `count` processes of one JAX cluster, and exit if any of them fails."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    spawn = multiprocessing.get_context("spawn")
    workers = [
        spawn.Process(target=_join, args=(work, address, count, i, devices)) for i in range(count)
    ]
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


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _join(work: Callable[[], None], address: str, count: int, index: int, devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")  # Or each would claim all the accelerators.
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    try:
        work()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait minutes for the other processes.
