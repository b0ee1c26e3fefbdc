"""Flax NNX and Equinox modules as pytrees of weights."""
