"""The process that runs a section's jobs. It records each result at once, as a line of JSON."""

import faulthandler
import gc
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path


def work(module: str, small: bool, names: Sequence[str] | None, record: str) -> None:
    """Run the named jobs, or all. An error ends the process, since it may have spoilt the card."""
    section = importlib.import_module(module).section(small)
    names = list(section.jobs) if names is None else names
    with Path(record).open("w", buffering=1, encoding="utf-8") as file:
        print(json.dumps([section.note, section.columns, names]), file=file)
        for name in names:
            print(json.dumps(section.jobs[name]()), file=file)
            gc.collect()  # The next job needs the memory.


if __name__ == "__main__":
    faulthandler.enable()
    work(*json.loads(sys.argv[1]))
