"""Averaging the steps' metrics into the rows of the history."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_suite.core.tree import PyTree, leaves_with_paths, show
from jaxopt_suite.step.packing import MetricsLayout, PackedMetrics

Row = dict[str, Any]
Table = dict[str, list[Any]]
History = dict[str, Table]
"""The tables `"train"` and `"eval"`, each a dict of columns of one length."""

_LATEST = ("learning_rate", "loss_scale")
_FLAGS = ("skipped", "empty")


def on_host(metrics: PyTree) -> dict[str, np.ndarray]:
    """The metrics as NumPy arrays in a flat dict. Nested names are joined with `/`."""
    if not all(isinstance(name, str) and hasattr(x, "dtype") for name, x in metrics.items()):
        leaves = [(show(path), x) for path, x in leaves_with_paths(metrics) if x is not None]
        metrics = dict(leaves)
        if len(metrics) < len(leaves):
            ((name, _),) = collections.Counter(name for name, _ in leaves).most_common(1)
            raise ValueError(f"fit: two metrics would share the column {name!r}; rename one")
    if taken := [name for name in ("step", "epoch") if name in metrics]:
        raise ValueError(f"fit: the history has its own column {taken[0]!r}; rename your metric")
    return {name: np.asarray(x, np.float64) for name, x in metrics.items()}


def of_each_step(metrics: PyTree, count: int) -> list[Row]:
    """The metrics of a call's `count` steps, with each scalar as a Python float."""
    if not isinstance(metrics, PackedMetrics):
        return [{name: x if x.ndim else float(x) for name, x in on_host(metrics).items()}]
    names = _names(metrics.layout)
    return [dict(zip(names, row, strict=True)) for row in metrics.rows(count)]


@functools.lru_cache(32)
def _names(layout: MetricsLayout) -> list[str]:
    return [*on_host(layout.structure.unflatten([np.float32(0)] * len(layout.shapes)))]


def as_row(metrics: PyTree) -> Row:
    return {name: x.tolist() for name, x in on_host(metrics).items()}


def has_trained(metrics: Row) -> bool:
    """False for a step that was skipped, or whose batch had weight 0."""
    return not any(map(metrics.get, _FLAGS))


def append(table: Table, row: Row) -> None:
    """Add a row. Where the table and the row differ in their columns, the gaps are NaN."""
    for column in table.values():
        column.append(math.nan)
    amend(table, row)


def last_row(table: Table) -> Row:
    return {name: column[-1] for name, column in table.items()}


def amend(table: Table, values: Row) -> None:
    """Write these values into the last row."""
    for name, value in values.items():
        if name not in table:
            table[name] = [math.nan] * len(table["step"])
        table[name][-1] = value


@dataclasses.dataclass
class Window:
    """The steps since the last row of the training table. `counted` of them have trained.

    Attributes:
        sums: For each metric, the sum over the steps that trained, or else the row's value.
        final: The metrics for which it is the row's value.
    """

    steps: int = 0
    skipped: int = 0
    counted: int = 0
    sums: dict[str, Any] = dataclasses.field(default_factory=dict)
    final: list[str] = dataclasses.field(default_factory=lambda: [*_LATEST])

    def __post_init__(self) -> None:
        self.sums = {
            name: np.array(x) if isinstance(x, list) else x for name, x in self.sums.items()
        }

    def add(self, metrics: Row, combined: Mapping[str, str]) -> None:
        """Add a step. `combined` has the metrics whose row is a `"sum"` or a `"max"`."""
        counts, sums = has_trained(metrics), dict(self.sums)
        for name, value in metrics.items():
            if name in _LATEST:
                sums[name] = value
            elif combined.get(name) == "max":  # A spike must show, though its step was skipped.
                finite = np.where(np.isfinite(value), value, np.nan)
                sums[name] = np.fmax(sums.get(name, np.nan), finite)
            elif name not in _FLAGS:
                shape = getattr(value, "shape", ())
                if (before := getattr(sums.get(name, value), "shape", ())) != shape:
                    raise ValueError(
                        f"fit: the metric {name!r} had shape {before}, and now has {shape}. A "
                        "metric must be a mean over the examples."
                    )
                if not (counts or (name == "spike" and name in combined)):
                    value = np.zeros(shape)
                sums[name] = sums.get(name, 0) + value
        self.sums, self.final = sums, [*_LATEST, *combined]
        self.steps += 1
        self.skipped += bool(metrics["skipped"])
        self.counted += counts

    def row(self) -> Row:
        """Means over the steps that trained, the latest rate and scale, and the number skipped."""
        count = self.counted or math.nan
        final = set(self.final)
        row = {k: _plain(x if k in final else x / count) for k, x in self.sums.items()}
        return {"loss": row.pop("loss"), **row, "skipped": self.skipped}

    def saved(self) -> dict[str, Any]:
        """The constructor's arguments as JSON data."""
        return vars(self) | {"sums": {name: _plain(x) for name, x in self.sums.items()}}


def _plain(x: Any) -> Any:
    return x if type(x) is float else x.tolist()
