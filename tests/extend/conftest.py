import pytest

from tests.pages import ROOT, run


@pytest.fixture(scope="package")
def manual():
    """What the manual's page on `js.extend` defines, so that its very code is tested."""
    return run(ROOT / "docs/custom-rules.md")
