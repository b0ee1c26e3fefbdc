"""What many test modules share."""

import contextlib
import gc
import inspect

import jax
import numpy as np

import jaxopt_suite as js

RULES = {
    name: getattr(js, name)
    for name in js.__all__
    if inspect.isfunction(getattr(js, name))
    and getattr(js, name).__module__.startswith("jaxopt_suite.optimizers.")
}
"""Every exported rule, so that a new one is tested without being listed."""

KINDS = ["sgd", "adamw", "novograd", "sgld", "adafactor", "schedule_free_adamw", "muon", "soap"]
"""A rule for each kind of state, for tests of plumbing that no rule's arithmetic can affect."""


def for_tables(name):
    """The options with which a rule takes a bare array of rank 2 as a table."""
    return {"matrices": False} if name in ("muon", "soap") else {}


def wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def assert_close(actual, expected, rtol=1e-4, atol=1e-6):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert np.shape(x) == np.shape(y), path
        np.testing.assert_allclose(
            wide(x), wide(y), rtol, atol, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def types(tree):
    """Everything about a pytree that decides whether a function of it compiles again."""
    return jax.tree.structure(tree), [jax.typeof(x) for x in jax.tree.leaves(tree)]


def train(opt, params, gradients, state=None, **extra):
    """Apply each gradient in turn. Returns the last weights and state."""
    state = opt.init(params) if state is None else state
    for grads in gradients:
        params, state = opt.apply(grads, state, params, **extra)
    return params, state


@contextlib.contextmanager
def checking_leaks():
    """JAX's check, which searches the heap after each trace, kept to the objects made from now."""
    gc.freeze()
    try:
        with jax.checking_leaks():
            yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each XLA compilation."""
    events = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
