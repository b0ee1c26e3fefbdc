"""Plain data: sparse rows, storage formats, rounding and norms."""
