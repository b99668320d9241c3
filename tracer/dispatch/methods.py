"""Gives tracers the operators, methods and protocols of NumPy's arrays, all from the table."""

from __future__ import annotations

import copy
import functools
import importlib
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.prim.ops import layout
from cinn.prim.symbolic.sizes import Size, is_certainly
from cinn.tracer.core.callouts import Effect
from cinn.tracer.core.following import follower
from cinn.tracer.core.frames import (
    active_frame,
    can_cut_for,
    can_look_at,
    concrete,
    current_frame,
    decided,
    is_known,
    refuse,
)
from cinn.tracer.core.interfaces import StandIn, Varying, as_indices, is_opaque
from cinn.tracer.core.locations import is_ours, located, user_location
from cinn.tracer.core.operands import as_operand, as_value, is_array, known_array, static
from cinn.tracer.core.ported import runs_ported_code
from cinn.tracer.core.promotion import can_cast, convert, kind_of
from cinn.tracer.core.scalars import DEFAULT_DTYPES, PythonScalar, Weak, computed
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import IndexMap
from cinn.tracer.dispatch import subscripts
from cinn.tracer.dispatch.entries import TABLE, MissingError, lookup, member
from cinn.tracer.dispatch.fallback import untraceable
from cinn.tracer.dispatch.masks import Selection
from cinn.tracer.dispatch.opaque import operate
from cinn.tracer.dispatch.python_numbers import (
    as_python_int,
    carry_python_wins,
    check_as_python,
    sign_of_exponent,
    stays_modest,
)
from cinn.tracer.dispatch.slices import RunTimeSlice

_ARITHMETIC = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or"},
    **{"xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift"},
}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_COMPARISONS["ge"] = "greater_equal"
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
# The methods that take the same arguments as NumPy's function of the same name.
_LIKE_FUNCTIONS = {
    *("all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "conj", "conjugate", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "put", "ravel", "repeat", "round", "searchsorted"),
    *("squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
}
_FILING = ("tofile", "dump")


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number, traced or not."""
    return type(x) in DEFAULT_DTYPES or (type(x) is Tracer and x.weak is not None) or type(x) is Size


def in_python(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of numbers that the script knows, with Python's meaning; NotImplemented for other operands."""
    if not all(map(is_number, operands)):
        return NotImplemented
    given = list(map(as_operand, operands))
    if any(type(x) is Weak for x in given):
        return NotImplemented
    if not any(isinstance(x, PythonScalar) for x in given):
        return function(*given)
    result = computed(function, given)
    if isinstance(result, PythonScalar) and result.python_type is bool and follower().needs_real_bool():
        return result.specialise()
    return Tracer.of_weak(result) if isinstance(result, PythonScalar) else result


@located
def weakened(x: Any, converted: bool = True) -> Any:
    """A traced scalar as a Python number."""
    return x if is_number(x) else Tracer.of_weak(Weak(as_value(x.reshape(())), converted))


def _python_or_graph(python: Callable[..., Any], name: str, x: Tracer) -> Any:
    """A function of one traced Python number."""
    result = in_python(python, x)
    return weakened(TABLE[name](x)) if result is NotImplemented else result


def _operator(special: str, name: str, reflected: bool = False) -> Callable[..., Any]:
    python = getattr(operator, f"__{special}__", divmod)
    counts = special not in (*_COMPARISONS, "and", "or", "xor")

    def method(*operands: Any) -> Any:
        if len(operands) == 3:  # `pow` with a modulus
            result = in_python(pow, *operands)
            return pow(*static(operands)) if result is NotImplemented else result
        x, other = operands[0], operands[-1]
        if reflected:
            operands = other, x
        if type(other) is not Tracer and is_opaque(other):
            return operate(special, operands, other)
        if type(other) not in (Tracer, Selection, RunTimeSlice, float, int) and not _is_arithmetic(other):
            if (other is None or type(other) is str) and special in ("eq", "ne") and x.ndim:
                return TABLE["full"](x.shape, special == "ne")
            if type(x) is Tracer and x.weak and isinstance(other, numbers.Number):  # such as a Fraction
                return python(*(static(item) if item is x else item for item in operands))
            return NotImplemented
        if type(x) is not Tracer or x.weak is None:
            if special == "pow" and x.dtype is dtypes.bool_ and not reflected and _is_two(other):
                return TABLE["square"](x)  # NumPy's shortcut, whose dtype differs from that of `power`.
            return carry_python_wins(special, name, operands, TABLE[name](*operands))
        if isinstance(other, list | tuple):  # Python repeats or compares the sequence.
            return python(*(static(item) if item is x else item for item in operands))
        if not is_number(other):
            return carry_python_wins(special, name, operands, TABLE[name](*operands))
        if (result := in_python(python, *operands)) is not NotImplemented:
            return result
        if special == "pow" and _from_arrays(operands) and (sign := sign_of_exponent(*operands)) != 1:
            base, exponent = operands  # Python's power of two ints is a float if the exponent is negative.
            if sign == -1:
                return (base * 1.0) ** exponent
            return follower().helpers.choose(exponent < 0, lambda: (base * 1.0) ** exponent, lambda: _power(*operands))
        if counts:  # Python's bools are ints.
            operands = tuple(
                item.astype(int) if getattr(item, "dtype", None) is dtypes.bool_ else item for item in operands
            )
        result = TABLE[name](*operands)
        if converted := _from_arrays(operands):
            check_as_python(special, operands, result)
        if isinstance(result, tuple):
            return tuple(weakened(part, converted) for part in result)
        result = weakened(result, converted)
        result.weak.is_modest = converted and result.dtype == dtypes.int64 and stays_modest(special, operands)
        return result

    return method


def _power(base: Any, exponent: Any) -> Any:
    """Of Python's ints, where the exponent is known not to be negative."""
    result = TABLE["power"](base, TABLE["maximum"](exponent, 0))
    check_as_python("pow", (base, exponent), result)
    return weakened(result)


def _from_arrays(operands: tuple[Any, ...]) -> bool:
    """Whether a number came from `float(x)` or the like. The parameters of transforms and loops act as JAX's do."""
    return any(type(x) is Tracer and x.weak and x.weak.converted for x in operands)


def _is_two(x: Any) -> bool:
    number = as_operand(x) if is_number(x) else None
    return kind_of(number) is int and type(number) is not Weak and static(x) == 2


def _is_arithmetic(x: Any) -> bool:
    return isinstance(x, int | float | complex | list | tuple | range) or is_array(x) or _is_array_like(x)


def _is_array_like(x: Any) -> bool:
    """Whether NumPy's operators would take this instance of the user's class, and not leave it to its own."""
    kind = type(x)
    if not issubclass(kind, StandIn):
        return False
    if hasattr(kind, "__array_ufunc__"):
        return kind.__array_ufunc__ is not None
    return hasattr(kind, "__array__") and not hasattr(kind, "__array_priority__")


def _in_place(special: str, name: str) -> Callable[..., Any]:
    def method(x: Any, other: Any) -> Any:
        if (type(x) is Tracer and (x.scalar or x.immutable)) or runs_ported_code(sys._getframe(1)):
            return getattr(operator, f"__{special}__")(x, other)
        if is_opaque(other) and type(x) is Tracer:
            return operate(f"i{special}", (x, other), other)
        if type(x) is RunTimeSlice:
            return x.updated(TABLE[name], other)
        return _update_selection(x, name, other) if type(x) is Selection else TABLE[name](x, other, out=x)

    return method


@located
def _update_selection(x: Selection, name: str, other: Any) -> Any:
    result = TABLE[name](x, other)
    if not isinstance(result, Selection) or x.viewed:
        TABLE[name](x.as_tracer(), other, out=x.as_tracer())
    elif can_cast(result.dtype, x.dtype, "same_kind"):
        x.full = convert(result.full, x.dtype)
    else:
        raise DTypeError(f"Cannot cast the result of `{name}` from {result.dtype} to {x.dtype} by rule 'same_kind'.")
    return x


def _function_name(function: Any) -> str:
    module = function.__module__.removeprefix("numpy").removeprefix(".")
    return f"{module}.{function.__name__}" if module else function.__name__


def entry_for(theirs: Any) -> Any:
    """What stands, in a trace, for a function or ufunc of NumPy's or SciPy's."""
    name = theirs.__name__
    if isinstance(theirs, np.ufunc):
        name = name if getattr(np, name, None) is theirs else f"scipy.special.{name}"
        if name not in TABLE and name.startswith("scipy.") and "scipy.special.*" in TABLE:
            return functools.partial(TABLE["scipy.special.*"], theirs)
    else:
        name = _function_name(theirs)
    return TABLE.get(name) or untraceable(name, theirs)


def _array_ufunc(_: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    active_frame()
    entry = entry_for(ufunc)
    if method != "__call__":
        entry = getattr(entry, method, None) or untraceable(f"{ufunc.__name__}.{method}", getattr(ufunc, method))
    return entry(*args, **kwargs)


def _size_ufunc(size: Size, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    """A size that meets NumPy's numbers in the traced function is traced. Shape rules and lowering get its value."""
    if size.sizes.are_numbers:
        return _array_ufunc(size, ufunc, method, *args, **kwargs)
    return getattr(ufunc, method)(*[x.specialise() if type(x) is Size else x for x in args], **kwargs)


def _array_function(_: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    active_frame()
    return entry_for(function)(*args, **kwargs)


def _array_namespace(_: Any, api_version: str | None = None) -> Any:
    if api_version not in (None, *(f"{year}.12" for year in range(2021, 2026))):
        raise ShapeError(f"Version {api_version!r} of the array API standard is not supported.")
    return importlib.import_module("cinn.numpy")  # The protocol hands users the public module.


def _array(x: Tracer, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    array = np.asarray(known_array(x, "Code that cinn does not follow, in making a real NumPy array,"), dtype)
    return array.copy() if copy else array


def _getattr(x: Any, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if type(x) is Tracer and x.weak and name == "conjugate":
        return lambda: x if x.weak.python_type is not complex else _python_or_graph(complex.conjugate, "conj", x)
    scalar = type(x) is Tracer and x.scalar and not hasattr(np.ndarray, name)
    if scalar and hasattr(x.weak.python_type if x.weak else x.dtype.type, name):  # such as `is_integer`
        return getattr(static(x), name)
    if name == "at":
        active_frame().trace.needs_tracers = True
    if entry := TABLE.get(f"ndarray.{name}"):
        return entry(x) if name == "at" or not callable(getattr(np.ndarray, name, len)) else functools.partial(entry, x)
    if name in _LIKE_FUNCTIONS:
        return functools.partial(TABLE.get(name) or untraceable(name, getattr(np, name)), x)
    if type(x) is RunTimeSlice:
        return getattr(x.as_tracer(), name)
    if type(x) is Selection:
        return operator.mul(x.count(), x.width) if name == "size" else getattr(x.as_tracer(), name)
    if name == "at":
        raise MissingError(f"`ndarray.{name}` is not supported on traced values.", user_location())
    if hasattr(np.ndarray, name):
        call = untraceable(
            f"ndarray.{name}", functools.partial(member, name), Effect.ACT if name in _FILING else Effect.PURE
        )
        return functools.partial(call, x) if callable(getattr(np.ndarray, name)) else call(x)
    raise AttributeError(f"A traced array has no attribute {name!r}.")


def _only_element(x: Tracer, need: str) -> Any:
    if isinstance(x.weak, PythonScalar):
        return static(x)
    if x.size != 1:
        raise ShapeError(f"{need} needs one element, but {x!r} has {x.size}.", advice="Use .any() or .all().")
    return (concrete if x.dtype in dtypes.INEXACT else decided)(x.read(), need).item()


def _looking(method: Callable[[Tracer], Any]) -> Callable[[Tracer], Any]:
    """For a method that needs the one element. It is fetched before an operation begins, where a stage can end."""
    inner = located(method)

    def call(x: Tracer) -> Any:
        trace, is_computed = active_frame().trace, not isinstance(x.weak, PythonScalar) and is_certainly(x.size, 1)
        if is_computed and trace.script.in_stages and not is_known(x.read(), False) and can_cut_for(x.read()):
            x = x if x.scalar else Tracer(x.read())
            array = trace.outside.look(x.read(), _need())
            trace.known[x.read()] = array
        return trace.outside.handed_over(inner(x))

    return call


def _need() -> str:
    location = user_location()
    word = location.text.partition(" ")[0] if location else ""
    return f"`{word}`" if word in ("if", "elif", "while", "assert") else "A truth test"


def _bool(x: Any) -> bool:
    is_number = not isinstance(x.weak, PythonScalar) and x.dtype != dtypes.bool_
    return bool(_truth(x != 0 if is_number and is_certainly(x.size, 1) else x))


@_looking
def _truth(x: Tracer) -> bool:
    if isinstance(x.weak, PythonScalar):
        return bool(static(x if x.weak.python_type is bool else in_python(bool, x)))
    return bool(_only_element(x, _need()))


@located
def _int(x: Tracer) -> int:
    if isinstance(x.weak, PythonScalar):
        return int(static(in_python(int, x)))
    return int(_only_element(x, "`int`"))


@_looking
def _index(x: Tracer) -> int:
    if x.dtype not in dtypes.INTEGER | (dtypes.BOOL if x.weak else set()) or x.shape:
        raise DTypeError(f"{x!r} cannot be used as an integer.")
    return int(_only_element(x, "A size, a count or an index of a Python sequence"))


def _inexact(kind: type) -> Callable[[Tracer], Any]:
    def method(x: Tracer) -> Any:
        if x.size != 1:
            raise DTypeError(f"{x!r} cannot be converted to a Python {kind.__name__}.")
        return kind(static(x) if x.weak else known_array(x, f"`{kind.__name__}`").item())

    return located(method)


def _rounded_as_python(x: Any, scale: float) -> Any:
    """Python rounds the exact product, so where `x * scale` only seems to be a tie, its rounding error decides."""

    def halves(a: Any) -> tuple[Any, Any]:
        high = a * 134217729.0 - (a * 134217729.0 - a)
        return high, a - high

    (a, b), (c, d), scaled = halves(x), halves(scale), x * scale
    error = a * c - scaled + a * d + b * c + b * d
    nudge = TABLE["where"](abs(scaled) % 1 == 0.5, 0.25 * TABLE["sign"](error), -0.0)
    return TABLE["where"](abs(scaled) < 2.0**52, TABLE["rint"](scaled + nudge) / scale, x)


def _rounding(python: Callable[..., Any], name: str) -> Callable[..., Any]:
    def method(x: Tracer, *digits: Any) -> Any:
        if (result := in_python(python, x, *static(digits))) is not NotImplemented:
            return result
        if digits and x.weak and x.weak.python_type is float and 0 < static(digits[0]) <= 22:
            return weakened(_rounded_as_python(x.astype(float), 10.0 ** static(digits[0])))
        if digits:
            return weakened(TABLE["round"](x, *digits)) if x.weak else TABLE["round"](x, *digits)
        return weakened(as_python_int(TABLE[name](x) if x.dtype in dtypes.FLOAT else x))

    return method


@located
def _len(x: Tracer) -> int:
    if not x.shape:
        raise DTypeError("A scalar has no length and cannot be iterated over.")
    return operator.index(x.shape[0])


def _iter(x: Tracer) -> Iterator[Any]:
    return (x[number] for number in range(_len(x)))


def _hash(x: Tracer) -> int:
    if not x.scalar:
        raise TypeError("unhashable type: 'numpy.ndarray'")
    return hash(_only_element(x, "A key of a dict or set"))


def _format(x: Tracer, spec: str) -> str:
    """A number in a string may steer the program, so it is the real one where that is known."""
    if current_frame.get() and x.storage.frame.open and can_look_at(x.read()):
        if isinstance(x.weak, PythonScalar):
            return x.weak.formatted(spec)
        array = concrete(x.read(), "Formatting")
        return format(array.item() if x.weak else array[()] if x.scalar else array, spec)
    if (frame := current_frame.get()) and frame.region and not is_ours(sys._getframe(1).f_code.co_filename):
        concrete(x.read(), "Formatting")
    return repr(x)


def _part(name: str) -> property:
    return property(lambda x: lookup(name)(x), lambda x, value: lookup(name)(x).__setitem__(..., value))


def _deep_copy(x: Tracer, _: Any) -> Any:
    follower().note_identities()  # What is one array in the original is one array in the copy.
    return copy.copy(x)


def _refuse_pickling(x: Tracer, _: int) -> None:
    refuse(f"{x!r} has no data to pickle.")


@located
def _assign_shape(x: Tracer, shape: Any) -> None:
    if x.scalar:
        raise AttributeError("The shape of a scalar cannot be assigned.")
    sizes = x.reshape(shape).shape
    x.become_reshaped(IndexMap.of(lambda source: layout.reshape(source, sizes), x.read().type))


def _handing_over(method: Callable[..., Any]) -> Callable[..., Any]:
    """A key may need a look at a value, after which Python may have to take the call over."""

    def call(*args: Any) -> Any:
        trace = active_frame().trace
        if trace.flow.has_choices:
            args = (args[0], as_indices(args[1]), *args[2:])
            if issubclass(type(args[-1]), Varying) and len(args) == 3:
                return args[-1].apply(functools.partial(method, *args[:2]), args[0])
        result, outside = method(*args), trace.outside
        is_due = outside.is_due and not is_ours(sys._getframe(1).f_code.co_filename)
        return outside.handed_over(result) if is_due else result

    return call


def _forwarded(special: str) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: getattr(x.as_tracer(), special)(*args, **kwargs)


def _install() -> None:
    shared: dict[str, Any] = {
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__array_namespace__": _array_namespace,
        "__getattr__": _getattr,
        "__divmod__": _operator("divmod", "divmod"),
        "__rdivmod__": _operator("divmod", "divmod", reflected=True),
        "real": _part("real"),
        "imag": _part("imag"),
    }
    for special, name in (_ARITHMETIC | _COMPARISONS | _UNARY).items():
        shared[f"__{special}__"] = _operator(special, name)
    for special, name in _ARITHMETIC.items():
        shared[f"__r{special}__"] = _operator(special, name, reflected=True)
        shared[f"__i{special}__"] = _in_place(special, name)
    sized: dict[str, Any] = {
        "__array__": _array,
        "__getitem__": _handing_over(subscripts.getitem),
        "__setitem__": _handing_over(subscripts.setitem),
        "__len__": _len,
        "__iter__": _iter,
        "__bool__": _bool,
        "__int__": _int,
        "__float__": _inexact(float),
        "__complex__": _inexact(complex),
    }
    own: dict[str, Any] = {
        "shape": vars(Tracer)["shape"].setter(_assign_shape),
        "flat": property(lambda x: TABLE["ndarray.flat"](x), lambda x, new: x.flat.__setitem__(slice(None), new)),
        "__index__": _index,
        "__hash__": _hash,
        "__format__": _format,
        "__str__": functools.partialmethod(_format, ""),
        "__contains__": lambda x, item: bool((x == item).any()),
        "__copy__": lambda x: x if x.scalar else TABLE["copy"](x),
        "__deepcopy__": _deep_copy,
        "__reduce_ex__": _refuse_pickling,
        "__round__": _rounding(round, "rint"),
        "__floor__": _rounding(math.floor, "floor"),
        "__ceil__": _rounding(math.ceil, "ceil"),
        "__trunc__": _rounding(math.trunc, "trunc"),
    }
    for name, method in (shared | sized | own).items():
        setattr(Tracer, name, method)
    for name, method in (
        shared | {special: _forwarded(special) for special in sized if special != "__getitem__"}
    ).items():
        setattr(Selection, name, method)
    for name, method in (shared | {special: _forwarded(special) for special in sized if "item" not in special}).items():
        setattr(RunTimeSlice, name, method)
    Size.__array_ufunc__ = _size_ufunc  # type: ignore[attr-defined]


_install()
