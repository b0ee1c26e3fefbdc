"""Watching an evaluation metric for improvement."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxopt_suite.core import checks

Mode = Literal["min", "max"]


class Watched(NamedTuple):
    """A metric, the way in which it improves, and for errors who watches it."""

    owner: str
    metric: str
    mode: Mode

    @classmethod
    def of(cls, owner: str, metric: Any, mode: Any, advice: str) -> "Watched":
        """The arguments, checked. `mode` may be `None` for a loss or an accuracy."""
        if not isinstance(metric, str):
            raise TypeError(f"{owner}: monitor must name a metric, got {metric!r}")
        if checks.choice(owner, "mode", mode, (None, "min", "max")) is None:
            if "loss" not in metric and "accuracy" not in metric:
                raise ValueError(f"{owner}: say which way {metric!r} improves, {advice}")
            mode = "min" if "loss" in metric else "max"
        return cls(owner, metric, mode)

    @property
    def worst(self) -> float:
        return math.inf if self.mode == "min" else -math.inf

    def value(self, metrics: Mapping[str, Any]) -> float:
        if not isinstance(value := metrics.get(self.metric), float):
            known = [name for name, x in metrics.items() if isinstance(x, float)]
            raise ValueError(
                f"{self.owner}: the evaluation has no scalar metric {self.metric!r}; it has {known}"
            )
        return value

    def gain(self, best: float, value: float) -> float:
        return best - value if self.mode == "min" else value - best
