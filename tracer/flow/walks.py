"""What a `for` goes through, as a count and a rule for each item."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError
from cinn.prim.control import ranges
from cinn.prim.ops.checks import require
from cinn.prim.ops.elementwise import maximum, minimum, quot, rem, select
from cinn.prim.ops.literals import uniform_value
from cinn.prim.symbolic.sizes import Size, at_least_zero, is_symbolic, least
from cinn.tracer.capture import builtins
from cinn.tracer.capture.current import active_reader
from cinn.tracer.capture.sequences import Integers, SizedRange
from cinn.tracer.core.frames import concrete, current_frame, is_known
from cinn.tracer.core.interfaces import as_indices, is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.methods import in_python
from cinn.tracer.dispatch.python_numbers import is_modest
from cinn.tracer.dispatch.slices import RunTimeSlice
from cinn.tracer.flow import numbers
from cinn.tracer.flow.lists import GrownList, Indexed, are_numbers

_LONG_LIST = 16  # of numbers, which are then put into an array


class Walk(NamedTuple):
    """`count` is an int, a Size or a traced int. `item` takes a traced index, and `python` gives the real iterable."""

    count: Any
    item: Callable[[Tracer], Any]
    python: Callable[[], Iterable[Any]]
    sources: tuple[Any, ...] = ()  # what `item` reads


def walk_of(thing: Any) -> Walk | None:
    kind = type(thing)
    if kind is Walk or current_frame.get() is None:
        return thing if kind is Walk else None
    if kind is range or kind is SizedRange:
        bounds = (thing.start, thing.stop, thing.step) if kind is range else thing.bounds
        return _range(*bounds) if kind is SizedRange or max(map(abs, bounds)) < 2**62 else None
    if kind in (Tracer, RunTimeSlice) and thing.ndim:
        return Walk(thing.shape[0], thing.__getitem__, lambda: thing, (thing,))
    if kind is GrownList or kind is Integers:
        return Walk(thing.length() if kind is GrownList else thing.length, thing.__getitem__, lambda: thing, (thing,))
    if kind in (list, tuple) and len(thing) > _LONG_LIST and are_numbers(thing):
        return Walk(len(thing), Indexed(thing).__getitem__, lambda: thing, (thing,))
    return None


def iterable(thing: Any) -> Any:
    return thing.python() if type(thing) is Walk else thing


def walk(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call that a `for` goes through. It gives a Walk if the function is one that has a rule for its items."""
    if current_frame.get() is None:
        return function(*map(iterable, args), **kwargs)
    if function is getattr(sys.modules.get("numba"), "prange", range):
        function = range
    known = {range: _range, enumerate: _enumerate, zip: _zip, reversed: _reversed, np.ndindex: _ndindex}
    rule: Any = {**known, itertools.product: _product}.get(function) if type(function) is type else None
    callee = active_reader().callee(function) if isinstance(function, type) else function
    made = located(rule)(*args, **kwargs) if rule and not any(map(is_opaque, args)) else None
    python = lambda: callee(*map(iterable, args), **kwargs)  # noqa: E731
    return python() if made is None else made._replace(python=python)


def _integer(x: Any) -> Any:
    """An int, a Size or a traced int; None for anything else."""
    x = as_indices(x)
    if type(x) is not Tracer:
        return x if type(x) is Size and x.is_whole else int(x) if isinstance(x, int | np.integer) else None
    if x.shape or x.dtype not in dtypes.INTEGER:
        return None
    if isinstance(x.weak, PythonScalar):
        x.weak.narrow()
        return x
    if is_known(value := x.read(), guard=False):
        return int(concrete(value, ""))
    return numbers.traced(as_value(value, dtypes.int64), True)


def _length(*bounds: int) -> int:
    return len(range(*bounds))


def _range(*given: Any, **kwargs: Any) -> Walk | None:
    bounds = list(map(_integer, given))
    if kwargs or not 1 <= len(bounds) <= 3 or any(x is None for x in bounds):
        return None
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    if type(step) is Tracer and isinstance(step.weak, PythonScalar):
        step = operator.index(step) if abs(step) <= 1 else step
    if any(type(x) is int and abs(x) >= 2**62 for x in (start, stop, step)) or (type(step) is int and not step):
        return None
    if type(step) is int and Tracer not in (type(start), type(stop)):
        count = at_least_zero(((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step))
    elif (count := in_python(_length, start, stop, step)) is NotImplemented:
        count = _traced_length(start, stop, step)
    first, last, stride = (as_value(x, dtypes.int64) for x in (start, stop, step))

    def item(index: Tracer) -> Tracer:
        moved = index.read() if type(step) is int and abs(step) == 1 else index.read() * stride
        is_down = type(step) is int and step == -1
        value = first - moved if is_down else moved if uniform_value(first) == 0 else first + moved
        (a, b), (c, d) = ranges.value_range(first), ranges.value_range(last)
        if not is_symbolic(a, b, c, d) and value is not index.read():
            limits = (min(a, c), max(b, d)) if type(step) is not int else (a, d - 1) if step > 0 else (c + 1, b)
            ranges.declare(value, (limits[0], max(limits)))
        return numbers.traced(value, True, is_modest(start) and (is_modest(stop) or type(step) is int))

    return Walk(count, item, lambda: builtins.CLASSES[range](*given))


def _traced_length(start: Any, stop: Any, step: Any) -> Tracer:
    first, last, stride = (as_value(x, dtypes.int64) for x in (start, stop, step))
    if type(step) is int:
        distance = first - last if step < 0 else last if uniform_value(first) == 0 else last - first
        return numbers.traced(distance if abs(step) == 1 else quot(distance + (abs(step) - 1), abs(step)), True)
    require((stride < 0) | (stride > 0), "The step of `range` cannot be zero.", ShapeError)
    distance, size = select(stride > 0, last - first, first - last), maximum(maximum(stride, -stride), 1)
    return numbers.traced(quot(distance + size - 1, size), True)


def _all_walks(things: Sequence[Any]) -> list[Walk] | None:
    walks = list(map(walk_of, things))
    return None if not walks or any(x is None for x in walks) else walks  # type: ignore[return-value]


def _enumerate(*args: Any, **kwargs: Any) -> Walk | None:
    inner, start = walk_of(args[0]) if args else None, _integer([*args[1:], *kwargs.values(), 0][0])
    if not inner or start is None or len(args) + len(kwargs) > 2:
        return None
    return inner._replace(item=lambda index: (index + start, inner.item(index)))


def _zip(*args: Any, strict: Any = False) -> Walk | None:
    if (walks := _all_walks(args)) is None:
        return None
    counts = [x.count for x in walks]
    if strict and (Tracer in map(type, counts) or any(count != counts[0] for count in counts)):
        return None
    if Tracer in map(type, counts):
        count = numbers.traced(functools.reduce(minimum, (as_value(x, dtypes.int64) for x in counts)), True)
    else:
        count = functools.reduce(least, counts)
    return Walk(count, lambda index: tuple(x.item(index) for x in walks), list, tuple(x.sources for x in walks))


def _reversed(*args: Any) -> Walk | None:
    """Python itself cannot reverse what `enumerate` or `zip` gives."""
    inner = walk_of(args[0]) if len(args) == 1 else None
    if inner is None or (type(args[0]) is Walk and inner.sources):
        return None

    def item(index: Tracer) -> Any:
        value = as_value(inner.count, dtypes.int64) - 1 - index.read()
        ranges.declare(value, ranges.value_range(index.read()))
        return inner.item(numbers.traced(value, True, True))

    return inner._replace(item=item)


def _product(*args: Any, **kwargs: Any) -> Walk | None:
    """Only of ranges, since `product` copies what it is given."""
    walks = None if kwargs else _all_walks(args)
    if walks is None or any(type(x.count) is not int or x.sources for x in walks):
        return None

    def item(index: Tracer) -> tuple[Any, ...]:
        rest, items = index.read(), []
        for each in reversed(walks):
            own, rest = rem(rest, max(each.count, 1)), quot(rest, max(each.count, 1))
            ranges.declare(own, ranges.of_index(each.count))
            items.append(each.item(numbers.traced(own, True, True)))
        return tuple(reversed(items))

    return Walk(math.prod(x.count for x in walks), item, list, ((),))


def _ndindex(*args: Any) -> Walk | None:
    shape = args[0] if len(args) == 1 and type(args[0]) is tuple else args
    return _product(*map(range, shape)) if all(type(n) is int and n >= 0 for n in shape) else None
