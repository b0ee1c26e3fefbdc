"""Real processes, killed at random moments or refused their writes.

`KILLS=20 pytest --slow tests/loop/test_kill.py` kills each kind of run 20 times, and not twice.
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
from jaxopt_suite.checkpoint.stores import open_store
from tests import kill_work, places
from tests.children import children, last_words
from tests.fit_support import bits, logged
from tests.sampling import covering

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

KILLS = int(os.environ.get("KILLS", "2"))
STEPS = 30 * KILLS + 80


def finish(processes, plan):
    with children(processes, kill_work.train, STEPS, plan) as group:
        results = last_words(group)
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


def is_in_a_save(plan):
    return any(name.endswith(".incomplete") for name in open_store(f"{plan.place}/saved").names())


def start_and_kill(processes, plan, number):
    """Kill the run in a save if `number` is even, and else at any moment."""
    rng = random.Random(f"{processes} {number}")
    dies_at = None if number % 2 else rng.randint(2, 10) if number else 3
    plan = plan._replace(stalls_after=30, dies_at=dies_at)
    with children(processes, kill_work.train, STEPS, plan) as group:
        if dies_at:
            group[0].last_word()
        else:
            target = group[0].receive() + rng.randrange(5, 25)
            while group[0].receive() < target:
                pass
            time.sleep(rng.uniform(0, 0.2))
        for child in rng.sample(group, processes):
            child.process.kill()
            child.process.join()
            time.sleep(rng.uniform(0, 0.05))
        assert -signal.SIGKILL in [child.process.exitcode for child in group]
    return is_in_a_save(plan)


def start_and_terminate(processes, plan):
    with children(processes, kill_work.train, STEPS, plan._replace(terminated_after=5)) as group:
        signalled = last_words(group)[-1]  # SIGTERM to one is to save and stop them all.
        assert [child.process.exitcode for child in group] == [143] * processes
    assert 0 <= js.checkpoint.steps(f"{plan.place}/saved")[-1] - signalled <= 2


def finish_and_compare(processes, plan, folder):
    outcome, state, history = finish(processes, plan)
    assert outcome == uninterrupted(processes)
    assert not is_in_a_save(plan)
    scalars = logged(places.fetched(f"{plan.place}/logs", folder))
    for table in ("train", "eval"):
        steps, values = zip(*scalars[f"{table}/loss"], strict=True)
        assert list(steps) == history[table]["step"]
        np.testing.assert_array_equal(values, np.float32(history[table]["loss"]))
    assert bits(js.checkpoint.restore(f"{plan.place}/saved", kill_work.setup()[1])) == bits(state)


@covering(processes={"one": 1, "two": 2}, kind=["mounted", "s3"], strength=1)
def test_after_kill_9_and_sigterm_the_run_ends_with_the_same_bits(processes, kind, tmp_path):
    with places.place(kind, tmp_path) as place:
        plan = kill_work.Plan(place, places.environment(), str(tmp_path / "compiled"))
        in_a_save = [start_and_kill(processes, plan, number) for number in range(KILLS)]
        assert in_a_save[0]
        start_and_terminate(processes, plan)
        finish_and_compare(processes, plan, tmp_path / "logs")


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
