"""`Rule`: the stage that applies a one-array update function to each of a model's leaves."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_suite.arrays.dtypes import is_narrow
from jaxopt_suite.arrays.storage import Stored
from jaxopt_suite.core import hyperparams
from jaxopt_suite.core.block import Inputs, LeafSpec, LeafState, RuleFn, name_hash
from jaxopt_suite.core.call import Call, Flag, Result, where
from jaxopt_suite.core.hyperparams import Hyperparam, Hyperparams
from jaxopt_suite.core.lift import lift
from jaxopt_suite.core.optimizer import Groups, Stage, is_built_in
from jaxopt_suite.core.selectors import Selector, select
from jaxopt_suite.core.slot import Slot, check_shape, first_value, followed_axes, follows_rows
from jaxopt_suite.core.tree import PyTree, Tree


class RuleState(NamedTuple):
    """A rule's state. Each tree has the weights' structure, with `None` where a leaf has nothing.

    Attributes:
        count: How many updates have been applied.
        hyperparams: What the next update will use.
        slots: For each slot, a tree of its stored values.
        scales: For each slot, a tree of block scales; empty unless the state is 8-bit.
        residual: A tree of the bits that 16-bit weights could not hold, if they are kept.
    """

    count: jax.Array  # type: ignore[assignment]
    hyperparams: Hyperparams
    slots: dict[str, PyTree]
    scales: dict[str, PyTree]
    residual: PyTree | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rule(Stage):
    """The arguments of `from_rule`, checked."""

    name: str
    rule: RuleFn
    hyperparams: Mapping[str, Hyperparam]
    slots: Mapping[str, Slot]
    options: Mapping[str, Any]
    selectors: Mapping[str, Selector]
    mask: Selector | None
    decay_mode: str
    lazy: bool
    state_dtype: str | None
    rounding: str
    reach: str = "row"

    def arguments(self) -> dict[str, Any]:
        common = ("mask", "decay_mode", "lazy", "state_dtype", "rounding")
        own = {"weight_decay": None, **self.hyperparams, **self.options, **self.selectors}
        return own | {name: getattr(self, name) for name in common}

    def settings(self) -> Iterator[tuple[Groups, str, Any]]:
        return (((), k, x) for k, x in {"type": self.name, **self.arguments()}.items())

    def is_built_in(self) -> bool:
        return is_built_in(self.name, self.rule)

    def __repr__(self) -> str:
        given = (f"{k}={v!r}" for k, v in self.arguments().items() if v is not None)
        return f"{self.name}({', '.join(given)})"

    def init(self, tree: Tree, params: Sequence[jax.Array | None]) -> RuleState:
        self._flags(tree)  # A wrong selector should fail here, not at the first update.
        count = jnp.zeros((), jnp.int32)
        named = zip(tree.names, params, strict=True)
        leaves = [None if p is None else self._init_leaf(name, p) for name, p in named]
        has_residual = any(leaf and leaf.residual is not None for leaf in leaves)
        layout = RuleState(
            count=count,
            hyperparams=hyperparams.initial(self.hyperparams, count),
            slots=dict.fromkeys(self.slots),
            scales=dict.fromkeys(self.slots if self.state_dtype == "int8" else ()),
            residual=True if has_residual else None,
        )
        return _pack(tree, leaves, layout)

    def step(self, call: Call, state: RuleState) -> Result:
        self.expect(state, RuleState)
        if state.slots.keys() != self.slots.keys():
            raise ValueError(
                f"{self.name}: this state belongs to another rule: expected the slots "
                f"{sorted(self.slots)}, got {sorted(state.slots)}"
            )
        return call.if_live(functools.partial(self._update, call, state), state)

    def _update(self, call: Call, state: RuleState, live: Flag) -> Result:
        tree = call.tree
        values = hyperparams.resolve(self.hyperparams, state.hyperparams, state.count, live)
        step = optax.safe_increment(state.count)
        leaves = self._unpack(call, state)
        spec = functools.cache(functools.partial(self._spec, call.applying))
        outputs: list[Any] = [None] * len(leaves)
        guard = live if isinstance(live, jax.Array) else None
        for i, (grad, leaf, flags) in enumerate(
            zip(call.grads, leaves, self._flags(tree), strict=True)
        ):
            if grad is not None and leaf is not None:
                param = None if call.params is None else call.params[i]
                leaf_id = name_hash(tree.names[i])
                inputs = Inputs(grad, call.factor_of(i), values, step, leaf_id, guard)
                outputs[i], leaves[i] = lift(spec(grad.shape, *flags), inputs, param, leaf)
        held = hyperparams.refreshed(self.hyperparams, state.hyperparams, step, live)
        count = where(live, step, state.count)
        return outputs, _pack(tree, leaves, state._replace(count=count, hyperparams=held))

    def _flags(self, tree: Tree) -> list[tuple[bool, ...]]:
        """For each leaf, whether it decays, and whether each of the rule's selectors picks it."""
        selectors = {"mask": True if self.mask is None else self.mask, **self.selectors}
        picks = (select(s, tree, f"{self.name}: {name}") for name, s in selectors.items())
        return list(zip(*picks, strict=True))

    def _spec(
        self, applying: bool, shape: tuple[int, ...], decays: bool, *picked: bool
    ) -> LeafSpec:
        return LeafSpec(
            name=self.name,
            rule=self.rule,
            options={**self.options, **dict(zip(self.selectors, picked, strict=True))},
            row_slots=tuple(name for name, s in self.slots.items() if follows_rows(s, shape)),
            whole_leaf=self.reach == "leaf",
            decay_mode=self.decay_mode if decays and "weight_decay" in self.hyperparams else None,
            lazy=self.lazy,
            rounding=self.rounding,
            applying=applying,
        )

    def _init_leaf(self, leaf: str, param: jax.Array) -> LeafState:
        slots = {}
        for name, slot in self.slots.items():
            try:
                self._check_reach(slot, param.shape)
                slots[name] = first_value(slot, param, self.state_dtype)
            except ValueError as error:
                of_leaf = f" of {leaf!r}" if leaf else ""
                raise ValueError(f"{self.name}: the slot {name!r}{of_leaf}: {error}") from error
        residual = jnp.zeros_like(param, jnp.int16) if self._compensates(param) else None
        return LeafState(slots, residual)

    def _check_reach(self, slot: Slot, shape: tuple[int, ...]) -> None:
        """Raise if a slot spans more than `reach`, as it would then see only the touched rows."""
        if slot.kind == "scalar" or followed_axes(slot, shape) == tuple(range(len(shape))):
            return
        needed = "row" if follows_rows(slot, shape) else "leaf"
        if self.reach not in (needed, "leaf"):
            raise ValueError(
                f"with axes={followed_axes(slot, shape)} it does not hold a separate value for "
                f"each {self.reach} of the weight. Pass reach={needed!r} to js.from_rule."
            )

    def _compensates(self, param: jax.Array) -> bool:
        return self.rounding == "compensated" and is_narrow(param.dtype)

    def _unpack(self, call: Call, state: RuleState) -> list[LeafState | None]:
        """Each leaf's share of the state; `None` for a leaf that `init` gave no slots."""
        tree = call.tree

        def flatten(part: PyTree | None) -> list[Any]:
            return [None] * len(tree.leaves) if part is None else tree.flatten(part, "the state")

        columns = {}
        for name, slot in self.slots.items():
            data, scales = flatten(state.slots[name]), flatten(state.scales.get(name))
            if slot.kind != "scalar" and slot.axes is None:
                tree.check_shapes(data, "the state")
            elif slot.axes is not None:
                for leaf, like, x in zip(tree.names, tree.leaves, data, strict=True):
                    if like is not None and x is not None:
                        what = f"{self.name}: the slot {name!r} of {leaf!r} has"
                        check_shape(slot, like.shape, x, what)
            columns[name] = list(map(Stored, data, scales))
        leaves: list[LeafState | None] = []
        for i, residual in enumerate(flatten(state.residual)):
            slots = {name: column[i] for name, column in columns.items()}
            stateless = any(stored.data is None for stored in slots.values())
            if stateless and call.params is not None and call.grads[i] is not None:
                raise ValueError(f"{self.name}: init made no state for the leaf {tree.names[i]!r}")
            param = None if call.params is None else call.params[i]
            if param is not None and self._compensates(param) != (residual is not None):
                raise ValueError(
                    f"{self.name}: the state of the leaf {tree.names[i]!r} was made for another "
                    f"dtype than {param.dtype}, or another rounding than {self.rounding!r}. Call "
                    "init on the weights as they are now; js.set_slots carries slots over."
                )
            leaves.append(None if stateless else LeafState(slots, residual))
        return leaves


def _pack(tree: Tree, leaves: Sequence[LeafState | None], state: RuleState) -> RuleState:
    """`state`, with its slots, scales and residual rebuilt from `leaves`."""

    def column(name: str, field: str) -> PyTree:
        return tree.unflatten(leaf and getattr(leaf.slots[name], field) for leaf in leaves)

    residual = tree.unflatten(leaf and leaf.residual for leaf in leaves)
    return state._replace(
        slots={name: column(name, "data") for name in state.slots},
        scales={name: column(name, "scales") for name in state.scales},
        residual=None if state.residual is None else residual,
    )
