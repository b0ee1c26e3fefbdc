"""The examples for several devices, run briefly."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("mnist_mesh.py --shard parameters --per-device", "Devices: 4 (cpu). Processes: 1."),
        ("mnist_processes.py --shard optimizer", "Devices: 2 (cpu). Processes: 2."),
        ("mnist_pmap.py", "Devices: 4 (cpu)"),
    ],
)
def test_it_learns_and_prints_once(command, expected):
    script, *flags = command.split()
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / script, "--steps", "30", *flags],
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        text=True,
        timeout=400,
    )
    assert output.count(expected) == 1
    (accuracy,) = re.findall(r"Test accuracy ([\d.]+)% after 30 steps", output)
    assert float(accuracy) > 70
