"""Stages, the call that travels through them, and their states."""
