"""Making a mesh, putting arrays on it, and compiling for it."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_suite.arrays.dtypes import is_key
from jaxopt_suite.arrays.explicit import explaining
from jaxopt_suite.arrays.host import snapshot
from jaxopt_suite.arrays.specs import axes_of, restricted
from jaxopt_suite.core.tree import PyTree

AXIS = "data"

AnyMesh = Mesh | AbstractMesh
Axes = tuple[Hashable, ...]
AxisNames = str | Sequence[str] | None


class DataAxes(NamedTuple):
    """The mesh axes that split a batch, and those of them over which we may split state."""

    batch: Axes
    shard: Axes


def data_mesh(devices: Sequence[Any] | None = None, *, data_axis: AxisNames = AXIS) -> Mesh:
    """A mesh of Auto axes over `devices`: by default those of every process.

    With one name as `data_axis`, it has one axis. With two, as in `("replica", "fsdp")`, the first
    runs over the processes and the second over the devices of each.

    Example:
        >>> dict(js.parallel.data_mesh(jax.devices()[:2]).shape)
        {'data': 2}
    """
    if isinstance(devices, AnyMesh):
        raise TypeError("expected a list of devices, got a mesh; pass list(mesh.devices.flat)")
    flat = np.ravel(np.array(jax.devices() if devices is None else devices, object))
    if not flat.size or not all(isinstance(device, jax.Device) for device in flat):
        raise TypeError(f"expected a list of devices, such as jax.devices()[:2], got {devices!r}")
    if len(set(flat)) < flat.size:
        raise ValueError(f"a device appears twice in {devices!r}")
    names = _names("data_mesh", "data_axis", data_axis)
    if len(names) not in (1, 2):
        raise ValueError(
            f"data_mesh: data_axis must be one name or two, got {data_axis!r}. For any other mesh, "
            "use jax.make_mesh."
        )
    mesh = Mesh(flat if len(names) == 1 else _by_process(flat), names)
    _drop_source_locations(mesh)
    return mesh


def _by_process(devices: np.ndarray) -> np.ndarray:
    counts = collections.Counter(device.process_index for device in devices)
    if len(set(counts.values())) > 1:
        raise ValueError(f"data_mesh: the processes differ in their numbers of devices: {counts}")
    return np.reshape(sorted(devices, key=lambda x: x.process_index), (len(counts), -1))


def check_mesh(owner: str, mesh: Any, needs_devices: bool = False) -> Any:
    if not isinstance(mesh, AnyMesh):
        raise TypeError(
            f"{owner}: mesh must be a jax.sharding.Mesh, such as js.parallel.data_mesh(), "
            f"got {mesh!r}"
        )
    if needs_devices and not isinstance(mesh, Mesh):
        raise TypeError(
            f"{owner}: an AbstractMesh has no devices to put arrays on. Pass a jax.sharding.Mesh, "
            "such as js.parallel.data_mesh()."
        )
    return mesh


def data_axes(
    owner: str, mesh: AnyMesh, data_axis: AxisNames, shard_axis: AxisNames = None
) -> DataAxes:
    """The arguments, checked. By default state is split over the last data axis alone."""
    batch = _names(owner, "data_axis", data_axis)
    for name in batch:
        if name not in mesh.axis_names:
            raise ValueError(
                f"{owner}: the mesh needs an axis named {name!r} to split the batch over, but its "
                f"axes are {mesh.axis_names}. Name yours with data_axis=, or pass data_axis=None "
                "to give every device the whole batch."
            )
    shard = _names(owner, "shard_axis", shard_axis) or batch[-1:]
    if not set(shard) <= set(batch):
        raise ValueError(f"{owner}: shard_axis must be among the data axes {batch}, got {shard}")
    return DataAxes(batch, shard)


def _names(owner: str, argument: str, given: AxisNames) -> Axes:
    names = tuple(given) if isinstance(given, tuple | list) else axes_of(given)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(
            f"{owner}: {argument} must be the name of an axis, or a tuple of distinct names; "
            f"got {given!r}"
        )
    return names


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def is_abstract(tree: PyTree) -> bool:
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))


def is_local(x: Any) -> bool:
    """Whether `x` belongs to this process alone."""
    if isinstance(x, jax.core.Tracer):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def put(tree: PyTree, shardings: PyTree, *, copy: bool = False) -> PyTree:
    """Like `jax.device_put`. With `copy`, the result shares no memory with `tree`.

    If every process holds a whole leaf, each just keeps its own shards of it. `jax.device_put`
    would first gather all the copies to compare them, and wait for that.
    """

    def place(sharding: NamedSharding, x: Any) -> jax.Array:
        if is_key(x) and not is_local(x):  # JAX cannot move typed keys that span processes.
            return jax.random.wrap_key_data(place(sharding, jax.random.key_data(x)), dtype=x.dtype)
        if copy:
            # Copy first: JAX ignores `may_alias` when it spreads one device's array over several.
            on_devices = isinstance(x, jax.Array) and not is_traced(x)
            x = jax.device_put(x, x.sharding, may_alias=False) if on_devices else snapshot(x)
        if sharding.is_fully_addressable or not is_local(x):
            return jax.device_put(x, sharding)
        x = x if isinstance(x, jax.Array) else np.asarray(x, jax.typeof(x).dtype)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(place, jax.tree.broadcast(shardings, tree), tree)


def abstract(shapes: PyTree, shardings: PyTree) -> PyTree:
    """A tree of `jax.ShapeDtypeStruct`s, each with its sharding."""
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)


def axes_in(spec: P) -> Axes:
    return tuple(axis for entry in spec for axis in axes_of(entry))


def compiled(fn: Callable[..., Any], mesh: AnyMesh, out_specs: PyTree, **options: Any) -> Any:
    """`jax.jit(fn)` for `mesh`, whose results have `out_specs`, a prefix of their tree.

    Inside `fn` every axis is Auto, so that code which knows nothing of sharding runs as it is.
    """
    _drop_source_locations(mesh)

    def pinned(*args: Any) -> Any:
        return lax.with_sharding_constraint(fn(*args), out_specs)

    body = pinned
    explicit = mesh.explicit_axes
    if explicit:
        types = jax.tree.map(lambda spec: restricted(spec, explicit), out_specs)
        body = jax.sharding.auto_axes(explaining()(pinned), axes=explicit, out_sharding=types)
    program = within(mesh, body)
    program.__name__ = getattr(fn, "__name__", "on_mesh")  # For profiles and compilation logs.
    return jax.jit(program, out_shardings=shardings(mesh, out_specs), **options)


def _drop_source_locations(mesh: AnyMesh) -> None:
    """Make CPU processes compile identical programs, whichever lines they call them from.

    In JAX 0.12, gloo's collectives never meet if two programs differ in their source locations.
    Cached traces keep the locations of their first call, so this turns off all locations.
    """
    if isinstance(mesh, Mesh) and mesh.is_multi_process and jax.default_backend() == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)


def within(mesh: AnyMesh, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, traced with `mesh` as the current one, so that a bare `PartitionSpec` refers to it."""

    def on_mesh(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return fn(*args)

    return on_mesh


def shardings(mesh: AnyMesh, specs: PyTree) -> PyTree:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
