"""Child processes that start at once, being forked from one that has imported everything."""

import concurrent.futures
import contextlib
import multiprocessing
import socket

import jax

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["jaxopt_suite", "tensorstore", "tensorboardX"])
PATIENCE = 300


class Child:
    """`work(send, *arguments)` in a process with two devices. It reports through `send`."""

    def __init__(self, work, arguments, cluster):
        self._pipe, theirs = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_main, args=(work, theirs, arguments, cluster))
        self.process.start()
        theirs.close()

    def receive(self):
        assert self._pipe.poll(PATIENCE), "the child is silent"
        return self._pipe.recv()

    def last_word(self):
        """What it sent last before it ended."""
        word = None
        with contextlib.suppress(EOFError):
            while True:
                word = self.receive()
        self.process.join(PATIENCE)
        return word

    def close(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


@contextlib.contextmanager
def children(count, work, *arguments):
    """`count` children, which make one JAX cluster on this machine if there are several."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Child(work, arguments, (address, count, i))))
            for i in range(count)
        ]


def last_words(group):
    """Each child's. They are heard at once, since none can end while another waits to be heard."""
    with concurrent.futures.ThreadPoolExecutor(len(group)) as pool:
        return list(pool.map(Child.last_word, group))


def _main(work, pipe, arguments, cluster):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)  # Each child compiles anew.
    address, count, index = cluster
    if count > 1:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    try:
        work(pipe.send, *arguments)
    finally:
        jax.distributed.shutdown()
