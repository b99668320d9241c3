"""Factorisations and solves of one small real matrix as loops, which become one kernel with any loop around them."""

from __future__ import annotations

import math
from collections.abc import Callable

from cinn.prim.base import dtypes
from cinn.prim.control.cond import cond
from cinn.prim.control.loop import loop
from cinn.prim.control.stepping import Steps
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops.constants import full, full_like, iota
from cinn.prim.ops.indexing import gather, scatter
from cinn.prim.ops.layout import broadcast, reshape, transpose
from cinn.prim.ops.reductions import reduce
from cinn.prim.routines.linalg import diagonal


def _at(x: Value, *index: Value) -> Value:
    return gather(x, index, range(len(index)))


def _put(x: Value, value: Value, *index: Value) -> Value:
    return scatter(x, value, index, range(len(index)))


def _repeat(steps: Steps, step: Callable[..., list[Value]], *state: Value) -> list[Value]:
    return loop(lambda index, now, _: step(index, *now), state, [], steps)


def _less_sum(first: Value, most: int, count: Value, term: Callable[[Value], Value]) -> Value:
    (total,) = _repeat(Steps(most, count, any_order=True), lambda k, total: [total + term(k)], full_like(first, 0))
    return first - total


def cholesky(a: Value) -> list[Value]:
    """It works on the transpose, so that the elements which one step updates lie side by side."""
    n = a.shape[0]

    def row(k: Value, x: Value, is_definite: Value) -> list[Value]:
        square = _at(x, k, k)
        root = e.sqrt(square)

        def update(offset: Value, x: Value) -> list[Value]:
            i = k + 1 + offset
            weight = _at(x, k, i)

            def subtract(step: Value, y: Value) -> list[Value]:
                return [_put(y, _at(y, i, i + step) - weight * _at(y, k, i + step), i, i + step)]

            return _repeat(Steps(n, n - i), subtract, x)

        (x,) = _repeat(Steps(n, n - k), lambda j, y: [_put(y, _at(y, k, k + j) / root, k, k + j)], x)
        return [*_repeat(Steps(n, n - 1 - k), update, _put(x, root, k, k)), is_definite & (square > 0)]

    upper = e.select(iota(a.shape, 0) <= iota(a.shape, 1), transpose(a, (1, 0)), 0)
    upper, is_definite = _repeat(Steps(n), row, upper, full((), True, dtypes.bool_))
    return [e.select(broadcast(is_definite, a.shape, ()), transpose(upper, (1, 0)), math.nan)]


def lu(a: Value) -> list[Value]:
    """With the pivots that LAPACK chooses: the first of the largest."""
    (m, n), count = a.shape, min(a.shape)

    def column(k: Value, a: Value, pivots: Value) -> list[Value]:
        def compare(offset: Value, largest: Value, place: Value) -> list[Value]:
            size = e.abs_(_at(a, k + 1 + offset, k))
            return [e.select(largest < size, size, largest), e.select(largest < size, k + 1 + offset, place)]

        def swap(j: Value, x: Value) -> list[Value]:
            return [_put(_put(x, _at(x, place, j), k, j), _at(x, k, j), place, j)]

        def eliminate(offset: Value, x: Value) -> list[Value]:
            i = k + 1 + offset
            ratio = e.select(e.eq(pivot, 0), _at(x, i, k), _at(x, i, k) / pivot)

            def subtract(step: Value, y: Value) -> list[Value]:
                j = k + 1 + step
                return [_put(y, _at(y, i, j) - ratio * _at(y, k, j), i, j)]

            return _repeat(Steps(n, n - 1 - k), subtract, _put(x, ratio, i, k))

        _, place = _repeat(Steps(m, m - 1 - k), compare, e.abs_(_at(a, k, k)), k)
        (swapped,) = cond(e.ne(place, k), lambda: _repeat(Steps(n), swap, a), lambda: [a])
        pivot = _at(swapped, k, k)
        return [*_repeat(Steps(m, m - 1 - k), eliminate, swapped), _put(pivots, e.cast(place, dtypes.int32), k)]

    return _repeat(Steps(count), column, a, full((count,), 0, dtypes.int32))


def row_order(pivots: Value, rows: int) -> list[Value]:
    def swap(k: Value, order: Value) -> list[Value]:
        other = e.cast(_at(pivots, k), dtypes.int64)
        return [_put(_put(order, _at(order, other), k), _at(order, k), other)]

    return _repeat(Steps(pivots.shape[0]), swap, iota((rows,)))


def solve_triangular(a: Value, b: Value, lower: bool, unit: bool) -> list[Value]:
    n, columns = b.shape

    def row(i: Value, x: Value) -> list[Value]:
        count, first = (i, full_like(i, 0)) if lower else (n - 1 - i, i + 1)

        def column(j: Value, y: Value) -> list[Value]:
            rest = _less_sum(_at(y, i, j), n, count, lambda k: _at(a, i, first + k) * _at(y, first + k, j))
            return [_put(y, rest if unit else rest / _at(a, i, i), i, j)]

        return _repeat(Steps(columns), column, x)

    return _repeat(Steps(n, reverse=not lower), row, b)


def solve(a: Value, b: Value) -> list[Value]:
    factors, pivots = lu(a)
    (order,) = row_order(pivots, a.shape[0])
    (halfway,) = solve_triangular(factors, gather(b, [order], [0]), True, True)
    singular = reduce("or", e.eq(diagonal(factors), 0), [0])
    (x,) = solve_triangular(factors, halfway, False, False)
    return [e.select(broadcast(singular, b.shape, ()), math.nan, x), singular]


def slogdet(a: Value) -> list[Value]:
    factors, pivots = lu(a)
    entries, is_swap = diagonal(factors), e.ne(e.cast(pivots, dtypes.int64), iota(pivots.shape))
    signs = e.select(e.eq(entries, 0), 0, e.select(e.ne(entries < 0, is_swap), full_like(entries, -1), 1))
    sign = reshape(reduce("mul", signs, [0]), ())
    return [
        e.select(e.eq(sign, 0), 0, sign),
        e.select(e.eq(sign, 0), -math.inf, reduce("add", e.log(e.abs_(entries)), [0])),
    ]


def det(a: Value) -> list[Value]:
    sign, logarithm = slogdet(a)
    return [sign * e.exp(logarithm)]
