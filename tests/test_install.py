"""A wheel and a git URL each install outside the checkout, and train there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
TRAIN = """
import sys
from pathlib import Path

for extra in ("flax", "tensorstore", "tensorboardX", "matplotlib"):
    sys.modules[extra] = None  # The core install has none of these.

import numpy as np
import jaxopt_suite as js

assert Path(js.__file__).is_relative_to(Path.cwd()), js.__file__
assert Path(js.__file__).with_name("py.typed").exists()
trainer = js.Trainer(lambda w, x: ((w - x) ** 2).mean(), js.sgd(0.25))
state, _ = js.fit(trainer, trainer.init(0.0), [np.full(4, 3.0)], epochs=30, progress=False)
assert abs(state.params - 3) < 1e-5
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_train(source, tmp_path):
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", TRAIN], cwd=tmp_path, env=environment, check=True)
