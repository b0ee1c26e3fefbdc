"""The optimizer protocol, and the code that applies a one-array rule to a whole model."""
