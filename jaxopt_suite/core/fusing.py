"""`fused=True`: which leaves get a kernel, and running one in place of XLA's code."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxopt_suite.arrays import sparse
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.core.block import Inputs, LeafSpec, LeafState
from jaxopt_suite.kernels import cpu, shards, tpu
from jaxopt_suite.kernels.choice import Target, kernel_or
from jaxopt_suite.kernels.program import UnsupportedError
from jaxopt_suite.kernels.translation import Translation, translate

Update = Callable[[Inputs, jax.Array | None, LeafState], tuple[Any, LeafState]]


def fused(spec: LeafSpec, pure: Update, through_xla: Update, *args: Any) -> tuple[Any, LeafState]:
    """`pure(*args)` as a kernel where one can take it, and otherwise `through_xla(*args)`."""

    def on(platform: str) -> Update:
        return functools.partial(
            kernel_or, through_xla, functools.partial(_run, spec, pure, platform)
        )

    return by_platform(*args, cpu=on("cpu"), tpu=on("tpu"), accelerator=through_xla)


def path(
    spec: LeafSpec, pure: Update, platform: str, inputs: Inputs, param: Any, state: LeafState
) -> str:
    """`"kernel"`, or why `fused` would choose XLA."""
    mesh, layout = (sharding := jax.typeof(param).sharding).mesh, sharding.spec
    try:
        program = _plan(spec, pure, platform, inputs, param, state).program
        shards.shard_shape(program, param.shape, mesh, layout)
    except UnsupportedError as error:
        return f"XLA: {error}"
    return "kernel"


def _plan(
    spec: LeafSpec, pure: Update, platform: str, inputs: Inputs, param: Any, state: LeafState
) -> Translation:
    """The leaf's kernel for this platform. If there is none, `UnsupportedError` says why."""
    if platform != "cpu" and (platform != "tpu" or spec.fused == "auto"):
        raise UnsupportedError(f"has no kernel on a {platform.upper()}")
    if spec.whole_leaf:
        raise UnsupportedError("needs the whole leaf")
    if not isinstance(inputs.grad, jax.Array) and spec.lazy:
        raise UnsupportedError("has a sparse gradient")
    if inputs.missed is not None:
        raise UnsupportedError("has grown")
    live = None if platform == "cpu" else inputs.live  # A CPU gets here only on a live call.
    inputs = inputs._replace(grad=sparse.dense(inputs.grad), live=live)
    replaced = param if spec.applying else None, state
    found = translate(pure, (inputs, param, state), inputs.grad.shape, replaced)
    (cpu if platform == "cpu" else tpu).check(found.program, inputs.grad.shape)
    return found


def _run(
    spec: LeafSpec, pure: Update, platform: str, target: Target, inputs: Inputs, *rest: Any
) -> Any:
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((rest, inputs.grad))]
    mesh = next((x.mesh for x in shardings if x.mesh.axis_names), shardings[0].mesh)
    layout = spec.layout
    if layout is None:
        if target.partitioned and (mesh.auto_axes or not mesh.explicit_axes):
            return None  # Only XLA knows how this leaf is split.
        layout = jax.typeof(inputs.grad if rest[0] is None else rest[0]).sharding.spec
    launch: Any = cpu.launch
    if platform == "tpu":
        launch = functools.partial(tpu.launch, interpret=target.platform != "tpu")
    try:
        program, operands, results = _plan(spec, pure, platform, inputs, *rest)
        run = shards.on_each_device(launch, program, inputs.grad.shape, mesh, layout)
    except UnsupportedError as error:
        if str(error) == cpu.MISSING and spec.fused is True:
            warnings.warn(f"fused=True {error}. Until then, steps run through XLA.", stacklevel=1)
        return None
    return results(run(*operands))
