"""The process that runs a section's jobs. It records each result at once, as a line of JSON."""

import faulthandler
import gc
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

ON_EVERY_CARD = ".machine", ".devices"


def hide_other_cards() -> None:
    """JAX takes seconds to start each card that it sees."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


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
    module, *arguments = json.loads(sys.argv[1])
    if not module.endswith(ON_EVERY_CARD):
        hide_other_cards()
    work(module, *arguments)
