"""The training step: `Trainer`, with its loss, its micro-batches and its devices."""
