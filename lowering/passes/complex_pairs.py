"""Takes complex numbers out of a graph, since kernels hold none.

Arithmetic is done on the two parts. In memory a complex array is a real one with a last axis of 2, which the program's
caller and its library calls see as complex again.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from cinn.lowering.ir.program import Program, View
from cinn.lowering.passes.complex_math import RULES, Pair, multiply
from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import COMPLEX
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.core.graph import Graph, build, interpret, map_subgraphs, rebind, subgraphs
from cinn.prim.core.ir import ArrayType, Node, Primitive, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, full
from cinn.prim.ops.indexing import GATHER, SCATTER
from cinn.prim.ops.literals import CONSTANT, FULL
from cinn.prim.ops.masked import MASKED_UPDATE
from cinn.prim.ops.reductions import MATMUL, REDUCE, kept_axes, matmul
from cinn.prim.passes.simplify import simplify


class _Split(NamedTuple):
    """A complex array. It has a `packed` form if that is in memory already, or is a view of what is."""

    parts: Pair
    packed: Value | None = None


class OnPairs(Primitive):
    """The library call of `original`, with each complex operand and result in packed form."""

    multiple = True

    def __init__(self, original: Node) -> None:
        self.original, self.name = original, original.primitive.name
        self.takes_dense = original.primitive.takes_dense
        self.needs_valid_inputs = original.primitive.needs_valid_inputs

    def infer(self, *inputs: ArrayType, **params: Any) -> list[ArrayType]:
        return [_packed_type(y.type) for y in self.original.outputs]

    def has_effects(self, params: dict[str, Any]) -> bool:
        return self.original.primitive.has_effects(params)


def complex_views(views: Sequence[View], originals: Sequence[Value]) -> tuple[View, ...]:
    """The views of an `OnPairs` call as its routine takes them."""

    def unpacked(view: View, x: Value) -> View:
        assert not x.size or (view.strides[-1] == 1 and all(stride % 2 == 0 for stride in view.strides[:-1]))
        return View(view.start, x.dtype, x.shape, tuple(stride // 2 for stride in view.strides[:-1]))

    return tuple(unpacked(view, x) if x.dtype in COMPLEX else view for view, x in zip(views, originals, strict=True))


def with_types_of(graph: Graph, program: Program) -> Program:
    """The program that was lowered from `as_pairs(graph)`, taking and giving complex arrays as `graph` does."""
    for buffer, x in zip((*program.inputs, *program.outputs), (*graph.inputs, *graph.outputs), strict=True):
        buffer.shape, buffer.dtype = x.type
    return program


def _has_complex(graph: Graph) -> bool:
    values = (*graph.inputs, *(y for node in graph.nodes for y in node.outputs))
    nested = (inner for node in graph.nodes for inner in subgraphs(node))
    return any(x.dtype in COMPLEX for x in values) or any(map(_has_complex, nested))


def as_pairs(graph: Graph) -> Graph:
    """The same function, with each complex input and output in packed form and no complex value inside."""
    if not _has_complex(graph):
        return graph

    def real(*inputs: Value) -> list[Value]:
        return list(map(_packed, interpret(graph, _received(inputs, graph.inputs), _rule)))

    return simplify(build(real, map(_packed_type, graph.input_types)).in_place_of(graph))


def _packed_type(x: ArrayType) -> ArrayType:
    return ArrayType((*x.shape, 2), dtypes.real_part(x.dtype)) if x.dtype in COMPLEX else x


def _packed(z: Value | _Split) -> Value:
    if isinstance(z, Value):
        return z
    if z.packed is not None:
        return z.packed
    return layout.concatenate([layout.reshape(part, (*part.shape, 1)) for part in z.parts], z.parts.re.ndim)


def _split(packed: Value) -> _Split:
    halves = (layout.slice_axis(packed, packed.ndim - 1, number, 1) for number in (0, 1))
    return _Split(Pair(*(layout.reshape(half, packed.shape[:-1]) for half in halves)), packed)


def _received(values: Sequence[Value], originals: Sequence[Value]) -> list[Any]:
    return [_split(x) if like.dtype in COMPLEX else x for x, like in zip(values, originals, strict=True)]


def _by_parts(node: Node, inputs: Sequence[Any]) -> Pair:
    operands = ([x.parts[number] if isinstance(x, _Split) else x for x in inputs] for number in (0, 1))
    return Pair(*(rebind(node, values)[0] for values in operands))


def _packed_params(node: Node) -> dict[str, Any]:
    """The params of a node that moves elements about, extended to leave a new last axis alone."""
    last = {"shape": 2, "starts": 0, "steps": 1}
    if node.primitive in (layout.BROADCAST, layout.TRANSPOSE):
        last["axes"] = node.outputs[0].ndim
    return {name: (*param, last[name]) if name in last else param for name, param in node.params.items()}


def _rule(node: Node, inputs: list[Any]) -> Sequence[Any]:
    primitive, params = node.primitive, node.params
    if subgraphs(node):
        results = primitive.bind(*map(_packed, inputs), **map_subgraphs(params, as_pairs))
        return _received(primitive.listed(results), node.outputs)
    if not any(x.dtype in COMPLEX for x in (*node.inputs, *node.outputs)):
        return rebind(node, inputs)
    if isinstance(primitive, e.Elementwise):
        result = _elementwise(node, inputs)
        return [_Split(result) if isinstance(result, Pair) else result]
    if primitive is FULL:
        number = params["value"].array
        return [_Split(Pair(*(full(params["shape"], part, part.dtype) for part in (number.real, number.imag))))]
    if primitive is CONSTANT:
        array = params["value"].array
        return [_split(constant(array.reshape(-1).view(array.real.dtype).reshape(*array.shape, 2)))]
    if primitive in (layout.BROADCAST, layout.RESHAPE, layout.TRANSPOSE, layout.SLICE):
        packed = inputs[0].packed
        return [
            _Split(_by_parts(node, inputs), None if packed is None else primitive.bind(packed, **_packed_params(node)))
        ]
    if primitive is SCATTER and params["op"] == "mul":
        raise UnsupportedError("Complex numbers cannot be multiplied in at indices that may repeat.", node.location)
    if primitive is SCATTER or (primitive is layout.UPDATE_SLICE and inputs[0].packed is not None):
        return [_split(primitive.bind(*map(_packed, inputs), **_packed_params(node)))]
    if primitive is MASKED_UPDATE:
        base, update, mask = map(_packed, inputs)
        both = layout.broadcast(mask, update.shape, range(mask.ndim))
        return [_split(primitive.bind(base, update, both, **_packed_params(node)))]
    if primitive is REDUCE and params["op"] == "mul":
        return [_Split(_product(inputs[0].parts, params["axes"]))]
    if primitive in (layout.UPDATE_SLICE, layout.CONCATENATE, GATHER, REDUCE):
        return [_Split(_by_parts(node, inputs))]
    if primitive is MATMUL:
        (a, b), (c, d) = (x.parts for x in inputs)
        return [_Split(Pair(matmul(a, c) - matmul(b, d), matmul(a, d) + matmul(b, c)))]
    return _received(OnPairs(node).bind(*map(_packed, inputs), **params), node.outputs)


def _elementwise(node: Node, inputs: Sequence[Any]) -> Pair | Value:
    primitive = node.primitive
    operands: list[Any] = [x.parts if isinstance(x, _Split) else x for x in inputs]
    if primitive is e.complex_:
        return Pair(*operands)
    if primitive in (e.real, e.imag):
        real, imaginary = operands[0]
        return imaginary if primitive is e.imag else real
    if primitive is e.CAST:
        return Pair(*(e.cast(part, dtypes.real_part(node.params["dtype"])) for part in operands[0]))
    if primitive is e.select:
        return _by_parts(node, inputs)
    if primitive in (e.eq, e.ne):
        return (e.and_ if primitive is e.eq else e.or_)(*_by_parts(node, inputs))
    return RULES[primitive.name](*operands)


def _product(z: Pair, axes: Sequence[int]) -> Pair:
    """Multiplies halves together until one element is left."""
    kept = kept_axes(z.re.ndim, axes)
    shape = tuple(z.re.shape[axis] for axis in kept)
    count = prod(z.re.shape[axis] for axis in axes)
    z = Pair(*(layout.reshape(layout.transpose(part, (*axes, *kept)), (count, *shape)) for part in z))

    def rows(start: int, size: int) -> Pair:
        return Pair(*(layout.slice_axis(part, 0, start, size) for part in z))

    while count > 1:
        half, odd = divmod(count, 2)
        pieces = zip(multiply(rows(0, half), rows(half, half)), rows(count - 1, odd))
        z, count = Pair(*(layout.concatenate(both, 0) for both in pieces)), half + odd
    return Pair(*(layout.reshape(part, shape) for part in z))
