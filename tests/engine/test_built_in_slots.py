"""The slots that the manual lists for each rule, and their formats."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_suite as js
from tests.engine.test_from_rule import rule
from tests.support import RULES

ADAM = "momentum second_moment"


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
