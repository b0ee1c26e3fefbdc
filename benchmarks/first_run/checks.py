"""An optimizer's steps on the device, against those of its float64 twin on the host."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_suite as js
from benchmarks.first_run import Result, Section
from benchmarks.harness import PyTree

Weights = dict[str, np.ndarray]
Gradient = tuple[Weights, np.ndarray]  # The table's is given for these rows only.

SIDE, ROWS, LOOKUPS = 64, 200, 48
SHAPES = {"kernel": (SIDE, SIDE), "bias": (5000,), "table": (ROWS, 32)}
"""Each is large enough for int8 state. The table's gradient is sparse."""

SPOILT_STEP = 6


def exported(package: str) -> list[str]:
    """The names of the public functions of `jaxopt_suite.<package>` that make an optimizer."""
    return [
        name
        for name, value in inspect.getmembers(js, inspect.isfunction)
        if value.__module__.startswith(f"jaxopt_suite.{package}.")
        and inspect.signature(value).return_annotation is js.Optimizer
    ]


def distance(error: np.ndarray, move: np.ndarray) -> float:
    return np.linalg.norm(error) / np.linalg.norm(move)


def bias(error: np.ndarray, move: np.ndarray) -> float:
    """The error along the move. Unbiased noise has next to none."""
    return abs(np.vdot(error, move)) / np.vdot(move, move)


@dataclasses.dataclass(frozen=True)
class Check:
    """An optimizer, and its twin from `numpy_reference`, which serves for one run.

    Attributes:
        limit: The largest `measure` that any leaf may have.
        dtype: That of the weights and the gradients.
        spoil: A factor for the bias's gradient in one step.
        apply: Makes a step, as `Optimizer.apply` does.
        actual: What to compare, given the last weights and state.
        expected: What that should be, given the twin's weights before and after each step.
    """

    opt: js.Optimizer
    twin: Any
    limit: float = 1e-4
    measure: Callable[[np.ndarray, np.ndarray], float] = distance
    dtype: str = "float32"
    steps: int = 10
    spoil: float = 1.0
    apply: Callable[..., tuple[PyTree, PyTree]] = js.Optimizer.apply
    actual: Callable[[PyTree, PyTree], PyTree] = lambda params, state: params
    expected: Callable[[list[Weights]], Weights] = lambda path: path[-1]

    def run(self) -> Result:
        rng = np.random.default_rng(0)
        start = self._rounded({name: rng.normal(0, 0.5, shape) for name, shape in SHAPES.items()})
        gradients = [(self._rounded(grads), ids) for grads, ids in self._gradients(rng)]
        actual = _wide(self.on_device(start, gradients))
        expected = self.on_host(start, gradients)
        errors = []
        for name, first in _wide(start).items():
            error, move = actual[name] - expected[name], expected[name] - first
            errors.append(self.measure(error, move if move.any() else first))  # It may be frozen.
        worst = np.max(errors)  # A NaN wins here, and fails below.
        return Result([[f"{worst:.1e}", f"{self.limit:.0e}"]], ok=bool(worst <= self.limit))

    def _rounded(self, tree: Weights) -> Weights:
        return {name: x.astype(jnp.dtype(self.dtype)) for name, x in tree.items()}

    def _gradients(self, rng: np.random.Generator) -> Iterator[Gradient]:
        """Noisy gradients with a drift, and the table's rows, some of which repeat.

        SOAP takes its bases from the kernel's first gradient, and divides by the later ones in
        those bases. So the first has distinct singular values, and the others no entry near 0.
        """
        left, right = np.linalg.qr(rng.normal(size=(2, SIDE, SIDE))).Q
        signs = rng.choice([-1, 1], (SIDE, SIDE))
        rotated = np.diag(np.linspace(4, 12, SIDE))
        for step in range(self.steps):
            grads = {
                "kernel": left @ rotated @ right,
                "bias": rng.normal(1, 1, SHAPES["bias"]),
                "table": rng.normal(1, 1, (LOOKUPS, SHAPES["table"][1])),
            }
            if step == SPOILT_STEP:
                grads["bias"] *= self.spoil
            yield grads, rng.integers(ROWS, size=LOOKUPS, dtype=np.int32)
            rotated = signs * rng.uniform(0.5, 1.5, signs.shape)

    def on_device(self, start: Weights, gradients: list[Gradient]) -> PyTree:
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params: PyTree, state: PyTree, grads: PyTree, ids: jax.Array) -> PyTree:
            rows = js.SparseRows(ids, grads["table"], SHAPES["table"])
            return self.apply(self.opt, grads | {"table": rows}, state, params)

        params = jax.device_put(jax.tree.map(np.copy, start))
        state = jax.jit(self.opt.init)(params)
        for grads, ids in gradients:
            params, state = step(params, state, grads, ids)
        return self.actual(params, state)

    def on_host(self, start: Weights, gradients: list[Gradient]) -> Weights:
        path = [_wide(start)]
        for grads, ids in gradients:
            params, grads, table = _wide(path[-1]), _wide(grads), np.zeros(SHAPES["table"])
            np.add.at(table, ids, grads["table"])
            touched = {"table": np.isin(range(ROWS), ids)}
            self.twin.step(params, grads | {"table": table}, touched, 1, False)
            path.append(params)
        return self.expected(path)


def _wide(tree: PyTree) -> Weights:
    return {name: np.asarray(x).astype(np.float64) for name, x in tree.items()}


def checking(note: str, subject: str, checks: Mapping[str, Callable[[], Check]]) -> Section:
    jobs = {name: lambda make=make: make().run() for name, make in checks.items()}
    return Section(note, (subject, "Error", "Limit"), jobs)
