"""A run's history in files that its checkpoints share, so that a save writes only the new rows.

The manifest holds the latest rows, and the names of the files that hold those before them.
"""

import dataclasses
import functools
import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from jaxopt_suite.checkpoint import checksums

_ROWS = 1000
_MERGED = 16  # So many files of one size become one, so the list of files stays short.

Columns = dict[tuple[str, str], list[Any]]


@dataclasses.dataclass(frozen=True)
class Segment:
    """Some consecutive values of each column. Its `level` counts the merges that made it."""

    name: str
    level: int
    columns: Columns

    def content(self) -> bytes:
        rows = [[table, column, values] for (table, column), values in self.columns.items()]
        return json.dumps({"level": self.level, "columns": rows}, default=as_json).encode()

    @functools.cached_property
    def digest(self) -> str:
        return checksums.digest(self.content())

    @classmethod
    def parse(cls, name: str, content: bytes) -> "Segment":
        found = json.loads(content)
        return cls(name, found["level"], {(t, c): values for t, c, values in found["columns"]})


def split(
    history: Mapping[str, Any], segments: Sequence[Segment], *, may_be_edited: bool
) -> tuple[list[Segment], dict[str, Any]]:
    """The segments for `history`, which begin like the earlier `segments`, and the rest of it."""
    columns = _columns(history)
    starts, kept = dict.fromkeys(columns, 0), list[Segment]()
    for segment in segments:
        parts = segment.columns.items()
        if may_be_edited and any(
            k not in columns or columns[k][starts[k] : starts[k] + len(x)] != x for k, x in parts
        ):
            break
        starts |= {key: starts[key] + len(values) for key, values in parts}
        kept.append(segment)
    rest = {key: values[starts[key] :] for key, values in columns.items()}
    if max(map(len, rest.values()), default=0) >= _ROWS:
        kept.append(_new(0, rest))
        rest = {key: [] for key in rest}
        while len(last := kept[-_MERGED:]) == _MERGED and last[0].level == last[-1].level:
            kept[-_MERGED:] = [_new(last[0].level + 1, _joined(last))]
    return kept, _with_columns(history, rest)


def whole(rest: Mapping[str, Any], segments: Sequence[Segment]) -> dict[str, Any]:
    """The inverse of `split`."""
    return _with_columns(rest, {(t, c): x + rest[t][c] for (t, c), x in _joined(segments).items()})


def latest(rest: Mapping[str, Any]) -> dict[str, Any]:
    """The rows that are whole without the segments."""
    columns = _columns(rest)
    rows = {
        table: min(len(x) for (t, _), x in columns.items() if t == table) for table, _ in columns
    }
    return _with_columns(rest, {k: x[len(x) - rows[k[0]] :] for k, x in columns.items()})


def as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"extra must be JSON data, but it holds a {type(value).__name__}")


def _columns(history: Mapping[str, Any]) -> Columns:
    return {
        (name, column): values
        for name, table in history.items()
        if name in ("train", "eval")
        for column, values in table.items()
        if isinstance(column, str) and isinstance(values, list)
    }


def _new(level: int, columns: Columns) -> Segment:
    return Segment(f"{checksums.SHARED}/{uuid.uuid4().hex}.json", level, columns)


def _joined(segments: Sequence[Segment]) -> Columns:
    columns: Columns = {}
    for segment in segments:
        for key, values in segment.columns.items():
            columns.setdefault(key, []).extend(values)
    return columns


def _with_columns(history: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    tables = {name: dict(history[name]) for name, _ in columns}
    for (name, column), values in columns.items():
        tables[name][column] = values
    return {**history, **tables}
