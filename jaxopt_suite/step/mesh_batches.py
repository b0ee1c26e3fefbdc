"""Placing batches of any size on a mesh, from one process or from several."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite.core.tree import PyTree
from jaxopt_suite.parallel import batches, meshes, processes
from jaxopt_suite.parallel.batches import batch_size
from jaxopt_suite.parallel.layout import sharding_of
from jaxopt_suite.parallel.meshes import AXIS, AnyMesh
from jaxopt_suite.step.microbatches import Microbatches, cut

_SPECS = Microbatches(stacked=P(None, AXIS), remainder=P())


@dataclasses.dataclass(frozen=True)
class Part:
    """One process's part of a batch.

    Attributes:
        examples: The part as it was given.
        size: The number of examples.
        placed: The global batch, valid if all parts are equally long; `None` if it does not divide.
    """

    examples: PyTree
    size: int
    placed: Microbatches | None


class BatchPlacer:
    """Cuts batches into `count` micro-batches split over the mesh, and a replicated remainder."""

    def __init__(self, mesh: AnyMesh, count: int) -> None:
        self._mesh: Any = mesh
        self._count = count
        self._shardings = meshes.shardings(mesh, _SPECS)
        self._cut = functools.partial(cut, count=count, multiple=mesh.shape[AXIS])
        self._cut_on_mesh = meshes.compiled(self._cut, mesh, _SPECS)

    def place(self, batch: PyTree) -> Microbatches | Part:
        """Start to move a batch. This neither waits nor involves another process."""
        if isinstance(batch, Microbatches | Part):
            return batch
        if batches.is_part(batch, self._mesh):
            return self._place_part(batch)
        if meshes.is_traced(batch) or not isinstance(self._mesh, Mesh) or self._is_on_mesh(batch):
            return self._cut_on_mesh(batch)
        return self._place_whole(batch)

    def whole(self, purpose: str, batch: PyTree) -> Microbatches:
        """The batch of all processes, on the mesh."""
        placed = self.place(batch)
        if isinstance(placed, Microbatches):
            return placed
        return self._complete(placed, self._sizes(purpose, placed))

    def each(self, purpose: str, source: Iterable[PyTree]) -> Iterator[Microbatches]:
        """Global batches until every process has run out, though some may do so before others."""
        placed = None
        for placed in map(self.place, source):
            yield self.whole(purpose, placed)
        if isinstance(placed, Microbatches) or not processes.spans_processes(self._mesh):
            return
        no_examples = None if placed is None else jax.tree.map(lambda x: x[:0], placed.examples)
        finished = Part(no_examples, processes.FINISHED, None)
        while max(sizes := self._sizes(purpose, finished)) != processes.FINISHED:
            yield self._complete(finished, sizes)

    def _is_on_mesh(self, batch: PyTree) -> bool:
        found = map(sharding_of, jax.tree.leaves(batch))
        return all(isinstance(s, NamedSharding) and s.mesh == self._mesh for s in found)

    def _place_whole(self, batch: PyTree) -> Microbatches:
        return meshes.put(self._cut(batch), self._shardings)

    def _place_part(self, part: PyTree) -> Part:
        size, shards = batch_size(part, may_be_empty=True), processes.local_shards(self._mesh)
        if not size or not shards or size % (self._count * shards):
            return Part(part, size, None)
        stacked = batches.from_parts(cut(part, self._count).stacked, self._shardings.stacked)
        return Part(part, size, Microbatches(stacked, None))

    def _sizes(self, purpose: str, part: Part) -> list[int]:
        return processes.part_sizes(purpose, part.examples, part.size, self._mesh)

    def _complete(self, part: Part, sizes: list[int]) -> Microbatches:
        if part.placed is not None and len(set(sizes)) == 1:
            return part.placed
        return self._place_whole(processes.joined(part.examples, sizes, self._mesh))
