"""What the trace sees of libraries other than NumPy, CuPy and SciPy. Only what is known to be pure is traced."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from cinn.tracer.capture.callees import is_callee
from cinn.tracer.capture.objects import LRU_CACHE, attribute_of, can_proxy
from cinn.tracer.core import pytrees
from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.dispatch import opaque
from cinn.tracer.dispatch.facts import package_of
from cinn.tracer.dispatch.fallback import call_out

if TYPE_CHECKING:
    from cinn.tracer.capture.reader import Reader

# These hold no state, and work on stand-ins as they do on real things.
_TRANSPARENT = {
    *(
        "builtins",
        "operator",
        "functools",
        "itertools",
        "collections",
        "copy",
        "dataclasses",
        "typing",
        "types",
        "enum",
    ),
    *("abc", "numbers", "heapq", "bisect", "contextlib", "inspect", "weakref", "importlib", "traceback", "__future__"),
    *("typing_extensions", "optree", "ml_dtypes", "cinn", "math", "keyword"),
}
# Their functions are pure, but need real values.
_PURE = {"cmath", "json", "re", "struct", "string", "textwrap", "statistics", "fractions", "decimal", "unicodedata"}
# The exceptions in both, and in `sys`.
_ACTING = {"redirect_stdout", "redirect_stderr", "chdir", "open", "input", "load", "dump", "pack_into", "getcontext"}
_IN_THE_FRAME = {"_getframe", "exc_info", "exception", "intern", "getrecursionlimit"}
# Their instances never change.
_VALUES = {
    "fractions",
    "decimal",
    "re",
    "datetime",
    "uuid",
    "operator",
    "typing",
    "typing_extensions",
    "optree",
    "cinn",
}
_VALUE_CLASSES = (enum.Enum, BaseException, property, types.GenericAlias, types.UnionType, types.CodeType)
_VALUE_CLASSES += (np.finfo, np.iinfo, type(np.s_), types.NotImplementedType, dataclasses.Field)  # type: ignore[assignment]


def _home(thing: Any) -> str:
    """The package, where `_operator` counts as `operator`."""
    package = package_of(thing)
    return package.removeprefix("_") if package in sys.stdlib_module_names else package


def is_pure(module: str) -> bool:
    """Whether its functions, by and large, give results that depend on their arguments alone."""
    package = module.partition(".")[0].removeprefix("_")
    return package in {*_TRANSPARENT, *_PURE, "numpy", "scipy", "cupy"} and "random" not in module


def is_code(thing: Any) -> bool:
    """Whether it is a function, a class or a module, which the trace tells from others by its identity."""
    kinds = types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, np.ufunc, LRU_CACHE
    return isinstance(thing, kinds) or type(thing) in (types.MethodDescriptorType, types.WrapperDescriptorType)


def is_value(thing: Any) -> bool:
    kind = type(thing)
    return kind is object or issubclass(kind, _VALUE_CLASSES) or (_home(kind) in _VALUES and kind.__name__ != "Context")


def function(thing: Any) -> Any:
    home, name = _home(thing), getattr(thing, "__name__", "")
    if hasattr(thing, "__objclass__"):  # such as `str.upper`
        home = _home(thing.__objclass__)
    if (home in _TRANSPARENT and name not in _ACTING) or (home == "sys" and name in _IN_THE_FRAME):
        return thing
    effect = Effect.PURE if home in _PURE and name not in _ACTING else Effect.DRAW if home == "random" else Effect.ACT
    label = name if home in ("builtins", "io") else f"{getattr(thing, '__module__', None) or home}.{name}"
    return opaque.constant(thing, f"`{label}`", effect)


def class_stand_in(cls: type) -> Any:
    """What to call in place of a library's class. One that merely holds what it is given is called as it is."""
    is_holder = issubclass(cls, tuple | enum.Enum | BaseException) or cls in pytrees.CUSTOM_NODES or can_proxy(cls)
    return cls if is_holder or _home(cls) in ("fractions", "decimal") else function(cls)


class OutsideModule(types.ModuleType):
    """A library's module. What is read from it passes through the reader, as a global does."""

    def __init__(self, real: types.ModuleType, reader: Reader) -> None:
        super().__init__(real.__name__)
        vars(self).update(__wrapped__=real, _cinn_reader=reader)

    def __getattr__(self, name: str) -> Any:
        real, reader = self.__wrapped__, self._cinn_reader
        found, script = getattr(real, name), reader.script
        if not reader.trace.root.open:
            return found
        if isinstance(found, type):
            return reader.callee(found) if is_callee(sys._getframe(1)) else found
        if self.__name__.partition(".")[0] in _TRANSPARENT - {"builtins"} and inspect.isroutine(found):
            return function(found)
        source = script.let(attribute_of(script.pin(real), name), anew=True)
        return reader.read(found, source, f"`{self.__name__}.{name}`")

    def __setattr__(self, name: str, value: Any) -> None:
        call_out(CallOut(f"an assignment to `{self.__name__}.{name}`", setattr, (self.__wrapped__, name, value)))

    def __eq__(self, other: object) -> bool:
        return getattr(other, "__wrapped__", other) is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)
