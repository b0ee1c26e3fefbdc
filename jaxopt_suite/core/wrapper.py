"""`Wrapper`: a stage around one other, which is written once for both `update` and `apply`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxopt_suite.arrays.dtypes import wide_dtype, widen
from jaxopt_suite.arrays.platforms import by_platform
from jaxopt_suite.arrays.sparse import dense
from jaxopt_suite.arrays.varying import vary_like
from jaxopt_suite.core import checks, states
from jaxopt_suite.core.accessors import step_count
from jaxopt_suite.core.call import Call, only, where
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import Optimizer, add_update, optimizer_of
from jaxopt_suite.core.stage import Groups, Stage, State
from jaxopt_suite.core.tree import PyTree, Tree

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper(Stage):
    """The base of a stage that wraps one other. Unless it overrides `init`, it adds no state.

    `class Fade(Wrapper, name="fade")` makes a frozen dataclass, whose annotated fields are the
    wrapper's arguments. It must define `step`, and `Fade.wrap` is its constructor.

    Attributes:
        inner: The wrapped stage.
    """

    inner: Stage

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            dataclasses.dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def wrap(cls, opt: optax.GradientTransformation, *args: Any, **kwargs: Any) -> Optimizer:
        """`opt`, ours or optax's, inside this wrapper. The other arguments are its fields."""
        if not hasattr(cls, "name"):
            raise TypeError(f"give the wrapper a name: class {cls.__name__}(Wrapper, name=...)")
        return optimizer_of(cls(stage_of(cls.name, opt), *args, **kwargs))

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

    def copy_weights(self, tree: Tree, params: Sequence[jax.Array | None]) -> PyTree:
        """For `init`: a copy of the weights, in the form in which `after_update` gives them."""
        trained = self._trained(tree, params)
        return tree.unflatten(
            p if p is None else jnp.array(p, wide_dtype(p.dtype)) for p in trained
        )

    def after_update(
        self,
        call: Call,
        inner: State,
        fn: Callable[[PyTree, T, State], tuple[PyTree | None, T]],
        own: T,
        every: int = 1,
    ) -> tuple[list[Any], T, State]:
        """Step the wrapped optimizer and, if that made an update, run `fn` on the new weights.

        It does not run on a skipped or accumulating call. It sees and gives weights, whether the
        caller used `update` or `apply`, and whether the gradient was dense or sparse.

        Args:
            call: The call to pass on.
            inner: The wrapped optimizer's state.
            fn: `(weights, own, inner) -> (weights, own)`. It gets the new weights in float32 or
                wider, with `None` for those that are not trained, and the new wrapped state. It
                returns the weights to use instead, or `None` to keep them.
            own: The arrays that `fn` carries from one update to the next, or `None`.
            every: Run `fn` only when this divides the number of updates.

        Returns:
            `(outputs, own, inner)`, of which the first is for `step` to return.
        """
        tree, every = call.tree, checks.count(self.name, "every", every)
        params = self._trained(tree, call.require_params(self.name))
        outputs, after = self.inner.step(call, inner)
        weights = [_weight_after(call, *leaf) for leaf in zip(params, outputs, strict=True)]

        @jax.jit  # Traced once, for its result's types and for each platform.
        def run() -> tuple[list[Any] | None, T]:
            new, new_own = fn(tree.unflatten(jax.tree.map(widen, weights)), own, after)
            new_own = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), new_own, own)
            return None if new is None else self._outputs_for(call, params, new), new_own

        typed = run.eval_shape()
        kept = None
        if typed[0] is not None:
            kept = [_dense_output(call, *leaf) for leaf in zip(params, outputs, strict=True)]
        unchanged = jax.tree.map(vary_like, (kept, own), typed)

        counts = zip(self.stored_counts(inner), self.stored_counts(after), strict=True)
        due = jnp.stack([old != new for old, new in counts]).any()
        if every > 1:
            due &= step_count(after) % every == 0

        def under_cond() -> Any:
            return lax.cond(due, run, lambda: unchanged)

        if every > 1 or any(stage.defers for _, stage in self.walk()):
            replaced, own = under_cond()
        else:  # Without a branch, an accelerator fuses the work into the rule's kernel.
            replaced, own = by_platform(
                cpu=under_cond, accelerator=lambda: where(due, run(), unchanged)
            )
        return outputs if replaced is None else replaced, own, after

    @staticmethod
    def stored_counts(inner: State) -> list[jax.Array]:
        """A counter for each rule in a state. Unlike `step_count`, it changes at every update."""
        return [count for count, _ in states.counts(inner)]

    def _trained(self, tree: Tree, params: Sequence[jax.Array | None]) -> list[Any]:
        return only(params, [stage is not None for stage in self.trained_by(tree)])

    def _outputs_for(self, call: Call, params: list[Any], weights: PyTree) -> list[Any]:
        """The outputs that lead from `params` to `weights`."""
        what = f"the weights that {self.name}'s fn returns"
        leaves = call.tree.flatten_alike(weights, what)
        for name, param, x in zip(call.tree.names, params, leaves, strict=True):
            if (param is None) != (x is None):
                got = "None for the trained" if x is None else "a value for the untrained"
                raise ValueError(f"{self.name}: fn returns {got} leaf {name!r}")
        leaves = jax.tree.map(lambda x, param: jnp.asarray(x, param.dtype), leaves, params)
        if call.applying:
            return leaves
        return jax.tree.map(lambda x, param: widen(x) - widen(param), leaves, params)


def _weight_after(call: Call, param: jax.Array | None, output: Any) -> jax.Array | None:
    if param is None or output is None:
        return param
    return output if call.applying else add_update(param, output)


def _dense_output(call: Call, param: jax.Array | None, output: Any) -> jax.Array | None:
    """A trained leaf's output as an array, even if its gradient was sparse or absent."""
    if param is None:
        return None
    if output is not None:
        return dense(output)
    return param if call.applying else jnp.zeros_like(widen(param))
