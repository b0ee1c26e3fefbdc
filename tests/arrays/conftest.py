import pytest

from tests.platforms import code_for


@pytest.fixture(autouse=True)
def _code_for_platform(request):
    """A test that has the parameter `platform` runs that platform's code."""
    has_platform = "platform" in request.fixturenames
    with code_for(request.getfixturevalue("platform") if has_platform else code_for.value):
        yield
