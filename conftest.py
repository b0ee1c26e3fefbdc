"""What every test and doctest runs with."""

import atexit
import contextlib
import gc
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

# Containers often forbid bytecode beside the sources. Every worker and child process would then
# compile JAX from source, for several seconds, so give the bytecode a folder of its own.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).with_name(".bytecode_cache"))
    sys.pycache_prefix, sys.dont_write_bytecode = os.environ["PYTHONPYCACHEPREFIX"], False

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import platforms, sampling, tiers
from tests.compiler import QUICK

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(200_000, 30, 100)  # Tracing makes many objects and little garbage.

# Whatever URL a test names, a storage client must reach neither a cloud nor a metadata server. So
# it gets dummy credentials and a port of our own, on which nothing listens until a test starts one.
_nowhere = socket.socket()
_nowhere.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
_nowhere.bind(("127.0.0.1", 0))
atexit.register(_nowhere.close)
_address = f"127.0.0.1:{_nowhere.getsockname()[1]}"
for _name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
    del os.environ[_name]
os.environ.update(
    dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
    GOOGLE_AUTH_TOKEN_FOR_TESTING="dummy",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_REGION="us-east-1",
    GCE_METADATA_ROOT=_address,
    AWS_ENDPOINT_URL=f"http://{_address}",
    TENSORSTORE_GCS_HTTP_URL=f"http://{_address}",
)

collect_ignore = [
    "tests/reference/record.py",  # It needs TensorFlow, Keras and PyTorch.
    "tests/accelerators",  # They need the compilers that `python run.py accelerators` installs.
]


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace: dict[str, object]) -> None:
    import jaxopt_suite as js

    doctest_namespace.update(js=js, jax=jax, jnp=jnp, np=np, optax=optax)


@pytest.fixture(autouse=True, scope="session")
def _code_for(pytestconfig: pytest.Config) -> Iterator[None]:
    with platforms.code_for(pytestconfig.option.code_for):
        yield


@pytest.fixture(params=platforms.PLATFORMS)
def each_platform(request: pytest.FixtureRequest) -> Iterator[None]:
    """Runs a test with each platform's code in turn."""
    with platforms.code_for(request.param):
        yield


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run every Nth test only")
    parser.addoption("--seed", help="choose the samples with this, and not with the commit")
    parser.addoption("--exhaustive", action="store_true", help="run all cases, and not samples")
    parser.addoption("--slow", action="store_true", help="run the slow tier, and not the quick one")
    parser.addoption("--both-tiers", action="store_true", help="run the quick and the slow tier")
    parser.addoption("--optimize", action="store_true", help="compile as users do, which is slower")
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="run on this machine's GPU or TPU, and leave out the tests marked cpu",
    )
    parser.addoption(
        "--code-for", choices=("cuda", "tpu"), help="run that platform's code on the CPU"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Set the flags in the environment, so that the processes which tests start get them too."""
    os.environ[sampling.SEED] = config.option.seed or sampling.seed()
    if config.option.exhaustive:
        os.environ[sampling.EXHAUSTIVE] = "1"
    if config.option.accelerator:
        platforms.use_accelerator()
        return
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    if config.option.optimize:
        return
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if not hasattr(config, "workerinput"):
        flags = [f"--{name}={str(value).lower()}" for name, value in QUICK.items()]
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])


def pytest_report_header(config: pytest.Config) -> str:
    tier = "both" if config.option.both_tiers else "slow" if config.option.slow else "quick"
    cases = "all" if sampling.exhaustive() else "a sample"
    return f"tier: {tier}; cases: {cases}; repeat this run with --seed {sampling.seed()}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def wanted(item: pytest.Item) -> bool:
        if config.option.accelerator and not platforms.suits_an_accelerator(item):
            return False
        if config.option.code_for and item.get_closest_marker("cpu_code"):
            return False
        return config.option.both_tiers or _is_slow(item) == config.option.slow

    kept = sampling.halved([item for item in items if wanted(item)])
    kept = sampling.every_nth(kept, config.option.sample)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def _is_slow(item: pytest.Item) -> bool:
    return item.get_closest_marker("slow") is not None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    unlimited = _is_slow(item) or item.nodeid.startswith("tests/accelerators/")
    with contextlib.nullcontext() if unlimited else tiers.quick_limits():
        return (yield)


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, exitstatus: int, config: pytest.Config
) -> None:
    if exitstatus in (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.USAGE_ERROR):
        terminalreporter.write_line(
            "Nothing ran. Tests marked slow run only with --slow, and the others only without it.\n"
            "A case from another commit's sample needs that run's --seed, or --exhaustive."
        )
    elif exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(pytest_report_header(config))


def pytest_sessionfinish() -> None:
    """Collect once what tests left open. pytest and Python would search the heap many times."""
    gc.collect()
    gc.freeze()
