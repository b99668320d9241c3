"""Interval arithmetic: the one analysis of an integer's bounds, for indices, sizes and the elements of arrays.

An interval is a pair `(low, high)`, with both ends included. An end is an int, a symbolic size or an infinity. For
`weighted_sum` and `floor_divided` it may also be an array, which bounds many integers at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

Interval: TypeAlias = tuple[Any, Any]

EVERYTHING: Interval = -math.inf, math.inf
UNSIGNED: Interval = 0, math.inf


def weighted_sum(terms: Iterable[tuple[Interval, int]], constant: int = 0) -> Interval:
    """Of `constant + sum(weight * x)`. No weight is 0."""
    low = high = constant
    for (least, greatest), weight in terms:
        if weight > 0:
            low, high = low + weight * least, high + weight * greatest
        else:
            low, high = low + weight * greatest, high + weight * least
    return low, high


def multiplied(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]  # Zero times an infinite end is zero.
    return min(corners), max(corners)


def floor_divided(x: Interval, divisor: int) -> Interval:
    """By a positive number."""
    low, high = (end if type(end) is float else end // divisor for end in x)
    return low, high


def remainder(divisor: Interval) -> Interval:
    """Of `x % divisor` for any `x`, as in Python."""
    return (0, divisor[1] - 1) if divisor[0] > 0 else EVERYTHING


def minimum(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), min(a[1], b[1])


def maximum(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), max(a[1], b[1])


def either(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def bitwise_and(a: Interval, b: Interval) -> Interval:
    tops = [high for low, high in (a, b) if low >= 0]
    return (0, min(tops)) if tops else EVERYTHING
