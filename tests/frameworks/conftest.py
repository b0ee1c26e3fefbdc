collect_ignore = ["runs.py"]  # It imports the frameworks, which may be absent.
