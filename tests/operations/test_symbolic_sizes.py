"""Rows of the table with one of their sizes symbolic, against the same rows traced for each size."""

import warnings

import numpy as np
import pytest

import cinn.numpy as cnp
from cinn.errors import FixedSizeWarning
from cinn.prim.core.evaluator import evaluate
from cinn.prim.transforms.specialise import specialise
from tests.operations.comparing import in_numpy
from tests.operations.table import Arg, rows_of, section_names
from tests.tracer.traces import trace_of

SIZES = (17, 0, 1, 2, 5, 64)


def axes_of(op):
    """The first letter of the row's shapes as dynamic axes, and all its letters."""
    specs = op.args.split() if isinstance(op.args, str) else op.args
    shapes = [(spec.shape if isinstance(spec, Arg) else spec).strip("()").split(",") for spec in specs]
    letters = sorted({size for shape in shapes for size in shape if size.isalpha()})
    found = {
        n: {axis: size for axis, size in enumerate(shape) if size in letters[:1]} for n, shape in enumerate(shapes)
    }
    return {number: axes for number, axes in found.items() if axes}, letters


def outcome(traced, arrays):
    """The graph is evaluated and not compiled, since the lowering has its own tests."""
    graph = traced.graph
    if graph.sizes:
        places = ((x, y) for given, z in zip(arrays, graph.inputs) for x, y in zip(z.shape, np.shape(given)))
        graph = specialise(graph, {repr(size): value for size, value in places if type(size) is not int})
    return evaluate(graph, *traced.inputs(tuple(arrays), {}))


@pytest.mark.parametrize("section", section_names())
def test_a_trace_is_right_for_every_size_that_its_guards_accept(section):
    reused = 0
    for op in rows_of(section):
        dynamic, letters = axes_of(op)

        def function(*arrays, op=op):
            return op.call(cnp, *arrays)

        traces = []
        for n in SIZES if dynamic else ():
            sizes = {letter: 3 + number for number, letter in enumerate(letters)} | {letters[0]: n}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FixedSizeWarning)
                warnings.simplefilter("ignore", RuntimeWarning)
                try:
                    arrays = op.inputs(op.widest, sizes, np.random.default_rng(n))
                    in_numpy(op, arrays)
                except (ValueError, IndexError):  # The row means nothing at this size.
                    continue
                expected = outcome(trace_of(function, arrays, True), arrays)
                traced = next((each for each in traces if each.difference(tuple(arrays), {}) == "nothing"), None)
                reused += traced is not None
                traces.append(traced or trace_of(function, arrays, True, dynamic_axes=dynamic))
                for got, want in zip(outcome(traces[-1], arrays), expected, strict=True):
                    np.testing.assert_allclose(got, want, 1e-6, 1e-9, err_msg=f"{op.name} at {n}", strict=True)
    assert reused or not any(axes_of(op)[0] for op in rows_of(section))
