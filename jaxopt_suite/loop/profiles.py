"""A JAX profile of a range of steps."""

import contextlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable

import jax

from jaxopt_suite.loop.callbacks import Profile


class Profiler:
    """Starts and stops the traces that a run's `Profile` callbacks ask for."""

    def __init__(self, profiles: Iterable[Profile], wait: Callable[[], object]) -> None:
        self._wait = wait
        self._profiles = sorted(profiles, key=lambda profile: profile.start)
        self._active: Profile | None = None
        if any(a.stop > b.start for a, b in itertools.pairwise(self._profiles)):
            raise ValueError("fit: the steps of two Profile callbacks overlap")
        for profile in self._profiles:  # Fail now if writing would.
            os.makedirs(directory := os.path.expanduser(profile.directory), exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        self.pauses = [step for x in self._profiles for step in (x.start, x.stop)]

    def around(self, step: int) -> contextlib.AbstractContextManager[object]:
        """The context for the steps that follow this many."""
        wanted = next((x for x in self._profiles if x.start <= step < x.stop), None)
        if wanted is not self._active:
            self.close()
            if wanted is not None:
                self._wait()
                jax.profiler.start_trace(os.path.expanduser(wanted.directory))
                self._active = wanted
        if wanted is None:
            return contextlib.nullcontext()
        return jax.profiler.StepTraceAnnotation("train", step_num=step + 1)

    def warn_if_unreached(self, last: int) -> None:
        for profile in (x for x in self._profiles if x.start >= last):
            message = f"fit: the run ended at step {last}, so {profile} has written nothing"
            warnings.warn(message, stacklevel=5)

    def close(self) -> None:
        if self._active is not None:
            self._active = None
            try:
                self._wait()
            finally:
                jax.profiler.stop_trace()
