"""The traced loss: how it uses each weight, and what follows from that."""

from jaxopt_suite.autodiff.gradient import value_and_grad

__all__ = ["value_and_grad"]
