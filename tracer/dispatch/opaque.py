"""Stand-ins for objects that the trace cannot look into. Each attribute, method and operator is a call-out."""

from __future__ import annotations

import copy
import enum
import functools
import math
import operator
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from cinn.tracer.core.callouts import CallOut, Effect
from cinn.tracer.core.frames import active_frame, current_frame
from cinn.tracer.core.interfaces import Opaque
from cinn.tracer.core.operands import static
from cinn.tracer.dispatch import mixing
from cinn.tracer.dispatch.facts import Facts, facts_of, package_of, real_of
from cinn.tracer.dispatch.fallback import call_out

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_function__", "__array_priority__", "__copy__", "__deepcopy__")
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType)
_METHODS += (classmethod, staticmethod, types.ClassMethodDescriptorType)  # type: ignore[assignment]


class _End(enum.Enum):
    OF_ITEMS = 0


class _Foreign(Opaque):
    __slots__ = ("__weakref__", "_value")


def opaque(facts: Facts) -> Any:
    """A stand-in with the special methods that the real object has."""
    facts.package = facts.package or package_of(facts.cls)
    if is_generator(facts.cls):
        facts.effect = Effect.DRAW
    if frame := current_frame.get():
        frame.trace.has_opaques = True
    made: Any = object.__new__(_class_for(facts.cls, _Foreign))
    object.__setattr__(made, "_value", facts)
    return made


def constant(thing: Any, name: str, effect: Effect = Effect.ACT, package: str = "") -> Any:
    """For a thing that is the same in every call, such as a library's function."""
    return opaque(Facts(thing, type(thing), name, None, effect, package or package_of(thing)))


def settle(stand_in: Any, real: Any) -> None:
    """Makes a tracer, or another of our stand-ins, one for `real` from now on."""
    kinds: tuple[Any, Any] = type(real), type(stand_in)
    vars(object)["__class__"].__set__(stand_in, _class_for(*kinds))
    object.__setattr__(stand_in, "_value", Facts(real, type(real), "an object"))


def is_generator(cls: type) -> bool:
    return issubclass(cls, random.Random) or cls.__module__.startswith(("numpy.random", "cupy.random"))


def use(x: Any, what: str, function: Any, *args: Any, effect: Effect = Effect.READ, **kwargs: Any) -> Any:
    """`function(*args)`, as a call-out that is about the opaque object `x`."""
    facts = facts_of(x)
    name, package = f"{what} of {facts.name}", facts.package if effect is not Effect.ACT or facts.is_tainted else ""
    return call_out(CallOut(name, function, args, kwargs, effect, package, effect is not Effect.ACT), folds=False)


def _attribute(x: Any, name: str) -> Any:
    facts = facts_of(x)
    if name == "__class__":
        return facts.cls
    if name in _PROTOCOLS:
        return object.__getattribute__(x, name)
    if current_frame.get() is None:
        return getattr(real_of(x), name)
    is_class = issubclass(facts.cls, type) and facts.source is None
    homes = facts.value.__mro__ if is_class else facts.cls.__mro__
    member = next((vars(home)[name] for home in homes if name in vars(home)), None)
    if isinstance(member, _METHODS) or type(member).__name__ == "cython_function_or_method":
        label = f"`{homes[0].__name__}.{name}`"
        method = Facts(None, types.MethodType, label, None, facts.effect, facts.package, owner=x, attribute=name)
        method.is_tainted = facts.is_tainted
        method.effect = Effect.DRAW if name == "rvs" else method.effect
        return opaque(method)
    if name.startswith("__") and name.endswith("__") and name != "__dict__":
        if facts.is_result or facts.owner is not None or not callable(facts.value):
            raise AttributeError(name)
        return getattr(facts.value, name)  # `inspect` and `functools` ask a function for its name and the like.
    return use(x, f"the attribute `{name}`", getattr, x, name)


def _call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
    facts = facts_of(x)
    if facts.attribute == "dot" and len(args) == 1 and mixing.must_be_traced(args):
        return facts.owner @ args[0]
    if facts.effect is Effect.PURE and facts.source is None and facts.owner is None:
        return call_out(CallOut(facts.name, facts.value, args, kwargs, Effect.PURE, facts.package))
    return call_out(CallOut(facts.name, x, args, kwargs, facts.effect, facts.package), folds=False)


def operate(special: str, operands: tuple[Any, ...], x: Any) -> Any:
    """An operator, one of whose operands is the opaque object `x`."""
    function = divmod if special == "divmod" else getattr(operator, f"__{special}__")
    if mixing.must_be_traced(operands):
        return mixing.operate(special, function, operands)
    writes = special[0] == "i" and special[1:] in _BINARY
    return use(x, "an operator", function, *operands, effect=Effect.ACT if writes else Effect.READ)


def _operator(special: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda x, *others: operate(special, (*others, x) if reflected else (x, *others), x)


def _applying(what: str, function: Any, effect: Effect = Effect.READ) -> Callable[..., Any]:
    return lambda x, *args: use(x, what, function, x, *args, effect=effect)


def _needed(what: str, function: Any) -> Callable[..., Any]:
    """For a special method from which Python takes only a real number or text."""
    return lambda x, *args: static(use(x, what, function, x, *args))


def _next(x: Any) -> Any:
    item = use(x, "the next item", next, x, _End.OF_ITEMS, effect=Effect.ACT)
    if item is _End.OF_ITEMS:
        raise StopIteration
    return item


def _enter(manager: Any) -> Any:
    return type(manager).__enter__(manager)


def _exit(manager: Any, *error: Any) -> Any:
    return type(manager).__exit__(manager, *error)


def _array(x: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    return use(x, "the elements", np.asarray, x, dtype, copy=copy)


def _array_ufunc(x: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    return use(x, f"`{ufunc.__name__}`", getattr(ufunc, method), *args, effect=Effect.ACT, **kwargs)


def _array_function(x: Any, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return use(x, f"`{function.__name__}`", function, *args, effect=Effect.ACT, **kwargs)


def _hash(x: Any) -> int:
    return hash(active_frame().trace.outside.constant(x) if current_frame.get() else real_of(x))


def _repr(x: Any) -> str:
    is_users = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] != "cinn"
    return static(use(x, "the text", repr, x)) if is_users else f"<{facts_of(x).name}>"


_ALWAYS: dict[str, Any] = {
    "__slots__": (),
    "__getattribute__": _attribute,
    "__setattr__": _applying("an assignment to an attribute", setattr, Effect.ACT),
    "__delattr__": _applying("the deletion of an attribute", delattr, Effect.ACT),
    "__array__": _array,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__array_priority__": 3000,
    "__copy__": _applying("a copy", copy.copy),
    "__deepcopy__": lambda x, _: use(x, "a copy", copy.deepcopy, x),
    "__repr__": _repr,
    "__str__": _needed("the text", str),
    "__format__": _needed("the text", format),
    **{f"__{name}__": _operator(name) for name in _COMPARISONS},
}
_IF_PRESENT: dict[str, Any] = {
    "__call__": _call,
    "__getitem__": _applying("an item", operator.getitem),
    "__setitem__": _applying("an assignment to an item", operator.setitem, Effect.ACT),
    "__delitem__": _applying("the deletion of an item", operator.delitem, Effect.ACT),
    "__contains__": _needed("a search", operator.contains),
    "__iter__": _applying("the items", iter),
    "__reversed__": _applying("the items", reversed),
    "__next__": _next,
    "__enter__": _applying("`with`", _enter, Effect.ACT),
    "__exit__": _applying("the end of `with`", _exit, Effect.ACT),
    "__len__": _needed("the length", len),
    "__bool__": _needed("the truth", bool),
    "__index__": _needed("the value", operator.index),
    "__fspath__": _needed("the path", lambda path: path.__fspath__()),
    "__instancecheck__": lambda x, thing: isinstance(thing, real_of(x)),
    "__round__": _applying("`round`", round),
    **{f"__{kind.__name__}__": _needed("the value", kind) for kind in (int, float, complex, bytes)},
    **{f"__{name}__": _applying(f"`{name}`", getattr(math, name)) for name in ("floor", "ceil", "trunc")},
    **{f"__{name}__": _operator(name) for name in (*_BINARY, "divmod", "neg", "pos", "abs", "invert")},
    **{f"__i{name}__": _operator(f"i{name}") for name in _BINARY},
}


@functools.lru_cache(512)
def _class_for(cls: type, base: type) -> type:
    names = {name for home in cls.__mro__ for name, member in vars(home).items() if member is not None}
    members = _ALWAYS | {name: method for name, method in _IF_PRESENT.items() if name in names}
    for name in (*_BINARY, "divmod"):
        if not names.isdisjoint((f"__{name}__", f"__r{name}__")):
            members[f"__r{name}__"] = _operator(name, reflected=True)
    for name in _BINARY if base is not _Foreign else ():  # A tracer's own would take a number for an array.
        members.setdefault(f"__i{name}__", _operator(name))
    if issubclass(cls, type):
        members["__getitem__"] = lambda x, _: x  # as in `Queue[int]()`
    if cls.__eq__ is object.__eq__:
        members["__eq__"] = lambda x, other: x is other or use(x, "the identity", operator.eq, x, other)
    members["__hash__"] = _hash if cls.__hash__ is not None else None
    return type(cls.__name__, (base,) if base is _Foreign else (base, Opaque), members)
