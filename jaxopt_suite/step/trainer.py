"""`Trainer`: the whole training step as one compiled program."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import DTypeLike

from jaxopt_suite.arrays import counts, norms
from jaxopt_suite.arrays.dtypes import FLOAT_NAMES, is_inexact, is_key, times, widen
from jaxopt_suite.arrays.sparse import dense, map_values
from jaxopt_suite.autodiff.gradient import evaluate, value_and_grad
from jaxopt_suite.autodiff.views import DenseUseError
from jaxopt_suite.core import checks, states
from jaxopt_suite.core.call import Call, only
from jaxopt_suite.core.evaluation import eval_params
from jaxopt_suite.core.foreign import stage_of
from jaxopt_suite.core.optimizer import Optimizer, Stage, optimizer_of, run
from jaxopt_suite.core.selectors import Selector, check_selector, is_function, select
from jaxopt_suite.core.tree import PyTree, Tree, check_arrays, leaves_with_paths, show
from jaxopt_suite.parallel.batches import is_one_batch
from jaxopt_suite.parallel.meshes import AXIS, AnyMesh, check_mesh
from jaxopt_suite.step.microbatches import Microbatches, Piece, Totals, weighted
from jaxopt_suite.step.objective import Inputs, LossFn, Objective
from jaxopt_suite.step.per_device import communicates
from jaxopt_suite.step.placement import OneDevice, OnMesh, StepLayout
from jaxopt_suite.step.state import TrainState
from jaxopt_suite.wrappers.all_reduce import AllReduce
from jaxopt_suite.wrappers.loss_scale import LossScale, current_loss_scale, loss_scale
from jaxopt_suite.wrappers.skip_nonfinite import skip_nonfinite

Metrics = dict[str, jax.Array]


class Trainer:
    """Builds the whole step: casts, micro-batches, gradients, guards and the update.

    The update is that of the whole batch, whatever `microbatches`, `mesh` and `shard` are, for any
    batch size and any weights. A non-finite step never reaches the weights, the slots or the model
    state.

    Args:
        loss_fn: `(params, batch) -> loss`, the batch's mean loss or a `Loss`. A batch is any pytree
            with a common leading axis. If `init` is given a `key` or a `model_state`, `loss_fn`
            receives it by that keyword, with a fresh key for each micro-batch.
        opt: Our optimizer, or any optax transformation.
        eval_fn: What `evaluate` calls in place of `loss_fn`. It gets `key=None` and `model_state`
            only if it takes them.
        compute_dtype: The dtype of the floating weights that `loss_fn` sees; the batch is not cast.
            With float16, `opt` is wrapped in `loss_scale` unless it has one.
        microbatches: Into how many equal parts to split each batch, to save memory. A remainder
            runs as one more. Their gradients are summed in float32.
        sparse: A selector of the embedding tables whose gradients are to be `SparseRows`.
        mesh: The devices to train on. Batches are split over its axis `"data"`. Over any other
            axes, the weights keep the sharding with which `init` receives them.
        shard: What else is split over `"data"`: `"optimizer"` for its state, `"parameters"` for
            the weights too.
        per_device: Whether `loss_fn` gets one device's share of a micro-batch, under the axis name
            `"data"`. Gradients are then reduced once per step, not once per micro-batch.

    Attributes:
        optimizer: `opt`, inside a `loss_scale` or a `skip_nonfinite` if it lacked one.

    Example:
        >>> trainer = js.Trainer(lambda w, x: jnp.mean((w - x) ** 2), js.sgd(0.5), microbatches=2)
        >>> state, metrics = trainer.step(trainer.init(jnp.zeros(())), jnp.array([1.0, 2.0, 6.0]))
        >>> round(float(state.params), 3), bool(metrics["skipped"])
        (3.0, False)
    """

    def __init__(
        self,
        loss_fn: LossFn,
        opt: optax.GradientTransformation,
        *,
        eval_fn: LossFn | None = None,
        compute_dtype: DTypeLike | None = None,
        microbatches: int = 1,
        sparse: Selector | None = None,
        mesh: AnyMesh | None = None,
        shard: Literal["optimizer", "parameters"] | None = None,
        per_device: bool = False,
    ) -> None:
        dtype = checks.dtype_name("Trainer", "compute_dtype", compute_dtype, FLOAT_NAMES)
        self._loss = Objective("loss_fn", loss_fn, dtype)
        self._eval = self._loss if eval_fn is None else Objective("eval_fn", eval_fn, dtype)
        count = checks.count("Trainer", "microbatches", microbatches)
        self._sparse = None if sparse is None else check_selector("Trainer", "sparse", sparse)
        self.optimizer = _guarded(stage_of("Trainer", opt), needs_scale=dtype == "float16")
        self._stage = stage_of("Trainer", self.optimizer)
        shard = checks.choice("Trainer", "shard", shard, (None, "optimizer", "parameters"))
        self._per_device = checks.flag("Trainer", "per_device", per_device)
        if mesh is None and (shard or per_device):
            given = f"shard={shard!r}" if shard else "per_device=True"
            raise ValueError(f"Trainer: {given} needs a mesh; pass mesh=js.parallel.data_mesh()")
        self._mesh = None if mesh is None else check_mesh("Trainer", mesh)
        self._placement = (
            OneDevice(count)
            if mesh is None
            else OnMesh(self._stage, mesh, shard, self._per_device, count, self._sparse)
        )

    @property
    def mesh(self) -> AnyMesh | None:
        """The mesh, or `None` on one device."""
        return self._mesh

    def init(
        self,
        params: PyTree | Callable[[], PyTree],
        *,
        key: jax.Array | None = None,
        model_state: PyTree = None,
    ) -> TrainState:
        """The initial state. It holds copies, so the caller's arrays stay usable.

        Args:
            params: The weights, or a function of no arguments that makes them. On a mesh the
                function runs already sharded, and `jax.ShapeDtypeStruct`s give a state of those.
            key: The root key, from which the keys that `loss_fn` receives are derived.
            model_state: The initial model state.
        """
        for keyword, value in {"key": key, "model_state": model_state}.items():
            if value is not None and not self._loss.accepts(keyword):
                raise TypeError(f"init was given {keyword}, so loss_fn must take {keyword}= too")
        check_arrays(model_state, "the model state")
        if not is_function(params):
            check_arrays(params, "the parameters")
        _check_integers({"params": params, "model_state": model_state})
        key = None if key is None else _key_data(key)
        # Wait, since the weights may be NumPy arrays that the caller goes on to change.
        return jax.block_until_ready(self._placement.init(self._start, params, model_state, key))

    def place(self, batch: PyTree) -> Any:
        """Start to move a batch to the devices, without waiting. Pass the result to `step`.

        Calling this a step ahead hides the transfer. It never involves another process.
        """
        return self._placement.place(batch)

    def step(self, state: TrainState, batch: PyTree, **extra: Any) -> tuple[TrainState, Metrics]:
        """Train on one batch. `state` is donated: use only the one that is returned.

        Extra arguments, such as `flush=True`, go to the optimizer. The metrics are `loss`,
        `grad_norm` (unscaled, before clipping), the `learning_rate` (if there is a single known
        one) and `loss_scale` that this step used, `skipped`, `empty` (whether the batch's weight
        was 0), and those of the `Loss`.

        With several processes, each passes its own part of the batch, of any length.
        """
        return self._placement.run(self._step, _checked(state), batch, extra, updates=True)

    def evaluate(self, state: TrainState, batches: Iterable[PyTree]) -> dict[str, Any]:
        """The loss and the metrics of `eval_fn` at `eval_params`, as weighted means."""
        if is_one_batch(batches):
            raise TypeError("evaluate takes a list or iterator of batches; for one, pass [batch]")
        state = _checked(state)._replace(params=eval_params(state))
        run, each = self._placement.run, self._placement.each("Trainer.evaluate", batches)
        results = jax.device_get([run(self._evaluate, state, batch) for batch in each])
        weights = np.array([weight for weight, _ in results], np.float64)
        if weights.sum() == 0:
            raise ValueError("evaluate: there are no batches, or all have weight 0")

        def mean(*values: np.ndarray) -> Any:
            return np.average(values, axis=0, weights=weights)

        return jax.tree.map(mean, *(metrics for _, metrics in results))

    def nonfinite_leaves(self, state: TrainState, batch: PyTree) -> list[str]:
        """The paths of the leaves whose gradient on `batch` holds an inf or a NaN."""
        finite = np.isfinite(self._placement.run(self._nonfinite_leaves, _checked(state), batch))
        return [name for name, ok in zip(Tree(state.params).names, finite, strict=True) if not ok]

    def _place_ahead(self, batch: PyTree, following: Callable[[], PyTree | None]) -> Any:
        """For `fit` on several processes: see `BatchPlacer.ahead`."""
        assert isinstance(self._placement, OnMesh)
        return self._placement.ahead("Trainer.step", batch, following)

    def _start(self, params: PyTree, model_state: PyTree, key: jax.Array | None) -> TrainState:
        params, model_state = jax.tree.map(_strongly_typed, (params, model_state))
        if self._sparse is not None:
            select(self._sparse, Tree(params), "Trainer: sparse")
        opt_state = self.optimizer.init(params)
        return TrainState(params, opt_state, model_state, key, jnp.zeros((), jnp.int32))

    def _step(
        self, layout: StepLayout, state: TrainState, batch: Microbatches, extra: dict[str, Any]
    ) -> tuple[TrainState, Metrics]:
        call, metrics, model_state = self._gradient(layout, state, batch, extra)
        call, leaf_norms = call.measured()
        scale = current_loss_scale(state.opt_state)
        metrics["grad_norm"] = jnp.where(call.live, times(norms.norm(leaf_norms), 1 / scale), 0)

        finite = jnp.isfinite(metrics["loss"]) & _stays_finite(state.model_state, model_state)
        gain = self._stage.gain(call)
        call = call.checked(None if gain is None else jnp.maximum(times(gain, 1 / scale), 1))
        call = call.dropped_unless(finite).replace(spare=self._spare(layout, state, batch, call))
        params, opt_state = run(self._stage, call, state.opt_state)
        metrics |= {"loss_scale": scale, "skipped": jnp.asarray(call.overflow)}
        metrics["empty"] = jnp.asarray(call.weight == 0)
        if (rate := states.learning_rate(self._stage, state.opt_state)) is not None:
            metrics["learning_rate"] = rate
        state = state._replace(
            params=layout.updated(params, call.tree.unflatten(call.grads)),
            opt_state=opt_state,
            model_state=optax.tree.where(call.live, model_state, state.model_state),
            key=_next_root_key(state),
            batches_seen=optax.safe_increment(state.batches_seen),
        )
        return state, metrics

    def _spare(
        self, layout: StepLayout, state: TrainState, batch: Microbatches, call: Call
    ) -> dict[str, Any]:
        """What line searches and `optax.contrib.sam` ask for. None of it is scaled."""
        if not self._stage.wraps_optax():
            return {}

        def unscaled(call: Call) -> PyTree:
            grads = call.scaled(1 / current_loss_scale(state.opt_state).astype(float)).gradients()
            return call.tree.unflatten(g if g is None else dense(g) for g in grads)

        def value_fn(params: PyTree) -> jax.Array:
            def measure(inputs: Inputs, batch: PyTree, model_state: PyTree, index: Any) -> Piece:
                return self._loss(inputs.params, batch, model_state, **_keywords(inputs, index))

            inputs = Inputs(params, key=_step_key(state))
            return _means(layout.sum_over(measure, inputs, batch, state.model_state))["loss"]

        def grad_fn(params: PyTree, _: int = 0) -> PyTree:
            other = self._gradient(layout, state._replace(params=params), batch, {})[0].checked()
            return optax.tree.where(other.live, unscaled(other), grad)  # No guard will see it.

        grad = unscaled(call)
        return {"grad": grad, "value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn}

    def _nonfinite_leaves(
        self, layout: StepLayout, state: TrainState, batch: Microbatches
    ) -> jax.Array:
        return self._gradient(layout, state, batch, {})[0].measured()[1]

    def _gradient(
        self, layout: StepLayout, state: TrainState, batch: Microbatches, extra: dict[str, Any]
    ) -> tuple[Call, Metrics, PyTree]:
        """The optimizer's `Call` with the scaled gradient, the metrics, and the model state."""
        if "weight" in extra:
            raise TypeError("Trainer.step: give the weight as js.Loss(loss, weight=...) instead")
        inputs = Inputs(state.params, current_loss_scale(state.opt_state), _step_key(state))
        piece = functools.partial(self._differentiate, layout)
        totals = layout.sum_over(piece, inputs, batch, state.model_state)
        sums, grads = totals.sums
        metrics = _means(totals._replace(sums=sums))
        grads, params = layout.for_update(grads, state.params)
        extra = {"value": metrics["loss"], **extra, "weight": totals.weight}
        call = Call.begin(grads, params, extra, applying=True).replace(specs=layout.specs())
        # A negative or non-finite weight is a fault to report, not a batch of padding.
        call = call.replace(overflow=~call.live & (totals.weight != 0)).scaled(totals.factor)
        return call, metrics, totals.model_state

    def _differentiate(
        self,
        layout: StepLayout,
        inputs: Inputs,
        batch: PyTree,
        model_state: PyTree,
        index: jax.Array,
    ) -> Piece:
        """Differentiate one micro-batch. The means are its metrics and its scaled gradient."""
        model = Tree(inputs.params)
        needed = self._stage.reads(model)

        def loss(params: PyTree) -> Piece:
            pairs = zip(Tree(params).leaves, needed, strict=True)
            params = model.unflatten(
                x if is_needed else lax.stop_gradient(x) for x, is_needed in pairs
            )
            return self._loss(params, batch, model_state, **_keywords(inputs, index))

        # Where devices exchange activations, each one's gradient holds terms of the others' losses.
        # Those must be weighted before they mix, which happens in the backward pass.
        coupled = self._per_device and communicates(lambda: loss(inputs.params))

        def scaled_loss(params: PyTree) -> tuple[jax.Array, Piece]:
            piece = loss(params)
            scaled = times(piece.means["loss"], inputs.scale)
            if coupled:
                own = lax.stop_gradient(piece.weight)
                mean = lax.pmean(own, AXIS)
                share = own / jnp.where(mean == 0, 1, mean)
                means = weighted(piece.means, share)
                scaled, piece = times(scaled, share), piece._replace(weight=mean, means=means)
            return scaled, piece

        def differentiate(sparse: Selector | None) -> Any:
            return value_and_grad(scaled_loss, sparse=sparse, has_aux=True)(inputs.params)

        try:
            (_, piece), grads = differentiate(self._sparse)
        except DenseUseError:  # A `clip` outside `freeze` needs a frozen table's whole gradient.
            tables = select(self._sparse, model, "Trainer: sparse")
            trained = model.unflatten(map(bool, only(self._stage.trainers(model), tables)))
            (_, piece), grads = differentiate(trained)
        tree = Tree(grads)
        directions = (
            map_values(self._loss.ascent_direction, g) if g is not None and is_needed else None
            for g, is_needed in zip(tree.leaves, needed, strict=True)
        )
        return piece._replace(
            means=(piece.means, layout.micro_gradient(tree.unflatten(directions)))
        )

    def _evaluate(
        self, layout: StepLayout, state: TrainState, batch: Microbatches
    ) -> tuple[jax.Array, Metrics]:
        keywords = {"key": None} if self._eval.accepts("key") else {}

        def measure(inputs: Inputs, micro_batch: PyTree, model_state: PyTree, _: Any) -> Piece:
            def loss(params: PyTree) -> Piece:
                return self._eval(params, micro_batch, model_state, **keywords)

            return evaluate(loss, inputs.params, self._sparse)._replace(model_state=model_state)

        totals = layout.sum_over(measure, Inputs(state.params), batch, state.model_state)
        return totals.weight, _means(totals)


def _guarded(stage: Stage, needs_scale: bool) -> Optimizer:
    """The optimizer, with a wrapper that counts skipped steps and scales the loss if need be."""
    if stage.contains(AllReduce):
        raise ValueError(
            "Trainer combines the devices' gradients itself, so all_reduce would do it twice. "
            "Write Trainer(loss_fn, opt, mesh=js.parallel.data_mesh()) without all_reduce."
        )
    opt = optimizer_of(stage)
    if needs_scale and not stage.contains(LossScale):
        return loss_scale(opt)
    return opt if stage.is_guarded() else skip_nonfinite(opt)


def _stays_finite(before: PyTree, after: PyTree) -> jax.Array:
    """Whether no entry has become an inf or a NaN. A running minimum may start at inf."""
    pairs = zip(*map(jax.tree.leaves, (before, after)), strict=True)
    kept = [(jnp.isfinite(widen(y)) | ~jnp.isfinite(x)).all() for x, y in pairs if is_inexact(x)]
    return jnp.array(kept, bool).all()


def _means(totals: Totals) -> Metrics:
    return jax.tree.map(
        lambda x: jnp.where(totals.weight == 0, 0, times(x, totals.factor)), totals.sums
    )


def _checked(state: TrainState) -> TrainState:
    if not isinstance(state, TrainState):
        raise TypeError(f"expected the TrainState from Trainer.init, got a {type(state).__name__}")
    return state


def _check_integers(tree: PyTree) -> None:
    for path, x in leaves_with_paths(tree):
        if isinstance(x, np.ndarray | np.integer) and x.dtype.kind in "iu":
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            if np.any(x.astype(dtype) != x):
                raise ValueError(
                    f"Trainer.init: the leaf {show(path)!r} does not fit in {dtype}, as which JAX "
                    "would hold it. Make it a float, or turn on jax_enable_x64."
                )


def _strongly_typed(leaf: Any) -> jax.Array:
    """`leaf` without a weak type. The first step would drop it, and the second recompile."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf


def _key_data(key: jax.Array) -> jax.Array:
    """Raw threefry key data, which every serialiser takes, derived from any kind of key."""
    if not isinstance(key, jax.Array | np.ndarray) or not (key.dtype == np.uint32 or is_key(key)):
        raise TypeError(f"Trainer.init: key must come from jax.random.key(seed), got {key!r}")
    return jax.random.bits(key, (2,), jnp.uint32)


def _keywords(inputs: Inputs, index: jax.Array) -> dict[str, jax.Array]:
    return {} if inputs.key is None else {"key": jax.random.fold_in(inputs.key, index)}


def _next_root_key(state: TrainState) -> jax.Array | None:
    """The root key. Once `batches_seen` can count no further, it changes instead."""
    if state.key is None:
        return None
    return state.key + (state.batches_seen == counts.LAST).astype(jnp.uint32)


def _step_key(state: TrainState) -> jax.Array | None:
    if state.key is None:
        return None
    key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
    return jax.random.fold_in(key, state.batches_seen)
