"""Placing a `Trainer`'s state and compiling its programs, for one device or for a mesh."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays.host import snapshot
from jaxopt_suite.arrays.specs import restricted, size_of
from jaxopt_suite.core import idle_leaves
from jaxopt_suite.core.selectors import Selector, is_function, select
from jaxopt_suite.core.stage import Stage
from jaxopt_suite.core.tree import PyTree, Tree
from jaxopt_suite.parallel import batches, layout, meshes, processes
from jaxopt_suite.parallel.meshes import AnyMesh, DataAxes
from jaxopt_suite.parallel.miscompiles import with_right_convolutions
from jaxopt_suite.step import microbatches, stacks
from jaxopt_suite.step.layouts import MeshLayout, StepLayout
from jaxopt_suite.step.mesh_batches import BatchPlacer, Part, unpadded
from jaxopt_suite.step.microbatches import Microbatches
from jaxopt_suite.step.stacks import Stack
from jaxopt_suite.step.state import TrainState
from jaxopt_suite.step.traffic import Traffic

Start = Callable[[PyTree, PyTree, Any], TrainState]
"""`(params, model_state, key data) -> TrainState`."""

Program = Callable[..., Any]
"""`(layout, state, batch, *arguments) -> results`."""


class OneDevice:
    """Leaves every array where JAX puts it."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._program = functools.cache(self._compile)

    def init(self, start: Start, params: Any, model_state: PyTree, key: Any) -> TrainState:
        """The result of `start`, on copies. `params` may be a function that makes the weights."""
        params = jax.jit(params)() if is_function(params) else jax.tree.map(jnp.array, params)
        return start(params, jax.tree.map(jnp.array, model_state), key)

    def place(self, batch: PyTree) -> PyTree:
        """Start to move a batch. This neither waits nor involves another process."""
        batch = snapshot(batch)
        if self._count > 1 or batches.is_regular(batch):
            batches.batch_size(batch)
        return jax.device_put(batch)

    def each(self, purpose: str, source: Iterable[PyTree]) -> Iterable[PyTree]:
        """The batches of `source`, until every process has run out."""
        return source

    def stack(self, purpose: str, group: Sequence[PyTree], capacity: int) -> Stack:
        """Batches of one shape, on which `run` repeats a step."""
        return Stack.of(group, capacity)

    def run(
        self, fn: Program, state: TrainState, batch: PyTree, *args: Any, updates: bool = False
    ) -> Any:
        """Run `fn`, compiled. If it `updates`, the state is donated and a new one comes first."""
        batch = batch if isinstance(batch, Stack) else snapshot(batch)
        state = unshared(state, batch) if updates else state
        return self._program(fn, updates)(state, batch, *snapshot(args))

    def _compile(self, fn: Program, updates: bool) -> Any:
        def one(state: TrainState, batch: PyTree, *args: Any) -> Any:
            return fn(StepLayout(), state, microbatches.cut(batch, self._count), *args)

        return jax.jit(_named_like(fn, one), donate_argnums=0 if updates else ())


class OnMesh:
    """Keeps the state in one layout, so that no step after the first compiles."""

    def __init__(
        self,
        stage: Stage,
        mesh: AnyMesh,
        axes: DataAxes,
        shard: str | None,
        per_device: bool,
        count: int,
        sparse: Selector | None,
    ) -> None:
        self._mesh, self._shard, self._per_device, self._sparse = mesh, shard, per_device, sparse
        self._stage, self._axes = stage, axes
        self._batch_placer = BatchPlacer(mesh, axes.batch, count, per_device)
        self.place, self.each = self._batch_placer.place, self._batch_placer.each
        self.stack = self._batch_placer.stack
        self._given: dict[Hashable, PyTree] = {}
        self._layouts: dict[Hashable, MeshLayout] = {}
        self._by_sharding: dict[Hashable, MeshLayout] = {}
        self._program = functools.cache(self._compile)

    def init(self, start: Start, params: Any, model_state: PyTree, key: Any) -> TrainState:
        made_here = is_function(params)
        like = layout.eval_sharded_shape(params, self._mesh) if made_here else params
        shapes = jax.eval_shape(start, *layout.shapes_of((like, model_state, key)))
        step_layout = self._layout(shapes._replace(params=like, model_state=model_state))
        shardings = meshes.shardings(self._mesh, step_layout.state)
        if not isinstance(self._mesh, Mesh) or (like is params and meshes.is_abstract(params)):
            return meshes.abstract(shapes, shardings)

        if made_here:
            params = jax.jit(meshes.within(self._mesh, params), out_shardings=shardings.params)()
        given = (params, model_state, key)
        if not meshes.is_traced(given):
            for tree in (params, {"model_state": model_state, "key": key}):
                processes.check_same("Trainer.init", tree, self._mesh)
            given = meshes.put(given, (shardings.params, shardings.model_state, shardings.key))

        def init(*given: PyTree) -> TrainState:
            return start(*jax.tree.map(jnp.copy, given))

        donated = 0 if made_here else ()
        return meshes.compiled(init, self._mesh, step_layout.state, donate_argnums=donated)(*given)

    def run(
        self, fn: Program, state: TrainState, batch: PyTree, *args: Any, updates: bool = False
    ) -> Any:
        if not isinstance(batch, Stack):
            batch = self.place(batch)
        if isinstance(batch, Part):
            if meshes.is_traced(state):
                raise ValueError(
                    "inside jit, the processes cannot join their parts of a batch. Pass "
                    "js.parallel.shard_batch(part, mesh) to the jitted function as an argument."
                )
            batch = self._batch_placer.whole(f"Trainer.{fn.__name__.lstrip('_')}", batch)
        step_layout, state = self._resharded(unshared(state, batch) if updates else state, updates)
        return self._program(fn, step_layout, updates)(state, batch, *snapshot(args))

    def _compile(self, fn: Program, step_layout: MeshLayout, updates: bool) -> Any:
        def one(state: TrainState, batch: Microbatches, *args: Any) -> Any:
            state = lax.with_sharding_constraint(state, step_layout.state)
            run, axes = functools.partial(fn, step_layout), self._axes.batch
            return with_right_convolutions(run, axes, state, unpadded(batch, axes), *args)

        results, donated = ((step_layout.state, P()), 0) if updates else (P(), ())
        return meshes.compiled(_named_like(fn, one), self._mesh, results, donate_argnums=donated)

    def _resharded(self, state: TrainState, updates: bool) -> tuple[MeshLayout, TrainState]:
        """The layout for `state`, and `state` in it. A restored state may have to be moved."""
        leaves, structure = jax.tree.flatten(state)
        if meshes.is_traced(leaves):
            state = self._with_counts(state) if updates else state
            return self._layout(state), state
        found = tuple(map(layout.sharding_of, leaves))
        signature = (structure, found, tuple(map(np.shape, leaves)), updates)
        if (step_layout := self._by_sharding.get(signature)) is None:
            state = self._with_counts(state) if updates else state
            step_layout = self._layout(state)
            wanted = meshes.shardings(self._mesh, step_layout.state)
            if found != tuple(jax.tree.leaves(wanted)):
                return step_layout, meshes.put(state, wanted)
            self._by_sharding[signature] = step_layout
        return step_layout, state

    def _with_counts(self, state: TrainState) -> TrainState:
        """`state` with what a step would add to it, if it has slots for a leaf that is frozen."""
        stage, tree = self._stage, Tree(state.params)
        opt_state = idle_leaves.with_counts(stage, state.opt_state, tree, stage.reads(tree))
        return state._replace(opt_state=opt_state)

    def _layout(self, state: TrainState) -> MeshLayout:
        given = self._given_specs((state.params, state.model_state))
        key = (_shapes(state), tuple(jax.tree.leaves(given)))
        if key not in self._layouts:
            new = self._new_layout(state, *given)
            # Weights that we have split look like the user's own from then on. Both share programs.
            split = (key[0], tuple(jax.tree.leaves((new.state.params, new.state.model_state))))
            self._layouts[key] = self._layouts.setdefault(split, new)
        return self._layouts[key]

    def _given_specs(self, model: PyTree) -> PyTree:
        """The user's own sharding. A tracer or a host array hides it, so it is remembered."""
        key, leaves = _shapes(model), jax.tree.leaves(model)
        visible = not meshes.is_traced(leaves) and any(
            isinstance(layout.sharding_of(x), NamedSharding) for x in leaves
        )
        if visible or key not in self._given:
            self._given[key] = layout.given_specs(model, self._mesh)
        return self._given[key]

    def _new_layout(self, state: TrainState, given: PyTree, model_state: PyTree) -> MeshLayout:
        mesh, axes, params, tree = self._mesh, self._axes, state.params, Tree(state.params)
        picked = select(False if self._sparse is None else self._sparse, tree, "Trainer: sparse")
        tables = set(np.flatnonzero(picked).tolist())
        stored = given
        if self._shard == "parameters":
            stored = layout.split_weights(given, params, mesh, axes, tables)
        updating = layout.while_updating(stored, params, mesh)
        if self._shard is not None:
            updating = layout.split_weights(updating, params, mesh, axes, tables)
        opt_state = layout.state_specs(self._stage, state.opt_state, params, updating, mesh)
        if self._shard is not None:
            opt_state = layout.split_state(opt_state, state.opt_state, mesh, axes)
        specs = jax.tree.map(lambda _: P(), state)._replace(
            params=stored, opt_state=opt_state, model_state=model_state
        )
        # A sparse table is never gathered: devices fetch its rows from the shards that hold them.
        others = set(mesh.axis_names) - set(axes.batch)
        gathered = tree.unflatten(
            spec if spec is None or i in tables else restricted(spec, others)
            for i, spec in enumerate(Tree(stored).leaves)
        )
        split = size_of(mesh, others) > 1 or any(map(any, jax.tree.leaves(gathered)))
        device_axes = axes.batch if self._per_device else ()
        at_rest = [spec or P() for spec in Tree(stored).leaves]
        is_split = [bool(set(meshes.axes_in(spec)) & set(axes.batch)) for spec in at_rest]
        gathers = set(np.flatnonzero(is_split).tolist()) if self._shard == "parameters" else set()
        traffic = Traffic(axes.batch, at_rest, frozenset(gathers - tables))
        return MeshLayout(specs, gathered, updating, device_axes, not split, traffic)


Placement = OneDevice | OnMesh
"""Where a `Trainer`'s state and batches lie. A `purpose` names the call to other processes."""


def _named_like(fn: Program, one: Callable[..., Any]) -> Callable[..., Any]:
    """`one` for a batch or a stack of them, under the name that profiles are to show."""
    one = jax.jit(one, inline=True)  # Both use the same trace.

    def program(*args: Any) -> Any:
        return stacks.run(one, *args)

    program.__name__ = fn.__name__
    return program


def unshared(tree: PyTree, other: PyTree) -> PyTree:
    """`tree`, with a copy of any array that it repeats or shares, so that it can be donated."""
    leaves, read = jax.tree.leaves(tree), jax.tree.leaves(other)
    seen = set(map(id, read))
    if len(seen.union(map(id, leaves))) == len(seen) + len(leaves):
        return tree

    def once(x: Any) -> Any:
        repeated = id(x) in seen
        seen.add(id(x))
        return jnp.copy(x) if repeated and isinstance(x, jax.Array) else x

    return jax.tree.map(once, tree)


def _shapes(tree: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(np.shape, leaves))
