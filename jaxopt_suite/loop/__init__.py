"""The training loop: `fit`, with its data, metrics, callbacks and signals."""
