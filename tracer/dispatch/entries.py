"""The entries of the table of array functions, and the way from a call on tracers to a function on Values.

A function's annotations say how its arguments arrive:

    Value                 as an array                    Sequence[Value]     as a list of arrays
    Operand               the same, but a Python number stays weak; so too Sequence[Operand]
    DType                 as a dtype                     Raw                 untouched, tracers included
    anything else         with tracers replaced by their known values (an axis, a shape, a mode)

None stays None where the annotation allows it. A parameter named `out` is dealt with here and always arrives as None.
The decorators give back a function on Values, for other entries to call.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import CinnError, ConcretizationError, DTypeError, UnsupportedError
from cinn.prim.base.limits import LimitError
from cinn.prim.core.graph import ancestors
from cinn.prim.core.ir import Value
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full
from cinn.prim.ops.elementwise import select
from cinn.prim.symbolic.sizes import distinct
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import ChangesOutside, active_frame, can_have, carries_derivative, current_frame, is_known
from cinn.tracer.core.interfaces import Interceptor, StandIn, is_opaque, over_choices
from cinn.tracer.core.locations import is_ours, located
from cinn.tracer.core.operands import as_operand, as_sizes, as_value, as_values, has_tracer, static, wrap
from cinn.tracer.core.promotion import (
    ForeignDTypeError,
    Operand,
    as_dtype,
    can_cast,
    common_dtype,
    convert,
    kind_of,
    loop_dtypes,
)
from cinn.tracer.core.scalars import DEFAULT_DTYPES
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import IndexMap
from cinn.tracer.dispatch import mixing
from cinn.tracer.dispatch.arguments import Contents, substituted
from cinn.tracer.dispatch.facts import facts_of
from cinn.tracer.dispatch.fallback import RAGGED, call_out, untraceable
from cinn.tracer.dispatch.registry import TABLE as TABLE
from cinn.tracer.dispatch.unifying import unifying

F = TypeVar("F", bound=Callable[..., Any])
Raw: TypeAlias = Any

_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "Value": as_value,
    "Operand": as_operand,
    "Sequence[Value]": as_values,
    "Sequence[Operand]": lambda items: [as_operand(item) for item in items],
    "DType": as_dtype,
    "Raw": lambda x: x,
}


class MissingError(UnsupportedError, AttributeError):
    """A name that is not in the table; `hasattr` still works."""


def original(name: str) -> Any:
    """NumPy's or SciPy's own object of this name, or None."""
    path = name.split(".")
    if path[0] == "ndarray":
        return None
    if name in ("r_", "c_", "mgrid", "ogrid"):
        return getattr(np, name).__getitem__
    found = importlib.import_module(".".join(path[:2])) if path[0] == "scipy" else np
    for part in path[2:] if path[0] == "scipy" else path:
        found = getattr(found, part, None)  # type: ignore[assignment]
    return found


class Function:
    """An entry of the table, as the user calls it."""

    # Runs `(entry, args, kwargs)` outside a trace where NumPy has no such function. `tracer.table` provides it.
    evaluate: ClassVar[Callable[..., Any]]

    def __init__(
        self, name: str, implementation: Callable[..., Any], view: bool | str = False, new: bool = False
    ) -> None:
        self.name, self.implementation, self.view, self.new = name, implementation, view, new
        self.__name__ = self.__qualname__ = name.rpartition(".")[2]
        self.__doc__ = implementation.__doc__

    def __repr__(self) -> str:
        return f"<cinn function {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frame = current_frame.get()
        if frame is None:
            return self._outside(args, kwargs)
        trace = frame.trace
        if trace.flow.has_choices and (result := over_choices(self, args, kwargs)) is not NotImplemented:
            return result
        if not trace.has_opaques or (result := self._with_opaques(args, kwargs)) is NotImplemented:
            before, frame.has_other_way = frame.has_other_way, not trace.is_strict
            try:
                result = self._traced(args, kwargs)
            except (UnsupportedError, ConcretizationError, ForeignDTypeError) as error:
                result = error
            finally:
                frame.has_other_way = before
            if type(result) is not Tracer and issubclass(type(result), CinnError):
                return self._otherwise(result, args, kwargs)
        if trace.outside.is_due and not is_ours(sys._getframe(1).f_code.co_filename):
            return trace.outside.handed_over(result)
        return result

    def _otherwise(self, refusal: CinnError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Leaves the call to NumPy. Where it cannot be, and only a size or a choice was needed, that is looked at."""
        frame, theirs = active_frame(), self.theirs_for(kwargs)
        if isinstance(refusal, LimitError | ChangesOutside) or self.__name__ in _ABOUT_LAYOUTS:
            raise refusal
        values = [x.read() for x in Contents(args, kwargs).tracers]
        if frame.trace.is_strict and not (theirs and all(map(is_known, values))):
            raise refusal
        is_free = theirs and all(map(can_have, values))
        may_look = isinstance(refusal, ConcretizationError) or frame.trace.dynamic is not None
        may_look &= not frame.has_other_way and not frame.trace.eager
        if may_look and (not is_free or any(map(carries_derivative, values))):
            return self._traced(args, kwargs)
        if not is_free:
            raise refusal
        return call_out(self._call_out(args, kwargs, theirs))

    def theirs_for(self, kwargs: Mapping[str, Any]) -> Any:
        """NumPy's or SciPy's own function, if it takes these keywords."""
        return None if kwargs and not self._added_keywords.isdisjoint(kwargs) else self._theirs

    @functools.cached_property
    def _theirs(self) -> Any:
        home, _, name = self.name.rpartition(".")
        if home in ("ndarray", "ufunc"):
            known = hasattr(np.ndarray, name) or home == "ufunc"
            return functools.partial(member, name) if known else None
        if name == "*":  # Its first argument is the ufunc.
            return operator.call
        return None if home.startswith("random") else original(self.name)

    def _call_out(self, args: tuple[Any, ...], kwargs: dict[str, Any], theirs: Any) -> CallOut:
        if self.name.startswith("ufunc.") and isinstance(args[0], Ufunc):
            args = (args[0].ufunc, *args[1:])
        package, ragged = "scipy" if self.name.startswith("scipy.") else "numpy", self.name in RAGGED
        return CallOut(f"`{self.name}`", theirs, args, kwargs, Effect.PURE, package, ragged, ragged)

    def _with_opaques(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another library's object decides for itself what NumPy's function means for it."""
        flat = [item for x in (*args, *kwargs.values()) for item in (x if type(x) in (list, tuple) else [x])]
        if not any(map(is_opaque, flat)):
            return NotImplemented
        if any(is_opaque(x) and facts_of(x).cls is str for x in flat):  # It is an option, such as a mode.
            args, kwargs = substituted((args, kwargs), lambda x: static(x) if x.__class__ is str else x)
            return self(*args, **kwargs)
        if not mixing.must_be_traced(flat) and (theirs := self.theirs_for(kwargs)):
            return call_out(self._call_out(args, kwargs, theirs))
        if isinstance(self, Ufunc) and not kwargs:
            return mixing.operate(self.name, self, args)
        return NotImplemented

    def _outside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if has_tracer([*args, *kwargs.values()]):
            return call_out(CallOut(self.name, self, args, kwargs))
        theirs = None if self.name.startswith(("scipy.", "random.")) else original(self.name)
        if theirs is None or (kwargs and not self._added_keywords.isdisjoint(kwargs)):
            return Function.evaluate(self, args, kwargs)
        return theirs(*args, **kwargs)

    @functools.cached_property
    def _added_keywords(self) -> set[str]:
        """The parameters that JAX or the array API standard has, and NumPy's function lacks."""
        try:
            theirs = inspect.signature(original(self.name)).parameters
        except (TypeError, ValueError):
            return set()
        ours = self.__signature__.parameters.values()
        return {p.name for p in ours if p.kind == p.KEYWORD_ONLY and p.name not in theirs}

    @located
    @unifying
    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for x in args:
            if type(x) is Tracer:
                continue
            if issubclass(type(x), Interceptor) and (result := x.intercept(self, args, kwargs)) is not NotImplemented:
                return result
            if issubclass(type(x), StandIn) and (result := self._offered(x, args, kwargs)) is not NotImplemented:
                return result
        return self.apply(args, kwargs)

    def _offered(self, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Leaves the call to an instance of the user's class that overrides NumPy's functions."""
        if isinstance(self, Ufunc):
            return (
                x.__array_ufunc__(self, "__call__", *args, **kwargs)
                if hasattr(type(x), "__array_ufunc__")
                else NotImplemented
            )
        if hasattr(type(x), "__array_function__") and hasattr(original(self.name), "_implementation"):
            return x.__array_function__(self, (x.__class__,), args, kwargs)
        return NotImplemented

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.implementation)

    @functools.cached_property
    def _plan(self) -> tuple[list[str], dict[str, Callable[[Any], Any]]]:
        """The names of the positional parameters, and a converter for each parameter and for "*" and "**"."""
        positional, converters = [], {}
        for name, parameter in self.__signature__.parameters.items():
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                positional.append(name)
            key = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, name)  # type: ignore[call-overload]
            converters[key] = _converter(name, str(parameter.annotation), f"The argument `{name}` of `{self.name}`")
        return positional, converters

    def apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        positional, converters = self._plan
        args, kwargs, out = list(args), {key: x for key, x in kwargs.items() if x is not _NOT_GIVEN}, None
        if "out" in kwargs:
            out = kwargs.pop("out")
        elif "out" in positional[: len(args)]:
            out, args[positional.index("out")] = args[positional.index("out")], None
        if len(args) > len(positional) and "*" not in converters:
            raise DTypeError(f"`{self.name}` takes at most {len(positional)} positional arguments.")
        for key in [key for key in kwargs if key not in converters and "**" not in converters]:
            if key not in _IGNORED and kwargs[key] is not None:
                raise UnsupportedError(f"The argument `{key}` of `{self.name}` is not supported.")
            del kwargs[key]
        if out is not None and self.name in _ACCUMULATING and kwargs.get("dtype") is None:
            first = int(self.name.startswith("ufunc.") or any(type(x) is str for x in args[:1]))
            if first < len(args) and dict(zip(positional, args)).get("dtype") is None:
                args[first] = _as_wide_as(out, as_value(args[first]))
        parents: dict[Value, Tracer] = {}

        def converted(key: str, x: Any) -> Any:
            result = converters[key](x)
            if self.view and type(x) is Tracer and isinstance(result, Value):
                result = Value(result.type)
                parents[result] = x
            return result

        result = self.implementation(
            *[converted(positional[n] if n < len(positional) else "*", x) for n, x in enumerate(args)],
            **{key: converted(key if key in converters else "**", x) for key, x in kwargs.items()},
        )
        if self.view:
            views = as_views(result, parents, self.view == "contiguous")
            keeps_scalar = self.__name__ in _SCALAR_METHODS and all(x.scalar for x in parents.values())
            return _as_scalars(views) if keeps_scalar or self.name in _BY_INDEXING else views
        if out is not None:
            return store_result(self.name, out, as_value(result), "unsafe" if "dtype" in converters else "same_kind")
        permuted = self.name.startswith(_IN_ANY_ORDER) or (self.name not in _IN_C_ORDER and _any_permuted(args))
        is_asked_for_c = any(type(x) is str and x == "C" for x in (*args[1:], kwargs.get("order")))
        return wrap(result, not self.new, permuted and not is_asked_for_c)


# At rank 0 NumPy gives a scalar, and not a view: the first set always, and the second if its argument is one.
_BY_INDEXING = {"flip", "unstack"}
_SCALAR_METHODS = {"reshape", "transpose", "permute_dims", "squeeze", "real", "imag"}
_NOT_GIVEN = np._NoValue
# In NumPy, the results of other functions are in C order if their arguments are.
_IN_C_ORDER = {"matmul", "dot"}
_IN_ANY_ORDER = ("einsum", "apply_along_axis", "delete", "linspace", "logspace", "geomspace", "scipy.linalg.")
# Without a `dtype`, these accumulate in the dtype that their argument and `out` have in common.
_ACCUMULATING = {
    *(nan + name for nan in ("", "nan") for name in ("sum", "prod", "cumsum", "cumprod", "mean", "var", "std")),
    *("trace", "einsum", "cumulative_sum", "cumulative_prod", "ufunc.reduce", "ufunc.accumulate"),
}
_ABOUT_LAYOUTS = {"as_strided", "strides", "flags", "isfortran"}  # A call-out would get arrays in C order.
_IGNORED = {"device", "like", "subok", "precision"}


_SIZES = {"shape", "newshape", "new_shape", "N", "M", "n", "k", "num", "size", "start", "stop"}


def member(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An attribute of an array or a ufunc, called if it is a method."""
    found = getattr(owner, name)
    return found(*args, **kwargs) if callable(found) else found


def _converter(name: str, annotation: str, need: str) -> Callable[[Any], Any]:
    known = functools.partial(as_sizes if name in _SIZES else static, need=need)
    convert_ = _CONVERTERS.get(annotation.removesuffix(" | None")) or known
    return (lambda x: None if x is None else convert_(x)) if annotation.endswith(" | None") else convert_


def _as_wide_as(out: Any, x: Value) -> Any:
    out = writable(out[0] if isinstance(out, tuple) and len(out) == 1 else out)
    return wrap(convert(x, common_dtype(x.dtype, out.dtype)), False)


def _any_permuted(args: Sequence[Any]) -> bool:
    return True in [x.permuted if type(x) is Tracer else type(x) in (list, tuple) and _any_permuted(x) for x in args]


def _as_scalars(views: Any) -> Any:
    if isinstance(views, tuple | list):
        return type(views)(map(_as_scalars, views))
    return views[()] if type(views) is Tracer and not views.shape and not views.scalar else views


def as_views(result: Any, parents: dict[Value, Tracer], if_contiguous: bool = False) -> Any:
    """Views of `parents`, from Values that were made from their placeholders."""
    if isinstance(result, list | tuple):
        return type(result)([as_views(item, parents, if_contiguous) for item in result])
    if not isinstance(result, Value) or not parents:
        return wrap(result, False)
    nodes, sources = ancestors([result])
    if not sources:
        return wrap(result, False)
    if len(sources) > 1 or sources[0] not in parents:
        raise AssertionError("a view must be made from one array")
    return parents[sources[0]].viewed(IndexMap(sources[0], nodes, result), if_contiguous)


def writable(out: Any) -> Tracer:
    if type(out) is Tracer:
        return out
    if not isinstance(out, np.ndarray):
        raise DTypeError(f"Only an array can be written to, not {type(out).__name__}.")
    raise UnsupportedError(
        "A traced result cannot be written to this array, which was made by code that cinn does not follow.",
        advice="Wrap the array in np.array(...) where the traced function receives it.",
    )


def store_result(name: str, out: Any, result: Value, casting: str, where: Value | None = None) -> Tracer:
    out = writable(out[0] if isinstance(out, tuple) and len(out) == 1 else out)
    if not can_cast(result.dtype, out.dtype, casting):
        raise DTypeError(f"Cannot cast the result of `{name}` from {result.dtype} to {out.dtype} by rule {casting!r}.")
    result = layout.broadcast_to(convert(result, out.dtype), out.shape)
    out.write(result, None if where is None else layout.broadcast_to(where, out.shape))
    return out


class Ufunc(Function):
    """An elementwise function that takes its dtypes from NumPy's or SciPy's ufunc of the same name."""

    def __init__(self, name: str, implementation: Callable[..., Any], prepare: Callable[..., Any] | None) -> None:
        super().__init__(name, implementation)
        self.prepare = prepare

    @functools.cached_property
    def ufunc(self) -> np.ufunc:
        return original(self.name)

    def on_values(self, *operands: Operand, dtype: DType | None = None, casting: str = "same_kind") -> Any:
        if self.prepare:
            operands = self.prepare(*operands)
        loop = loop_dtypes(self.ufunc, dtype, casting, *map(kind_of, operands))
        shapes = distinct([x.shape for x in operands if type(x) is Value])
        (shape,) = shapes if len(shapes) == 1 else [layout.broadcast_shapes(*shapes)]
        values = [
            full(shape, x, to) if type(x) in DEFAULT_DTYPES else layout.broadcast_to(convert(x, to), shape)
            for x, to in zip(operands, loop)
        ]
        result = self.implementation(*values)
        if isinstance(result, tuple):
            return tuple(map(convert, result, loop[len(values) :]))
        return convert(result, loop[-1])

    def apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        count = self.ufunc.nin
        if len(args) == count and not kwargs:
            return wrap(self.on_values(*map(as_operand, args)), True, _any_permuted(args))
        if not count <= len(args) <= self.ufunc.nargs:
            raise DTypeError(f"`{self.name}` takes {count} inputs, not {len(args)}.")
        if unknown := set(kwargs) - {"out", "where", "dtype", "casting", "order", "subok"}:
            raise UnsupportedError(f"The argument `{unknown.pop()}` of `{self.name}` is not supported.")
        out = kwargs.get("out", tuple(args[count:]))
        outs = [*(out if isinstance(out, tuple) else [out]), *[None] * self.ufunc.nout]
        dtype, casting, where = kwargs.get("dtype"), kwargs.get("casting", "same_kind"), kwargs.get("where", True)
        mask = None if where is True else as_value(where)
        if mask is not None and mask.dtype != bool:
            raise DTypeError(f"`where` must be boolean, not {mask.dtype}.")
        operands = map(as_operand, args[:count])
        result = self.on_values(*operands, dtype=None if dtype is None else as_dtype(dtype), casting=casting)
        permuted = (_any_permuted(args) and kwargs.get("order") != "C") or kwargs.get("order") == "F"
        stored = [
            wrap(value if mask is None else select(mask, value, 0), True, permuted)
            if out is None
            else store_result(self.name, out, value, casting, mask)
            for value, out in zip(result if isinstance(result, tuple) else [result], outs)
        ]
        return tuple(stored) if isinstance(result, tuple) else stored[0]

    def __getattr__(self, name: str) -> Any:
        """`reduce`, `at` and the other methods are the entries "ufunc.reduce" and so on, given this entry first."""
        if name.startswith("_") or name == "ufunc":
            raise AttributeError(name)
        theirs = getattr(self.ufunc, name)
        if name not in ("reduce", "accumulate", "reduceat", "outer", "at"):
            return theirs
        if current_frame.get() is None:
            return theirs
        entry = TABLE.get(f"ufunc.{name}")
        return functools.partial(entry, self) if entry else untraceable(f"{self.name}.{name}", theirs)


def _register(names: Sequence[str], make: Callable[[str], Function]) -> None:
    for name in names:
        if name in TABLE:
            raise ValueError(f"`{name}` is in the table already.")
        TABLE[name] = make(name)


def function(*names: str, view: bool | str = False, new: bool = False) -> Callable[[F], F]:
    """Puts a function on Values into the table.

    With `view`, its results share memory with the argument that they come from; with "contiguous", only if that is.
    With `new`, they are arrays even at rank 0, where other functions give immutable scalars.
    """

    def register(implementation: F) -> F:
        _register(names, lambda name: Function(name, implementation, view, new))
        return implementation

    return register


def ufunc(*names: str, prepare: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Puts an elementwise function into the table. It gets Values of one shape, in the dtypes of NumPy's own loop.

    What this gives back takes Operands, and promotes and broadcasts them, after `prepare(*operands)` if there is one.
    """

    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        _register(names, lambda name: Ufunc(name, implementation, prepare))
        return TABLE[names[0]].on_values  # type: ignore[attr-defined]

    return register


def lookup(name: str) -> Function:
    if name not in TABLE:
        raise MissingError(f"`{name}` is not supported.")
    return TABLE[name]
