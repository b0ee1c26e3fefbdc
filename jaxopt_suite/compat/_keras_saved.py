"""Finding which class, of which Keras, a saved optimizer is. Releases spell that differently."""

import importlib
from collections.abc import Mapping
from typing import Any

from jaxopt_suite.compat._keras import KerasClass, open_serialized
from jaxopt_suite.core.optimizer import Optimizer

Saved = Mapping[str, Any] | str

_SCALER = "LossScaleOptimizer"
_NEWER_PREFIXES = ("custom>", "experimental")  # Keras 2 puts these before its newer classes.
_NEWER_KEYS = {
    "weight_decay",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "jit_compile",
    "loss_scale_factor",
    "gradient_accumulation_steps",
}


def load(saved: Saved, home: str) -> Optimizer:
    """The optimizer in `saved`, from the module `home` unless it shows that it is the other's."""
    if isinstance(saved, str):
        saved = {"class_name": saved}
    if not isinstance(saved, Mapping) or not isinstance(saved.get("class_name"), str):
        raise TypeError(
            "keras2.deserialize and keras3.deserialize take a name, or the dict from Keras's "
            "serialize, with the keys 'class_name' and 'config'. A model's file has it as "
            f"'optimizer_config' or 'optimizer'. Got {saved!r}"
        )
    classes = {x: _classes(x) for x in ("keras2", "keras3")}
    spelling = saved["class_name"].lower().replace("_", "")
    name = _class_name(spelling, classes["keras3"]) or saved["class_name"]
    tidy = {**saved, "class_name": name, "config": saved.get("config") or {}}
    name, config = open_serialized("optimizer", tidy, classes["keras3"])

    module = str(saved.get("module"))
    if name == _SCALER:
        older_name = spelling.endswith(("v1", "v3")) or "mixed_precision." in module
        older_config = "loss_scale" in config or not config.get("dynamic", True)
        if older_name or older_config:
            home = "keras2"
        elif "name" in config:
            home = "keras3"
        if spelling.endswith("v3") and isinstance(config.get("inner_optimizer"), Mapping):
            config["inner_optimizer"] = load(config["inner_optimizer"], "keras3")
    elif config.get("is_legacy_optimizer") or "legacy" in module:
        home = "keras2"
    elif spelling.startswith(_NEWER_PREFIXES) or "is_legacy_optimizer" in config:
        home, config["is_legacy_optimizer"] = "keras3", False
    elif _NEWER_KEYS & config.keys() or "experimental" in module:
        home = "keras3"
    return classes[home].get(name, classes["keras3"][name]).from_config(config)


def _classes(module: str) -> dict[str, KerasClass]:
    namespace = vars(importlib.import_module(f"{__package__}.{module}"))  # Both import this file.
    return {name: x for name, x in namespace.items() if isinstance(x, KerasClass)}


def _class_name(spelling: str, classes: Mapping[str, KerasClass]) -> str | None:
    prefixes = ("", *_NEWER_PREFIXES)
    known = {prefix + name.lower(): name for name in classes for prefix in prefixes}
    return (known | {_SCALER.lower() + version: _SCALER for version in ("v1", "v3")}).get(spelling)
