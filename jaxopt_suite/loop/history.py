"""Steps' metrics, summed up into rows of plain data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_suite.core.tree import PyTree, leaves_with_paths, show

Row = dict[str, Any]
Table = dict[str, list[Any]]
History = dict[str, Table]
"""The tables `"train"` and `"eval"`, each a dict of columns of one length."""

_LATEST = ("learning_rate", "loss_scale")
_FLAGS = ("skipped", "empty")


def on_host(metrics: PyTree) -> dict[str, np.ndarray]:
    """The metrics as NumPy arrays in a flat dict. Nested names are joined with `/`."""
    if not all(hasattr(x, "dtype") for x in metrics.values()):
        metrics = {show(path): x for path, x in leaves_with_paths(metrics) if x is not None}
    if taken := [name for name in ("step", "epoch") if name in metrics]:
        raise ValueError(f"fit: the history has its own column {taken[0]!r}; rename your metric")
    return {name: np.asarray(x, np.float64) for name, x in metrics.items()}


def has_trained(metrics: Mapping[str, np.ndarray]) -> bool:
    """False for a step that was non-finite, or whose batch had weight 0."""
    return not any(metrics.get(flag) for flag in _FLAGS)


def append(table: Table, row: Row) -> None:
    """Add a row. Where the table and the row differ in their columns, the gaps are NaN."""
    length = len(table["step"])
    for name in row:
        if name not in table:
            table[name] = [math.nan] * length
    for name, column in table.items():
        column.append(row.get(name, math.nan))


class Window:
    """The steps since the last row of the training table."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {"steps": 0, "skipped": 0, "counted": 0, "sums": {}}
        self.steps = saved["steps"]
        self._skipped, self._counted = saved["skipped"], saved["counted"]
        self._sums = {name: np.asarray(x) for name, x in saved["sums"].items()}

    def add(self, metrics: Mapping[str, np.ndarray]) -> None:
        counts = has_trained(metrics)
        self.steps += 1
        self._skipped += bool(metrics["skipped"])
        self._counted += counts
        for name, value in metrics.items():
            if name in _LATEST:
                self._sums[name] = value
            elif name not in _FLAGS:
                part = value if counts else np.zeros_like(value)
                self._sums[name] = self._sums.get(name, 0) + part

    def row(self) -> Row:
        """Means over the steps that trained, the latest rate and scale, and the number skipped."""
        count = self._counted or math.nan
        row = {k: (x if k in _LATEST else x / count).tolist() for k, x in self._sums.items()}
        return {"loss": row.pop("loss"), **row, "skipped": self._skipped}

    def saved(self) -> dict[str, Any]:
        """JSON-ready data from which the constructor makes this window again."""
        sums = {name: x.tolist() for name, x in self._sums.items()}
        return {
            "steps": self.steps,
            "skipped": self._skipped,
            "counted": self._counted,
            "sums": sums,
        }
