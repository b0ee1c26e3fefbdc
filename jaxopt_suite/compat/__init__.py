"""Optimizers under the names, arguments and defaults of TensorFlow, Keras and PyTorch.

Each "class" only chooses options on our rules and wrappers, and returns a `js.Optimizer`. Beside
its framework's arguments it takes the keywords `mask`, `lazy`, `state_dtype`, `rounding` and
`fused`. No framework is imported.
"""

from jaxopt_suite.compat import keras2, keras3, tf1, torch

__all__ = ["keras2", "keras3", "tf1", "torch"]
