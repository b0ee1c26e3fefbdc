"""`--chip`, which leaves out the tests that are parametrised with the other chip."""

from benchmarks.accelerators.compilers import CHIPS


def pytest_addoption(parser):
    parser.addoption("--chip", choices=CHIPS, help="test one compiler only")


def pytest_collection_modifyitems(config, items):
    def chip_of(item):
        return item.callspec.params.get("chip") if hasattr(item, "callspec") else None

    if wanted := config.option.chip:
        others = [item for item in items if chip_of(item) not in (None, wanted)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]
