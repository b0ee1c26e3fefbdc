"""The optimizer dicts in files that a real Keras saves, and the steps that it takes with each.

`python tests/frameworks/keras_files.py keras` (or `tf_keras`) replaces that release's cases in
`tests/reference/keras-files.json`. It needs no JAX, so it runs beside an old TensorFlow too.
"""

import copy
import importlib
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3", NO_GCE_CHECK="true")

import h5py
import numpy as np
import tensorflow as tf

keras = importlib.import_module(sys.argv[1])
VERSION = keras.__version__
RELEASE = tuple(map(int, VERSION.split(".")[:2]))
OUT = Path(__file__).parents[1] / "reference" / "keras-files.json"
START = [1.0, -2.0]
GRADIENTS = [[1.0, 1e-4], [-0.5, 2e-4], [0.25, -1e-4], [2.0, 1e-4]]  # Small ones show where ε is.

# Up to 2.12, Keras exports its public names only through TensorFlow.
api = tf.keras if RELEASE < (2, 13) else keras
schedules, new = api.optimizers.schedules, api.optimizers
if RELEASE < (2, 13):
    new = api.optimizers.experimental


def optimizers():
    """Each optimizer, and the formats to save it in."""
    cosine = schedules.CosineDecay(np.float32(0.1), 3)
    steps = schedules.PiecewiseConstantDecay((0, 2), (0.3, 0.2, 0.1))
    # RMSprop's ε tells the generations apart. That of 2.10 has a formula that no other release has.
    telling = new.Adagrad if RELEASE == (2, 10) else new.RMSprop
    yield "Adam", lambda: new.Adam(0.25), "h5 keras tf"
    yield "AdamW", lambda: new.AdamW(steps, 0.1), "h5 keras tf"
    yield "cosine", lambda: telling(cosine), "h5 keras"
    if RELEASE == (2, 11):
        for name in ("SGD", "Adagrad", "Adadelta", "Adamax", "Nadam", "Ftrl"):
            yield name, lambda name=name: getattr(new, name)(0.1, weight_decay=0.1), "h5"
    if RELEASE >= (3, 0):
        yield "scaled", lambda: new.LossScaleOptimizer(new.RMSprop(0.1), 8.0), "h5 keras"
        yield "name", lambda: "rmsprop", "keras"
        return
    old, scaled = api.optimizers.legacy, api.mixed_precision.LossScaleOptimizer
    yield "two clips", lambda: new.SGD(0.1, clipnorm=0.75, clipvalue=0.1), "h5"
    yield "scaled", lambda: scaled(telling(0.1), False, 8.0), "h5 keras"
    yield "legacy", lambda: old.RMSprop(steps, decay=0.5), "h5 keras tf"
    yield "legacy scaled", lambda: scaled(old.RMSprop(0.1)), "h5 keras"


def written():
    """What people pass to `optimizers.get`, and what releases that cannot run here wrote."""

    def entry(name, **config):
        return {"class_name": name, "config": config}

    def sgd(schedule, **config):
        return entry("SGD", learning_rate=entry(schedule, initial_learning_rate=0.1, **config))

    yield from ("adam", "SGD", "adamw", "adam_w", {"class_name": "Adam"})
    yield entry("Custom>Adam", learning_rate=0.25)
    yield entry("Custom>RMSprop", learning_rate=0.25)
    yield entry("rmsprop", learning_rate=0.25)
    yield entry("RMSprop", learning_rate=0.25, is_legacy_optimizer=False)
    yield entry("RMSprop", learning_rate=0.25, decay=0.0)
    yield entry("experimentalAdagrad", learning_rate=0.25, initial_accumulator_value=0.0)
    yield entry("Adam", lr=0.25, learning_rate=0.5, epsilon=None)
    yield entry("RMSprop", lr=0.25, epsilon=0)
    yield entry("Nadam", lr=0.25, schedule_decay=0.5)
    yield sgd("ExponentialDecay", decay_steps=1.5, decay_rate=0.5, staircase=True)
    yield sgd("InverseTimeDecay", decay_steps=1.5, decay_rate=0.5)
    yield sgd("PolynomialDecay", decay_steps=1.75, cycle=True)
    yield sgd("CosineDecayRestarts", first_decay_steps=1.25)
    yield sgd("CosineDecay", decay_steps=2.5)
    yield sgd("CosineDecay", decay_steps=2, warmup_target=0.5, warmup_steps=1.5)
    inner = entry("RMSprop", learning_rate=0.25)
    for scale in (
        entry("FixedLossScale", loss_scale_value=8.0),
        entry("DynamicLossScale", initial_loss_scale=16.0, increment_period=9, multiplier=2.0),
    ):
        yield entry("LossScaleOptimizerV1", optimizer=inner, loss_scale=scale)


def saved_dict(model, kind, folder):
    path = f"{folder}/model.{kind}"
    if kind == "h5":
        model.save(path)
        with h5py.File(path) as file:
            return json.loads(file.attrs["training_config"])["optimizer_config"]
    if kind == "keras":
        model.save(path, **({"save_format": "keras_v3"} if RELEASE == (2, 12) else {}))
        with zipfile.ZipFile(path) as file:
            return json.loads(file.read("config.json"))["compile_config"]["optimizer"]
    from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

    model.save(path, save_format="tf", save_traces=False)
    root = SavedMetadata.FromString(Path(path, "keras_metadata.pb").read_bytes()).nodes[0]
    return json.loads(root.metadata)["training_config"]["optimizer_config"]


def compiled(optimizer):
    model = api.Sequential([api.Input((1,)), api.layers.Dense(2, use_bias=False)])
    model.set_weights([np.float32([START])])
    model.compile(optimizer, "mse")
    return model


def run(model):
    optimizer, (kernel,) = model.optimizer, model.trainable_variables
    scale = float(getattr(optimizer, "initial_scale", 1))
    for gradient in GRADIENTS:  # Keras 3 unscales gradients itself.
        gradient = tf.constant([gradient]) * (scale if RELEASE >= (3, 0) else 1)
        optimizer.apply_gradients([(gradient, kernel)])
    return {"scale": scale, "final": [float(str(x)) for x in kernel.numpy()[0]]}


def cases():
    absent = {"tf"} if RELEASE >= (3, 0) else {"keras"} if RELEASE < (2, 12) else set()
    for name, make, kinds in optimizers():
        for kind in (kind for kind in kinds.split() if kind not in absent):
            model = compiled(make())
            if kind == "keras" and "legacy" not in name:
                model.optimizer.build(model.trainable_variables)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    saved = saved_dict(model, kind, folder)
            except Exception as error:
                print(f"Keras cannot save {name} as {kind}: {error!r:.100}")
            else:
                yield {"id": f"{VERSION}/{kind}/{name}", "saved": saved, **run(model)}
    for i, given in enumerate(written() if RELEASE >= (3, 16) or (2, 22) <= RELEASE < (3,) else ()):
        try:
            options = {"use_legacy_optimizer": True} if RELEASE < (3, 0) else {}
            result = run(compiled(api.optimizers.get(copy.deepcopy(given), **options)))
        except Exception as error:
            print(f"Keras refuses {given}: {error!r:.100}")
        else:
            yield {"id": f"{VERSION}/written/{i}", "saved": given, **result}


if __name__ == "__main__":
    earlier = json.loads(OUT.read_text()) if OUT.exists() else []
    kept = [case for case in earlier if not case["id"].startswith(f"{VERSION}/")]
    lines = sorted(json.dumps(case, separators=(",", ":")) for case in [*kept, *cases()])
    OUT.write_text("[\n" + ",\n".join(lines) + "\n]\n")
