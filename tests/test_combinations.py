"""Random combinations of every feature, each against a float64 NumPy loop.

Where rounding is random, the yardstick is instead the same run on one device, uninterrupted.
JAXOPT_SUITE_SEEDS=0:300 draws more of them.
"""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from tests import numpy_reference, stacks
from tests.support import RULES, wide

SEEDS = range(*map(int, os.environ.get("JAXOPT_SUITE_SEEDS", "0:10").split(":")))
STEPS, WIDTH, CURVATURE = 8, 64, 0.125


@dataclasses.dataclass(frozen=True)
class Layout:
    """The choices that must not change the result."""

    microbatches: int = 1
    devices: int = 0
    shard: str | None = None
    per_device: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    rule: str
    wrappers: list[str]
    dtype: str
    compute_dtype: str | None
    state_dtype: str | None
    rounding: str
    sparse: bool
    lazy: bool
    rows: int
    batch_size: int
    layout: Layout
    resumed_on: Layout | None

    def twins(self):
        rule = stacks.rule(
            self.rule, self.lazy, state_dtype=self.state_dtype, rounding=self.rounding
        )
        return stacks.wrapped(rule, *self.wrappers)

    def trainer(self, layout):
        return js.Trainer(
            loss_fn,
            self.twins().ours,
            compute_dtype=self.compute_dtype,
            sparse="table" if self.sparse else None,
            microbatches=layout.microbatches,
            mesh=js.parallel.data_mesh(jax.devices()[: layout.devices]) if layout.devices else None,
            shard=layout.shard,
            per_device=layout.per_device,
        )


def draw_case(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    def layout():
        if devices := pick(0, 2, 4):
            shard = pick(None, "optimizer", "parameters")
            return Layout(pick(1, 2, 3), devices, shard, pick(False, True))
        return Layout(pick(1, 2, 3))

    dtype = pick("float32", "float32", "float64", "bfloat16", "float16")
    return Case(
        rule=pick(*RULES),
        wrappers=stacks.random_wrappers(rng) if rng.random() < 0.9 else [],
        dtype=dtype,
        compute_dtype=pick(None, None, "float16") if dtype == "float32" else None,
        state_dtype=pick(None, None, None, "bfloat16", "int8"),
        rounding=pick("compensated", "compensated", "stochastic"),
        sparse=pick(False, True),
        lazy=pick(False, True, True),
        rows=pick(12, 67, 80, 4100),
        batch_size=pick(3, 8, 13, 24),
        layout=layout(),
        resumed_on=pick(None, layout()),
    )


def draw_problem(rng, case):
    """Weights and batches. A gradient entry keeps its sign, so no sum cancels to rounding noise."""
    shapes = {"table": (case.rows, WIDTH), "kernel": (WIDTH, 70), "bias": (WIDTH,), "scale": ()}
    params = {
        k: np.asarray(rng.normal(0, 0.25, s), jnp.dtype(case.dtype)) for k, s in shapes.items()
    }
    batches = []
    for _ in range(STEPS):
        n = case.batch_size
        batch = {k: rng.uniform(0.5, 1, (n, *s)) for k, s in (shapes | {"table": (WIDTH,)}).items()}
        batch["ids"] = rng.choice([0, 3, 4, 5, 9, case.rows - 1], n)
        batch["tokens"] = rng.choice([0.0, 1.0, 2.0, 5.0], n) * (rng.random() < 0.9)
        if rng.random() < 0.15 and batch["tokens"].any():
            batch["kernel"][batch["tokens"].argmax(), 0, 0] = np.inf
        batches.append(batch)
    return params, batches


def loss_fn(params, batch):
    """Each example's loss is Σ (c·w + CURVATURE·w²/2) over its row and over the other leaves."""
    tokens, losses = batch["tokens"], 0
    for name, w in params.items():
        w = (w[batch["ids"]] if name == "table" else w[None]).astype(tokens.dtype)
        losses += (batch[name] * w + CURVATURE * w**2 / 2).reshape(len(tokens), -1).sum(1)
    return js.Loss(losses @ tokens / tokens.sum(), weight=tokens.sum())


def numpy_run(case, params, batches):
    reference = numpy_reference.SkipNonfinite(case.twins().reference)
    params = jax.tree.map(wide, params)
    for i, batch in enumerate(batches):
        grads = jax.tree.map(np.zeros_like, params)
        total = batch["tokens"].sum()
        for example in np.flatnonzero(batch["tokens"]):
            for name, w in params.items():
                at = batch["ids"][example] if name == "table" else ...
                slope = batch[name][example] + CURVATURE * w[at]
                grads[name][at] += batch["tokens"][example] / total * slope
        rows = {"table": np.isin(np.arange(case.rows), batch["ids"])} if case.sparse else {}
        reference.step(params, grads, rows, total, i == STEPS - 1)
    return params, reference.count


def library_run(case, params, batches, folder):
    trainer = case.trainer(case.layout)
    state = trainer.init(params)
    for i, batch in enumerate(batches):
        if case.resumed_on and i == 3:
            js.checkpoint.save(folder, state, opt=trainer.optimizer)
            trainer = case.trainer(case.resumed_on)
            like = trainer.init(jax.tree.map(np.zeros_like, params))
            state = js.checkpoint.restore(folder, like, opt=trainer.optimizer)
        state, _ = trainer.step(state, batch, flush=i == STEPS - 1)
    assert all(x.dtype == case.dtype for x in state.params.values())
    return jax.tree.map(wide, state.params), int(js.step_count(state))


@pytest.mark.parametrize("seed", SEEDS)
def test_combination(seed, tmp_path):
    rng = np.random.default_rng(seed)
    case = draw_case(rng)
    start, batches = draw_problem(rng, case)
    narrow = case.dtype in ("bfloat16", "float16")
    expected, count = numpy_run(case, start, batches)
    with jax.enable_x64(case.dtype == "float64"):
        actual, actual_count = library_run(case, start, batches, tmp_path)
        if case.state_dtype or (narrow and case.rounding == "stochastic"):
            twin = dataclasses.replace(case, layout=Layout(), resumed_on=None)
            expected, _ = library_run(twin, start, batches, tmp_path)

    assert actual_count == count, case
    # A 16-bit gradient is right to under 1%, and a last bit can tip a random rounding.
    share = 0.02 if narrow or case.compute_dtype or case.state_dtype else 1e-4
    last_place = float(jnp.finfo(case.dtype).eps) * (1 if narrow else 4)
    for name, w in expected.items():
        moved = np.linalg.norm(w - wide(start[name]))
        error = np.linalg.norm(actual[name] - w)
        size = np.linalg.norm(np.where(w == wide(start[name]), 0, w))
        slack = last_place * (size if moved else np.linalg.norm(w) * narrow)
        assert error <= share * moved + slack, (name, case)
