"""Every exported rule, crossed with the wrappers, the dtypes and the ways to call it.

Each run checks every rule against its NumPy twin. The crossings rotate with the commit.
"""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests import stacks
from tests.sampling import covering, rotating
from tests.support import (
    KINDS,
    RULES,
    assert_close,
    assert_equal,
    checking_leaks,
    compilations,
    for_tables,
    train,
    types,
    wide,
)

SHAPES = {"kernel": (4, 3), "bias": (3,), "scale": ()}
MIXED = {
    "kernel": "float32",
    "bias": "complex64",
    "scale": "float32",
    "half": "float16",
    "brain": "bfloat16",
}
# Between them these hold every wrapper.
STACKS = {
    "bare": (),
    "scaled": ("loss_scale", "accumulate", "clip", "average_weights", "freeze"),
    "grouped": ("accumulate", "skip_nonfinite", "clip_global", "partition", "larc"),
}

each_rule = pytest.mark.parametrize("name", RULES)
each_kind = pytest.mark.parametrize("name", KINDS)


def draw(rng, dtypes):
    def leaf(name, dtype):
        real, imag = rng.normal(size=(2, *SHAPES.get(name, (5,))))
        return jnp.asarray(
            np.asarray(real + 1j * imag if "complex" in dtype else real, jnp.dtype(dtype))
        )

    return {name: leaf(name, dtype) for name, dtype in dtypes.items()}


def problem(dtypes, steps=6, seed=0):
    rng = np.random.default_rng(seed)
    return draw(rng, dtypes), [draw(rng, dtypes) for _ in range(steps)]


def scaled(grads, state):
    scale = float(js.current_loss_scale(state))  # A power of two, so this is exact.
    return {name: np.asarray(g) * np.asarray(scale, g.dtype) for name, g in grads.items()}


def assert_follows(params, expected, rtol=1e-4, atol=1e-6):
    """16-bit weights must be the reference's, give or take their own last place."""
    for name, x in params.items():
        eps = float(jnp.finfo(x.dtype).eps)
        narrow = x.dtype.itemsize == 2
        assert_close(x, expected[name], *((eps, eps / 10) if narrow else (rtol, atol)))


def test_all_rules_are_found():
    assert len(RULES) >= 26


@covering(name=list(RULES), wrappers=STACKS, strength=1)
def test_follows_numpy_by_update_and_by_apply(name, wrappers):
    opt, reference = stacks.wrapped(stacks.rule(name), *wrappers)
    params, gradients = problem(MIXED)
    expected, state = jax.tree.map(wide, params), opt.init(params)
    before = types((params, state))
    for grads in gradients:
        reference.step(expected, jax.tree.map(wide, grads), {}, 1, False)
        updates, by_update = opt.update(scaled(grads, state), state, params)
        assert all(u.dtype.itemsize >= 4 for u in updates.values())
        updated = optax.apply_updates(params, updates)
        params, state = opt.apply(scaled(grads, state), state, params)

        assert_follows(params, expected)
        assert_close(updated, params, rtol=1e-6, atol=1e-7)
        assert_close(js.slots(by_update), js.slots(state), rtol=1e-5, atol=1e-7)
        assert types((params, state)) == types((updated, by_update)) == before
    assert js.step_count(state) == reference.count


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(RULES, 4, "double"))
def test_double_precision(name):
    with jax.enable_x64():
        opt, reference = stacks.wrapped(stacks.rule(name), "loss_scale", "accumulate", "clip")
        params, gradients = problem({"kernel": "float64", "bias": "complex128", "scale": "float32"})
        # A gradient on the float32 leaf would carry its rounding into the norm.
        gradients = [{**grads, "scale": jnp.zeros((), "float32")} for grads in gradients]
        expected, state = jax.tree.map(wide, params), opt.init(params)
        before = types((params, state))
        for grads in gradients:
            reference.step(expected, jax.tree.map(wide, grads), {}, 1, False)
            params, state = opt.apply(scaled(grads, state), state, params)
        assert types((params, state)) == before
        del params["scale"]
        # JAX evaluates the schedule of an int32 count in float32.
        assert_follows(params, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.halved
@each_rule
def test_float64_weights_get_float64_hyperparameters(name):
    with jax.enable_x64():
        params, gradients = problem({"kernel": "float64"})
        reference, expected = stacks.ref.Rule(name, 0.1), jax.tree.map(wide, params)
        for grads in gradients:
            reference.step(expected, jax.tree.map(wide, grads), {}, 1, False)
        assert_close(train(RULES[name](0.1), params, gradients)[0], expected, 1e-11, 1e-13)


@pytest.mark.parametrize("name", rotating(KINDS, 1))
def test_eager_scan_and_donation_agree_with_jit(name):
    opt = stacks.wrapped(stacks.rule(name), "skip_nonfinite", "clip_global").ours
    params, gradients = problem({"kernel": "float32"}, steps=3)
    expected = train(opt, params, gradients)
    with jax.disable_jit():
        assert_close(train(opt, params, gradients), expected, rtol=1e-5)

    def run(carry, stacked):
        return jax.lax.scan(lambda c, g: (opt.apply(g, c[1], c[0]), None), carry, stacked)[0]

    carry = params, opt.init(params)
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *gradients)
    assert_close(jax.jit(run, donate_argnums=0)(carry, stacked), expected, rtol=1e-5)
    assert params["kernel"].is_deleted()
    assert all(x.is_deleted() for x in jax.tree.leaves(carry[1].inner.slots))


@each_rule
def test_no_buffer_appears_twice(name):
    params, _ = problem(MIXED, steps=0)
    state = stacks.wrapped(stacks.rule(name), *STACKS["scaled"], "partition").ours.init(params)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state))]
    assert len(set(buffers)) == len(buffers)


@pytest.mark.halved
@each_kind
def test_compiles_once_for_equal_optimizers_and_wider_gradients(name):
    params = {"w": jnp.ones(3, jnp.bfloat16)}
    grads, state = {"w": jnp.ones(3)}, RULES[name](0.0123).init(params)
    with compilations() as compiled:
        for _ in range(3):
            params, state = RULES[name](0.0123).apply(grads, state, params)
    assert len(compiled) == 1


@pytest.mark.halved
@each_kind
def test_other_leaves_pass_through(name):
    others = {"count": jnp.arange(3), "mask": jnp.array([True, False]), "none": None}
    params = {"w": jnp.ones(2), **others}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    opt = RULES[name](0.5, weight_decay=0.5)
    _, state = opt.update(grads, opt.init(params), params)  # SOAP's first moves nothing.
    updates, state = opt.update(grads, state, params)
    for new in (optax.apply_updates(params, updates), opt.apply(params, state, params)[0]):
        assert types(new) == types(params)
        assert_equal({k: new[k] for k in others}, others)
        assert (new["w"] != 1).all()


@pytest.mark.halved
@pytest.mark.parametrize("name", rotating(RULES, 3, "vmap"))
def test_vmap_sweeps_a_traced_rate(name):
    params, gradients = problem({"kernel": "float32"}, steps=2)
    sweep = jax.vmap(lambda lr: train(RULES[name](lr), params, gradients)[0])
    with checking_leaks():
        swept = sweep(jnp.array([0.1, 0.3]))
    reference, expected = stacks.ref.Rule(name, 0.3), jax.tree.map(wide, params)
    for grads in gradients:
        reference.step(expected, jax.tree.map(wide, grads), {}, 1, False)
    assert_close(swept["kernel"][1], expected["kernel"])
    assert not np.allclose(*swept["kernel"])


@each_rule
def test_is_a_value(name):
    make = RULES[name]
    opt = js.clip(make(0.1, weight_decay=0.1, mask={"a": np.True_, "b": False}), norm=1)
    same = js.clip(make(np.float64(0.1), weight_decay=0.1, mask={"b": False, "a": True}), norm=1.0)
    assert isinstance(opt, optax.GradientTransformationExtraArgs)
    assert opt == same == pickle.loads(pickle.dumps(opt))
    assert hash(opt) == hash(same)
    assert opt != js.clip(make(0.1, weight_decay=0.1, mask={"a": True, "b": True}), norm=1)
    assert make(0.1) != make(0.2)
    with pytest.raises(AttributeError):
        opt.anything = 1


@pytest.mark.halved
@covering(name=rotating(RULES, 13), mode=["decoupled", "coupled", "before"], strength=1)
def test_decay_modes(name, mode):
    """Each mode, as the rule without decay on the weights or the gradient that it implies."""
    params, (grads,) = problem({"kernel": "float32", "bias": "float32"}, steps=1)
    opt = RULES[name](0.1, weight_decay=0.5, decay_mode=mode, mask="kernel")
    w, g = jax.tree.map(wide, (params, grads))
    shrinkage = 0.05 * w["kernel"]
    if mode == "coupled":
        g["kernel"] += 0.5 * w["kernel"]
    if mode == "before":
        w["kernel"] -= shrinkage
    before = jax.tree.map(np.copy, w)
    stacks.ref.Rule(name, 0.1).step(w, g, {}, 1, False)
    # Take out the twin's own decay, which ours replaces.
    own = dict(adamw=1e-4, adamaxw=1e-4, nadamw=1e-4, lion=1e-3, muon=0.1).get(name, 0)
    w = {leaf: x + 0.1 * own * before[leaf] for leaf, x in w.items()}
    if mode == "decoupled":
        w["kernel"] -= shrinkage
    assert_close(train(opt, params, [grads])[0], w)


@pytest.mark.halved
@pytest.mark.parametrize("seed", rotating(range(30), 8))
def test_random_stacks_follow_numpy(seed):
    """With weights, empty batches, flushes and, where something guards the rule, overflows."""
    rng = np.random.default_rng(seed)
    names = stacks.random_wrappers(rng)
    name = str(rng.choice(list(RULES)))
    options = for_tables(name) if name == "soap" else None  # Its twin never refreshes a basis.
    opt, reference = stacks.wrapped(stacks.rule(name, options=options), *names)
    guards = [i for i, name in enumerate(names) if name in ("skip_nonfinite", "loss_scale")]
    guarded = bool(guards) and "partition" not in names[: guards[0]]
    params, gradients = problem(dict.fromkeys(SHAPES, "float32"), steps=16, seed=seed)
    expected, state = jax.tree.map(wide, params), opt.init(params)
    for grads in gradients:
        weight, flush = float(rng.choice([0, 1, 1, 3, 0.5])), bool(rng.random() < 0.2)
        if weight == 0 or (guarded and rng.random() < 0.2):
            grads["kernel"] = grads["kernel"].at[1, 2].set(rng.choice([np.nan, np.inf, -np.inf]))
        with np.errstate(all="ignore"):
            reference.step(expected, jax.tree.map(wide, grads), {}, weight, flush)
        params, state = opt.apply(scaled(grads, state), state, params, weight=weight, flush=flush)
        assert_close(params, expected, atol=1e-5)
    assert js.step_count(state) == reference.count
