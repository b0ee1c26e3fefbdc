"""Finding the weights whose first axis a model scans over."""

from collections.abc import Callable
from typing import Any

import jax

from jaxopt_suite.autodiff.uses import Kind, analyse
from jaxopt_suite.autodiff.views import View
from jaxopt_suite.core.tree import PyTree, Tree


def scanned_leaves(fn: Callable[[PyTree], Any], params: PyTree) -> list[bool]:
    """For each leaf, whether `fn` passes it, or a cast of it, to a `scan` as the sequence."""
    leaves = Tree(params).leaves
    inputs = [View(i) for i, x in enumerate(leaves) if x is not None]
    uses = analyse(jax.make_jaxpr(fn)(params), inputs, has_loss=False).uses
    scanned = {use.view.weight for use in uses if use.kind is Kind.SCANNED}
    return [i in scanned for i in range(len(leaves))]
