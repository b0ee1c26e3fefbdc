"""AdamW with small state and 16-bit weights, against optax in float32 and against FlashOptim."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import jax
import optax

import jaxopt_suite as js
from benchmarks.harness import Contender, PyTree, Race, applying, jitted, nbytes
from benchmarks.workloads import transformer_shapes, weights_and_gradients


def _flashoptim(params: PyTree, grads: PyTree) -> Contender:
    """Its nearest setting to our smallest. Its fused kernels need an NVIDIA GPU."""
    from flashoptim_jax import flash_adamw

    fused = jax.default_backend() == "gpu"
    opt = flash_adamw(1e-3, weight_decay=1e-4, master_weight_bits=24, fused=fused)
    state = opt.init(params)
    return jitted(
        "flashoptim-jax" if fused else "flashoptim-jax, unfused",
        lambda carry, grads: opt.step(*carry, grads),
        (params, state),
        grads,
        state_bytes=nbytes(state),
        useful_bytes=nbytes(grads) + 2 * nbytes((params, state)),
    )


def adamw(scale: int, weights: str, target: float | None, **options: str) -> list[Contender]:
    shapes = transformer_shapes(scale)
    wide = weights_and_gradients(shapes)
    tree = optax.tree.cast(wide, weights)
    contenders = [
        applying("jaxopt_suite", js.adamw(1e-3, **options), *tree),
        applying("optax in float32", optax.adamw(1e-3), *wide, target=target),
    ]
    if options.get("rounding") == "stochastic" and importlib.util.find_spec("flashoptim_jax"):
        contenders.append(_flashoptim(*tree))
    return contenders


def races(scale: int) -> Iterator[Race]:
    race = partial(partial, adamw, scale)
    yield Race("precision/bfloat16 state", race("float32", 1 / 2, state_dtype="bfloat16"))
    yield Race("precision/int8 state", race("float32", 1 / 4, state_dtype="int8"))
    yield Race("precision/compensated bfloat16 weights", race("bfloat16", None))
    yield Race(
        "precision/int8 state, stochastic bfloat16 weights",
        race("bfloat16", 1 / 4, state_dtype="int8", rounding="stochastic"),
    )
