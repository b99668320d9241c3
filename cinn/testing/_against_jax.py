"""Values and derivatives against JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cinn
from cinn.prim.core.evaluator import evaluate_value
from cinn.prim.core.graph import Graph, build
from cinn.prim.ops.constants import constant
from cinn.testing._comparing import difference, direction, is_inexact, magnitude, precision
from cinn.testing._finite_differences import check_grads
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.operands import as_value, host_array, is_array, wrap
from cinn.tracer.driver import Request, trace_call

Flat = Callable[..., list[Any]]


def assert_matches_jax(f: Callable[..., Any], *args: Any, order: int = 2, rtol: float | None = None) -> None:
    """Raises AssertionError unless compiled `f`, and its derivatives up to `order`, agree with JAX's at `args`.

    The traced operations are handed to JAX before any is decomposed or differentiated. `rtol` is relative to the
    largest element of each result, and by default suits the coarsest dtype. Derivatives are taken with respect to the
    arrays, or if there is none, to the Python floats. Where one is NaN in JAX, ours may be finite if `check_grads`
    confirms it.
    """
    import jax

    from cinn.testing._jax_twins import JaxAutodiff, name_of

    if not any(map(is_array, pytrees.flatten(args)[0])):
        args = pytrees.tree_map(lambda x: np.float64(x) if type(x) is float else x, args)

    def trace(autodiff: Any) -> tuple[Graph, list[np.ndarray]]:
        def function(*given: Any) -> Any:
            state = active_frame().trace
            state.autodiff = autodiff or state.autodiff
            return followed(f)(*given)

        traced = trace_call(Request(function, args, every_result=True))
        arrays = [np.asarray(host_array(x), y.dtype) for x, y in zip(traced.inputs(args, {}), traced.graph.inputs)]
        # Python's numbers are held still: a derivative inside `f` may leave the two graphs needing different ones.
        graph, count = traced.graph, traced.array_count
        return _with_constants(graph, arrays[count:]), arrays[:count]

    with jax.enable_x64(True):
        (ours, arrays), (theirs, _) = trace(None), trace(JaxAutodiff)
        problem = _mismatch(ours, theirs, arrays, order, rtol)
        if problem is None:
            return
        known = dict(zip(ours.inputs, arrays))
        for node in ours.nodes:
            given = list(dict.fromkeys(node.inputs))
            single = Graph(tuple(given), (node,), node.outputs)
            if node.inputs and (
                local := _mismatch(single, single, [evaluate_value(x, known) for x in given], order, rtol)
            ):
                where = f" at {node.location} ({node.location.text})" if node.location else ""
                raise AssertionError(
                    f"{problem}\nThe first operation that differs is `{name_of(node)}`{where}. {local}"
                )
        raise AssertionError(f"{problem}\nNo operation differs on its own.")


def _with_constants(graph: Graph, last: Sequence[np.ndarray]) -> Graph:
    types = graph.input_types[: len(graph.inputs) - len(last)]
    return build(lambda *inputs: graph(*inputs, *map(constant, last)), types)


def _derivatives(framework: Any, f: Flat, arrays: Sequence[Any], order: int) -> Callable[..., dict[str, list[Any]]]:
    """A function that gives the values of `f` and, along fixed random directions, its derivatives in both modes."""
    varied = [number for number, x in enumerate(arrays) if is_inexact(x)]

    def everything(*inputs: Any) -> dict[str, list[Any]]:
        rng = np.random.default_rng(0)

        def smooth(*point: Any) -> list[Any]:
            moved = dict(zip(varied, point))
            return [y for y in f(*(moved.get(n, x) for n, x in enumerate(inputs))) if is_inexact(y)]

        def forward(g: Flat, tangents: list[Any], *point: Any) -> list[Any]:
            return list(framework.jvp(g, list(point), tangents)[1])

        def backward(g: Flat, cotangents: list[Any], *point: Any) -> list[Any]:
            return list(framework.vjp(g, *point)[1](cotangents))

        point, results = [inputs[number] for number in varied], {"value": f(*inputs)}
        gradient, outputs = smooth, list(filter(is_inexact, results["value"]))
        for level in range(1, order + 1 if point and outputs else 0):
            tangents, cotangents = ([direction(x, rng) for x in group] for group in (point, outputs))
            results[f"forward derivative of order {level}"] = forward(gradient, tangents, *point)
            gradient = functools.partial(backward, gradient, cotangents)
            outputs = results[f"reverse derivative of order {level}"] = gradient(*point)
        return results

    return everything


def _doubt(f: Flat, arrays: Sequence[Any], order: int) -> str | None:
    """Why finite differences do not confirm the derivatives of `f`, if they do not."""
    try:
        check_grads(f, arrays, order)
    except AssertionError as error:
        return str(error)
    return None


def _mismatch(ours: Graph, theirs: Graph, arrays: Sequence[Any], order: int, rtol: float | None) -> str | None:
    import jax

    from cinn.testing._jax_twins import in_jax

    def function(*inputs: Any) -> Any:
        return wrap(ours(*map(as_value, inputs)))

    got = cinn.jit(_derivatives(cinn, function, arrays, order))(*arrays)
    want = jax.device_get(jax.jit(_derivatives(jax, in_jax(theirs), arrays, order))(*arrays))
    if rtol is None:
        rtol = precision([*arrays, *got["value"]]) ** (2 / 3) * 4
    doubt = functools.cache(lambda level: _doubt(function, arrays, level))
    for what, results in got.items():
        for number, (y, expected) in enumerate(zip(results, want[what], strict=True)):
            if what != "value" and (ours_alone := np.isnan(expected) & np.isfinite(host_array(y))).any():
                if problem := doubt(int(what.rpartition(" ")[2])):
                    return f"The {what} is NaN in JAX, and finite differences do not confirm ours. {problem}"
                expected = np.where(ours_alone, host_array(y), expected)
            if problem := difference(y, expected, 0, rtol * magnitude(expected)):
                return f"The {what} differs from JAX's in array {number}: {problem}."
    return None
