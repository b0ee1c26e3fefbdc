"""Devices that exist only for the compiler, and compiling for them from shapes alone."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

import jaxopt_suite as js
from benchmarks.harness import PyTree

CHIPS = {"h100": "H100", "tpu": "TPU v5e"}

# Each of these would time candidate kernels, or ask a library for a size, on a real card.
_WITHOUT_A_CARD = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_cub_radix_sort": False,
}


@functools.cache
def mesh_of(chip: str, count: int = 1) -> Mesh:
    """A `"data"` mesh of up to 8 chips in one host, or of 256. It raises without the compiler."""
    if chip == "h100":
        card = Path(__file__).with_name("h100.txtpb").read_text("utf-8")
        shape = "1x1x8" if count <= 8 else "1x32x8"
        host = topologies.get_topology_desc(platform="cuda", topology=shape, target_config=card)
    else:
        host = topologies.get_topology_desc(
            "v5e:2x4" if count <= 8 else "v5e:16x16", platform="tpu"
        )
    return js.parallel.data_mesh(host.devices[:count])


def compile_for(mesh: Mesh, step: Callable[..., Any], carry: PyTree, *inputs: PyTree) -> Any:
    """`step(carry, *inputs)`, with `carry` donated. A leaf without a sharding is replicated."""

    def on_mesh(x: Any) -> jax.ShapeDtypeStruct:
        spec = getattr(getattr(x, "sharding", None), "spec", jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    arguments = jax.tree.map(on_mesh, (carry, *inputs))
    options = _WITHOUT_A_CARD if mesh.devices.flat[0].platform == "gpu" else {}
    return jax.jit(step, donate_argnums=0).lower(*arguments).compile(options)
