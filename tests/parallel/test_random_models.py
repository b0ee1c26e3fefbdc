"""Random models in random layouts on eight devices, each against `jax.grad` on one.

A run takes some of the seeds that are known to pass. JAXOPT_SUITE_SEEDS=0:300 takes all of a range,
and `python -m tests.parallel.test_random_models 7 12` runs those two.
"""

import dataclasses
import functools
import os
import subprocess
import sys
import traceback
from pathlib import Path
from random import Random

import jax
import numpy as np
import pytest

import jaxopt_suite as js
from tests.parallel.random_models import FEATURES, LAYERS, VOCABULARY, WRAPPERS, Model
from tests.sampling import rotating
from tests.support import assert_close, wide

pytestmark = pytest.mark.cpu

KNOWN_SEEDS = range(64)
SEEDS = rotating(KNOWN_SEEDS, 5)
if "JAXOPT_SUITE_SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["JAXOPT_SUITE_SEEDS"].split(":")))
MESHES = [  # Every axis but "model" is a data axis.
    *[dict(data=8)] * 3,
    dict(data=4, model=2),
    dict(model=2, data=4),
    dict(replica=2, data=4),
    dict(replica=2, data=2, model=2),
]


@dataclasses.dataclass(frozen=True)
class Case:
    """`size` is a micro-batch's, and `remainder` examples follow the last one."""

    model: Model
    mesh: dict
    shard: str | None
    compute_dtype: str | None
    microbatches: int
    size: int
    remainder: int
    length: int

    @classmethod
    def draw(cls, seed):
        random = Random(seed)
        count = random.choice([1, 2, 2, 3, 4])
        return cls(
            Model.draw(random),
            mesh=random.choice(MESHES),
            shard=random.choice([None, "optimizer", "parameters"]),
            compute_dtype=random.choice([*[None] * 5, "bfloat16"]),
            microbatches=count,
            size=random.choice([8, 8, 8, 16, 16, 24, 12, 5]),
            remainder=random.choice([0, 0, 0, count - 1]),
            length=random.choice([3, 4, 8]),
        )

    def batch(self, rng):
        """It has padding, and sometimes a micro-batch of nothing else."""
        examples = self.microbatches * self.size + self.remainder
        mask = np.float32(rng.random((examples, self.length)) < rng.random((examples, 1)))
        if self.microbatches > 1 and rng.random() < 0.5:
            mask[rng.integers(self.microbatches) * self.size :][: self.size] = 0
        return {"tokens": rng.integers(0, VOCABULARY, (examples, self.length + 1)), "mask": mask}


def on_one_device(case, params, model_state, batch):
    """The mean loss and gradient of the micro-batches, by weight, and the last model state."""

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(params, *rest):
        params = jax.tree.map(lambda w: w.astype(case.compute_dtype or w.dtype), params)
        return (loss := case.model.loss(params, *rest)).value, loss

    means, weights = [], []
    for start in range(0, len(batch["mask"]), case.size):
        part = {name: x[start : start + case.size] for name, x in batch.items()}
        grads, loss = gradient(params, part, model_state)
        if weight := len(part["mask"]) if loss.weight is None else float(loss.weight):
            means.append(jax.tree.map(wide, (loss.value, grads)))
            weights.append(weight)
            model_state = loss.model_state
    return *jax.tree.map(lambda *xs: np.average(xs, 0, weights), *means), model_state


def on_eight_devices(case, params, model_state, batch, rng):
    """The same, from a step of SGD at a rate of 1. Some weights come split by their user."""
    mesh = jax.make_mesh((*case.mesh.values(),), (*case.mesh,))

    def laid_out(w):
        spec = [None] * w.ndim
        for name, chance in {"model": 0.7, "data": 0.1}.items():
            free = [i for i, n in enumerate(w.shape) if n % 8 == 0 and spec[i] is None]
            if name in case.mesh and free and rng.random() < chance:
                spec[rng.choice(free)] = name
        return jax.device_put(w, jax.NamedSharding(mesh, jax.P(*spec)))

    trainer = js.Trainer(
        case.model.loss,
        js.sgd(1.0, momentum=0.5),
        mesh=mesh,
        data_axis=tuple(name for name in case.mesh if name != "model"),
        shard=case.shard,
        compute_dtype=case.compute_dtype,
        microbatches=case.microbatches,
    )
    state = trainer.init(jax.tree.map(laid_out, params), model_state=model_state)
    state, metrics = trainer.step(state, batch)
    grads = jax.tree.map(lambda old, new: wide(old) - wide(new), params, state.params)
    return metrics["loss"], grads, state.model_state


def check(case, rng):
    problem = *case.model.init(rng), case.batch(rng)
    expected = jax.tree.leaves_with_path(on_one_device(case, *problem))
    actual = jax.tree.leaves(on_eight_devices(case, *problem, rng))
    share, floor = (0.04, 1e-3) if case.compute_dtype else (1e-4, 1e-6)
    for x, (path, y) in zip(actual, expected, strict=True):
        name = jax.tree_util.keystr(path)
        assert_close({name: x}, {name: y}, rtol=0, atol=share * np.abs(y).max() + floor)


@pytest.mark.slow
def test_a_random_model_gets_the_update_of_one_device():
    command = [sys.executable, "-m", __name__, *map(str, SEEDS)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("equals one device") == len(SEEDS)


def test_the_known_seeds_sum_every_kind_of_layer_over_micro_batches():
    models = [case.model for case in map(Case.draw, KNOWN_SEEDS) if case.microbatches > 1]
    drawn = {name for model in models for part in (*model.blocks, model.features) for name in part}
    assert drawn == {*LAYERS, *WRAPPERS, *FEATURES}


def main(seeds):
    failed = []
    for seed in seeds:
        print(seed, case := Case.draw(seed), flush=True)
        try:
            check(case, np.random.default_rng(seed))
            print("equals one device")
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failed.append(seed)
        jax.clear_caches()
    sys.exit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main(map(int, sys.argv[1:]))
