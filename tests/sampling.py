"""Samples of test cases that change with each commit, so that over time all cases run.

Draw only from cases that are known to pass: `--exhaustive` runs them all. The seed is in pytest's
header, and `--seed` repeats a run. Both settings live in the environment, so that xdist's workers
and the processes that tests start agree on them.
"""

import collections
import inspect
import itertools
import os
import random
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

SEED = "JAXOPT_SUITE_SEED"
EXHAUSTIVE = "JAXOPT_SUITE_EXHAUSTIVE"


def commit(folder=Path(__file__).parent):
    """The short hash of git's HEAD, or "0" where there is no git or no repository."""
    command = ["git", "rev-parse", "HEAD"]
    try:
        return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.PIPE)[:7]
    except (OSError, subprocess.CalledProcessError):
        return "0"


def seed():
    if not os.environ.get(SEED):
        os.environ[SEED] = commit()
    return os.environ[SEED]


def exhaustive():
    return os.environ.get(EXHAUSTIVE, "") not in ("", "0")


def rotating(values, n, salt=""):
    """A list of `n` of the values, in their order. Of a dict it gives keys.

    Calls on the same values choose the same ones, and so share compilations, unless their `salt`
    differs.
    """
    values = _ordered(values)
    if exhaustive() or n >= len(values):
        return values
    chosen = random.Random(f"{seed()} {salt}").sample(range(len(values)), n)
    return [values[index] for index in sorted(chosen)]


def every_nth(values, n):
    """A sample that is spread evenly over a list, from a start that depends on the seed."""
    start = random.Random(seed()).randrange(min(n, len(values)) or 1)
    return values[start::n]


def halved(items):
    """Pytest's items, with only half of the cases of each test that is marked `halved`."""
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("halved"):
            cases[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for name, own in cases.items():
        left_out |= set(own) - set(rotating(own, (len(own) + 1) // 2, salt=name))
    return [item for item in items if item not in left_out]


def covering(*, valid=None, strength=2, **axes):
    """Like stacked `parametrize` marks, with just enough cases to hold every pair of values.

        @covering(
            name=list(RULES),
            dtype=["float32", "bfloat16"],
            wrap={"bare": lambda opt: opt, "clipped": clip},
            valid=lambda name, dtype: (name, dtype) != ("soap", "bfloat16"),
        )
        def test_something(name, dtype, wrap): ...

    Args:
        valid: Says which cases exist. It takes any of the test's arguments by name.
        strength: With 1, each value occurs but not each pair, so there are only as many cases as
            the longest axis has values. Use it for two axes, whose pairs are their whole product.
        **axes: The values of each argument. Of a dict the test gets the values, and the keys name
            the cases; pass `list(a_dict)` to get the keys. An axis named `each_platform` goes to
            that fixture.
    """

    def decorate(test):
        cases = covering_cases(axes, valid, strength, salt=test.__qualname__)
        rows = [pytest.param(*case.values(), id=label) for label, case in cases]
        fixtures = [name for name in axes if name == "each_platform"]
        return pytest.mark.parametrize(list(axes), rows, indirect=fixtures)(test)

    return decorate


def covering_cases(axes, valid=None, strength=2, salt=""):
    """The cases of `covering`, as a list of (label, arguments)."""
    labelled = [_labelled(name, values) for name, values in axes.items()]

    def label(row):
        return "-".join(axis[index][0] for axis, index in zip(labelled, row, strict=True))

    def arguments(row):
        return {name: axis[index][1] for name, axis, index in zip(axes, labelled, row, strict=True)}

    rows = list(itertools.product(*(range(len(axis)) for axis in labelled)))
    if valid is not None:
        names = list(inspect.signature(valid).parameters)
        rows = [row for row in rows if valid(**{name: arguments(row)[name] for name in names})]
    if not rows:
        raise ValueError(f"{salt}: there is no valid case of {', '.join(axes)}")
    if not exhaustive():
        random.Random(f"{seed()} {salt}").shuffle(rows)
        rows = sorted(_cover(rows, min(strength, len(axes))))
    return [(label(row), arguments(row)) for row in rows]


def _cover(rows, strength):
    """Greedily, rows that between them hold every combination of `strength` values."""
    combinations = {row: set(itertools.combinations(enumerate(row), strength)) for row in rows}
    covered = set()
    for gain in range(len(combinations[rows[0]]), 0, -1):
        for row in rows:
            if len(combinations[row] - covered) >= gain:
                covered |= combinations[row]
                yield row


def _ordered(values):
    if isinstance(values, set | frozenset):
        raise TypeError("A set's order differs between processes. Pass sorted(values).")
    return list(values)


def _labelled(name, values):
    if isinstance(values, Mapping):
        return [(str(key), value) for key, value in values.items()]
    return [(_label(name, index, value), value) for index, value in enumerate(_ordered(values))]


def _label(name, index, value):
    if value is None or isinstance(value, bool):
        return f"{name}={value}"
    if isinstance(value, str | int | float):
        return str(value)
    return getattr(value, "__name__", f"{name}{index}")
