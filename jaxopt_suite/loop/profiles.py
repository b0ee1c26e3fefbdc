"""A JAX profile of a range of steps."""

import contextlib
import itertools
import os
from collections.abc import Iterable

import jax

from jaxopt_suite.arrays.host import has_data
from jaxopt_suite.loop.callbacks import Profile, Run


class Profiler:
    """Starts and stops the traces that a run's `Profile` callbacks ask for."""

    def __init__(self, profiles: Iterable[Profile]) -> None:
        self._profiles = sorted(profiles, key=lambda profile: profile.start)
        self._active: Profile | None = None
        if any(a.stop > b.start for a, b in itertools.pairwise(self._profiles)):
            raise ValueError("fit: the steps of two Profile callbacks overlap")
        self.pauses = [step for x in self._profiles for step in (x.start, x.stop)]

    def around(self, run: Run) -> contextlib.AbstractContextManager[object]:
        """The context for the steps that follow `run.step`."""
        wanted = next((x for x in self._profiles if x.start <= run.step < x.stop), None)
        if wanted is not self._active:
            self.close(run)
            if wanted is not None:
                jax.block_until_ready(run.state)
                jax.profiler.start_trace(os.path.expanduser(wanted.directory))
                self._active = wanted
        if wanted is None:
            return contextlib.nullcontext()
        return jax.profiler.StepTraceAnnotation("train", step_num=run.step + 1)

    def close(self, run: Run) -> None:
        if self._active is not None:
            self._active = None
            try:
                jax.block_until_ready([*filter(has_data, jax.tree.leaves(run.state))])
            finally:
                jax.profiler.stop_trace()
