"""Fast, composable, optax-compatible optimizers for JAX."""

from jaxopt_suite.arrays.sparse import SparseRows

__all__ = ["SparseRows"]
