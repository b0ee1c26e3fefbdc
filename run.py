"""Set up a local environment, then run an example, the tests or the benchmarks in it.

    python run.py mnist --precision float16     any script in examples/, with its flags
    python run.py tests                         with any of pytest's flags
    python run.py benchmarks --only dense
    python run.py lint

It needs only Python. The environment is .venv, or the folder that JAXOPT_SUITE_VENV names. To add
extras to it, such as cuda or tpu, list them in JAXOPT_SUITE_EXTRAS.
"""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / os.environ.get("JAXOPT_SUITE_VENV", ".venv")
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extra: str) -> None:
    """Install the package with an extra, unless that was done for this very pyproject.toml."""
    extras = ",".join([extra, *os.environ.get("JAXOPT_SUITE_EXTRAS", "").replace(",", " ").split()])
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = VENV / f"installed-{extras}"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing jaxopt_suite[{extras}] into {VENV}", flush=True)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
    if subprocess.call([*pip, "--editable", f"{ROOT}[{extras}]"]):
        sys.exit(f"The installation failed; see above. To start afresh, delete {VENV}.")
    stamp.write_text(wanted)


def hand_over(command: list[str | Path]) -> int:
    """Leave Ctrl-C and SIGTERM to the command, which may want to save before it ends."""
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def main(task: str = "", *flags: str) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"jaxopt_suite needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    scripts = {p.stem: p for p in (ROOT / "examples").glob("*.py") if b"__main__" in p.read_bytes()}
    if task in scripts:
        install("examples")
        return hand_over([PYTHON, scripts[task], *flags])
    tasks = {
        "tests": ("test", [["pytest", "--numprocesses=auto", "--maxprocesses=4", *flags]]),
        "benchmarks": ("examples", [["benchmarks", *flags]]),
        "lint": ("test,lint", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]),
    }
    if task not in tasks:
        print(f"{__doc__}\nThe examples are: {', '.join(sorted(scripts))}.")
        return 0 if task in ("", "-h", "--help") else 2
    extra, commands = tasks[task]
    install(extra)
    return max(abs(subprocess.call([PYTHON, "-m", *command], cwd=ROOT)) for command in commands)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
