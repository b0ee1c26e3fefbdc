"""What a test of the quick tier may not do: start another Python, or use the network."""

import contextlib
import multiprocessing.process
import socket
import subprocess
import sys

import pytest

_LOCAL = (None, "", "localhost", "127.0.0.1", "::1")


def _refuse(deed):
    # This is no `Exception`, so the code under test cannot take it for an ordinary failure.
    pytest.fail(f"A test of the quick tier {deed}. Mark it with @pytest.mark.slow.")


def _check_host(host, *_, **__):
    if host not in _LOCAL:
        _refuse(f"uses the network ({host})")


def _check_address(_, address):
    if isinstance(address, tuple):
        _check_host(address[0])


def _check_command(_, args, *__, **___):
    """Other programs are let through, since libraries ask them for fonts and the like."""
    if sys.executable in str(args):
        _refuse("starts a child process")


_CHECKS = [
    (socket, "getaddrinfo", _check_host),
    (socket.socket, "connect", _check_address),
    (subprocess.Popen, "__init__", _check_command),
    (multiprocessing.process.BaseProcess, "start", lambda _: _refuse("starts a child process")),
]


def _checked(function, check):
    def call(*args, **kwargs):
        check(*args, **kwargs)
        return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def quick_limits():
    """Fails on those deeds where Python code does them. Servers on this machine stay in reach."""
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, check in _CHECKS:
            patch.setattr(owner, name, _checked(getattr(owner, name), check))
        yield
