"""Sentences of the pages on optimizers, precision and custom rules that no other test holds to."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_suite as js
from tests.support import RULES, assert_close, assert_equal, train

ADAM = "momentum second_moment"
SGD = js.sgd(1.0)


def rule(fn, hyperparams=None, **options):
    hyperparams = {"learning_rate": 1.0} | (hyperparams or {})
    return js.from_rule(fn, name="own", hyperparams=hyperparams, **options)


def stored(opt, dtype="float32"):
    """The slots of a leaf that is large enough to be compressed, as they are stored."""
    return jax.eval_shape(opt.init, jax.ShapeDtypeStruct((64, 64), dtype)).slots


@pytest.mark.parametrize(
    ("name", "options", "per_weight", "per_leaf"),
    [
        *((name, {}, ADAM, "") for name in ("adam", "adamw", "lamb", "nadam")),
        ("sgd", {}, "", ""),
        ("sgd", {"momentum": 0.9}, "momentum", ""),
        ("rmsprop", {}, "second_moment", ""),
        ("rmsprop", {"centered": True, "momentum": 0.9}, f"{ADAM} mean_gradient", ""),
        ("lion", {}, "momentum", ""),
        ("lars", {}, "momentum", ""),
        ("novograd", {}, "momentum", "second_moment"),
        ("adagrad", {}, "sum_of_squares", ""),
        ("ftrl", {}, "sum_of_squares linear", ""),
        ("amsgrad", {}, f"{ADAM} max_second_moment", ""),
        ("nadam", {"momentum_decay": 0.004}, ADAM, "momentum_product"),
        ("adamax", {}, "momentum infinity_norm", ""),
        ("adadelta", {}, "second_moment update_second_moment", ""),
        ("sgld", {}, "second_moment", ""),
    ],
)
def test_each_rule_has_the_slots_of_the_table(name, options, per_weight, per_leaf):
    expected = dict.fromkeys(per_weight.split(), (64, 64)) | dict.fromkeys(per_leaf.split(), ())
    assert {k: x.shape for k, x in stored(RULES[name](0.1, **options)).items()} == expected


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_the_slots_that_are_not_compressed_as_asked(state_dtype):
    def wide_slots(make, *arguments, **options):
        slots = stored(make(*arguments, state_dtype=state_dtype, **options))
        return {name for name, x in slots.items() if x.dtype == jnp.float32}

    assert wide_slots(js.ftrl, 0.1) == {"sum_of_squares", "linear"}
    centered = wide_slots(js.rmsprop, 0.1, centered=True, momentum=0.9)
    assert centered == {"second_moment", "mean_gradient"}
    assert wide_slots(js.novograd, 0.1) == {"second_moment"}
    assert wide_slots(js.adam, 0.1, mu_dtype="float32") == {"momentum"}
    assert wide_slots(rule, max, slots={"a": js.Slot(dtype="wide"), "b": js.Slot()}) == {"a"}


@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
def test_an_update_without_the_weights_is_rounded_to_nearest(rounding):
    opt, w = js.sgd(1e-3, rounding=rounding), np.ones(64, jnp.bfloat16)
    state, ones = opt.init(w), w
    for _ in range(4):
        updates, state = opt.update(ones, state)
        w = optax.apply_updates(w, updates)
    assert_equal(w, ones)


def test_apply_donates_nothing_unless_it_is_compiled_to():
    opt, w = js.sgd(1.0, 0.5), jnp.ones(2)
    state = opt.init(w)
    opt.apply(w, state, w), opt.update(w, state, w)
    assert not any(x.is_deleted() for x in jax.tree.leaves((w, state)))

    step = jax.jit(opt.apply, donate_argnames=("params", "state"))
    held = [x.unsafe_buffer_pointer() for x in (w, state.slots["momentum"])]
    w, state = step(grads=np.ones(2, np.float32), params=w, state=state)
    assert [x.unsafe_buffer_pointer() for x in (w, state.slots["momentum"])] == held


def test_a_leaf_without_a_gradient_is_still_corrected_by_the_rules_count():
    opt, zeros = js.adam(1.0, b1=0.5, b2=0.0), {"a": 0.0, "b": 0.0}
    params, _ = train(opt, zeros, [{"a": 1.0, "b": None}, {"a": 1.0, "b": 1.0}])
    assert_close(params["b"], -0.5 / (1 - 0.5**2))


def test_a_hyperparameter_that_was_none_cannot_be_set():
    with pytest.raises(ValueError, match="no hyperparameter 'momentum'"):
        js.set_hyperparams(SGD.init(0.0), momentum=0.9)


def test_a_scheduled_value_after_set_step_count():
    opt = js.skip_nonfinite(js.clip(js.sgd(lambda step: 1.0 + step), norm=1))
    state = opt.init(0.0)
    assert js.hyperparams(js.set_step_count(state, 4, opt=opt))["learning_rate"] == 5
    with jax.debug_nans(True):
        shown = js.hyperparams(js.set_step_count(state, 4))["learning_rate"]
    assert shown == pytest.approx(-3.4e38, rel=0.01)


def test_each_group_has_its_own_skips_and_average():
    inner = js.skip_nonfinite(js.average_weights(SGD, 0.5))
    opt = js.partition({"a": ("a", inner), "b": ("b", inner)})
    _, state = train(opt, {"a": 0.0, "b": 0.0}, [{"a": 2.0, "b": np.nan}])
    assert [js.skipped_count(state, group=g) for g in "ab"] == [0, 1]
    assert js.averaged_params(state, group="a") == {"a": -1, "b": None}


class Scaled(eqx.Module):
    weight: jax.Array
    activation: object = jax.nn.relu
    label: str = "a setting"


@pytest.mark.parametrize("opt", [SGD, js.average_weights(js.accumulate(SGD, 1), 0.5)])
def test_apply_updates_keeps_an_equinox_models_16_bits_and_its_settings(opt):
    model, grads = Scaled(jnp.ones(2, jnp.bfloat16)), Scaled(np.full(2, 0.5, "f"), None, None)
    new = js.apply_updates(model, opt.update(grads, opt.init(model), model)[0])
    assert (new.weight.dtype, new.weight.tolist()) == (jnp.bfloat16, [0.5, 0.5])
    assert (new.activation, new.label) == (jax.nn.relu, "a setting")


def test_a_rule_sees_its_options_selectors_and_step():
    def report(grad, slots, h):
        return (h.step if h.mode == "count" else 0) * (10.0 if h.picked else 1.0), slots

    opt = rule(report, options={"mode": "count"}, selectors={"picked": "a"})
    zeros = {"a": 0.0, "b": 0.0}
    assert train(opt, zeros, [zeros] * 2)[0] == {"a": 30, "b": 3}


def test_with_inner_decay_the_rule_alone_applies_the_decay():
    opt = rule(
        lambda g, s, h: (g + h.weight_decay, s), inner_decay=True, weight_decay=0.25, mask="a"
    )
    assert train(opt, {"a": 4.0, "b": 4.0}, [{"a": 0.0, "b": 0.0}])[0] == {"a": 4.25, "b": 4}


@pytest.mark.parametrize(
    ("name", "value"), [("b1", 1), ("b2", -0.1), ("eps", -1), ("eps_root", -1), ("own", np.inf)]
)
def test_a_custom_rules_hyperparameters_are_checked(name, value):
    with pytest.raises(ValueError, match=f"{name} must be in"):
        rule(max, {name: value})


def test_a_custom_rule_needs_a_learning_rate():
    with pytest.raises(ValueError, match="learning_rate"):
        js.from_rule(max, name="own", hyperparams={"rate": 1.0})


def test_rules_are_equal_only_if_their_functions_are_the_same():
    first, second = (lambda g, s, h: (g, s) for _ in range(2))
    assert rule(first) == rule(first) != rule(second)


def test_a_whole_leaf_rule_spares_absent_rows_only_in_slots_that_have_rows():
    slots = {"rows": js.Slot(axes=(0,)), "columns": js.Slot(axes=(1,))}
    opt = rule(lambda g, s, h: (g, {k: x + 1 for k, x in s.items()}), slots=slots, reach="leaf")
    rows = js.SparseRows([1], np.ones((1, 3), "f"), (3, 3))
    _, state = train(opt, np.zeros((3, 3), "f"), [rows])
    assert_equal(js.slots(state), {"rows": np.array([0, 1, 0]), "columns": np.ones(3)})


def test_a_matrix_product_over_sparse_rows_warns():
    opt, table = rule(lambda g, s, h: (g @ (g.T @ g), s)), np.zeros((3, 2), "f")
    with pytest.warns(UserWarning, match="combines a leaf's rows"):
        jax.eval_shape(opt.update, js.SparseRows([1], table[:1], (3, 2)), opt.init(table))


def test_a_traced_seed_gives_each_chain_its_own_noise():
    def chain(seed):
        opt = rule(lambda g, s, h: (jax.random.uniform(h.key), s), options={"seed": seed})
        return opt.update(0.0, opt.init(0.0))[0]

    first, second, again = jax.jit(jax.vmap(chain))(np.array([1, 2, 1]))
    assert first == again != second
