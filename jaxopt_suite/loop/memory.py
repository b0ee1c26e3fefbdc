"""Holding a callback's memory to a form into which a checkpoint can be restored."""

from typing import Any

import numpy as np

from jaxopt_suite.checkpoint.names import named_leaves


class Form:
    """The leaves of the memory that a callback's `init` made."""

    def __init__(self, callback: str, memory: dict[str, Any]) -> None:
        self._callback = callback
        self._first = self._describe("init", memory)

    def check(self, event: str, memory: dict[str, Any]) -> None:
        now = self._describe(event, memory)
        for name in self._first | now:
            old, new = self._first.get(name, "absent"), now.get(name, "absent")
            if old != new and not (old == "a number" and new.endswith("[]")):
                raise ValueError(
                    f"{self._callback}.{event}: {name!r} in run.memory was {old} after init and is "
                    f"now {new}, so a run could not resume. Have init make every entry, with the "
                    "shape and dtype that it will keep."
                )

    def _describe(self, event: str, memory: dict[str, Any]) -> dict[str, str]:
        owner = f"{self._callback}.{event}"
        if not isinstance(memory, dict):
            raise TypeError(f"{owner}: the memory must be a dict, got {memory!r}")
        try:
            leaves = named_leaves(memory)
        except TypeError as error:
            raise TypeError(f"{owner}: in run.memory, {error}") from None
        return {leaf.name: _kind(leaf.value) for leaf in leaves if leaf.value is not None}


def _kind(value: Any) -> str:
    if isinstance(value, int | float | complex):
        return "a number"
    return f"{value.dtype}{list(np.shape(value))}"
