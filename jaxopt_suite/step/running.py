"""A state while `fit` takes step after step, in the form in which that costs the host least."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.modules.models import Settings
from jaxopt_suite.step import packing, stacks
from jaxopt_suite.step.packing import PackedMetrics, Packing
from jaxopt_suite.step.placement import OneDevice, OnMesh, Program, unshared
from jaxopt_suite.step.state import TrainState


class Running:
    """It takes over `state`, whose tree it flattens and checks once, rather than at every step.

    Args:
        room: The most batches in one call.
    """

    def __init__(
        self,
        placement: OneDevice | OnMesh,
        step: Program,
        state: TrainState,
        settings: Settings,
        room: int,
    ) -> None:
        layout, state = placement.resharded(unshared(state, ()))
        self._placement, self._form = placement, _Form(Packing.of(state), settings, room)
        self._program = placement.program(step, layout, self._form)
        larger, scalars = self._form.packing.split(state)
        self._packed = larger, placement.replicating(packing.stacked)(scalars)

    def step(self, batches: list[PyTree]) -> PackedMetrics:
        """`Trainer.step` on each of these batches, which have one shape."""
        if (room := self._form.room) == 1:
            given: Any = (self._placement.whole("Trainer.step", batches[0]),)
        else:
            given = self._placement.stack("Trainer.step", batches, room), np.int32(len(batches))
        self._packed, metrics = self._program(self._packed, *given)
        return metrics

    def state(self) -> TrainState:
        larger, vectors = self._packed
        state = self._form.packing.joined(
            larger, self._placement.replicating(packing.unstacked)(vectors)
        )
        return state._replace(params=self._form.settings.into(state.params))


@dataclasses.dataclass(frozen=True)
class _Form:
    """The `Form` of a step on a packed state."""

    packing: Packing
    settings: Settings
    room: int
    donates = True

    def wrapped(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def one(state: TrainState, batch: PyTree) -> tuple[TrainState, PackedMetrics]:
            state, metrics = step(state, batch, self.settings, {})
            return state, PackedMetrics.of(lax.optimization_barrier(metrics))

        def program(packed: Any, *given: Any) -> tuple[Any, PackedMetrics]:
            state = self.packing.joined(packed[0], packing.unstacked(packed[1]))
            steps = one if self.room == 1 else stacks.repeated(one, self.room)
            state, metrics = steps(state, *given)
            larger, scalars = self.packing.split(state)
            return (larger, packing.stacked(scalars)), metrics

        return program

    def results(self, specs: TrainState) -> PyTree:
        return (self.packing.split(specs)[0], P()), P()
