"""Check and time jaxopt_suite on this machine's card, and write a Markdown report.

The command's own process never imports JAX, so it holds none of the card's memory and outlives
whatever goes wrong there. Each section is a module whose `section(small)` gives a `Section`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class Result(NamedTuple):
    """A job's rows in its section's table, and whether its numbers are right."""

    rows: Sequence[Sequence[str]]
    ok: bool = True


class Section(NamedTuple):
    """A paragraph, a table's columns, and the named jobs that fill it, most important first."""

    note: str
    columns: Sequence[str]
    jobs: Mapping[str, Callable[[], Result]]
