"""Kept only so that pickles from the first release find their classes."""
