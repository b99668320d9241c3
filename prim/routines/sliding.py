"""Reductions over sliding windows, with any associative function of one array or of several."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import Shape, Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import ne, select
from cinn.prim.ops.layout import Axes
from cinn.prim.ops.reductions import kept_axes
from cinn.prim.routines.convolution import spaced, window_count
from cinn.prim.routines.cumulative import Combine
from cinn.prim.transforms.batching import batch

_MOST_TERMS = 8  # A longer window is made by doubling.


class Sliding(NamedTuple):
    """Each has an item for every axis. The array's elements are first set `steps` apart, between the `edges`."""

    window: Shape
    strides: Axes
    edges: Sequence[tuple[int, int]]
    steps: Axes
    dilations: Axes


def first_maximum(a: Value, b: Value) -> Value:
    """Of equal elements the first takes the whole derivative, as in JAX's pooling."""
    return select((a >= b) | ne(a, a), a, b)


def first_minimum(a: Value, b: Value) -> Value:
    return select((a <= b) | ne(a, a), a, b)


def on_elements(graph: Graph, captured: Sequence[Value]) -> Combine:
    """For arrays of one shape, from a graph that takes scalars, and then the values that it has `captured`."""

    def combine(left: list[Value], right: list[Value]) -> list[Value]:
        shape, size = left[0].shape, left[0].size
        flat = batch(graph, size, [*(layout.reshape(x, (size,)) for x in (*left, *right)), *captured])
        return [layout.reshape(layout.broadcast_to(y, (size,)), shape) for y in flat]

    return combine


def _along(combine: Combine, xs: list[Value], axis: int, window: int, stride: int, dilation: int) -> list[Value]:
    count = window_count(xs[0].shape[axis], window, stride, dilation)

    def term(number: int) -> list[Value]:
        return [layout.slice_axis(x, axis, number * dilation, count, stride) for x in xs]

    if window <= _MOST_TERMS:
        return functools.reduce(lambda a, b: list(combine(a, b)), map(term, range(window)))
    # Half as many steps over neighbouring pairs cover the window, apart from an odd last element.
    thinning = math.gcd(stride, 2 * dilation)
    pairs = _along(combine, xs, axis, 2, thinning, dilation)
    results = _along(combine, pairs, axis, window // 2, stride // thinning, 2 * dilation // thinning)
    results = [layout.slice_axis(y, axis, 0, count) for y in results]
    return list(combine(results, term(window - 1))) if window % 2 else results


def reduce_windows(combine: Combine, xs: Sequence[Value], identities: Sequence[Value], sliding: Sliding) -> list[Value]:
    """The `identities` of `combine` also fill the padding."""
    window, strides, edges, steps, dilations = sliding
    ys = [spaced(x, edges, steps, start) for x, start in zip(xs, identities)]
    shape = tuple(map(window_count, ys[0].shape, window, strides, dilations))
    if 0 in shape:
        return [full(shape, 0, x.dtype) for x in xs]
    for axis in reversed(range(len(shape))):
        ys = _along(combine, ys, axis, window[axis], strides[axis], dilations[axis])
    return list(combine(ys, [layout.broadcast_to(start, shape) for start in identities]))


def reduce_axes(combine: Combine, xs: Sequence[Value], identities: Sequence[Value], axes: Axes) -> list[Value]:
    whole, ys = xs[0].shape, list(xs)
    shape = tuple(whole[axis] for axis in kept_axes(len(whole), axes))
    starts = [layout.broadcast_to(start, shape) for start in identities]
    if 0 in whole:
        return starts
    for axis in sorted(axes, reverse=True):
        ys = _along(combine, ys, axis, whole[axis], whole[axis], 1)
    return list(combine([layout.reshape(y, shape) for y in ys], starts))
