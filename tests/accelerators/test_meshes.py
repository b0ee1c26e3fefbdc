"""A scanned decoder on meshes of several axes."""

import pytest

from benchmarks.accelerators import meshes
from tests.accelerators.support import each_chip
from tests.sampling import rotating

LAYOUTS = [("hand", True), ("Trainer", True), ("Trainer", False)]


@each_chip
@pytest.mark.parametrize(("by", "pinned"), rotating(LAYOUTS, 1))
def test_fsdp_costs_what_a_step_sharded_by_hand_does(chip, by, pinned):
    ours, theirs = meshes.fsdp(chip, by, pinned).counts, meshes.fsdp(chip, "optax").counts
    assert 0 < ours.sent <= 1.001 * theirs.sent
    for name in ("peak", "moved"):
        assert 0 < getattr(ours, name) <= 1.05 * getattr(theirs, name), name
    stacks = [x.shape[1:] for x in meshes.SMALL.shapes()["layers"].values()]
    halves = {
        (a // i, b // j) for a, b in (s for s in stacks if len(s) == 2) for i, j in [(1, 2), (2, 1)]
    }
    gathers = [c for c in ours.collectives if c.kind == "all-gather"]
    assert any(c.repeats == meshes.SMALL.layers for c in gathers)
    assert not [
        c
        for c in gathers
        if c.shape[0] == meshes.SMALL.layers and c.shape[1:] in {*stacks, *halves}
    ]


@each_chip
def test_a_pipeline_holds_its_share_and_recomputation_lowers_its_peak(chip):
    with_remat, without = (meshes.pipeline(chip, 4, remat=remat) for remat in (True, False))
    weights = sum(x.size for x in meshes.SMALL.shapes()["layers"].values())
    assert with_remat.layers == 12 * weights / 4
    assert with_remat.counts.peak < 0.7 * without.counts.peak


@each_chip
def test_a_70b_decoder_fits_256_chips_of_16_gb(chip):
    assert 12 * 70e9 / 256 < meshes.large(chip).counts.peak < 16e9
