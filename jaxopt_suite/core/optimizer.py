"""`Optimizer`, and the nested stages (wrappers around rules) that implement it."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite.arrays.dtypes import is_inexact, is_key, wide_dtype, widen
from jaxopt_suite.arrays.explicit import keeping_types
from jaxopt_suite.arrays.host import snapshot
from jaxopt_suite.core import checks
from jaxopt_suite.core.call import Call, Result, trainable_leaves
from jaxopt_suite.core.hyperparams import Hyperparams, with_writes
from jaxopt_suite.core.tree import PyTree, Tree, check_arrays, is_leaf
from jaxopt_suite.core.values import ByValue
from jaxopt_suite.modules import models

State = Any
Groups = tuple[str, ...]
"""The names of the partition groups, ours or optax's, that enclose a stage, outermost first."""

F = TypeVar("F", bound=Callable[..., Any])

CONFIG_TYPES: dict[str, Callable[..., Any]] = {}

_OWN_EXTRAS = {"weight", "flush", "value"}

CANNOT_WRAP = (
    "Our wrappers and Trainer need gradients and updates shaped like the weights, so they cannot "
    "wrap optax.lookahead, or a transformation of per-example gradients such as "
    "optax.contrib.dpsgd. Put ours inside the former, or after the latter in an optax.chain."
)


def config_type(name: str) -> Callable[[F], F]:
    """A decorator for the function that `from_config` calls to make a built-in stage."""

    def register(constructor: F) -> F:
        CONFIG_TYPES[name] = constructor
        return constructor

    return register


def is_built_in(name: str, code: Any) -> bool:
    """Whether `code` implements the library's stage `name`. A user's may have the same name."""
    module = getattr(code, "__module__", None)
    return name in CONFIG_TYPES and CONFIG_TYPES[name].__module__ == module


class Stage(ByValue, abc.ABC):
    """A rule or a wrapper: a frozen dataclass of its arguments, with two pure methods.

    Its other methods declare what configs, checkpoints and `Trainer` need to know of it.

    Attributes:
        name: Its constructor's name, or `""` if it cannot be stored in a config.
        guards: Whether it drops non-finite gradients.
    """

    name: str
    guards = False

    @abc.abstractmethod
    def init(self, tree: Tree, params: Sequence[jax.Array | None]) -> State:
        """The state for those leaves of `tree` that are not `None` in `params`."""

    @abc.abstractmethod
    def step(self, call: Call, state: State) -> Result:
        """Handle one call of `update` or `apply`."""

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments from which its constructor would rebuild it."""
        return {}

    def settings(self) -> Iterator[tuple[Groups, str, Any]]:
        """The `(groups, name, value)` of each setting that a restore reports if it has changed."""
        return (((), f"{self.name}.{k}", x) for k, x in self.arguments().items() if k != "opt")

    def fixed_state(self) -> dict[str, Any]:
        """The state fields whose values come from its arguments, and never from a checkpoint."""
        return {}

    def reads(self, tree: Tree) -> list[bool]:
        """Which leaves' gradients it reads. The others need not be computed."""
        return [True] * len(tree.leaves)

    def trained_by(self, tree: Tree) -> list["Stage | None"]:
        """For each leaf, the innermost stage that may change it, if any does."""
        return [self] * len(tree.leaves)

    def gain(self, call: Call) -> jax.Array | None:
        """The most by which a sum within it can exceed the gradient, or `None` if there is no sum.

        A guard outside it drops a gradient that is finite, but might overflow that sum.
        """
        gains = [x for _, child in self.children() if (x := child.gain(call)) is not None]
        return functools.reduce(jnp.maximum, gains) if gains else None

    def reads_loss(self, tree: Tree, params: Sequence[jax.Array | None]) -> bool:
        """Whether it uses the extra argument `value`."""
        return any(child.reads_loss(tree, params) for _, child in self.children())

    def is_built_in(self) -> bool:
        return is_built_in(self.name, type(self))

    def children(self) -> Sequence[tuple[Groups, "Stage"]]:
        """The stages just inside it, each with the name of its group if it has one."""
        return ()

    def walk(self, within: Groups = ()) -> Iterator[tuple[Groups, "Stage"]]:
        """This stage and all those inside it, outermost first, each with its enclosing groups."""
        yield within, self
        for groups, child in self.children():
            yield from child.walk(within + groups)

    def innermost(self) -> list["Stage"]:
        """The stages that wrap no other: the rules and optax transformations."""
        return [stage for _, stage in self.walk() if not stage.children()]

    def contains(self, kind: type) -> bool:
        return any(isinstance(stage, kind) for _, stage in self.walk())

    def expect(self, state: State, kind: type) -> None:
        """Raise if it was handed a state of another kind than its own."""
        if not isinstance(state, kind):
            raise TypeError(
                f"{self.name or 'an optax transformation'}: expected its own state, a "
                f"{kind.__name__}, got a {type(state).__name__}. The order is (grads, state, "
                "params), with a state from this optimizer's init."
            )

    def wraps_optax(self) -> bool:
        return not all(stage.name for stage in self.innermost())

    def is_guarded(self) -> bool:
        return any(stage.guards for _, stage in self.walk())


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper(Stage):
    """A stage that wraps one other stage. Unless it overrides `init`, it adds no state.

    Its constructor takes `opt` in place of `inner`, and the other fields by their names.
    """

    inner: Stage

    def init(self, tree: Tree, params: Sequence[jax.Array | None]) -> State:
        return self.inner.init(tree, params)

    def arguments(self) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return {**own, "opt": optimizer_of(self.inner)}

    def reads(self, tree: Tree) -> list[bool]:
        return self.inner.reads(tree)

    def trained_by(self, tree: Tree) -> list[Stage | None]:
        return self.inner.trained_by(tree)

    def children(self) -> Sequence[tuple[Groups, Stage]]:
        return [((), self.inner)]


# The stage lives in these two callables, not in an attribute of the tuple, because `==`,
# `jax.tree` and `eqx.filter_jit` see only a tuple's items.
@dataclasses.dataclass(frozen=True)
class _Init:
    stage: Stage

    def __call__(self, params: PyTree) -> State:
        # Not jitted: `zeros_like` gives state the sharding of its weight, and `jit` would not.
        params = models.arrays_of(params)
        check_arrays(params, "init")
        tree = Tree(params)
        with jax.numpy_dtype_promotion("standard"):
            return self.stage.init(tree, trainable_leaves(tree))


@dataclasses.dataclass(frozen=True)
class _Update:
    stage: Stage

    def __call__(
        self, updates: PyTree, state: State, params: PyTree | None = None, **extra: Any
    ) -> tuple[PyTree, State]:
        return _dispatch(_update, self.stage, updates, state, params, extra)


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation that can also apply its own updates.

    It is immutable, hashable and equal by value. Rules such as `adam` and wrappers such as `clip`
    make one.

    `update` and `apply`, the fast path, are jit-compiled and donate nothing. Two extra arguments
    are understood: `weight=`, how much data the gradient is a mean over (0 means that there is no
    gradient), and `flush=True`, which closes an `accumulate` window.

    Attributes:
        init: `(params) -> state`, a pytree of arrays whose types never change.
        update: `(grads, state, params=None, **extra) -> (updates, state)`, the optax contract.
            Updates are float32 or wider.

    Example:
        >>> opt = js.sgd(0.5)
        >>> params = {"w": jnp.ones(2)}
        >>> params, state = opt.apply({"w": jnp.array([1.0, 2.0])}, opt.init(params), params)
        >>> params["w"].tolist()
        [0.5, 0.0]
    """

    def apply(
        self, grads: PyTree, state: State, params: PyTree, **extra: Any
    ) -> tuple[PyTree, State]:
        """`update` then `apply_updates`, but a step with no update does not touch the weights."""
        if params is None:
            raise ValueError("apply needs the weights: call apply(grads, state, params)")
        stage = own_stage(self)
        assert stage is not None
        return _dispatch(_apply, stage, grads, state, params, extra)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("an Optimizer is immutable; make another, or use set_hyperparams")

    def __repr__(self) -> str:
        return f"Optimizer({own_stage(self)!r})"


def optimizer_of(stage: Stage) -> Optimizer:
    return Optimizer(_Init(stage), _Update(stage))


def own_stage(opt: Any) -> Stage | None:
    """The stage behind one of our optimizers, even after optax has repacked it; else `None`."""
    init, update = getattr(opt, "init", None), getattr(opt, "update", None)
    if isinstance(init, _Init) and isinstance(update, _Update) and init.stage == update.stage:
        return update.stage
    return None


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add updates, dense or sparse, to the weights, which keep their dtypes.

    Leaves that are not floating, and those whose update is `None`, stay as they are.
    """
    tree = Tree(params)
    leaves = tree.flatten(snapshot(updates), "the updates")
    tree.check_shapes(leaves, "the updates")
    return tree.unflatten(
        add_update(p, u) if is_inexact(p) and u is not None else p
        for p, u in zip(tree.leaves, leaves, strict=True)
    )


def add_update(param: jax.Array, update: Any) -> jax.Array:
    param = jnp.asarray(param)
    if isinstance(update, jax.Array):
        return (widen(param) + widen(update)).astype(param.dtype)
    return (param + update).astype(param.dtype)


def run(stage: Stage, call: Call, state: State) -> tuple[PyTree, State]:
    """Run a stage on a call, and unflatten the result into the model's structure."""
    state = jax.tree.map(
        lambda x: with_writes(x) if _is_a_rules(x) else x, state, is_leaf=_is_a_rules
    )
    with jax.numpy_dtype_promotion("standard"):  # Real hyperparameters meet complex leaves.
        outputs, state = stage.step(call.reading(stage.reads(call.tree)), state)
    unchanged: Callable[[Any], Any] = (lambda leaf: leaf) if call.applying else _no_update
    leaves = zip(call.tree.leaves, outputs, strict=True)
    return call.tree.unflatten(unchanged(x) if out is None else out for x, out in leaves), state


def _is_a_rules(state: State) -> bool:
    return isinstance(getattr(state, "hyperparams", None), Hyperparams)


def _no_update(leaf: Any) -> Any:
    if leaf is None or is_key(leaf):
        return None
    if leaf.dtype == jax.dtypes.float0:  # An integer weight's gradient. Adding False keeps it.
        return jnp.zeros(leaf.shape, bool)
    dtype = wide_dtype(leaf.dtype) if is_inexact(leaf) else leaf.dtype
    return (
        jnp.zeros_like(leaf, dtype) if isinstance(leaf, jax.Array) else jnp.zeros(leaf.shape, dtype)
    )


def _step(
    stage: Stage,
    static: tuple[tuple[str, Any], ...],
    tracers: Sequence[jax.Array],
    grads: PyTree,
    state: State,
    params: PyTree | None,
    extra: dict[str, Any],
    *,
    applying: bool,
) -> tuple[PyTree, State]:
    def step(tracers: Any, grads: PyTree, state: State, params: PyTree, extra: Any) -> Any:
        try:
            call = Call.begin(grads, params, extra | dict(static), applying=applying)
        except ValueError as error:
            if not stage.wraps_optax():
                raise
            raise ValueError(f"{error}. {CANNOT_WRAP}") from None
        return run(stage.with_tracers(tracers), call, state)

    like = grads if params is None else params, state
    return keeping_types(step, tracers, grads, state, params, extra, like=like)


_update = jax.jit(functools.partial(_step, applying=False), static_argnums=(0, 1))
_apply = jax.jit(functools.partial(_step, applying=True), static_argnums=(0, 1))


def _dispatch(
    compiled: Callable[..., Any],
    stage: Stage,
    grads: PyTree,
    state: State,
    params: PyTree | None,
    extra: dict[str, Any],
) -> tuple[PyTree, State]:
    if isinstance(weight := extra.get("weight"), int | float):
        extra["weight"] = checks.number("update", "weight", weight, checks.NON_NEGATIVE)
    elif isinstance(weight, np.integer | np.ndarray):  # JAX would wrap a 64-bit count around.
        extra["weight"] = weight.astype(float)
    if extra.keys() - _OWN_EXTRAS and not stage.wraps_optax():  # The others may hold anything.
        extra = {name: x for name, x in extra.items() if name in _OWN_EXTRAS}
    # Strings and functions, such as the `value_fn` of a line search, must be static under `jit`.
    static = tuple((k, extra.pop(k)) for k, v in list(extra.items()) if _is_static(v))
    stage, tracers = stage.without_tracers
    grads, params = snapshot((grads, params))
    if not models.is_equinox(params):
        with contextlib.suppress(TypeError):  # Check the leaves only then, so that calls stay fast.
            return compiled(stage, static, tracers, grads, state, params, extra)
    arrays = None if params is None else models.arrays_of(params, grads, state)
    check_arrays(arrays, "the parameters")
    check_arrays(grads, "the gradients")
    outputs, state = compiled(stage, static, tracers, grads, state, arrays, extra)
    if compiled is _apply:
        outputs = jax.tree.map(lambda x, p: p if x is None else x, outputs, params, is_leaf=is_leaf)
    return outputs, state


def _is_static(value: Any) -> bool:
    return isinstance(value, str) or (callable(value) and jax.tree.leaves(value) == [value])
