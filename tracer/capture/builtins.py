"""Versions of Python's built-in functions that see a tracer as what it stands for."""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError
from cinn.prim.control.loop import scan
from cinn.prim.core.ir import Value
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import complex_, select
from cinn.prim.symbolic.sizes import Size, applied, at_least_zero, is_symbolic, least
from cinn.tracer.capture import text
from cinn.tracer.capture.callees import facts
from cinn.tracer.capture.current import active_reader
from cinn.tracer.capture.objects import UserClass, class_of, state_of
from cinn.tracer.capture.sequences import Integers, SizedRange
from cinn.tracer.core.callouts import Effect
from cinn.tracer.core.frames import current_frame, is_known
from cinn.tracer.core.interfaces import Buffered, Opaque, StandIn, Varying, is_opaque, taking_choices
from cinn.tracer.core.locations import located, user_location
from cinn.tracer.core.operands import as_operand, as_value, static, wrap
from cinn.tracer.core.promotion import result_type
from cinn.tracer.core.scalars import DEFAULT_DTYPES
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import opaque
from cinn.tracer.dispatch.entries import TABLE, Ufunc
from cinn.tracer.dispatch.masks import Selection
from cinn.tracer.dispatch.methods import in_python, is_number, weakened
from cinn.tracer.dispatch.python_numbers import as_python_int, is_modest
from cinn.tracer.dispatch.slices import RunTimeSlice


def _array_class() -> type:
    frame = current_frame.get()
    return sys.modules["cupy"].ndarray if frame and active_reader().on_device else np.ndarray


def apparent_type(x: Any) -> type:
    if issubclass(type(x), Varying) and not is_opaque(x):
        return apparent_type(x.resolved())
    if type(x) is Tracer:
        return x.weak.python_type if x.weak else x.dtype.type if x.scalar else _array_class()
    if type(x) in (Selection, RunTimeSlice):
        return _array_class()
    if type(x) is Ufunc:
        return np.ufunc
    return class_of(x) if issubclass(type(x), Size | Opaque | SizedRange | StandIn | tuple) else type(x)


def _isinstance(x: Any, classes: Any) -> bool:
    if type(x) not in (Tracer, Selection, RunTimeSlice, Ufunc):
        return isinstance(x, classes)
    return classes is Tracer or issubclass(apparent_type(x), classes)


def _asked_of(x: Any) -> None:
    if type(x) is FunctionType and current_frame.get():
        active_reader().functions.follow_attributes(x)


def _hasattr(x: Any, name: str) -> bool:
    _asked_of(x)
    return hasattr(apparent_type(x), name) or name == "at" if type(x) is Tracer else hasattr(x, name)


def _len(x: Any) -> Any:
    if type(x) in (Tracer, RunTimeSlice) and x.ndim:
        return x.shape[0]
    if issubclass(type(x), Buffered) and not is_opaque(x):
        return x.length()
    if type(x) is Integers:
        return x.length
    if type(x) is Selection:
        return x.count() if x.axis == 0 and x.opaque else x.as_tracer().shape[0]
    return len(x)


def _type(*args: Any) -> Any:
    if len(args) != 1:
        return NotImplemented
    cls = apparent_type(args[0])
    if issubclass(type(args[0]), StandIn) and current_frame.get():
        caller = sys._getframe(2)
        if caller.f_lasti in facts(caller.f_code).chained:  # as in `type(self)(x)`
            return active_reader().callee(cls)
        active_reader().watcher.whole_class(cls)
    return cls


def _bool(*args: Any) -> Any:
    frame = current_frame.get()
    return (
        active_reader().helpers.traced_truth(args[0]) if len(args) == 1 and frame and frame.region else NotImplemented
    )


def _map(function: Any = None, *items: Any) -> Any:
    frame = current_frame.get()
    return map(active_reader().callee(function), *items) if frame and isinstance(function, type) else NotImplemented


def _id(x: Any) -> int:
    frame = current_frame.get()
    return active_reader().identity(x) if frame else id(x)


def _issubclass(cls: Any, classes: Any) -> bool:
    return issubclass(state_of(cls).cls if type(cls) is UserClass else cls, classes)


class _Pattern(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return _isinstance(x, vars(cls)["real"])


def pattern_class(cls: type) -> type:
    """What stands for a class in a `case`."""
    if not issubclass(cls, np.ndarray | np.generic) and cls not in DEFAULT_DTYPES and cls.__module__ != "numbers":
        return cls
    return _Pattern(cls.__name__, (float,) if cls in DEFAULT_DTYPES else (), {"real": cls})  # A float binds itself.


class _Class:
    """A built-in class, where it is called or has an attribute read."""

    def __init__(self, cls: type, call: Callable[..., Any]) -> None:
        self._cls, self._call = cls, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if kwargs else self._call(*args)
        return self._cls(*args, **kwargs) if result is NotImplemented else result

    def __getattribute__(self, name: str) -> Any:
        own = functools.partial(object.__getattribute__, self)
        return own(name) if name in ("_cls", "_call") else getattr(own("_cls"), name)


def _converter(cls: type) -> _Class:
    def call(*args: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Size and cls is not complex:
            return args[0] if isinstance(args[0], cls) else applied(cls.__name__, args[0])
        if not any(type(x) is Tracer for x in args):
            return NotImplemented
        if (result := in_python(cls, *args)) is not NotImplemented:
            return result
        if cls is complex and len(args) == 2:
            if any(result_type(as_operand(x)) in dtypes.COMPLEX for x in args):
                return weakened(args[0] + 1j * args[1])
            return weakened(wrap(complex_(*(as_value(x, dtypes.float64) for x in args))))
        x = args[0]
        if len(args) > 1 or x.size != 1 or (x.dtype in dtypes.COMPLEX and cls is not complex):
            raise DTypeError(f"{x!r} cannot be converted to a Python {cls.__name__}.", user_location())
        if cls is int and is_known(x.read(), guard=False):
            return NotImplemented
        return weakened(as_python_int(x) if cls is int else x.astype(cls))

    return _Class(cls, taking_choices(_whole(cls, call)))


def _is_opaque_vector(x: Any) -> bool:
    return (type(x) is RunTimeSlice or (type(x) is Selection and x.opaque)) and x.ndim == 1


def _is_long_vector(x: Any) -> bool:
    return type(x) is Tracer and x.ndim == 1 and not is_symbolic(x.size) and x.size > 16 and x.dtype in dtypes.REAL


@located
def _folded(combine: Callable[[Value, Value], Value], first: Value, items: Tracer) -> Any:
    """One item after another, as Python takes them."""
    return wrap(scan(lambda state, row: [combine(state[0], row[0])], [first], [items.read()], items.shape[0])[0])


def _sum(items: Any, /, start: Any = 0) -> Any:
    if _is_long_vector(items) and is_number(start) and result_type(items.read(), as_operand(start)) == items.dtype:
        return _folded(operator.add, as_value(start, items.dtype), items)
    if issubclass(type(items), Buffered) and not is_opaque(items) and type(items.length()) is not int:
        return start + items.as_array().sum(axis=0)
    if _is_opaque_vector(items):
        return start + items.sum(dtype=result_type(full((), 0, items.dtype), as_operand(start)))
    return sum(items, start)


def _quantifier(python: Callable[..., Any]) -> Callable[..., Any]:
    """`any` or `all`, with no branch for each element of a vector."""

    @functools.wraps(python)
    def call(items: Any, /) -> Any:
        if _is_opaque_vector(items) or (type(items) is Tracer and items.ndim == 1 and not is_known(items.read())):
            return weakened(getattr(items, python.__name__)())
        return python(items)

    return call


def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    _asked_of(x)
    name = static(name)
    if default and is_opaque(x):
        return getattr(x, name) if opaque.use(x, "`hasattr`", hasattr, x, name) else default[0]
    return default[0] if default and type(x) is Tracer and not _hasattr(x, name) else getattr(x, name, *default)


def _text(python: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: text.made(python, *args, **kwargs)


def _range(*bounds: Any) -> Any:
    return SizedRange(bounds) if is_symbolic(*bounds) else NotImplemented


def _whole(python: Any, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in that is one call-out if it is given an opaque object first, and not one for each of its items."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or not is_opaque(args[0]):
            return otherwise(*args, **kwargs)
        effect = Effect.ACT if hasattr(type(args[0]), "__next__") else Effect.READ
        return opaque.use(args[0], f"`{python.__name__}`", python, *args, effect=effect, **kwargs)

    return call


def _extreme(python: Callable[..., Any], beats: Callable[..., Any]) -> Callable[..., Any]:
    """`max` or `min`, with no branch where every candidate is a scalar and the winner would not decide the dtype."""

    @functools.wraps(python)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or (kwargs and (len(args) > 1 or set(kwargs) != {"default"})):
            return python(*args, **kwargs)
        if len(args) == 1 and _is_opaque_vector(args[0]) and not kwargs and args[0].dtype not in dtypes.INEXACT:
            return getattr(args[0], python.__name__)()
        if len(args) == 1 and _is_long_vector(args[0]):
            return _folded(lambda best, x: select(beats(x, best), x, best), args[0][0].read(), args[0])
        items = list(args[0]) if len(args) == 1 else list(args)
        if not items:
            return python(items, **kwargs)
        if len(items) == 2 and is_symbolic(*items) and all(x.__class__ is int for x in items):
            return least(*items) if python is min else items[0] + at_least_zero(items[1] - items[0])
        scalars = all(is_number(x) or isinstance(x, np.number) or (type(x) is Tracer and not x.shape) for x in items)
        if len(items) < 2 or not scalars or not any(type(x) is Tracer for x in items):
            return python(items)
        if (result := in_python(python, *items)) is not NotImplemented:
            return result
        dtype = result_type(*map(as_operand, items))
        if any(not is_number(x) and x.dtype != dtype for x in items):
            choose = active_reader().helpers.choose
            return functools.reduce(lambda best, x: choose(beats(x, best), lambda: x, lambda: best), items)
        best = functools.reduce(lambda best, x: TABLE["where"](beats(x, best), x, best)[()], items)
        if all(map(is_number, items)):
            best = weakened(best)
            best.weak.is_modest = dtype == dtypes.int64 and all(map(is_modest, items))
            return best
        if dtype in dtypes.INTEGER and dtype != dtypes.int64:
            best.storage.python_wins = _python_wins(items, best)
        return best

    return call


def _python_wins(items: list[Any], best: Tracer) -> Value | None:
    """Whether the first of the items that equals `best` is a Python number."""
    flags = [as_value(True) if is_number(x) else x.storage.python_wins if type(x) is Tracer else None for x in items]
    if all(flag is None for flag in flags):
        return None
    wins = as_value(False)
    for x, flag in zip(items[::-1], flags[::-1]):
        wins = select(as_value(best == x), False if flag is None else flag, wins)
    return wins


# These replace the built-ins wherever they are loaded,
FUNCTIONS: dict[Any, Any] = {
    builtins.isinstance: _isinstance,
    builtins.hasattr: _hasattr,
    builtins.getattr: _getattr,
    builtins.id: _id,
    builtins.issubclass: _issubclass,
    builtins.print: opaque.constant(print, "`print`", package="print"),
    builtins.repr: _text(repr),
    builtins.format: _text(format),
    builtins.sorted: sorted,
    builtins.sum: _sum,
    builtins.any: _quantifier(any),
    builtins.all: _quantifier(all),
    builtins.len: _len,
    builtins.max: _extreme(max, operator.gt),
    builtins.min: _extreme(min, operator.lt),
}
FUNCTIONS |= {python: _whole(python, FUNCTIONS[python]) for python in (hasattr, sum, any, all, len, max, min, sorted)}
FUNCTIONS |= {python: taking_choices(FUNCTIONS[python]) for python in (isinstance, hasattr, len, max, min)}
# and these only where they are called.
CLASSES: dict[Any, Any] = {cls: _converter(cls) for cls in (float, int, complex)}
CLASSES[bool] = _Class(bool, _bool)
CLASSES |= {type: _Class(type, _type), map: _Class(map, _map), range: _Class(range, _range)}
CLASSES |= {str: _Class(str, _text(str)), list: _Class(list, _whole(list, lambda *_: NotImplemented))}
