"""Filling a state, as the code makes it now, from the leaves that older code saved."""
