"""Where the first release defined these classes, and so where its pickles look for them."""

from jaxopt_suite.step.state import Loss, TrainState

__all__ = ["Loss", "TrainState"]
