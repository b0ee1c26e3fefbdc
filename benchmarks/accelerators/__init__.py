"""What XLA's own H100 and TPU compilers make of a step, on a machine that has neither device.

Import this package before JAX. Left to itself, the TPU library asks a cloud metadata server which
chips the machine has.
"""

import os

os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # No chip is claimed, so processes need not take turns.
)
