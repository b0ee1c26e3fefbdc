"""Optimizers that wrap another, one per file."""
