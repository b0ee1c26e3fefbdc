"""Running the code in a page of the manual."""

import re
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|py)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def run(page, **given):
    """Run a page's blocks in order, and return the names that they leave."""
    text, namespace = page.read_text("utf-8"), {"__name__": __name__, **given}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(2))
        exec(compile(lines_before + block[2], page, "exec"), namespace)
    return SimpleNamespace(**namespace)
