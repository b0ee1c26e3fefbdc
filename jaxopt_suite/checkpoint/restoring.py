"""Filling a state from a checkpoint, when the code may have changed since it was saved."""

import collections
import copy
import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_suite.arrays import storage
from jaxopt_suite.arrays.counts import saturated
from jaxopt_suite.arrays.dtypes import is_key, widen
from jaxopt_suite.arrays.host import has_data
from jaxopt_suite.checkpoint import arrays, late, settings
from jaxopt_suite.checkpoint.errors import CheckpointError
from jaxopt_suite.checkpoint.matching import match
from jaxopt_suite.checkpoint.names import Leaf, named_leaves, rebuild
from jaxopt_suite.checkpoint.reading import Saved
from jaxopt_suite.core.hyperparams import SCALE, unknown
from jaxopt_suite.core.states import DECLARED, WrapperState
from jaxopt_suite.core.tree import PyTree, some
from jaxopt_suite.engine.rule import Rule
from jaxopt_suite.modules import models

_REQUIRED_KINDS = ("plain", "slots", "foreign")
_START_AT_ZERO = ("skipped", "residual", "overridden", "count")
_INJECTED = re.compile(r"Inject\w*HyperparamsState/hyperparams/")
_SHARED_COUNT = (
    "optax gives new moments the old ones' bias correction, so their first steps will be too large "
    "(use one of our rules, or a js.partition group of their own)"
)
_SMALL_SIZE = 64  # Counters and the like have no more values than this, even under `pmap`.


class Restoring:
    """Restores the checkpoint's tree `name` into the structure, dtypes and devices of `like`.

    Args:
        follow_like: Whether `like` holds the code's hyperparameters. If not, only `opt` does.

    Attributes:
        tree: The result.
        notes: A sentence for each way in which it differs from what was saved.
    """

    def __init__(
        self,
        saved: Saved,
        name: str,
        like: PyTree,
        opt: optax.GradientTransformation | None,
        *,
        follow_like: bool = True,
    ) -> None:
        self._follow_like = follow_like
        self._saved, self._absent = saved.leaves(name), saved.absent(name)
        like = late.with_places(late.with_scales(like, self._saved.values()))
        leaves = named_leaves(like)
        self._wanted = {leaf.name: leaf for leaf in leaves if leaf.value is not None}
        self._sources = match(list(self._wanted.values()), self._saved, self._absent)
        self._stages = settings.stages(opt)
        self._leaves_by_note: dict[str, list[str]] = collections.defaultdict(list)
        self._changes: dict[tuple[str, str], str] = {}
        self._values: dict[str, Any] = {}
        self._folder = saved.folder

        self._keep_window_shapes()
        self._sources = {
            k: x
            for k, x in self._sources.items()
            if x.kind != "missed" and not (_declared(x).resizable and mismatch(self._wanted[k], x))
        }
        self._uses = collections.Counter(source.name for source in self._sources.values())
        self._check_fit()
        self._read = saved.read(self._needed())
        for leaf in self._wanted.values():
            # `scales` and `overridden` are set together with the leaves that they belong to.
            if leaf.name not in self._values and leaf.kind != "missed":
                self._values[leaf.name] = self._value(leaf)
        self._values |= late.missed_updates(self._wanted, self._sources, self._read, self._values)
        self._note_dropped()
        self._note_injected()
        self._note_modules(like)
        self._note_settings(saved.manifest["settings"], settings.settings_of(opt))
        placed = {k: arrays.place(k, x, self._wanted[k].value) for k, x in self._values.items()}
        tree = rebuild(like, [placed.get(leaf.name) for leaf in leaves])
        self.tree = late.without_unused_places(tree)
        notes = (f"{note}: {some(names, 3)}" for note, names in self._leaves_by_note.items())
        self.notes = [*self._changes.values(), *notes]

    def _keep_window_shapes(self) -> None:
        """A window's weight may or may not have its mean loss beside it. Either form trains on."""
        for name, source in self._sources.items():
            leaf, shape = self._wanted[name], source.value.shape
            field = _declared(leaf).window_weight
            is_weight = field and _is_field(leaf, leaf.kind, field)
            if is_weight and {shape, leaf.value.shape} == {(), (2,)}:
                like = jax.ShapeDtypeStruct(shape, leaf.value.dtype)
                self._wanted[name] = leaf._replace(value=like)

    def _check_fit(self) -> None:
        roles = {leaf.role for leaf in self._saved.values() if leaf.kind != "plain"}
        missing = [
            leaf.name
            for leaf in self._wanted.values()
            if leaf.kind in _REQUIRED_KINDS
            and leaf.name not in self._sources
            and (leaf.kind == "plain" or leaf.role not in self._absent)
            and leaf.role not in roles  # A known role is the count of a group that was frozen.
        ]
        problems = [f"it has no leaf {some(missing)}"] if missing else []
        if extra := [leaf.name for leaf in self._unused() if leaf.kind == "plain"]:
            problems.append(f"the state has no place for its {some(extra)}")
        mismatches = (mismatch(self._wanted[k], source) for k, source in self._sources.items())
        if problems := problems + [problem for problem in mismatches if problem][:3]:
            raise CheckpointError(
                f"the checkpoint {self._folder} does not fit this state: {'; '.join(problems)}. "
                "To take only its weights, use js.checkpoint.restore_params. If a table has grown, "
                "restore at the old size, and call js.resize_state."
            )

    def _unused(self) -> list[Leaf]:
        used = {source.name for source in self._sources.values()}
        return [leaf for leaf in self._saved.values() if leaf.name not in used]

    def _needed(self) -> dict[str, Any]:
        """The arrays to read, with shardings. Those that need any work are read to the host."""
        whole = [
            x
            for x in self._saved.values()
            if math.prod(x.value.shape) <= _SMALL_SIZE or x.kind == "missed"
        ]
        needed = {}
        for name, source in self._sources.items():
            like = self._wanted[name].value
            dtype = like_dtype(like)
            if self._uses[source.name] == 1 and dtype is not None and dtype == source.value.dtype:
                needed[source.name] = (source.value, arrays.reading_sharding(like, dtype))
            else:
                whole.append(source)
                if source.kind == "slots" and (scales := self._saved.get(source.sibling("scales"))):
                    whole.append(scales)
        for leaf in self._wanted.values():
            if _declared(leaf).starts_from == "weights" and leaf.name not in self._sources:
                whole += self._weights_for(leaf)
            elif leaf.name not in self._sources and (found := self._slot_from_weight(leaf)):
                whole.append(found[1])
        return needed | {leaf.name: (leaf.value, None) for leaf in whole}

    def _value(self, leaf: Leaf) -> Any:
        source = self._sources.get(leaf.name)
        if leaf.kind == "hyperparams":
            return self._hyperparam(leaf, source)
        if source is None:
            return self._fresh(leaf)
        for group, stage in self._stages:
            for field, fixed in stage.fixed_state().items():
                if group == leaf.group and _is_field(leaf, stage.name, field):
                    return np.full(source.value.shape, fixed, leaf.value.dtype)
        value, old, new = self._read[source.name], source.value.dtype, like_dtype(leaf.value)
        if new is None or new == old:
            return value.copy() if self._uses[source.name] > 1 else value
        if leaf.kind != "slots":
            self._note(leaf, f"converted from {old} to {new}")
            return arrays.converted(leaf.name, value, new)
        self._note(leaf, f"converted from {old} to {new}, as the state_dtype is now")
        return self._stored(leaf, storage.Stored(value, self._read.get(source.sibling("scales"))))

    def _stored(self, leaf: Leaf, stored: storage.Stored) -> np.ndarray:
        """A slot's data in the format of `leaf`. It sets the slot's scales, if it has any."""
        data, scales = jax.device_get(_recode(stored, np.dtype(leaf.value.dtype)))
        if scales is not None:
            self._values[leaf.sibling("scales")] = scales
        return data

    def _fresh(self, leaf: Leaf) -> Any:
        """The value of a leaf that the checkpoint has nothing for."""
        starts_from = _declared(leaf).starts_from
        if starts_from == "weights":
            if weights := self._weights_for(leaf):
                return self._read[weights[0].name].astype(leaf.value.dtype)
            self._note(leaf, "no average or weight was saved, so it starts anew")
        elif leaf.kind in _REQUIRED_KINDS:
            self._note(leaf, "not trained before, so starting anew")
            if leaf.kind == "foreign" and self._shares_a_count(leaf):
                self._note(leaf, _SHARED_COUNT)
        elif leaf.kind == "residual":
            self._note(leaf, "compensated rounding starts with no residual")
        elif self._window_is_open(leaf):
            self._note(leaf, "missing from the open accumulation window")
        elif leaf.kind == "count" and not leaf.group:
            self._note(leaf, "no count of updates was saved, so it starts from 0")
        if found := self._slot_from_weight(leaf):
            value = jnp.asarray(found[0](widen(self._read[found[1].name])))
            return self._stored(leaf, storage.Stored(value))
        if starts_from == "zeros" or leaf.kind in _START_AT_ZERO:
            return np.zeros(*arrays.describe(leaf.value))
        if not has_data(leaf.value):
            raise CheckpointError(
                f"the checkpoint {self._folder} has no leaf {leaf.name!r}, and the given state has "
                "no data to start it from. Pass a state fresh from init."
            )
        return jnp.copy(leaf.value) if isinstance(leaf.value, jax.Array) else copy.copy(leaf.value)

    def _slot_from_weight(self, leaf: Leaf) -> tuple[Any, Leaf] | None:
        """For a slot that starts as a function of its weight: that, and the saved weight."""
        name, _, path = leaf.within.partition("/")
        slot = rule.slots.get(name) if leaf.kind == "slots" and (rule := self._rule(leaf)) else None
        weight = self._saved.get(f"params/{path}".rstrip("/"))
        return (slot.initial, weight) if slot and callable(slot.initial) and weight else None

    def _rule(self, leaf: Leaf) -> Rule | None:
        rules = (s for group, s in self._stages if group == leaf.group and isinstance(s, Rule))
        return next(rules, None)

    def _shares_a_count(self, leaf: Leaf) -> bool:
        source = self._sources.get(leaf._replace(within="").sibling("count"))
        return source is not None and bool(self._read[source.name].any())

    def _hyperparam(self, leaf: Leaf, source: Leaf | None) -> Any:
        """The code's value, unless `set_hyperparams` wrote the saved one. It sets `overridden`."""
        name, flag = leaf.within, self._wanted.get(leaf.sibling("overridden"))
        scheduled, ours = flag is None, self._own_value(leaf, flag)
        if flag is not None:
            given = self._follow_like and has_data(flag.value)
            self._values[flag.name] = np.array(flag.value) if given else self._fresh(flag)
        if source is None:
            if any(x.kind == "hyperparams" and x.group == leaf.group for x in self._saved.values()):
                self._changed(leaf.group, name, None, "a schedule" if scheduled else ours)
            return np.full(leaf.value.shape, unknown() if ours is None else ours, leaf.value.dtype)
        old = self._read[source.name].astype(leaf.value.dtype)
        was_set = self._read.get(source.sibling("overridden"))
        if flag is not None and was_set is not None and was_set.any():
            self._values[flag.name] = was_set
            return old
        if scheduled and was_set is not None:
            self._changed(leaf.group, name, old, "a schedule")
            return np.full_like(old, unknown() if ours is None else ours)
        if not scheduled and was_set is None:
            self._changed(leaf.group, name, "a schedule", old if ours is None else ours)
        elif ours is None or np.allclose(old, ours, 1e-4 if scheduled else 0, 1e-12 * scheduled):
            return old  # Outside the compiled step, a schedule may round another way.
        elif (old > np.finfo(np.float32).min).all():  # It is not `unknown()`.
            self._changed(leaf.group, name, old, ours)
        return old if ours is None else np.full_like(old, ours)

    def _own_value(self, leaf: Leaf, flag: Leaf | None) -> np.ndarray | None:
        """The code's value of a hyperparameter at the restored count, or `None` if unknown."""
        if flag is not None and self._follow_like and has_data(leaf.value):
            return np.array(leaf.value)
        if (rule := self._rule(leaf)) is None or (own := rule.hyperparams.get(leaf.within)) is None:
            return None
        count = self._values[leaf._replace(within="").sibling("count")].max()
        value = own(saturated(jnp.asarray(count))) if callable(own) else own
        scale = self._sources.get(leaf._replace(within=SCALE).sibling("hyperparams"))
        if scale is not None and leaf.within == "learning_rate":
            value = value * self._read[scale.name]
        return np.asarray(value, leaf.value.dtype)

    def _weights_for(self, average: Leaf) -> list[Leaf]:
        """A list of the one saved weight that a new average starts from; empty if unclear."""
        if weight := self._saved.get(f"params/{average.within}".rstrip("/")):
            return [weight] if weight.value.shape == average.value.shape else []
        weights = [
            x
            for x in self._saved.values()
            if x.kind == "plain"
            and f"/{x.name}".endswith(f"/{average.within}")
            and x.value.shape == average.value.shape
        ]
        return weights if len(weights) == 1 else []

    def _window_is_open(self, leaf: Leaf) -> bool:
        """Whether the checkpoint holds unapplied gradients for the wrapper that owns `leaf`."""
        field = _declared(leaf).window_weight
        weights = (x for x in self._saved.values() if field and _is_field(x, leaf.kind, field))
        return any(self._read[x.name].any() for x in weights)

    def _note_dropped(self) -> None:
        taken = collections.defaultdict(list)
        for source in self._sources.values():
            taken[source.role].append(source.name)
        for leaf in self._unused():
            value = self._read.get(leaf.name)
            repeats = value is not None and any(
                np.array_equal(value, self._read[other]) for other in taken[leaf.role]
            )
            if repeats or leaf.kind in ("scales", "overridden", "missed"):
                continue
            if leaf.kind == "hyperparams":
                rival = self._read[taken[leaf.role][0]] if taken[leaf.role] else None
                self._changed(leaf.group, leaf.within, value, rival)
            elif _declared(leaf).window_weight:
                if self._window_is_open(leaf):
                    self._note(leaf, "dropped from a half-full accumulation window")
            elif leaf.kind == "residual":
                self._note(leaf, "dropped, as rounding is no longer compensated")
            elif leaf.kind == "skipped":
                if not taken[leaf.role] and np.any(value):
                    self._note(leaf, "dropped, having no place in this optimizer")
            elif leaf.kind != "count" or taken[leaf.role]:
                self._note(leaf, "dropped, having no place in this optimizer")

    def _note_injected(self) -> None:
        """`optax.inject_hyperparams` keeps values in the state, where a run may change them."""
        for leaf in self._wanted.values():
            if _INJECTED.search(leaf.role) and has_data(leaf.value):
                schedule = leaf.sibling("hyperparams_states")
                if any(f"{name}/".startswith(f"{schedule}/") for name in self._wanted):
                    continue
                saved, ours = np.asarray(self._values[leaf.name]), np.asarray(leaf.value)
                if not np.array_equal(saved, ours):
                    self._changed(leaf.group, leaf.within, saved, ours, "optax's saved value")

    def _note_modules(self, like: PyTree) -> None:
        """An Equinox module's numbers, such as a dropout rate, are stored like its arrays."""
        others = {x.name for x in named_leaves(models.split(like)[0]) if x.value is not None}
        for name, leaf in self._wanted.items():
            if name not in others and leaf.value != self._values[name]:
                self._changed("", name, self._values[name], leaf.value, "the saved value")

    def _note_settings(self, old: settings.Settings, new: settings.Settings) -> None:
        pinned = {
            (leaf.group, leaf.within)
            for leaf in self._wanted.values()
            if leaf.kind == "overridden" and self._values[leaf.name].any()
        }
        for group, arguments in new.items():
            for name, before, now in settings.changes(old, arguments, group):
                winner = "the value from set_hyperparams" if (group, name) in pinned else ""
                self._changed(group, name, before, now, winner)

    def _note(self, leaf: Leaf, note: str) -> None:
        self._leaves_by_note[note].append(leaf.name)

    def _changed(self, group: str, name: str, old: Any, new: Any, winner: str = "") -> None:
        where = f" in the group {group!r}" if group else ""
        subject = "the rule" if name == "type" else name
        old, new = (x[()] if isinstance(x, np.ndarray) else x for x in (old, new))
        but = f", but {winner} still holds" if winner else ""
        self._changes[group, name] = f"{subject}{where} was {old!s} and is now {new!s}{but}"


def _declared(leaf: Leaf) -> WrapperState:
    """What the wrapper that owns `leaf` declares, or the defaults if no known wrapper does."""
    return next((x for x in DECLARED.values() if x.name == leaf.kind), WrapperState(leaf.kind))


def _is_field(leaf: Leaf, wrapper: str, field: str) -> bool:
    return leaf.kind == wrapper and leaf.role.endswith(f"{wrapper}/{field}")


def like_dtype(like: Any) -> np.dtype | None:
    """The dtype that a leaf must get. A Python number takes any, and a key's data keep theirs."""
    return None if is_key(like) or not hasattr(like, "dtype") else np.dtype(like.dtype)


def mismatch(leaf: Leaf, source: Leaf) -> str | None:
    """Why `source` cannot fill `leaf`, or `None`. A slot may change between int8 and floats."""
    (shape, dtype), saved = arrays.describe(leaf.value), source.value
    if shape != saved.shape:
        return f"the leaf {leaf.name!r} has shape {saved.shape} there but {shape} here"
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    old, new = ([jnp.issubdtype(d, kind) for kind in kinds] for d in (saved.dtype, dtype))
    if source.kind == "slots":
        old, new = old[-1:], new[-1:]
    if old != new and hasattr(leaf.value, "dtype"):
        return f"the leaf {leaf.name!r} is {saved.dtype} there but {dtype} here"
    return None


@functools.partial(jax.jit, static_argnums=1)
def _recode(stored: storage.Stored, dtype: np.dtype) -> storage.Stored:
    return storage.encode(storage.decode(stored), dtype)


def report(folder: Any, notes: Iterable[str]) -> str:
    lines = "".join(f"\n- {note}" for note in notes)
    return f"the checkpoint {folder} differs from the code, which takes precedence:{lines}"
