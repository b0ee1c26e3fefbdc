"""Work whose outcome every process must share, so that none is left waiting for another."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxopt_suite.checkpoint.errors import CheckpointError, DamagedCheckpointError
from jaxopt_suite.parallel.exchange import allgather

_KINDS = (DamagedCheckpointError, CheckpointError, FileNotFoundError, OSError, Exception)


def on_each(work: Callable[[], Any]) -> list[Any]:
    """Each process's result, as JSON data. If any process raises, all do."""
    if jax.process_count() == 1:
        return [work()]
    try:
        outcome = json.dumps({"result": work()})
    except Exception as error:
        kind = next(i for i, kind in enumerate(_KINDS) if isinstance(error, kind))
        _exchange(json.dumps({"kind": kind, "message": str(error)}))
        raise
    outcomes = _exchange(outcome)
    for process, other in enumerate(outcomes):
        if "result" not in other:
            raise _KINDS[other["kind"]](f"in process {process}: {other['message']}")
    return [other["result"] for other in outcomes]


def on_first(work: Callable[[], Any]) -> Any:
    """The result of work that only process 0 does."""
    return on_each(work if jax.process_index() == 0 else lambda: None)[0]


def _exchange(text: str) -> list[Any]:
    longest = allgather(np.array(len(text), np.int32)).max()
    size = 1 << max(8, int(longest).bit_length())  # Few sizes, so few compilations.
    padded = np.frombuffer(text.ljust(size).encode(), np.uint8)
    return [json.loads(row.tobytes()) for row in allgather(padded)]
