"""Which dimension of each weight, and of each array of state, is split over which mesh axis."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite.core import states
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import Groups, Stage
from jaxopt_suite.core.rule import Rule, RuleState
from jaxopt_suite.core.slot import Slot, followed_axes
from jaxopt_suite.core.tree import PyTree, Tree, check_arrays, is_leaf
from jaxopt_suite.parallel import meshes, processes
from jaxopt_suite.parallel.meshes import AXIS, AnyMesh, axes_of


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """A copy of `tree`, whole on every device of `mesh`. All processes must pass equal values."""
    meshes.check_mesh("replicate", mesh, needs_axis=False, needs_devices=not meshes.is_traced(tree))
    check_arrays(tree, "replicate")
    processes.check_same("replicate", tree, mesh)
    return meshes.put(tree, NamedSharding(mesh, P()), copy=True)


def init_sharded(opt: optax.GradientTransformation, params: PyTree, mesh: AnyMesh) -> PyTree:
    """`opt.init(params)`, split over the mesh's `"data"` axis and never whole on one device.

    Each array is split along a dimension that divides, or else replicated. It also keeps the
    sharding that its weight has over the mesh's other axes. `jax.ShapeDtypeStruct`s, or an
    `AbstractMesh`, give a state of `jax.ShapeDtypeStruct`s with their shardings.

    Example:
        >>> mesh = js.parallel.data_mesh()
        >>> state = js.parallel.init_sharded(js.adam(0.1), jnp.ones((7, 8)), mesh)
        >>> js.slots(state)["momentum"].addressable_shards[0].data.shape
        (7, 2)
    """
    stage = stage_of("init_sharded", opt)
    meshes.check_mesh("init_sharded", mesh)
    check_arrays(params, "init_sharded")
    own = given_specs(params, mesh)
    state = jax.eval_shape(opt.init, shapes_of(params))
    specs = split_over_data(state_specs(stage, state, params, own, mesh), state, mesh)
    if not meshes.is_traced(params):
        if meshes.is_abstract(params) or not isinstance(mesh, Mesh):
            return meshes.abstract(state, meshes.shardings(mesh, specs))
        processes.check_same("init_sharded", params, mesh)
        params = meshes.put(params, meshes.shardings(mesh, split_over_data(own, params, mesh)))
    # Wait, since the weights may be NumPy arrays that the caller goes on to change.
    return jax.block_until_ready(meshes.compiled(opt.init, mesh, specs)(params))


def shapes_of(tree: PyTree) -> PyTree:
    """The shape and dtype of each leaf, without its sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), tree)


def sharding_of(x: Any) -> Any:
    """The sharding of `x`, or `None`. A tracer shows only its Explicit axes."""
    if isinstance(x, jax.core.Tracer):
        return jax.typeof(x).sharding
    return getattr(x, "sharding", None)


def given_specs(tree: PyTree, mesh: AnyMesh) -> PyTree:
    """How the user has split each leaf over the mesh's axes other than `"data"`."""
    others = [axis for axis in mesh.axis_names if axis != AXIS]

    def given(x: Any) -> P:
        sharding = sharding_of(x)
        spec = sharding.spec if isinstance(sharding, NamedSharding) else P()
        return _fitted(meshes.restricted(spec, others), np.shape(x), mesh)

    return jax.tree.map(given, tree)


def eval_sharded_shape(fn: Callable[[], PyTree], mesh: AnyMesh) -> PyTree:
    """Like `jax.eval_shape(fn)`, but each leaf has the sharding that `fn` gives it."""
    # The dummy second result carries the mesh, which tells the compiler the devices.
    paired = meshes.within(mesh, lambda: (fn(), 0))
    traced = jax.jit(paired, out_shardings=(None, NamedSharding(mesh, P()))).trace()
    if isinstance(mesh, Mesh) and set(mesh.auto_axes) - {AXIS}:
        return traced.lower().compile().out_info[0]  # Only the compiler shards over Auto axes.
    return traced.out_info[0]


def state_specs(
    stage: Stage, state: PyTree, params: PyTree, specs: PyTree, mesh: AnyMesh
) -> PyTree:
    """For each array of an optimizer's state, as much of its weight's spec as fits it.

    Optimizers keep per-weight state in trees like the weights', so an array belongs to the weight
    whose path is a suffix of its own. It is sharded along the axes that its slot declares. With no
    slot, it is sharded like the weight if it has the same rank, and is otherwise replicated.
    """
    paths = jax.tree.leaves_with_path(params)
    weights = {
        path: (np.shape(x), spec)
        for (path, x), spec in zip(paths, jax.tree.leaves(specs), strict=True)
    }

    def inherited(path: tuple[Any, ...], x: Any, slot: Slot | None = None) -> P:
        if isinstance(x, P):  # A slot's spec, from `slot_specs`.
            return x
        endings = (path[i:] for i in range(len(path) + 1))
        shape, spec = next((weights[end] for end in endings if end in weights), ((), P()))
        if slot is not None:
            spec = P(*(None if i is None else spec[i] for i in followed_axes(slot, shape)))
        elif len(shape) != np.ndim(x):
            spec = P()
        return _fitted(spec, np.shape(x), mesh)

    rules = {groups: s for groups, s in stage.walk() if isinstance(s, Rule)}

    def slot_specs(node: RuleState, groups: Groups) -> RuleState:
        if groups not in rules or set(node.slot_names) != rules[groups].slots.keys():
            return node  # Its rule is hidden in an optax transformation, or has other slots.
        tree, scalar = Tree(params), Slot(kind="scalar")
        held = [tree.flatten(node.slots[name], "the state") for name in node.slot_names]
        trained = {i for leaves in held for i, x in enumerate(leaves) if x is not None}
        variants = rules[groups].variants(tree, trained)
        places = [path for path, _ in jax.tree.leaves_with_path(params, is_leaf)]
        declared = {places[i]: variant.slots for i, variant in variants.items()}

        def of(trees: dict[str, PyTree]) -> dict[str, PyTree]:
            def spec(path: tuple[Any, ...], x: Any) -> P:
                return inherited(path[1:], x, declared[path[1:]].get(path[0].key, scalar))

            return jax.tree.map_with_path(spec, trees)

        return node._replace(slots=of(node.slots), scales=of(node.scales))

    return jax.tree.map_with_path(inherited, states.rewrite(state, (RuleState,), slot_specs))


def split_over_data(specs: PyTree, tree: PyTree, mesh: AnyMesh) -> PyTree:
    """`specs`, with each leaf of `tree` also split over `"data"` if some dimension divides."""
    return jax.tree.map(lambda spec, x: spec_over_data(spec, np.shape(x), mesh), specs, tree)


def spec_over_data(spec: P, shape: tuple[int, ...], mesh: AnyMesh) -> P:
    entries = [(*axes_of(entry), AXIS) for entry in spec]
    fitting = [i for i, size in enumerate(shape) if _divides(entries[i], size, mesh)]
    if not fitting:
        return spec
    # The last dimension is the last resort. Without it, a table's rows stay whole, and so do the
    # blocks of 8-bit state, whose scales then split exactly as their codes do.
    best = max(fitting, key=lambda i: (i < len(shape) - 1, spec[i] is None, shape[i]))
    return P(*(entries[i] if i == best else entry for i, entry in enumerate(spec)))


def _fitted(spec: P, shape: tuple[int, ...], mesh: AnyMesh) -> P:
    """`spec` with one entry for each dimension, and `None` where the axes do not divide it."""
    entries = (*spec, *[None] * len(shape))
    pairs = zip(entries, shape, strict=False)
    return P(*(entry if _divides(axes_of(entry), size, mesh) else None for entry, size in pairs))


def _divides(axes: tuple[Any, ...], size: int, mesh: AnyMesh) -> bool:
    return size > 0 and size % math.prod(mesh.shape[axis] for axis in axes) == 0
