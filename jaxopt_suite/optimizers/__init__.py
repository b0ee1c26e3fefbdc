"""The update rules, one file per family."""
