"""Real processes, killed at random moments or refused their writes.

`KILLS=20 pytest tests/test_kill.py` kills each kind of run that many times; by default it is 3.
"""

import functools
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
from tests.children import PATIENCE, children
from tests.fit_support import bits, logged

KILLS = int(os.environ.get("KILLS", "3"))
LONGEST_CHAIN = 10
CHAINS = [min(LONGEST_CHAIN, KILLS - done) for done in range(0, KILLS, LONGEST_CHAIN)]
STEPS = 60 * (CHAINS[0] + 1)


def finish(processes, folder):
    with children(processes, kill_work.train, folder, STEPS, 0) as group:
        results = [child.last_word() for child in group]
        assert [child.process.exitcode for child in group] == [0] * processes
    outcomes = [(bits(state), repr(history)) for state, history in results]  # NaN is not NaN.
    assert outcomes.count(outcomes[0]) == processes
    return outcomes[0], *results[0]


@functools.cache
def uninterrupted(processes):
    outcome, state, history = finish(processes, None)
    assert js.skipped_count(state) > 0, "the loss scale should have overflowed"
    assert len(set(history["train"]["learning_rate"])) > 2, "the plateau should have been reached"
    return outcome


def is_saving(folder):
    return any(folder.glob("saved/.partial-*"))


@pytest.mark.parametrize("chain", range(len(CHAINS)))
@pytest.mark.parametrize("processes", [1, 2], ids=["one", "two"])
def test_after_kill_9_the_run_ends_with_the_same_bits(processes, chain, tmp_path):
    rng, torn = random.Random(f"{processes} {chain}"), 0
    for kill in range(CHAINS[chain]):
        with children(processes, kill_work.train, tmp_path, STEPS, 0.05) as group:
            left_over = set(tmp_path.glob("saved/.partial-*"))
            target = 40 * kill + rng.randrange(15, 40)
            while group[0].receive() < target:
                pass
            if kill % 2:
                time.sleep(rng.uniform(0, 0.2))
            else:
                deadline = time.monotonic() + PATIENCE
                while set(tmp_path.glob("saved/.partial-*")) <= left_over:
                    assert time.monotonic() < deadline
                    time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.05) * (kill > 0))
            for child in rng.sample(group, processes):
                child.process.kill()
                child.process.join()
                time.sleep(rng.uniform(0, 0.05))
            assert -signal.SIGKILL in [child.process.exitcode for child in group]
        torn += is_saving(tmp_path)
        print(f"kill {kill}: saved {js.checkpoint.steps(tmp_path / 'saved')}, torn so far {torn}")
    assert torn, "no kill fell in a save"
    assert 0 < js.checkpoint.steps(tmp_path / "saved")[-1] < STEPS

    outcome, state, history = finish(processes, tmp_path)
    assert outcome == uninterrupted(processes)
    assert not is_saving(tmp_path)
    for table in ("train", "eval"):
        steps, values = zip(*logged(tmp_path / "logs")[f"{table}/loss"], strict=True)
        assert list(steps) == history[table]["step"]
        np.testing.assert_array_equal(values, np.float32(history[table]["loss"]))
    assert bits(js.checkpoint.restore(tmp_path / "saved", kill_work.setup()[1])) == bits(state)


def test_sigterm_to_one_process_saves_and_stops_both(tmp_path):
    with children(2, kill_work.train, tmp_path, STEPS, 0.05) as group:
        while (seen := group[1].receive()) < 14:
            pass
        group[1].process.terminate()
        for child in group:
            child.last_word()
        assert [child.process.exitcode for child in group] == [143, 143]
    assert seen < js.checkpoint.steps(tmp_path / "saved")[-1] < STEPS
    assert finish(2, tmp_path)[0] == uninterrupted(2)


@pytest.mark.parametrize(
    ("processes", "how", "reason"),
    [(1, "full", "File too large"), (2, "full", "File too large"), (1, "read-only", "Permission")],
)
def test_a_refused_write_is_a_clear_error_and_loses_nothing(processes, how, reason):
    with tempfile.TemporaryDirectory() as name:  # Unlike `tmp_path`, others may look into this.
        folder = Path(name)
        with children(processes, kill_work.save_where_refused, folder, how) as group:
            errors = [error for child in group for error in child.last_word()]
        assert len(errors) == 2 * processes
        for error in errors:
            assert f"cannot save a checkpoint in {folder.resolve()}: " in error
            assert reason in error
            assert error.count("cannot save") == 1
        assert [path.name for path in folder.iterdir() if path.is_dir()] == ["step_00000000"]
        state = kill_work.setup()[1]
        assert bits(js.checkpoint.restore(folder, state)) == bits(state)
