"""A sparse step touches its rows and nothing else, in the same order in every run."""

import functools

import pytest

from benchmarks import hlo
from benchmarks.accelerators.cases import CASES
from benchmarks.accelerators.compilers import mesh_of
from benchmarks.accelerators.counts import count
from tests.accelerators.support import H100, TPU

STEPS = [
    *[(name, chip) for name in ("float32", "rows of 16", "smallest") for chip in (H100, TPU)],
    ("4 micro-batches", H100),
    ("rows of 64", H100),  # A TPU copies a table of this width.
]
pytestmark = pytest.mark.parametrize(("name", "chip"), STEPS)


@functools.cache
def program(name, chip):
    case = CASES[f"sparse/{name}"]
    return case.build(mesh_of(chip), case.ours).compile()


def test_no_pass_over_the_table_and_no_loop(name, chip):
    counts = count(program(name, chip))
    held = counts.peak - counts.scratch  # The table is a third of this, or more.
    assert counts.moved < held / 10
    assert counts.scratch < held / 50
    assert (counts.conditionals, counts.loops) == (0, "micro-batches" in name)


def test_no_scatter_has_two_writers_to_a_row(name, chip):
    scatters = [x for x in hlo.parse(program(name, chip)).walk() if x.op == "scatter"]
    assert len(scatters) >= 3  # The weights and both moments.
    for scatter in scatters:
        assert "unique_indices=true" in scatter.attributes
        assert "indices_are_sorted=true" in scatter.attributes
