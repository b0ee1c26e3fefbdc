"""Kernels under JAX's transformations, on meshes, and in configs and checkpoints."""

import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxopt_suite as js
from benchmarks.collectives import collectives
from jaxopt_suite.kernels import cpu
from tests.autodiff.test_uses import in_a_closed_call
from tests.kernels.support import (
    SMALLEST,
    assert_agree,
    launches,
    like,
    normal,
    own_rule,
    step,
)
from tests.platforms import code_for
from tests.sampling import covering, rotating
from tests.support import assert_close, assert_equal, train

pytestmark = pytest.mark.cpu

W = normal(0, (64, 512), "bfloat16")


def guarded(fused, rate=0.1, **options):
    adamw = js.adamw(rate, fused=fused, **SMALLEST | options)
    return js.skip_nonfinite(js.clip(adamw, global_norm=1.0))


def both(run):
    """Compare `run(fused)` with and without kernels, and return their shapes."""
    with launches() as shapes:
        assert_agree(run(True), run(False))
    return shapes


@pytest.mark.halved
@pytest.mark.cpu_code
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_step_is_in_place(dtype):
    opt, params = guarded(True), [normal(i, (512, 1000), dtype) for i in range(2)]
    run = jax.jit(lambda carry, grads: opt.apply(grads, carry[1], carry[0]), donate_argnums=0)
    compiled = run.lower((params, opt.init(params)), params).compile()
    assert compiled.as_text().count('custom_call_target="jaxopt_suite') == 2
    assert not re.search(r"\[512,1000\]\S* copy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 0.3 * 2 * 512 * 1000


def test_arrays_that_are_not_donated_are_left_alone():
    opt = js.adam(0.1, fused=True)
    params, state = W.astype(jnp.float32), opt.init(W.astype(jnp.float32))
    before = jax.tree.map(np.array, (params, state))
    opt.apply(params, state, params)
    assert_equal((params, state), before)


def test_threads_do_not_change_the_result():
    """The leaf is large enough to be shared, and all must treat its subnormals alike."""
    opt, params = js.adam(0.1, fused=True), jnp.zeros((2000, 700))
    grads = jnp.tile(normal(0, (1, 700)) * np.logspace(-25, 0, 700, dtype=np.float32), (2000, 1))
    new, state = train(opt, params, [grads] * 20)
    for x in jax.tree.leaves((new, js.slots(state))):
        assert x[0].any()
        assert (np.asarray(x).view(np.uint32) == np.asarray(x[0]).view(np.uint32)).all()


def test_scan():
    def run(fused):
        opt = guarded(fused)
        body = lambda carry, grads: (opt.apply(grads, carry[1], carry[0]), None)  # noqa: E731
        return lax.scan(body, (W, opt.init(W)), normal(1, (3, *W.shape), W.dtype))[0]

    assert both(run) == [W.shape]


def test_vmap_over_rates_and_over_gradients_of_which_one_is_skipped():
    grads = normal(1, (64, 3, 512), W.dtype).at[0, 1, 0].set(np.nan)

    def run(fused):
        def one(rate, state, grads):
            return guarded(fused, rate).apply(grads, state, W)

        rates = jnp.array([0.1, 0.5])
        states = jax.vmap(lambda rate: guarded(fused, rate).init(W))(rates)
        return jax.vmap(jax.vmap(one, (0, 0, None)), (None, None, 1))(rates, states, grads)

    assert set(both(run)) == {W.shape}


def test_a_gradient_through_the_update():
    w = normal(0, (8, 128))

    def run(fused):
        def loss(rate, w):
            opt = js.skip_nonfinite(js.adam(rate, eps_root=1e-8, fused=fused))
            return jnp.sum(train(opt, w, [w, w**2])[0] ** 2)

        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None)))(
            jnp.array([0.1, 0.2]), w
        )

    assert both(run) == []


def test_the_rule_is_traced_when_it_is_called_and_with_the_settings_of_then():
    @jax.jit
    def run(w):
        for k in (1.0, 2.0):
            opt = own_rule(lambda g, slots, h: (k * g * (g > 0), slots), fused=True)  # noqa: B023
            w = opt.apply(jnp.ones(4), opt.init(w), w)[0]
        with jax.enable_x64():
            opt, wide = js.sgd(1e-10, fused=True), w.astype(jnp.float64)
            return w, (opt.apply(wide, opt.init(wide), wide)[0] - wide).astype(jnp.float32)

    with launches() as shapes, jax.numpy_dtype_promotion("strict"):
        assert_close(run(jnp.zeros(4)), (np.full(4, 3), np.full(4, -3e-10)), atol=0)
    assert len(shapes) == 3


def test_a_closed_call_in_a_rule_gets_a_kernel():
    opt = own_rule(lambda g, slots, h: (in_a_closed_call(jnp.negative)(g), slots), fused=True)
    with code_for("cpu"):
        assert js.describe(opt, W).rows[""].path == "kernel"


def test_forward_derivatives_at_a_zero_gradient_and_transposes():
    w, grads = jnp.ones(4), jnp.arange(4.0)

    def run(fused):
        adam, sgd = js.adamw(0.1, fused=fused), js.sgd(0.1, fused=fused)
        tangent = jax.jvp(lambda w: adam.apply(grads, adam.init(w), w)[0], (w,), (w,))[1]
        assert np.isfinite(tangent).all()
        return tangent, jax.linear_transpose(lambda g: sgd.update(g, sgd.init(w))[0], w)(grads)

    both(run)


def test_maps_that_a_kernel_does_not_take():
    w = normal(0, (8, 128))

    def run(fused):
        opt = js.adam(0.1, fused=fused)
        over_all = jax.vmap(lambda x: opt.apply(x, opt.init(x), x)[0])
        over_weights = jax.vmap(lambda x: opt.apply(w, opt.init(w), x), out_axes=(0, None))
        results = [over_weights(jnp.stack([w, -w])), over_all(jnp.zeros((0, 8, 128)))]
        with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
            return results, jax.jit(over_all)(jax.device_put(np.stack([w, -w]), P("x")))

    assert both(run) == []


def test_a_narrow_slot_for_each_row_keeps_its_random_bits():
    def run(fused):
        slots = {"r": js.Slot(lambda w: jnp.ones((len(w), 1)), axes=(0, None))}
        rule = lambda g, slots, h: (g * slots["r"], {"r": slots["r"] * 0.999})  # noqa: E731
        options = {"slots": slots, "state_dtype": "bfloat16", "fused": fused}
        opt = js.from_rule(rule, name="rows", hyperparams={"learning_rate": 1.0}, **options)
        return train(opt, w := normal(0, (4096, 8)), [w, w])

    both(run)


def test_a_rule_that_closes_over_a_traced_value_and_no_jit():
    def run(scale):
        opt = own_rule(lambda grad, slots, h: (-scale * grad, slots), fused=True)
        return opt.apply(jnp.ones(9), opt.init(jnp.ones(9)), jnp.ones(9))[0]

    assert_equal(jax.jit(run)(3.0), np.full(9, -2))
    with jax.disable_jit():
        assert_equal(run(3.0), np.full(9, -2))


@pytest.mark.halved
@covering(
    kind={"auto": AxisType.Auto, "explicit": AxisType.Explicit},
    split={
        "replicated": (None, P(), (64, 512)),
        "optimizer": ("optimizer", P(None, "model"), (32, 256)),
        "parameters": ("parameters", P("model"), (16, 512)),
    },
    strength=1,
)
def test_a_trainer_runs_a_kernel_on_each_shard(kind, split):
    shard, spec, shape = split
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    grads, sent = like(1, W), []

    def run(fused):
        loss = lambda w, x: jnp.sum(w * grads, dtype=jnp.float32) * x.mean()  # noqa: E731
        opt = js.adamw(0.1, fused=fused, **SMALLEST)
        trainer = js.Trainer(loss, opt, mesh=mesh, **{"shard": shard} if shard else {})
        state = trainer.init(jax.device_put(W, jax.NamedSharding(mesh, spec)))
        batch = trainer.place(np.ones(4, np.float32))
        sent.append(collectives(jax.jit(trainer.step).lower(state, batch).compile()))
        state, _ = trainer.step(state, batch)
        return state.params, state.opt_state

    assert set(both(run)) == {shape}
    ours, xlas = (sum(math.prod(x.shape) for x in found) for found in sent)
    assert ours <= xlas


@pytest.mark.halved
@pytest.mark.parametrize(
    ("kind", "shape", "spec", "expected"),
    rotating(
        [
            (AxisType.Explicit, (64, 512), P(None, "x"), [(64, 128)]),
            (AxisType.Explicit, (6, 8, 100), P(None, "x"), [(6, 2, 100)]),
            (AxisType.Explicit, (64, 200), P(None, "x"), []),
            (AxisType.Auto, (64, 512), P("x"), []),
        ],
        2,
    ),
)
def test_without_a_trainer_only_explicit_axes_show_the_layout(kind, shape, spec, expected):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    w = jax.device_put(normal(0, shape, "bfloat16"), jax.NamedSharding(mesh, spec))

    def run(fused):
        with jax.set_mesh(mesh):
            opt = js.sgd(0.1, momentum=0.9, fused=fused, **SMALLEST)
            return step(opt)(w, opt.init(w), w)

    assert both(run) == expected
    assert (js.describe(guarded(True), w).rows[""].path == "kernel") == bool(expected)


def test_a_program_that_only_its_compiler_splits_runs_through_xla():
    split = jax.NamedSharding(js.parallel.data_mesh(), P("data"))

    def run(fused):
        opt = guarded(fused)
        return jax.jit(
            lambda: opt.apply(lax.with_sharding_constraint(W + 1, split), opt.init(W), W)
        )()

    assert both(run) == []


def test_shard_map_and_pmap():
    stacked = normal(1, (4, *W.shape), W.dtype)

    def run(fused):
        opt = guarded(fused)

        def one(grads):
            return opt.apply(grads, opt.init(W), W)[0]

        mapped = jax.shard_map(
            one, mesh=js.parallel.data_mesh(), in_specs=P("data"), out_specs=P("data")
        )
        return jax.jit(mapped)(stacked.reshape(-1, 512)), jax.pmap(one)(stacked)

    assert set(both(run)) == {W.shape}


def lowered_for(platform, opt, params):
    with code_for(None):
        traced = step(opt).trace(params, opt.init(params), params)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def test_accelerators_and_exports_get_xlas_code():
    assert "custom_call @jaxopt_suite" in lowered_for("cpu", guarded(True), W)
    for platform in ("cuda", "tpu"):
        assert "custom_call" not in lowered_for(platform, guarded(True), W)
    args = W, guarded(True).init(W), W
    exported = jax.export.export(step(guarded(True)), platforms=("cpu", "tpu"))(*args)
    assert_agree(exported.call(*args), step(guarded(False))(*args))


def test_without_the_extra_only_true_warns(monkeypatch):
    monkeypatch.setattr(cpu, "is_installed", lambda: False)
    with code_for("cpu"), pytest.warns(UserWarning, match="fused=True needs the extra 'fused'"):
        assert both(lambda fused: step(opt := guarded(fused))(W, opt.init(W), W)) == []
    assert "needs the extra" in js.describe(guarded(True), W).rows[""].path
    for opt in (guarded("auto"), js.compat.torch.AdamW(fused=True)):
        step(opt)(W, opt.init(W), W)


@pytest.mark.parametrize("version", [(1, 3), (0, 2), None, "refused"])
def test_a_jaxlib_with_another_interface_gets_xlas_code(version, monkeypatch, tmp_path):
    if version == "refused":  # XLA itself rejects a handler that claims version 0.0.
        monkeypatch.setattr(cpu, "_FFI_MINOR", 0)
    else:
        monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    if isinstance(version, tuple):
        (header := tmp_path / "xla/ffi/api/c_api.h").parent.mkdir(parents=True)
        lines = "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}\n"
        header.write_text(lines.format(*version))
    opt, w = js.sgd(0.25, fused=True), np.ones(4, "f")
    with code_for("cpu"), pytest.warns(UserWarning, match="no kernels for this jaxlib"):
        assert step(opt)(w, opt.init(w), w)[0].tolist() == [0.75] * 4
    assert "no kernels for this jaxlib" in js.describe(opt, w).rows[""].path


@pytest.mark.parametrize("name", rotating(["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"], 2))
def test_pytorchs_fused_gives_a_kernel(name):
    def run(fused):
        opt = getattr(js.compat.torch, name)(fused=fused)
        return step(opt)(W, opt.init(W), W)

    assert both(run) == [W.shape]


def test_a_run_resumes_with_it_on_or_off(tmp_path):
    def run(fused, steps, folder):
        trainer = js.Trainer(lambda w, x: jnp.sum((w - x.mean()) ** 2), js.adam(0.1, fused=fused))
        data, state = js.batches(np.arange(8.0, dtype=np.float32), 1), trainer.init(jnp.ones(100))
        return js.fit(trainer, state, data, steps=steps, checkpoint_dir=folder, progress=False)[0]

    for fused, steps in ((True, 2), (False, 4), (True, 6)):
        state = run(fused, steps, tmp_path)
    assert_close(state.params, run(False, 6, None).params, rtol=1e-6)


def test_describe_says_that_an_accelerator_has_no_kernel(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert js.describe(guarded(True), W).rows[""].path == "XLA: has no kernel on a TPU"


def test_a_config_has_it_only_if_it_is_on():
    assert "fused" not in json.dumps(js.to_config(guarded(False)))
    for fused in (True, "auto"):
        assert js.from_config(js.to_config(guarded(fused))) == guarded(fused) != guarded(False)
    with pytest.raises(TypeError, match="adam: fused must be True, False or 'auto', got 'yes'"):
        js.adam(0.1, fused="yes")
