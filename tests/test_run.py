"""`run.py`, the launcher."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

LAUNCH = """
import sys, run
run.install = lambda extras: sys.executable
sys.exit(run.main("slow"))
"""
SLOW_TO_SAVE = """
import signal, time

if __name__ == "__main__":
    caught = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: caught.append(number))
    print("training", flush=True)
    for _ in range(200):
        if not caught:
            time.sleep(0.05)
    time.sleep(0.6)
    print("saved after", *caught)
"""


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["^C", "kill"]
)
def test_an_interrupted_example_gets_the_signal_and_the_time_to_save(send, number, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "run.py", tmp_path)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/slow.py").write_text(SLOW_TO_SAVE)
    with subprocess.Popen(
        [sys.executable, "-c", LAUNCH], cwd=tmp_path, stdout=subprocess.PIPE, process_group=0
    ) as launcher:
        assert launcher.stdout.readline() == b"training\n"
        send(launcher.pid, number)
        assert launcher.stdout.read() == b"saved after %d\n" % number
    assert launcher.returncode == 0
