"""Nearly all of the suite's time is compilation, so it asks XLA for less than users get.

A test of the generated code itself, such as its scratch memory, compiles with `FULL`.
"""

import jaxlib

_OPTIONS = {  # Each with its quick value and XLA's default.
    "xla_backend_optimization_level": (0, 3),
    "xla_llvm_disable_expensive_passes": (True, False),
    "xla_cpu_parallel_codegen_split_count": (1, 32),
}
if jaxlib.__version__.startswith("0.10."):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = (False, True)

QUICK = {name: quick for name, (quick, _) in _OPTIONS.items()}
FULL = {name: default for name, (_, default) in _OPTIONS.items()}
