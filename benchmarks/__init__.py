"""Races against optax and other peers. Run them with `python -m benchmarks`."""
