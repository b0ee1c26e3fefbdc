"""PyTorch's fused optimizers as peers, where PyTorch is installed."""

import importlib.util

import jax
import numpy as np

from benchmarks.harness import Contender, PyTree, nbytes


def fused_adamw(
    params: PyTree,
    grads: PyTree,
    *,
    guarded: bool = False,
    calls: int = 1,
    target: float | None = None,
) -> list[Contender]:
    """One contender, or none without a PyTorch that runs on JAX's device."""
    if not importlib.util.find_spec("torch"):
        return []
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return []
    weights = [torch.tensor(np.asarray(x), device=device) for x in jax.tree.leaves(params)]
    for weight, grad in zip(weights, jax.tree.leaves(grads), strict=True):
        weight.grad = torch.tensor(np.asarray(grad), device=device)
    opt = torch.optim.AdamW(weights, 1e-3, weight_decay=1e-4, fused=True)

    def run() -> None:
        for _ in range(calls):
            if not guarded or torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                opt.step()
        if device == "cuda":
            torch.cuda.synchronize()

    size = nbytes(params)
    return [
        Contender(
            "PyTorch, fused", run, calls, state_bytes=2 * size, useful_bytes=7 * size, target=target
        )
    ]
