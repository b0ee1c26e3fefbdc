"""From a function of whole arrays to a kernel's program, by way of its jaxpr.

It is traced at the leaf's true shape. Whatever does not depend on the leaf's arrays, such
as a bias correction, is left to XLA and becomes an operand. The rest must be elementwise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxopt_suite.arrays import blocks, norms, rounding
from jaxopt_suite.kernels import rewrites
from jaxopt_suite.kernels.program import Node, Output, Program, UnsupportedError, held_as, reachable
from jaxopt_suite.kernels.vectors import FUNCTIONS, OPERATIONS, SHIFTS

_CLOSED_CALLS = "closed_call", "eval_jaxpr"  # One primitive, in older and in newer JAX.
_CALLS = "jit", *_CLOSED_CALLS, "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"
_SAME_VALUE = "copy", "copy_p", "name", "reshard", "sharding_constraint", "stop_gradient"
_EXACT_IN_ANY_WIDTH = "select_n", "max", "min", "eq", "ne", "lt", "le", "gt", "ge", "is_finite"
_CASTS = "convert_element_type", "bitcast_convert_type"
_NO_MESH = jax.sharding.AbstractMesh((), ())


class Translation(NamedTuple):
    """A program and its operands. `results` gives the function's, from the program's outputs."""

    program: Program
    operands: list[jax.Array]
    results: Callable[[Sequence[jax.Array]], list[jax.Array]]


def translate(
    traced: Any, args: Sequence[Any], shape: tuple[int, ...], replaced: Sequence[int | None]
) -> Translation:
    """Translate a jaxpr, given its arguments, or raise `UnsupportedError`.

    Args:
        shape: The leaf's shape.
        replaced: For each result, the argument over which it is written, or `None`.
    """
    if math.prod(shape) < 2:
        raise UnsupportedError("has no more than one element")
    if traced.effects:
        raise UnsupportedError("has a side effect")
    translator, types = _Translator(shape), traced.out_avals
    values = translator.run(traced, [translator.read(x) if x.shape == shape else x for x in args])
    olds = [None if i is None else args[i] for i in replaced]
    written = {i: x for i, x in enumerate(values) if isinstance(x, Node)}
    if not written or types[min(written)].shape != shape:
        raise UnsupportedError("does not read its gradient")
    overwritten = [translator.read(olds[i]) for i in written if olds[i] is not None]
    nodes = set(reachable([*written.values(), *overwritten]))
    used = [(node, x) for node, x in translator.operands.values() if node in nodes]
    places = {id(x): i for i, (_, x) in enumerate(used)}
    outputs = []
    for i, node in written.items():
        layout = translator.layout(types[i])
        if layout is None:
            raise UnsupportedError("has a slot of another shape")
        outputs.append(Output(node, layout, types[i].dtype, places.get(id(olds[i]))))

    def results(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        new = dict(zip(written, arrays, strict=True))
        return [new.get(i, x) for i, x in enumerate(values)]

    program = Program(shape, [node for node, _ in used], [x.dtype for _, x in used], outputs)
    return Translation(program, [x for _, x in used], results)


class _Translator:
    """Evaluates a jaxpr on values that are either `Node`s or, outside the kernel, JAX's arrays."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._layouts = {blocks.shape_of_scales(shape): "block", shape: "element"}
        self._bfloat16: set[Node] = set()  # Those that need no rounding to it.
        self.operands: dict[int, tuple[Node, Any]] = {}

    def layout(self, x: Any) -> str | None:
        return self._layouts.get(x.shape)

    def read(self, x: Any) -> Node:
        if isinstance(x, Node):
            return x
        if x.size == 1 and not isinstance(x, jax.core.Tracer):
            return _constant(np.asarray(x).item(), x.dtype)
        if id(x) not in self.operands:
            if self.layout(x) is None and x.size != 1:
                raise UnsupportedError("has values per row or column")
            node = Node(self.layout(x) or "scalar", held_as(x.dtype))
            self.operands[id(x)] = node, x
            if x.dtype == jnp.bfloat16:
                self._bfloat16.add(node)
        return self.operands[id(x)][0]

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def value(x: Any) -> Any:
            dtype = x.aval.dtype
            return np.asarray(x.val, dtype) if isinstance(x, Literal) else known[x]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, [*map(value, eqn.invars)])
            results = results if eqn.primitive.multiple_results else [results]
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(value, jaxpr.outvars)]

    def _equation(self, eqn: Any, args: list[Any]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        inside = any(isinstance(x, Node) for x in args)
        landmark = self._landmark(params["name"], args, eqn.outvars) if name == "jit" else None
        if landmark is not None:
            return [landmark]
        if name in _CALLS and (inside or name != "jit"):
            return self.run(params.get("jaxpr") or params["call_jaxpr"], args)
        if not eqn.outvars:
            return []
        if name in _SAME_VALUE:
            return args[0]
        before, after = (eqn.invars or eqn.outvars)[0].aval, eqn.outvars[0].aval
        if name == "convert_element_type" and isinstance(args[0], np.ndarray):
            return args[0].astype(after.dtype)
        if name == "broadcast_in_dim" and before.size == 1 < after.size:
            return self.read(args[0])
        if name in ("broadcast_in_dim", "reshape") and before.shape == after.shape:
            return args[0]
        if not inside:
            return eqn.primitive.bind(*args, **params)
        if name not in (*OPERATIONS, *rewrites.REWRITES, *_CASTS):
            raise UnsupportedError(f"uses {name}")
        node = self._elementwise(name, [*map(self.read, args)], before.dtype, after.dtype, params)
        if after.dtype == jnp.bfloat16:
            self._bfloat16.add(node)
        return node

    def _landmark(self, name: str, args: list[Any], results: Any) -> Node | None:
        if name == rounding.cast.__name__:
            x, dtype = self.read(args[0]), held_as(results[0].aval.dtype)
            return x if x.dtype == dtype else Node("convert", dtype, (x,))
        if name == norms.fused_norm.__name__:
            raise UnsupportedError("takes a norm")
        if name == rounding.counter.__name__:
            if self.layout(results[0].aval) != "element":
                raise UnsupportedError("has a slot of another shape")
            position = Node("position", np.dtype(np.uint32))
            return self._inline(rounding.counter_at, self.read(args[0]), position)
        if name == blocks.largest.__name__:
            return Node("largest", np.dtype(np.float32), (self.read(args[0]),))
        if name == blocks.multiply.__name__:
            return self._inline(lax.mul, *map(self.read, args))
        if name == blocks.divide.__name__:  # One division serves the whole block.
            return self._inline(lambda x, divisor: x * (1 / divisor), *map(self.read, args))
        return None

    def _elementwise(
        self, name: str, inputs: list[Node], before: np.dtype, after: np.dtype, params: Any
    ) -> Node:
        x, dtype = inputs[0], held_as(after)
        if name == "convert_element_type":
            if before == after or (x.dtype == after != jnp.bool):
                return x
            return self._inline(functools.partial(rewrites.convert, new_dtype=after), x)
        narrow = [stored for stored, held in ((before, x.dtype), (after, dtype)) if stored != held]
        if narrow and name not in _EXACT_IN_ANY_WIDTH:
            raise UnsupportedError(f"computes in {narrow[0]}")
        if name == "reduce_precision" and x in self._bfloat16 and _spares_bfloat16(**params):
            return x
        if name in rewrites.REWRITES:
            return self._inline(functools.partial(rewrites.REWRITES[name], **params), *inputs)
        if name == "bitcast_convert_type" and x.dtype.itemsize == dtype.itemsize:
            return Node("bitcast", dtype, (x,))
        if not _is_plain(name, inputs, params):
            raise UnsupportedError(f"uses this form of {name}")
        return Node(name, dtype, tuple(inputs))

    def _inline(self, fn: Callable[..., jax.Array], *inputs: Node) -> Node:
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            traced = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct((), x.dtype) for x in inputs))
        return self.read(self.run(traced, inputs)[0])


def _constant(value: Any, dtype: np.dtype) -> Node:
    return Node("constant", held_as(dtype), value=held_as(dtype).type(value))


def _spares_bfloat16(exponent_bits: int, mantissa_bits: int) -> bool:
    return exponent_bits >= 8 and mantissa_bits >= 7


def _is_plain(name: str, inputs: list[Node], params: Any) -> bool:
    """Whether this use of a primitive means what its instruction in `vectors` does."""
    last = inputs[-1]
    if params.get("out_dtype") is not None:
        return False
    if name == "select_n":
        return len(inputs) == 3 and inputs[0].dtype == jnp.bool
    if name in SHIFTS:
        return last.op == "constant" and 0 <= last.value < 8 * last.dtype.itemsize
    if name == "round":
        return params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    if name == "div" or name in FUNCTIONS:
        return all(x.dtype.kind == "f" for x in inputs)
    return name in OPERATIONS and (last.dtype != jnp.bool or name in ("and", "or", "xor", "not"))
