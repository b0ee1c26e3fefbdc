"""What each of eight H100s sends in data-parallel training. Sizes are bytes per weight."""

import jax
import pytest

from benchmarks.accelerators.cases import CASES
from benchmarks.accelerators.models import CONVNET, CONVOLUTIONS, STACK
from tests.accelerators.support import H100, optaxs, ours
from tests.sampling import covering, rotating

ALL_REDUCE = 2 * 7 / 8 * 4  # Of one float32 number, around a ring.
SCALARS = 1e-4  # For the loss and the norms.
MICROBATCHES = {4: "4 micro-batches", 8: "8 micro-batches, bfloat16"}
LEFT_TO_XLA = {  # The peaks when XLA alone decides what to send, and when.
    "mlp": {4: 20.26, 8: 18.45, "parameters": 4.53},
    "decoder": {4: 17.45, 8: 18.50, "parameters": 5.30},
    "convnet": {4: 24.43, 8: 22.77, "parameters": 5.54},
}
HIGHER_PEAKS = {  # Each is just below the peak of optax's step by hand.
    "convnet/shard=optimizer, 4 micro-batches": 16.0,  # cuDNN needs the kernels transposed.
    "convnet/shard=parameters, bfloat16": 7.0,  # A gathered kernel is half of all the weights.
}
WITH_A_PEER = [name for name, case in CASES.items() if case.optax and 8 in case.devices]
WHOLE_STEPS = [name for name in CASES if name.split("/")[0] in ("step", *LEFT_TO_XLA)]


def size_of(params):
    return sum(x.size for x in jax.tree.leaves(params))


def for_statistics(microbatches):
    """Each micro-batch reduces two moments of each channel, and then their two gradients."""
    channels = sum(kernel[-1] for kernel, _ in CONVOLUTIONS.values())
    return microbatches * 4 * channels * ALL_REDUCE / size_of(CONVNET.params)


@covering(model=[*LEFT_TO_XLA], shard=[None, "optimizer"], microbatches=[*MICROBATCHES])
def test_gradients_travel_once_in_float32(model, shard, microbatches):
    counts = ours(name := f"{model}/shard={shard}, {MICROBATCHES[microbatches]}", H100, 8)
    statistics = for_statistics(microbatches) if model == "convnet" else 0
    assert ALL_REDUCE - SCALARS <= counts.sent - statistics <= 7.2
    assert counts.peak <= HIGHER_PEAKS.get(
        name, 13 if shard else LEFT_TO_XLA[model][microbatches] + 3
    )


@pytest.mark.parametrize("model", LEFT_TO_XLA)
def test_fsdp_needs_no_pinned_activations(model):
    counts = ours(name := f"{model}/shard=parameters, bfloat16", H100, 8)
    assert 0 < counts.sent <= 6
    assert round(counts.peak, 2) <= HIGHER_PEAKS.get(name, LEFT_TO_XLA[model]["parameters"])


def test_every_whole_step_on_eight_devices_has_a_peer():
    assert {name for name in WHOLE_STEPS if 8 in CASES[name].devices} <= {*WITH_A_PEER}


@pytest.mark.parametrize(
    "name",
    rotating([name for name in WITH_A_PEER if name in WHOLE_STEPS], 2)
    + rotating([name for name in WITH_A_PEER if name not in WHOLE_STEPS], 1),
)
def test_we_send_no_more_than_optax_sharded_by_hand(name):
    counts, theirs = ours(name, H100, 8), optaxs(name, H100, 8)
    allowed = theirs.sent + SCALARS
    if name == "wrappers/clip by adaptive":  # A norm is three sums, so that none overflows.
        allowed += 2 * theirs.sent
    if name == "step/smallest, muon":  # Optax orthogonalises every matrix on every device.
        assert counts.flops < theirs.flops / 3
        allowed += 7 / 8 * 2 * size_of(STACK.params["layers"]) / size_of(STACK.params)
    assert counts.sent <= allowed
