"""Real processes, killed at random moments or refused their writes.

`KILLS=20 pytest tests/loop/test_kill.py` kills each kind of run that many times; by default twice.
"""

import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import jaxopt_suite as js
from tests import kill_work
from tests.children import PATIENCE, children, last_words
from tests.fit_support import bits, logged

pytestmark = pytest.mark.cpu

KILLS = int(os.environ.get("KILLS", "2"))
STEPS = 25 * KILLS + 80


def finish(processes, folder):
    with children(processes, kill_work.train, folder, STEPS, 0) as group:
        results = last_words(group)
        assert [child.process.exitcode for child in group] == [0] * processes
    outcomes = [(bits(state), repr(history)) for state, history in results]  # NaN is not NaN.
    assert outcomes.count(outcomes[0]) == processes
    return outcomes[0], *results[0]


def uninterrupted(processes):
    outcome, state, history = finish(processes, None)
    assert js.skipped_count(state) > 0, "the loss scale should have overflowed"
    assert len(set(history["train"]["learning_rate"])) > 2, "the plateau should have been reached"
    return outcome


def partial_saves(folder):
    return set(folder.glob("saved/.partial-*"))


def start_and_kill(processes, folder, number):
    """Kill the run in or just after a save if `number` is even, and else at any moment."""
    rng, left_over = random.Random(f"{processes} {number}"), partial_saves(folder)
    with children(processes, kill_work.train, folder, STEPS, 0.05) as group:
        target = group[0].receive() + rng.randrange(5, 25)
        while group[0].receive() < target:
            pass
        if number % 2:
            time.sleep(rng.uniform(0, 0.2))
        else:
            deadline = time.monotonic() + PATIENCE
            while partial_saves(folder) <= left_over:
                assert time.monotonic() < deadline
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.05) * (number > 0))
        for child in rng.sample(group, processes):
            child.process.kill()
            child.process.join()
            time.sleep(rng.uniform(0, 0.05))
        assert -signal.SIGKILL in [child.process.exitcode for child in group]
    return bool(partial_saves(folder) - left_over)


def start_and_terminate(processes, folder):
    with children(processes, kill_work.train, folder, STEPS, 0.05) as group:
        seen = group[-1].receive()
        group[-1].process.terminate()  # SIGTERM to one is to save and stop them all.
        last_words(group)
        assert [child.process.exitcode for child in group] == [143] * processes
    # A lone process discards a batch that it read after the signal, so it may stop where it was.
    earliest = seen if processes == 1 else seen + 1
    assert earliest <= js.checkpoint.steps(folder / "saved")[-1] < STEPS


def finish_and_compare(processes, folder):
    outcome, state, history = finish(processes, folder)
    assert outcome == uninterrupted(processes)
    assert not partial_saves(folder)
    for table in ("train", "eval"):
        steps, values = zip(*logged(folder / "logs")[f"{table}/loss"], strict=True)
        assert list(steps) == history[table]["step"]
        np.testing.assert_array_equal(values, np.float32(history[table]["loss"]))
    assert bits(js.checkpoint.restore(folder / "saved", kill_work.setup()[1])) == bits(state)


@pytest.mark.parametrize("processes", [1, 2], ids=["one", "two"])
def test_after_kill_9_and_sigterm_the_run_ends_with_the_same_bits(processes, tmp_path):
    in_a_save = [start_and_kill(processes, tmp_path, number) for number in range(KILLS)]
    assert any(in_a_save)
    start_and_terminate(processes, tmp_path)
    finish_and_compare(processes, tmp_path)


@pytest.mark.parametrize(
    ("processes", "how", "reason"),
    [(1, "full", "File too large"), (2, "full", "File too large"), (1, "read-only", "Permission")],
)
def test_a_refused_write_is_a_clear_error_and_loses_nothing(processes, how, reason):
    with tempfile.TemporaryDirectory() as name:  # Unlike `tmp_path`, others may look into this.
        folder = Path(name)
        with children(processes, kill_work.save_where_refused, folder, how) as group:
            errors = [error for word in last_words(group) for error in word]
        assert len(errors) == 2 * processes
        for error in errors:
            assert f"cannot save a checkpoint in {folder.resolve()}: " in error
            assert reason in error
            assert error.count("cannot save") == 1
        assert [path.name for path in folder.iterdir() if path.is_dir()] == ["step_00000000"]
        state = kill_work.setup()[1]
        assert bits(js.checkpoint.restore(folder, state)) == bits(state)
