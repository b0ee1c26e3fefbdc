"""Recordings of the real frameworks; README.md in this folder describes them."""

import json
import os
from pathlib import Path

BUNDLED = Path(__file__).parent
CHOSEN = os.environ.get("JAXOPT_SUITE_RECORDINGS")
FOLDER = Path(CHOSEN or BUNDLED)


def load(name):
    """The cases of "trajectories", "schedules" or "loss-scale", as a dict keyed by their ids.

    The bundled files say which ids count: a fresh recording also has cases that we depart from.
    """
    cases = _read(FOLDER, name)
    return cases if FOLDER == BUNDLED else {key: cases[key] for key in _read(BUNDLED, name)}


def load_bundled(name):
    """The cases of a recording that has no seed, such as "takeover"."""
    return _read(BUNDLED, name)


def _read(folder, name):
    return {case["id"]: case for case in json.loads((folder / f"{name}.json").read_text())}
