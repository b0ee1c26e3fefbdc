"""The quick tier's limits, tried on stand-ins that reach nothing, and the choice of a tier."""

import multiprocessing
import socket
import subprocess
import sys

import pytest

from tests import tiers
from tests.pages import ROOT


def refused(deed):
    return pytest.raises(pytest.fail.Exception, match=f"{deed}.*mark.slow")


def test_a_quick_test_cannot_start_python():
    with refused("child process"):
        subprocess.run([sys.executable, "-c", "pass"])
    with refused("child process"):
        multiprocessing.get_context("spawn").Process(target=int).start()


def test_a_quick_test_reaches_only_this_machine(monkeypatch):
    reached = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port: reached.append(host))
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: reached.append(address[0]))
    with tiers.quick_limits(), socket.socket() as client:
        for reach in (socket.getaddrinfo, lambda *address: client.connect(address)):
            reach("127.0.0.1", 1)
            with refused("network"):
                reach("elsewhere.invalid", 1)
    assert reached == ["127.0.0.1"] * 2


@pytest.mark.slow
def test_naming_a_slow_test_without_the_flag_is_explained():
    command = [sys.executable, "-m", "pytest", "--numprocesses=1", "--seed=77", "tests/test_run.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "run only with --slow" in result.stdout
    assert "--seed 77" in result.stdout
