"""What the H100 and TPU compilers make of our steps: `python run.py accelerators --check`.

The counts are deterministic. A test whose compiler is missing fails; it never skips.
"""
