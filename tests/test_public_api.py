"""The public surface changes only on purpose, and the layers import one way."""

import ast
import inspect
from pathlib import Path

import pytest

import jaxopt_suite
from docs import build_api

PACKAGE = Path(jaxopt_suite.__file__).parent
ORDER = [
    *("arrays", "kernels", "core", "optimizers", "wrappers", "schedules", "config", "autodiff"),
    *("parallel", "step", "checkpoint", "loop", "compat"),
]


def test_names_and_signatures():
    """Programs rely on each line. Add lines and optional arguments; never remove or change one."""
    promised = Path(__file__).with_name("public_api.txt").read_text("utf-8").splitlines()
    assert build_api.promises() == promised, "if on purpose, run python docs/build_api.py --promise"


def test_everything_public_is_documented():
    assert [name for name, value in build_api.public() if not inspect.getdoc(value)] == []


def test_the_reference_is_current():
    assert build_api.PAGE.read_text("utf-8") == build_api.build(), "run python docs/build_api.py"


@pytest.mark.parametrize("layer", ORDER)
def test_imports_run_one_way(layer):
    above = {f"jaxopt_suite.{name}" for name in ORDER[ORDER.index(layer) + 1 :]}
    files = [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    assert ".".join(name.split(".")[:2]) not in above, (file, name)
                    assert not name.startswith("jax._src"), (file, name)
