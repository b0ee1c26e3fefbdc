"""A wheel and a git URL install outside the checkout, and train there, with kernels or without."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
TRAIN = """
import sys
import warnings
from pathlib import Path

for extra in ("flax", "tensorstore", "tensorboardX", "matplotlib", *sys.argv[1:]):
    sys.modules[extra] = None  # The core install has none of these.

import jax
import numpy as np
import jaxopt_suite as js

assert Path(js.__file__).is_relative_to(Path.cwd()), js.__file__
assert Path(js.__file__).with_name("py.typed").exists()
trainer = js.Trainer(lambda w, x: ((w - x) ** 2).mean(), js.sgd(0.25))
state, _ = js.fit(trainer, trainer.init(0.0), [np.full(4, 3.0)], epochs=30, progress=False)
assert abs(state.params - 3) < 1e-5

with warnings.catch_warnings(record=True) as caught:
    trainer = js.Trainer(lambda w, x: ((w - x) ** 2).sum(), js.sgd(0.25, fused=True))
    state = trainer.init(np.zeros(4, np.float32))
    state, _ = js.fit(trainer, state, [np.full(4, 3.0)], epochs=30, progress=False)
assert np.allclose(state.params, 3)
text = jax.jit(trainer.step).lower(state, np.ones(4)).as_text()
has_kernel = "custom_call @jaxopt_suite" in text
lacks_extra = any("needs the extra 'fused'" in str(x.message) for x in caught)
assert (has_kernel, lacks_extra) == (not sys.argv[1:], bool(sys.argv[1:]))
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
    for hidden in ([], ["llvmlite"]):
        command = [sys.executable, "-c", TRAIN, *hidden]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
