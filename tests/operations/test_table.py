"""Every row of the table, on every target: values against NumPy, derivatives against JAX, and vmap against a loop.

Choose a section with `-k`. CINN_TEST_EXAMPLES raises the number of shapes and values that are tried.
"""

import functools
import itertools
import math
import os
import string

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import cinn
from cinn.lowering.library.special import cupy_routine
from cinn.prim.passes.simplify import decompose
from cinn.prim.routines.special import SPECIAL as SPECIAL_FUNCTION
from tests.operations.comparing import precision, problem, reference
from tests.operations.table import rows_of, section_names

EXAMPLES = int(os.environ.get("CINN_TEST_EXAMPLES", "1"))
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]
BATCH = 2

pytestmark = pytest.mark.parametrize("section", section_names())


@functools.cache
def examples():
    """Sizes for the letters, and a seed for the values. They are drawn once, so that the targets share JAX's work."""
    drawn = []

    # Hypothesis begins with its simplest example, in which all sizes are small and many axes could be confused.
    @settings(max_examples=EXAMPLES + 1, phases=[Phase.generate])
    @given(st.permutations([2, 3, 4, 5, 7]), st.integers(0, 2**32))
    def draw(sizes, seed):
        drawn.append((dict(zip(string.ascii_lowercase, sizes * 6)), seed))

    draw()
    return drawn[1:]


def assert_no_problems(problems):
    listed = [f"{label}: {text}" for label, text in problems if text]
    assert not listed, "\n".join(listed)


def ours(op):
    return functools.partial(op.call, cinn.numpy)


def with_special_values(arrays, rng):
    def spoiled(x):
        special = rng.choice(SPECIAL, x.shape).astype(x.dtype) if x.dtype.kind in "fV" else x
        return np.where(rng.random(x.shape) < 0.6, special, x)

    return [spoiled(x) for x in arrays]


def all_at_once(functions):
    return lambda inputs: [function(*arrays) for function, arrays in zip(functions, inputs)]


def test_values_match_numpy(section, target):
    for sizes, seed in examples():
        rng = np.random.default_rng(seed)
        cases = [(op, dtype) for op in rows_of(section, target == "cuda") for dtype in op.dtypes]
        inputs = [op.inputs(dtype, sizes, rng) for op, dtype in cases]
        spoiled = [with_special_values(arrays, rng) if op.special else arrays for (op, _), arrays in zip(cases, inputs)]
        program = cinn.jit(all_at_once([ours(op) for op, _ in cases]))
        for given_inputs in (inputs, spoiled):
            results = program(cinn.tree.map(np.copy, given_inputs))
            assert_no_problems(
                (f"{op.name} of {dtype}", problem(got, *reference(op, arrays), op.ulps))
                for (op, dtype), arrays, got in zip(cases, given_inputs, results)
            )


def derivatives(framework, function, order):
    """A function that gives a JVP and a VJP, and for order 2 the same of that VJP, along fixed directions."""

    def inexact(x):
        return np.dtype(x.dtype).kind in "fc"

    def run(*arrays):
        phases = itertools.count(1)

        def directions(values):
            def scattered(shape):
                return np.array([math.sin(next(phases) ** 2) for _ in range(math.prod(shape))]).reshape(shape)

            drawn = [(scattered(x.shape), scattered(x.shape)) for x in values]
            return [(a + 1j * b if x.dtype.kind == "c" else a).astype(x.dtype) for (a, b), x in zip(drawn, values)]

        def smooth(*point):
            moved = iter(point)
            result = function(*(next(moved) if inexact(x) else x for x in arrays))
            return [y for y in framework.tree.leaves(result) if inexact(y)]

        def gradient(f, cotangents, *point):
            return list(framework.vjp(f, *point)[1](cotangents))

        point, found, f = [x for x in arrays if inexact(x)], [], smooth
        for _ in range(order):
            outputs, slopes = framework.jvp(f, point, directions(point))
            f = functools.partial(gradient, f, directions(outputs))
            found += [slopes, f(*point)]
        return found

    return run


@functools.cache
def derivatives_in_jax(section, number, on_gpu):
    import jax

    sizes, seed = examples()[number]
    rng = np.random.default_rng(seed)
    rows = [op for op in rows_of(section, on_gpu) if op.order and np.dtype(op.widest).kind in "fc"]
    inputs = [op.inputs(op.widest, sizes, rng) for op in rows]
    functions = [derivatives(jax, op.jax or functools.partial(op.call, jax.numpy), op.order) for op in rows]
    quickly = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    with jax.enable_x64(True):
        return rows, inputs, jax.device_get(jax.jit(all_at_once(functions), compiler_options=quickly)(inputs))


def test_first_and_second_derivatives_match_jax(section, target):
    for number in range(len(examples())):
        rows, inputs, expected = derivatives_in_jax(section, number, target == "cuda")
        results = cinn.jit(all_at_once([derivatives(cinn, ours(op), op.order) for op in rows]))(inputs)
        assert_no_problems(
            (f"{op.name}, {kind}", derivative_problem(op, got, want, wants))
            for op, gots, wants in zip(rows, results, expected)
            for kind, got, want in zip(("jvp", "vjp", "jvp of vjp", "vjp of vjp"), gots, wants)
        )


def derivative_problem(op, got, want, all_wanted):
    """A derivative that cancels to nothing is measured against the largest of the operation's derivatives."""
    scale = max((np.abs(x[np.isfinite(x)]).max(initial=0) for x in cinn.tree.leaves(all_wanted)), default=0)
    for g, w in zip(got, want, strict=True):
        if (g.shape, g.dtype) != (w.shape, w.dtype):
            return f"{g.dtype}{g.shape}, not {w.dtype}{w.shape}"
        wrong = ~np.isclose(g, w, 0, 512 * max(op.ulps, 8) * precision(w.dtype) * scale, equal_nan=True)
        if wrong.any():
            return f"{np.asarray(g)[wrong][:3]}, not {w[wrong][:3]}"
    return None


def test_vmap_matches_a_loop(section, target):
    for sizes, seed in examples():
        rng = np.random.default_rng(seed)
        rows, functions, inputs, expected = [op for op in rows_of(section, target == "cuda") if op.vmap], [], [], []
        for op in rows:
            samples = [op.inputs(op.widest, sizes, rng) for _ in range(BATCH)]
            axes = [int(rng.integers(x.ndim + 1)) for x in samples[0]]
            if len(axes) > 1 and not op.prepare:
                axes[rng.integers(len(axes))] = None
            samples = [
                [x if axis is not None else first for x, first, axis in zip(s, samples[0], axes)] for s in samples
            ]
            inputs.append([xs[0] if axis is None else np.stack(xs, axis) for xs, axis in zip(zip(*samples), axes)])
            functions.append(cinn.vmap(ours(op), tuple(axes), axis_size=BATCH))
            expected.append(cinn.tree.map(lambda *ys: np.stack(ys), *(reference(op, sample) for sample in samples)))
        results = cinn.jit(all_at_once(functions))(inputs)
        assert_no_problems((op.name, problem(got, *want, op.ulps)) for op, got, want in zip(rows, results, expected))


def test_cupy_has_the_special_functions_of_every_row_for_a_gpu(section):
    sizes, seed = examples()[0]
    rows = rows_of(section, on_gpu=True)
    cases = [(op, op.inputs(dtype, sizes, np.random.default_rng(seed))) for op in rows for dtype in op.dtypes]
    graph = decompose(cinn.make_graph(all_at_once([ours(op) for op, _ in cases]))([arrays for _, arrays in cases]))
    for node in graph.nodes:
        if node.primitive is SPECIAL_FUNCTION:
            assert cupy_routine(node.params["function"], any(x.dtype.kind == "c" for x in node.inputs))
