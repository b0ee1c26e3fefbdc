"""`js.compat` against the installed frameworks. Skipped unless all of them are there."""

import importlib.util
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_suite as js
from tests import takeover
from tests.support import assert_close, assert_equal, train

if not all(map(importlib.util.find_spec, ["keras", "tensorflow", "tf_keras", "torch"])):
    pytest.skip("needs the frameworks extra", allow_module_level=True)

with warnings.catch_warnings(action="ignore"):
    from tests.frameworks import runs
    from tests.frameworks.runs import keras, tf, tf_keras, torch

pytestmark = pytest.mark.filterwarnings("ignore:::(keras|tensorflow|tf_keras|torch)")


@pytest.mark.parametrize("key", runs.RUNS)
def test_takeover(key):
    case = runs.run(key)
    takeover.check_signature(case)
    takeover.check_takeover(case)


@pytest.mark.parametrize("key", [key for key in runs.RUNS if key.startswith("keras")])
def test_get_config(key):
    framework, name = key.split("/")
    theirs = getattr(runs.HOMES[framework], name)(**runs.RUNS[key])
    module = getattr(js.compat, framework)
    serialize = (keras if framework == "keras3" else tf_keras).optimizers.serialize
    make, config = getattr(module, name), theirs.get_config()
    assert make.from_config(config) == module.deserialize(serialize(theirs))
    if key != "keras2/Nadam":
        assert make(**config) == make.from_config(config)


@pytest.mark.parametrize("key", [key for key in runs.RUNS if key.startswith("torch")])
def test_torch_defaults_are_arguments(key):
    name, arguments = key.removeprefix("torch/"), runs.RUNS[key]
    theirs = getattr(torch.optim, name)([torch.zeros(1, requires_grad=True)], **arguments)
    make = getattr(js.compat.torch, name)
    assert make(**theirs.defaults) == make(**arguments)


def test_serialised_loss_scale_optimizers():
    two, three = js.compat.keras2, js.compat.keras3
    theirs = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5), 8.0, 3)
    expected = three.LossScaleOptimizer(three.SGD(0.5), 8.0, 3)
    assert three.deserialize(keras.optimizers.serialize(theirs)) == expected
    inner = tf_keras.optimizers.legacy.SGD(0.5)
    theirs = tf_keras.mixed_precision.LossScaleOptimizer(inner, False, 8.0)
    expected = two.LossScaleOptimizer(two.SGD(0.5), False, 8.0)
    assert two.deserialize(tf_keras.optimizers.serialize(theirs)) == expected


@pytest.mark.parametrize(
    "name", [k.split("/")[1] for k in runs.RUNS if k.startswith("keras3") and "Lamb" not in k]
)
def test_keras3_also_follows_the_optimizers_of_keras_2_11(name):
    theirs = getattr(tf_keras.optimizers, name)(0.05, weight_decay=0.1)
    opt = getattr(js.compat.keras3, name).from_config(theirs.get_config())
    start = takeover.initial(3, 2)
    grads, w = [1e-3 * takeover.gradient(start, step) for step in range(8)], tf.Variable(start)
    for grad in grads:
        theirs.apply_gradients([(tf.constant(grad), w)])
    assert_close(train(opt, jnp.asarray(start), grads)[0], w.numpy())


@pytest.mark.parametrize(
    "key", [k for k in runs.RUNS if k.startswith("keras3") and k[7:] not in ("Lamb", "AdamW")]
)
def test_taking_over_from_the_optimizers_of_keras_2_11(key):
    name = key.removeprefix("keras3/")
    theirs = getattr(tf_keras.optimizers, name)(**runs.RUNS[key])
    w = tf.Variable(takeover.initial(3, 2), name="dense/kernel")

    def steps(numbers):
        for step in numbers:
            theirs.apply_gradients([(tf.constant(takeover.gradient(w.numpy(), step)), w)])
        return w.numpy()

    params = jnp.asarray(steps(range(takeover.HALF)))
    opt = js.compat.keras2.deserialize(tf_keras.optimizers.serialize(theirs))
    read, names = takeover.RECIPE["keras3_reader"](theirs), takeover.slot_names("keras2.11", name)
    state = takeover.RECIPE["take_over"](opt, params, w, read, takeover.HALF, names)
    final = takeover.finish(opt, params, state, takeover.gradient)
    assert_close(final, steps(range(takeover.HALF, 2 * takeover.HALF)))


def test_layers_of_the_same_name():
    def part(name):
        x = keras.Input((1,))
        return keras.Model(x, keras.layers.Dense(1, name="d", use_bias=False)(x), name=name)

    x, theirs = keras.Input((1,)), keras.optimizers.Adam(beta_1=0.5)
    kernels = keras.Model(x, part("a")(part("b")(x))).trainable_variables
    theirs.apply([tf.constant([[2.0]]), tf.constant([[4.0]])], kernels)
    read = takeover.RECIPE["keras3_reader"](theirs, kernels)
    assert [read(kernel, "momentum").item() for kernel in kernels] == [1, 2]


def test_a_mask_stands_for_exclude_from_weight_decay():
    theirs = keras.optimizers.AdamW(0.5, 0.5)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    variables = {name: keras.Variable([1.0], name=name) for name in ("bias", "kernel")}
    theirs.apply([tf.ones(1)] * 2, list(variables.values()))
    opt = js.compat.keras3.AdamW(0.5, 0.5, mask="^(?!.*bias)")
    ones = dict.fromkeys(variables, jnp.ones(1))
    assert_close(train(opt, ones, [ones])[0], {k: np.array(x) for k, x in variables.items()})


@pytest.mark.parametrize("sparse", [False, True])
def test_bfloat16_and_sparse_tensors(sparse):
    table = torch.nn.Embedding(3, 1, sparse=sparse, dtype=torch.bfloat16)
    theirs = torch.optim.SGD(table.named_parameters(), 0.5, 0.5)
    table(torch.tensor([2, 0, 2])).sum().backward()
    theirs.step()
    state = js.compat.torch.SGD(0.5, 0.5).init({"weight": jnp.zeros((3, 1), jnp.bfloat16)})
    state = js.compat.torch.load_state_dict(state, theirs.state_dict())
    assert_equal(js.slots(state)["momentum"]["weight"], jnp.array([[1.0], [0.0], [2.0]]))
