"""`all_reduce` in hand-written steps, against the same optimizer given the combined gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxopt_suite as js
from benchmarks.collectives import collectives
from jaxopt_suite import parallel
from tests.sampling import rotating
from tests.support import assert_close, assert_equal, train

pytestmark = pytest.mark.cpu

MESH = parallel.data_mesh()
STYLES = ("pmap", "checked", "unchecked")
RNG = np.random.default_rng(0)
ROWS = 12
PARAMS = {
    "table": RNG.normal(size=(ROWS, 2)).astype(np.float32),
    "half": RNG.normal(size=3).astype(jnp.bfloat16),
    "w": RNG.normal(size=(2, 3)).astype(np.float32),
}

# Four calls on four devices. A device of weight 0 holds NaNs, and in one call all have weight 0.
WEIGHTS = np.array([[3, 0, 1, 2], [1, 0, 5, 0], [2, 1, 0, 4], [0, 0, 0, 0]], np.float32)
IDS = RNG.integers(0, ROWS - 2, (4, 4, 2)).astype(np.int32)
VALUES = {
    name: RNG.normal(size=(4, 4, *shape)).astype(np.float32)
    for name, shape in {"table": (2, 2), "half": (3,), "w": (2, 3)}.items()
}
for values in VALUES.values():
    values[WEIGHTS == 0] = np.nan


def with_rows(ids, values):
    return {**values, "table": js.SparseRows(ids, values["table"], (ROWS, 2))}


def combined(calls):
    """The weighted mean over some calls of all devices' gradients, and their total weight."""
    weights = WEIGHTS[calls].ravel()
    counts = weights > 0
    shares = weights / max(weights.sum(), 1)
    parts = {
        name: np.einsum("i,i...->i...", shares, np.nan_to_num(x[calls].reshape(-1, *x.shape[2:])))
        for name, x in VALUES.items()
    }
    ids = np.where(counts[:, None], IDS[calls].reshape(-1, 2), -1)
    sums = {name: x if name == "table" else x.sum(0) for name, x in parts.items()}
    return with_rows(ids, sums), weights.sum()


def on_devices(style, fn, *stacked):
    """`fn` of each device's entry. Its result must be the same on all, and is returned once."""

    def own(*args):
        return fn(*jax.tree.map(lambda x: x[0], args))

    if style == "pmap":
        results = jax.pmap(fn, "data")(*stacked)
    elif style == "stacked":  # A checked `shard_map`, in which each device has its own state.
        mapped = jax.shard_map(
            lambda *args: jax.tree.map(lambda x: x[None], own(*args)),
            mesh=MESH,
            in_specs=P("data"),
            out_specs=P("data"),
        )
        results = jax.jit(mapped)(*stacked)
    else:
        mapped = jax.shard_map(
            own, mesh=MESH, in_specs=P("data"), out_specs=P(), check_vma=style == "checked"
        )
        results = jax.tree.map(
            lambda x: np.stack([shard.data for shard in x.addressable_shards]),
            jax.jit(mapped)(*stacked),
        )
    first = parallel.pmap.unreplicate(results)
    assert_equal(results, jax.tree.map(lambda x: np.stack([x] * 4), first))
    return first


def run_calls(style, opt, fused=True):
    """The weights and the step count after the four calls."""

    def run(ids, values, weights):
        def call(carry, inputs):
            (params, state), grads = carry, with_rows(*inputs[:2])
            if fused:
                return opt.apply(grads, state, params, weight=inputs[2]), None
            updates, state = opt.update(grads, state, params, weight=inputs[2])
            return (js.apply_updates(params, updates), state), None

        carry = PARAMS, opt.init(PARAMS)
        if style == "stacked":
            carry = lax.pcast(carry, "data", to="varying")
        (params, state), _ = lax.scan(call, carry, (ids, values, weights))
        return params, js.step_count(state)

    by_device = jax.tree.map(lambda x: x.swapaxes(0, 1), (IDS, VALUES, WEIGHTS))
    return on_devices(style, run, *by_device)


@functools.cache
def expected(opt, window):
    params, state = PARAMS, opt.init(PARAMS)
    for start in range(0, 4, window):
        grads, weight = combined(slice(start, start + window))
        params, state = opt.apply(grads, state, params, weight=weight)
    return params, js.step_count(state)


def every_wrapper():
    groups = {
        "ours": ("table", js.larc(js.adam(0.1), eta=0.5)),
        "narrow": ("half", js.skip_nonfinite(js.lamb(0.1, rounding="stochastic"))),
        "foreign": ("w", optax.chain(optax.clip(0.5), js.sgd(0.1, 0.9))),
    }
    inner = js.average_weights(js.freeze(js.partition(groups), False), 0.9)
    clipped = js.clip(inner, value=2.0, norm=1.0, global_norm=1.2, adaptive=1.0)
    return js.loss_scale(clipped, mode="logmax", initial=1, maximum=2)


INNER = {"all": every_wrapper(), "window": js.loss_scale(js.accumulate(js.novograd(0.1), 2))}


@pytest.mark.halved
@pytest.mark.parametrize(
    ("style", "name"), rotating([("checked", "all"), *((style, "window") for style in STYLES)], 2)
)
def test_wrappers_inside_see_the_weighted_mean(style, name):
    opt = INNER[name]
    assert_close(run_calls(style, js.all_reduce(opt, "data")), expected(opt, 1))


@pytest.mark.parametrize(
    ("style", "fused"), rotating([("pmap", True), ("stacked", False), ("unchecked", True)], 1)
)
def test_accumulate_outside_sees_the_mean_of_the_window(style, fused):
    opt = js.accumulate(js.all_reduce(INNER["all"], "data"), 2)
    assert_close(run_calls(style, opt, fused), expected(INNER["all"], 2))


@pytest.mark.parametrize("style", ["pmap", "checked"])
def test_clipping_outside_limits_each_device(style):
    opt, w = js.clip(js.all_reduce(js.sgd(1.0), "data"), global_norm=1.0), jnp.zeros(2)
    grads = np.array([[3e19, 4e19], [0, 0.5], [-2, 0], [0, 0]], np.float32)
    result = on_devices(style, lambda g: opt.apply(g, opt.init(w), w)[0], grads)
    assert_close(result, np.array([0.4, -1.3]) / 4)


@pytest.mark.parametrize("style", STYLES)
def test_an_inf_on_one_device_skips_on_all(style):
    opt, w = js.all_reduce(js.loss_scale(js.adamw(0.1), initial=8), "data"), jnp.ones(2)

    def step(grad):
        new, state = opt.apply(grad, opt.init(w), w)
        return new, js.current_loss_scale(state), js.skipped_count(state)

    grads = np.ones((4, 2), np.float32)
    grads[2, 1] = np.inf
    assert_equal(on_devices(style, step, grads), (np.ones(2), 4.0, 1))


@pytest.mark.parametrize("fault", [np.nan, np.inf, -1.0])
def test_a_faulty_weight_on_one_device_skips_on_all(fault):
    opt, w = js.all_reduce(js.skip_nonfinite(js.sgd(1.0)), "i"), jnp.ones(())

    def step(grad, weight):
        new, state = opt.apply(grad, opt.init(w), w, weight=weight)
        return new, js.skipped_count(state)

    result = jax.vmap(step, axis_name="i")(jnp.ones(2), jnp.array([3, fault]))
    assert_equal(result, (np.ones(2), np.ones(2)))


@pytest.mark.parametrize(("weights", "mean", "total"), [(None, 2.5, 10), ([4, 0, 2, 2], 2.25, 18)])
def test_mean_and_sum(weights, mean, total):
    def step(grad, weight):
        opts = (js.all_reduce(js.sgd(1.0), "i", reduce=how) for how in ("mean", "sum"))
        return [-opt.update(grad, opt.init(grad), weight=weight)[0] for opt in opts]

    weights = None if weights is None else jnp.array(weights)
    result = jax.vmap(step, axis_name="i")(jnp.arange(1.0, 5.0), weights)
    assert_close(result, [np.full(4, mean), np.full(4, total)])


def test_a_sum_is_the_same_on_either_side_of_accumulate():
    summed = functools.partial(js.all_reduce, axis_name="i", reduce="sum")
    grads, weights = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([[1, 2], [1, 5]])
    for opt in (js.accumulate(summed(js.sgd(1.0)), 2), summed(js.accumulate(js.sgd(1.0), 2))):

        def run(grads, weights, opt=opt):
            w, state = jnp.zeros(()), opt.init(jnp.zeros(()))
            for grad, weight in zip(grads, weights, strict=True):
                w, state = opt.apply(grad, state, w, weight=weight)
            return w

        assert_close(jax.vmap(run, axis_name="i")(grads, weights), np.full(2, -(4 + 24) / 2))


@pytest.mark.parametrize(("dtype", "spelt"), [("float16", "f16"), ("bfloat16", "bf16")])
def test_sixteen_bits_are_sent_and_a_mean_cannot_overflow(dtype, spelt):
    opt, w = js.all_reduce(js.sgd(1.0), "data", dtype=dtype), jnp.zeros(5)
    step = jax.pmap(lambda grad: opt.apply(grad, opt.init(w), w)[0], "data")
    grads = np.full((4, 5), 2.0**15, np.float32)  # Their sum is beyond float16.
    assert f"(tensor<5x{spelt}>) -> tensor<5x{spelt}>" in step.lower(grads).as_text()
    assert_equal(step(grads), -grads)


def test_several_axes():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    opt, w = js.all_reduce(js.sgd(1.0), ["a", "b"]), jnp.zeros(3)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(("a", "b")), out_specs=P())
    def step(ids, values):
        return opt.apply(js.SparseRows(ids, values, (3,)), opt.init(w), w)[0]

    assert_close(step(np.array([0, 2, 2, 7]), np.arange(4.0, 20, 4)), np.array([-1, 0, -5]))


def test_a_gradient_that_is_already_summed_is_an_error_that_gives_the_fix():
    opt, w, x = js.all_reduce(js.sgd(1.0), "data"), jnp.zeros(()), jnp.arange(1.0, 5.0)

    def step(x, cast=lambda w: w):
        return opt.apply(jax.grad(lambda w: w * x)(cast(w)), opt.init(w), w)[0]

    with pytest.raises(ValueError, match=r"jax.lax.pcast\(params, 'data', to='varying'\)"):
        on_devices("checked", step, x)
    fixed = functools.partial(step, cast=lambda w: lax.pcast(w, "data", to="varying"))
    assert on_devices("checked", fixed, x) == on_devices("pmap", step, x) == -2.5


@pytest.mark.halved
@pytest.mark.parametrize("style", STYLES)
def test_sparse_gradients_from_a_model(style):
    opt = js.all_reduce(js.sgd(1.0), "data")
    params = {"table": jnp.ones(6), "unused_table": jnp.ones(6), "unused": jnp.ones(2)}

    def step(ids):
        own = lax.pcast(params, "data", to="varying") if style == "checked" else params
        _, grads = js.value_and_grad(lambda p: p["table"][ids].sum(), sparse="table")(own)
        return opt.apply(grads, opt.init(params), params)[0]

    result = on_devices(style, step, np.array([[0, 1], [1, 1], [5, 1], [0, 3]]))
    assert_close(result, {**params, "table": np.array([0.5, 0, 1, 0.75, 1, 0.75])})


def test_devices_exchange_rows_not_tables():
    opt, table = js.all_reduce(js.adam(0.1), "data"), jnp.zeros((1000, 2))

    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=(P(), P("data")), out_specs=P())
    def step(table, ids):
        rows = js.SparseRows(ids, jnp.ones((3, 2)) * ids[0], table.shape)
        return opt.apply(rows, opt.init(table), table)

    assert max(c.size for c in collectives(step.lower(table, np.arange(12)).compile())) == 12 * 2


def test_accumulate_outside_communicates_only_when_a_window_closes():
    opt, w = js.accumulate(js.all_reduce(js.sgd(1.0), "data"), 4), jnp.zeros(3)
    jaxpr = jax.make_jaxpr(opt.apply, axis_env=[("data", 4)])(w, opt.init(w), w)
    (step,) = (eqn.params["jaxpr"] for eqn in jaxpr.eqns if "jaxpr" in eqn.params)
    (closing,) = (eqn for eqn in step.eqns if "psum" in str(eqn))
    assert ["psum" in str(branch) for branch in closing.params["branches"]] == [False, True]


def test_mistakes():
    opt = js.all_reduce(js.sgd(1.0), "data")
    with pytest.raises(ValueError, match="there is no axis 'data' here"):
        train(opt, jnp.zeros(1), [jnp.ones(1)])
    for guard in (js.skip_nonfinite, js.loss_scale):
        with pytest.raises(ValueError, match=rf"Write all_reduce\({guard.__name__}\(opt\)"):
            guard(js.accumulate(opt, 2))
    with pytest.raises(ValueError, match="without all_reduce"):
        js.Trainer(jnp.sum, opt, mesh=MESH)
    for wrong in (MESH, None, ()):
        with pytest.raises(TypeError, match="axis_name must name an axis"):
            js.all_reduce(js.sgd(1.0), wrong)
    with pytest.raises(ValueError, match="reduce must be one of 'mean', 'sum'"):
        js.all_reduce(js.sgd(1.0), "data", reduce="max")
    with pytest.raises(ValueError, match="dtype must be one of"):
        js.all_reduce(js.sgd(1.0), "data", dtype="int8")
