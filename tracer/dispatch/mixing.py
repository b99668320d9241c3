"""Arithmetic between an opaque object and a traced array, where that must be compiled and cannot be a call-out.

So it is under a derivative and in the body of a loop. The object's numbers are fetched on each call.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import active_frame, can_have, carries_derivative, current_frame, runs_once
from cinn.tracer.core.interfaces import Deferred, Interceptor, is_opaque
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.operands import static
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import sparse
from cinn.tracer.dispatch.facts import facts_of
from cinn.tracer.dispatch.fallback import call_out, refuse_derivative
from cinn.tracer.dispatch.registry import TABLE

# How pandas reduces a column, by NumPy's names: it leaves NaN out.
_REDUCTIONS = {name: f"nan{name}" for name in ("sum", "mean", "prod", "min", "max", "median", "var", "std")}


def must_be_traced(operands: Sequence[Any]) -> bool:
    if any(type(x) is Column for x in operands):
        return True
    frame = current_frame.get()
    if frame is None or frame.parent is None:
        return False
    values = [x.read() for x in operands if type(x) is Tracer]
    return any(carries_derivative(value) or not (runs_once(frame) or can_have(value)) for value in values)


def operate(special: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`function` is an operator or a ufunc. `special` is the operator's name."""
    for left, (matrix, x) in ((True, operands), (False, operands[::-1])) if len(operands) == 2 else ():
        if is_opaque(matrix) and sparse.multiplies(special, facts_of(matrix).cls) and not is_opaque(x) and np.ndim(x):
            return sparse.product(matrix, x.values if type(x) is Column else x, left)
    labelled = [x.labels if type(x) is Column else x for x in operands if type(x) is Column or _is_pandas(x)]
    if special == "matmul" and len(labelled) == 1 and labelled[0] is operands[0] and operands[1].ndim == 1:
        result = function(_array(operands[0]), operands[1])
        return Column(result, labelled[0]) if result.ndim else result
    for x in filter(is_opaque, operands):
        cls = facts_of(x).cls
        has_own_rules = hasattr(cls, "__array_priority__") and (
            issubclass(cls, np.ndarray) or not hasattr(cls, "__dlpack__")
        )
        if facts_of(x).is_tainted or (has_own_rules and not _is_pandas(x, "Series")):
            refuse_derivative(CallOut(f"arithmetic with {facts_of(x).name}", function, tuple(operands)))
    for other in labelled[1:]:
        if other is not labelled[0] and not _read("the labels of a column", _have_same_labels, labelled[0], other):
            problem = (
                "Columns whose labels differ meet in a value that is differentiated, where they cannot be aligned."
            )
            raise UnsupportedError(problem, user_location(), "Align them first, with `align` or `reindex`.")
    result = function(*(x.values if type(x) is Column else _array(x) if is_opaque(x) else x for x in operands))
    if not labelled or special == "matmul" or result is operands[0]:
        return result
    if result.ndim != 1:
        raise ShapeError(f"A column cannot meet {result!r}, which has more than one axis.", user_location())
    return Column(result, labelled[0])


def _is_pandas(x: Any, name: str = "") -> bool:
    return is_opaque(x) and facts_of(x).package == "pandas" and facts_of(x).cls.__name__.endswith(name)


def _have_same_labels(a: Any, b: Any) -> bool:
    return bool(a.index.equals(b.index))


def _read(name: str, function: Callable[..., Any], *args: Any) -> Any:
    return call_out(CallOut(name, function, args, effect=Effect.READ, only_reads=True))


def _array(x: Any) -> Any:
    return static(x) if facts_of(x).cls is str else _read(f"the elements of {facts_of(x).name}", np.array, x)


class Column(Deferred, Interceptor):
    """A pandas Series of traced `values`, with the index of the opaque object `labels`."""

    __array_priority__ = 4000
    __array_ufunc__ = None
    ndim = 1

    def __init__(self, values: Tracer, labels: Any) -> None:
        self.values, self.labels = values, labels
        active_frame().trace.has_opaques = True

    def as_tracer(self) -> Tracer:
        return self.values

    to_numpy = as_tracer

    def __len__(self) -> int:
        return len(self.values)

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function.name in _REDUCTIONS and function.name != "median" and args[0] is self:
            return TABLE[_REDUCTIONS[function.name]](self.values, *args[1:], **kwargs)
        if hasattr(type(function), "ufunc") and not kwargs:
            return operate(function.name, function, args)
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS:
            options = {"ddof": 1} if name in ("var", "std") else {}
            return functools.partial(TABLE[_REDUCTIONS[name]], self.values, **options)
        if name in ("shape", "size", "dtype"):
            return getattr(self.values, name)
        if name in ("abs", "pow", "dot"):
            return getattr(self, "__matmul__" if name == "dot" else f"__{name}__")
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    def _refuse(self, *_: Any) -> Any:
        refuse_derivative(CallOut("this method of a pandas column", None, package="pandas"))

    __getitem__ = __setitem__ = __bool__ = _refuse

    def __iter__(self) -> Any:
        return iter(self.values)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return lambda x, *others: operate(name, function, (*others, x) if reflected else (x, *others))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Column, f"__{_name}__", _operator(_name))
    setattr(Column, f"__r{_name}__", _operator(_name, reflected=True))
for _name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Column, f"__{_name}__", _operator(_name))
