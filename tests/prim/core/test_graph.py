import sys

import numpy as np
import pytest

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.core.evaluator import evaluate
from cinn.prim.core.graph import Graph, Scope, build, verify
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.constants import constant, full
from cinn.prim.ops.elementwise import exp, select
from cinn.prim.ops.layout import CONCATENATE, UPDATE_SLICE, concatenate, reshape, slice_axis
from cinn.prim.ops.reductions import reduce
from cinn.prim.passes.simplify import decompose, simplify
from cinn.prim.symbolic.sizes import Sizes
from cinn.prim.transforms import autodiff

VECTOR = ArrayType((6,), dtypes.float32)


def names(graph):
    return [node.primitive.name for node in graph.nodes if node.inputs]


def test_graphs_of_one_structure_have_one_key():
    keys = [build(lambda x, n=n: [exp(x) + n], [VECTOR]).key for n in (0.0, 0.0, 1.0)]
    assert keys[0] == keys[1] != keys[2]


def test_constants_are_keyed_by_their_bits():
    zeros = [build(lambda x, n=n: [x * n], [VECTOR]).key for n in (0.0, -0.0)]
    tables = [build(lambda x, n=n: [x + constant(np.arange(n, n + 6), x.dtype)], [VECTOR]).key for n in (0, 1)]
    assert len({*zeros, *tables}) == 4


def test_simplify_merges_equal_nodes_but_not_the_two_zeros():
    graph = simplify(build(lambda x: [exp(x) * x, x * exp(x), select(x > 1, x, 0.0), select(x > 1, x, -0.0)], [VECTOR]))
    assert names(graph) == ["exp", "mul", "lt", "select", "select"]


def test_only_exact_rewrites_are_made():
    graph = build(lambda x: [x * 1, x / 4, x / 3, x + 0.0, x * 0, x - x], [VECTOR])
    assert names(graph) == ["mul", "div", "add", "mul", "sub"]


def test_a_value_from_outside_becomes_an_input():
    outer = exp(Value(VECTOR))
    with Scope() as scope:
        x = Value(VECTOR)
        y = x * outer + 2
    graph, captured = scope.close([x], [y])
    assert captured == [outer]
    assert names(graph) == ["mul", "add"]


def test_the_verifier_finds_a_use_before_its_definition():
    graph = build(lambda x: [exp(exp(x))], [VECTOR])
    with pytest.raises(AssertionError, match="out of order"):
        verify(Graph(graph.inputs, graph.nodes[::-1], graph.outputs))


def test_no_pass_recurses_along_a_graph():
    def chain(x):
        for _ in range(sys.getrecursionlimit()):
            x = x * 0.999 + 0.001
        return [x]

    graph = build(chain, [VECTOR])
    slope = simplify(decompose(build(lambda x: autodiff.vjp(graph, [x], [True])[1]([x]), [VECTOR])))
    np.testing.assert_allclose(evaluate(slope, np.ones(6, "f4"))[0], 0.999 ** sys.getrecursionlimit(), rtol=1e-4)


def test_a_size_can_be_a_symbol():
    batch = Sizes().add("batch", 5)
    x = Value(ArrayType((batch, 4), dtypes.float32))
    assert reshape(concatenate([x, x], 0), (batch * 8,)).shape == (8 * batch,)
    assert (x - reduce("add", x, [0], keepdims=True)).shape == (batch, 4)
    with pytest.raises(ShapeError):
        x + full((3, 4), 1, dtypes.float32)


def test_the_gradients_of_adjacent_slices_are_concatenated():
    graph = build(lambda x: [slice_axis(x, 0, 0, 2) * slice_axis(x, 0, 3, 2) + slice_axis(x, 0, 0, 2)], [VECTOR])
    slope = build(lambda x: autodiff.vjp(graph, [x], [True])[1]([full((2,), 1, x.dtype)]), [VECTOR])
    assert CONCATENATE.name in names(slope)
    assert UPDATE_SLICE.name not in names(slope)
    np.testing.assert_array_equal(evaluate(slope, np.arange(6, dtype="f4"))[0], [4, 5, 0, 0, 1, 0])


def test_the_gradients_of_overlapping_slices_add_up():
    graph = build(lambda x: [sum(slice_axis(x, 0, start, 3) for start in (0, 1, 3))], [VECTOR])
    slope = build(lambda x: autodiff.vjp(graph, [x], [True])[1]([full((3,), 1, x.dtype)]), [VECTOR])
    np.testing.assert_array_equal(evaluate(slope, np.zeros(6, "f4"))[0], [1, 2, 2, 2, 1, 1])


def test_transposing_what_is_not_linear_is_refused():
    x = Value(VECTOR)
    with pytest.raises(UnsupportedError, match="not linear"):
        autodiff.transpose(build(lambda t: [t * t], [VECTOR]), [x], [True], [x])
