"""The weights just after an update, as exactly as a rule holds them, and replacing them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_suite.arrays import rounding
from jaxopt_suite.arrays.dtypes import is_narrow, widen
from jaxopt_suite.arrays.sparse import dense
from jaxopt_suite.core import states
from jaxopt_suite.core.call import Call
from jaxopt_suite.core.optimizer import add_update
from jaxopt_suite.core.rule import RuleState
from jaxopt_suite.core.stage import State
from jaxopt_suite.core.tree import Tree, leaves_with_paths


class UpdatedLeaf(NamedTuple):
    """A trained leaf: its weight before the update, the update's output, and its new residual."""

    param: jax.Array
    output: Any
    residual: jax.Array | None

    def weight(self, call: Call) -> jax.Array:
        """The new weight in float32 or wider, with the bits that a 16-bit one could not hold."""
        new = self.param
        if self.output is not None:
            new = self.output if call.applying else add_update(self.param, self.output)
        return widen(new) if self.residual is None else rounding.with_residual(new, self.residual)

    def densified(self, call: Call) -> "UpdatedLeaf":
        """With an array as its output, even if its gradient was sparse or absent."""
        if self.output is not None:
            return self._replace(output=dense(self.output))
        no_change = self.param if call.applying else jnp.zeros_like(widen(self.param))
        return self._replace(output=no_change)

    def replaced(self, call: Call, weight: Any, seed: jax.Array | None) -> "UpdatedLeaf":
        """As if the update had led to `weight`. Given a seed, it is rounded stochastically."""
        dtype, residual = self.param.dtype, self.residual
        if is_narrow(dtype):
            exact = jnp.asarray(weight, jnp.float32)
            weight = rounding.round_nearest(exact, dtype)
            if residual is not None:
                residual = rounding.residual_of(exact, weight, dtype)
            elif seed is not None:
                bits = rounding.random_bits(rounding.mix(seed), exact.shape)
                weight = rounding.round_stochastically(exact, dtype, bits)
        weight = jnp.asarray(weight, dtype)
        output = weight if call.applying else widen(weight) - widen(self.param)
        return UpdatedLeaf(self.param, output, residual)


def residuals_in(state: State, tree: Tree) -> list[jax.Array | None]:
    """Each leaf's residual, from whichever rule in `state` keeps one."""
    held = (leaves_with_paths(rule.residual) for rule, _ in states.find(state, RuleState))
    by_path = {path: x for leaves in held for path, x in leaves if x is not None}
    return [by_path.get(path) for path in tree.paths]


def with_residuals(state: State, tree: Tree, residuals: Sequence[jax.Array | None]) -> State:
    """The inverse of `residuals_in`."""
    by_path = dict(zip(tree.paths, residuals, strict=True))

    def refill(rule: RuleState, _: Any) -> RuleState:
        old = Tree(rule.residual)
        pairs = zip(old.paths, old.leaves, strict=True)
        new = (x if x is None or by_path.get(path) is None else by_path[path] for path, x in pairs)
        return rule._replace(residual=old.unflatten(new))

    return states.rewrite(state, (RuleState,), refill)
