"""Meshes, sharded state and helpers for `pmap`."""

from jaxopt_suite.parallel import pmap
from jaxopt_suite.parallel.batches import shard_batch
from jaxopt_suite.parallel.layout import init_sharded, replicate
from jaxopt_suite.parallel.meshes import data_mesh

__all__ = ["data_mesh", "init_sharded", "pmap", "replicate", "shard_batch"]
