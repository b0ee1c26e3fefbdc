"""`fused=True`: which leaves get a kernel, and running one in place of XLA's code."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxopt_suite.arrays import sparse
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.arrays.varying import unvarying
from jaxopt_suite.engine.block import LeafInputs, LeafSpec, LeafState
from jaxopt_suite.kernels import cpu, shards
from jaxopt_suite.kernels.choice import kernel_or
from jaxopt_suite.kernels.program import UnsupportedError
from jaxopt_suite.kernels.translation import Translation, translate

Update = Callable[[LeafInputs, jax.Array | None, LeafState], tuple[Any, LeafState]]


def fused(
    spec: LeafSpec, pure: Update, through_xla: Update, inputs: LeafInputs, *rest: Any
) -> tuple[Any, LeafState]:
    """`pure(inputs, *rest)` as a kernel where one can take it, and otherwise `through_xla`."""
    unavailable = spec.fused == "auto" and not cpu.is_installed()
    if unavailable or _objection(spec, inputs):
        return through_xla(inputs, *rest)
    args = inputs._replace(grad=sparse.dense(inputs.grad)), *rest
    plain, described = jax.make_jaxpr(through_xla, return_shape=True)(*args)
    on_cpu = functools.partial(kernel_or, plain, _Kernel(spec, pure, *args).run)
    results = by_platform(*jax.tree.leaves(args), cpu=on_cpu, accelerator=jaxpr_as_fun(plain))
    return jax.tree.unflatten(jax.tree.structure(described), results)


def path(spec: LeafSpec, pure: Update, platform: str, inputs: LeafInputs, *rest: Any) -> str:
    """`"kernel"`, or why `fused` would choose XLA."""
    objection = _objection(spec, inputs)
    if objection:
        return f"XLA: {objection}"
    if platform != "cpu":
        return f"XLA: has no kernel on a {platform.upper()}"
    try:
        _Kernel(spec, pure, inputs, *rest).plan(jax.tree.leaves((inputs, *rest)))
    except UnsupportedError as error:
        return f"XLA: {error}"
    return "kernel"


def _objection(spec: LeafSpec, inputs: LeafInputs) -> str | None:
    if spec.whole_leaf:
        return "needs the whole leaf"
    if spec.lazy and not isinstance(inputs.grad, jax.Array):
        return "has a sparse gradient"
    return None if inputs.missed is None else "has grown"


class _Kernel:
    """A leaf's update, traced. It keeps no array, and its methods take the flattened arguments."""

    def __init__(self, spec: LeafSpec, pure: Update, *args: Any) -> None:
        types = jax.tree.map(lambda x: unvarying(jax.typeof(x)), args)
        self._spec, self._traced = spec, jax.make_jaxpr(pure)(*types)
        leaves, structure = jax.tree.flatten(args)
        inputs, param, state = jax.tree.unflatten(structure, range(len(leaves)))
        self._live, self._replaced = inputs.live, [param if spec.applying else None]
        self._replaced += jax.tree.leaves(state)
        leaf = jax.typeof(leaves[inputs.grad if param is None else param])
        meshes = (jax.typeof(x).sharding.mesh for x in leaves[::-1])
        self._mesh = next((x for x in meshes if x.axis_names), leaf.sharding.mesh)
        self._shape = leaf.shape
        self._layout = leaf.sharding.spec if spec.layout is None else spec.layout

    def run(self, partitioned: bool, *args: jax.Array) -> Sequence[jax.Array]:
        """The results, or none if XLA must give them."""
        is_typed = self._mesh.explicit_axes and not self._mesh.auto_axes
        if partitioned and self._spec.layout is None and not is_typed:
            return []  # Only XLA knows how this leaf is split.
        try:
            program, operands, results = self.plan(args)
        except UnsupportedError as error:
            if str(error) == cpu.MISSING and self._spec.fused is True:
                warnings.warn(f"fused=True {error}. Until then, XLA runs the steps.", stacklevel=1)
            return []
        return results(shards.launch(program, self._mesh, self._layout, operands))

    def plan(self, args: Sequence[Any]) -> Translation:
        """The kernel. If there is none, `UnsupportedError` says why."""
        # A CPU gets here only on a live call: see `Call.if_live`.
        args = [np.array(True) if i == self._live else x for i, x in enumerate(args)]
        found = translate(self._traced, args, self._shape, self._replaced)
        shards.shard_shape(found.program, self._mesh, self._layout)  # It refuses some splits.
        cpu.check(found.program)
        return found
