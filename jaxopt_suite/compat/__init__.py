"""Optimizers under the names, arguments and defaults of TensorFlow, Keras and PyTorch."""
