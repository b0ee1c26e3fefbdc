"""Meshes, sharded state, pipelines and helpers for `pmap`."""

from jaxopt_suite.parallel import pmap
from jaxopt_suite.parallel.batches import shard_batch
from jaxopt_suite.parallel.layout import init_sharded, replicate
from jaxopt_suite.parallel.meshes import data_mesh
from jaxopt_suite.parallel.pipelines import pipeline

__all__ = ["data_mesh", "init_sharded", "pipeline", "pmap", "replicate", "shard_batch"]
