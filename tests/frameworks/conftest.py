collect_ignore = ["keras_files.py", "runs.py", "torch_files.py"]  # They import the frameworks.
