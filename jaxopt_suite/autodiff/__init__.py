"""Differentiation that gives sparse rows for embedding tables."""

from jaxopt_suite.autodiff.gradient import value_and_grad

__all__ = ["value_and_grad"]
