"""The examples for several devices, run briefly."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import recommender

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(command):
    script, *flags = command.split()
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, EXAMPLES / script, *flags]
    return subprocess.check_output(command, env=environment, text=True, timeout=400)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("mnist_mesh.py --shard parameters --per-device", "Devices: 4 (cpu). Processes: 1."),
        ("mnist_processes.py --shard optimizer", "Devices: 2 (cpu). Processes: 2."),
        ("mnist_pmap.py", "Devices: 4 (cpu)"),
    ],
)
def test_it_learns_and_prints_once(command, expected):
    output = run(f"{command} --steps 30")
    assert output.count(expected) == 1
    (accuracy,) = re.findall(r"Test accuracy ([\d.]+)% after 30 steps", output)
    assert float(accuracy) > 70


def test_the_language_model_with_fsdp_tensor_parallelism_and_a_pipeline():
    output = run(
        "language_model.py --fsdp --tensor 2 --stages 2 --cpu-devices 8 --width 32 --steps 20"
    )
    assert "Mesh: stage 2, data 2, model 2" in output
    weights = int(re.findall(r"([\d,]+) float32 weights", output)[0].replace(",", ""))
    assert int(re.findall(r"holds (\d+) kB", output)[0]) < 12 * weights / 1e3 / 3
    assert float(re.findall(r"Validation loss ([\d.]+)", output)[0]) < 4.5  # A guess scores 5.5.


def test_the_recommender_on_two_processes_learns_as_on_one(capsys):
    flags = "--rows 1000 --clicks 5000 --batch-size 256"
    output = run(f"recommender.py {flags} --processes 2")
    assert output.count("Each process holds 500 rows") == 1
    recommender.main(flags.split())
    assert re.findall("Held-out.*", capsys.readouterr().out)[0] in output
