"""Noticing that a resumed run's data is not in the order of the run that was saved."""

import itertools
import warnings
import zlib
from collections.abc import Iterable, Iterator

import jax

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.parallel.processes import array_checksum

_ADVICE = (
    "Training goes on, but not as the unbroken run would have. Use js.batches or an iterator with "
    "get_state and set_state, or seed the order from run.epoch in a callback's on_start and "
    "on_epoch_start."
)


def fingerprint(batch: PyTree) -> int:
    """A checksum of the part of a batch that this process holds."""
    sums = [
        array_checksum(x if getattr(x, "is_fully_addressable", True) else x.addressable_data(0))
        for x in jax.tree.leaves(batch)
    ]
    return zlib.crc32(repr(sums).encode())


def check_last(batch: PyTree, saved: int | None) -> None:
    """Warn unless `batch`, the last one skipped, is the last that the saved run trained on."""
    if saved is not None and fingerprint(batch) != saved:
        message = (
            "fit: the data, skipped forward to the checkpoint, gave other batches than before."
        )
        warnings.warn(f"{message} {_ADVICE}", stacklevel=2)


def open_later_pass(data: Iterable[PyTree], first_ever: int) -> Iterator[PyTree]:
    """`iter(data)`, with a warning if it shuffles by itself and is back at its first order."""
    for is_retry in (False, True):
        iterator = iter(data)
        head = list(itertools.islice(iterator, 1))
        if fingerprint(head) != first_ever:
            if is_retry:
                message = "fit: the data reshuffles on each pass, and has lost its count of passes."
                warnings.warn(f"{message} {_ADVICE}", stacklevel=2)
            break
    return itertools.chain(head, iterator)
