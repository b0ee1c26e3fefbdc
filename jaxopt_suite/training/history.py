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


def on_host(metrics: PyTree) -> dict[str, np.ndarray]:
    """The metrics as NumPy arrays in a flat dict. Nested names are joined with `/`."""
    if not all(hasattr(x, "dtype") for x in metrics.values()):
        metrics = {show(path): x for path, x in leaves_with_paths(metrics) if x is not None}
    if taken := [name for name in ("step", "epoch") if name in metrics]:
        raise ValueError(f"fit: the history has its own column {taken[0]!r}; rename your metric")
    return {name: np.asarray(x, np.float64) for name, x in metrics.items()}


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
        saved = saved or {"steps": 0, "skipped": 0, "sums": {}}
        self.steps, self._skipped = saved["steps"], saved["skipped"]
        self._sums = {name: np.asarray(x) for name, x in saved["sums"].items()}

    def add(self, metrics: Mapping[str, np.ndarray]) -> None:
        skipped = bool(metrics["skipped"])
        self.steps += 1
        self._skipped += skipped
        for name, value in metrics.items():
            if name in _LATEST:
                self._sums[name] = value
            elif name != "skipped":
                part = np.zeros_like(value) if skipped else value
                self._sums[name] = self._sums.get(name, 0) + part

    def row(self) -> Row:
        """Means over the finite steps, the latest rate and scale, and the number skipped."""
        finite = (self.steps - self._skipped) or math.nan
        row = {k: (x if k in _LATEST else x / finite).tolist() for k, x in self._sums.items()}
        return {"loss": row.pop("loss"), **row, "skipped": self._skipped}

    def saved(self) -> dict[str, Any]:
        """JSON-ready data from which the constructor makes this window again."""
        sums = {name: x.tolist() for name, x in self._sums.items()}
        return {"steps": self.steps, "skipped": self._skipped, "sums": sums}
