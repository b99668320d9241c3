"""Proxies for instances of the user's classes: attributes pass through the reader, and methods are traced copies."""

from __future__ import annotations

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import keyword
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from cinn.tracer.capture.callees import facts, is_callee
from cinn.tracer.capture.current import active_reader
from cinn.tracer.capture.ownership import Role, is_users, is_users_function
from cinn.tracer.core.callouts import CallOut
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.interfaces import StandIn
from cinn.tracer.core.operands import static
from cinn.tracer.core.pytrees import CUSTOM_NODES
from cinn.tracer.dispatch.fallback import call_out

if TYPE_CHECKING:
    from cinn.tracer.capture.reader import Reader

ABSENT: Any = object()
_NOT_FORWARDED = {
    *("__init__", "__new__", "__del__", "__getattribute__", "__getattr__", "__setattr__", "__delattr__"),
    *("__init_subclass__", "__class_getitem__", "__set_name__", "__get__", "__set__", "__post_init__"),
}
_HEAP_TYPE = 1 << 9
LRU_CACHE: Any = type(functools.lru_cache(len))


def can_proxy(cls: type) -> bool:
    """Whether all the state of an instance is in attributes, and its class is one that is followed."""
    if cls in (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList):
        return True
    if issubclass(cls, enum.Enum | BaseException | type) or cls.__module__.partition(".")[0] == "cinn":
        return False
    in_python = all(_is_in_python(base) or base is types.SimpleNamespace for base in cls.__mro__[:-1])
    return in_python and cls is not object and (is_users(cls.__module__) or dataclasses.is_dataclass(cls))


def _is_in_python(cls: type) -> bool:
    compiled = types.WrapperDescriptorType in map(type, vars(cls).values())  # Cython's classes are on the heap too.
    return bool(cls.__flags__ & _HEAP_TYPE) and not compiled


def is_node(cls: type) -> bool:
    return cls in CUSTOM_NODES or dataclasses.is_dataclass(cls)


def _find(classes: Iterable[type], name: str) -> tuple[type | None, Any]:
    return next(((cls, vars(cls)[name]) for cls in classes if name in vars(cls)), (None, ABSENT))


def attribute_names(instance: Any) -> list[str]:
    slots = (
        name
        for cls in type(instance).__mro__
        for name, found in vars(cls).items()
        if isinstance(found, types.MemberDescriptorType) and not name.endswith("__") and hasattr(instance, name)
    )
    return [*getattr(instance, "__dict__", ()), *slots]


def attribute_of(source: str, name: str) -> str:
    plain = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    return f"{source}.{name}" if plain else f"getattr({source}, {name!r})"


class State:
    """What lies behind a proxy. An object made in the trace has nothing behind it but its class."""

    source: str | None = None  # the script's name for the real object

    def __init__(self, reader: Reader, cls: type) -> None:
        self.reader, self.cls = reader, cls
        self.fetched: dict[str, Any] = {}

    def names(self) -> list[str]:
        return []

    def fetch(self, name: str) -> Any:
        return ABSENT

    def identity(self) -> Any:
        return self


class Outside(State):
    def __init__(self, reader: Reader, real: Any, source: str, about: str, role: Role) -> None:
        super().__init__(reader, type(real))
        self.real, self.source, self.about = real, source, about
        self.role = role if is_node(self.cls) else min(role, Role.STATE)
        self._names = attribute_names(real)

    def names(self) -> list[str]:
        script, names = self.reader.script, self._names
        script.require(f"{script.pin(attribute_names)}({self.source}) == {script.pin(names)}", self.about)
        return names

    def fetch(self, name: str) -> Any:
        assert self.source is not None
        script, about = self.reader.script, f"the attribute `{name}` of {self.about}"
        found = getattr(self.real, name, ABSENT)
        if found is ABSENT:
            script.require(f"not hasattr({self.source}, {name!r})", about)
            return ABSENT
        return self.reader.read(found, script.let(attribute_of(self.source, name)), about, self.role)

    def identity(self) -> Any:
        self.reader.script.require(f"{self.source} is {self.reader.script.pin(self.real)}", self.about)
        return self.real


_own = object.__getattribute__


class Proxy(StandIn):
    """Its own `__dict__` holds the attributes that have been read or assigned."""

    __slots__ = ("__dict__", "__weakref__", "_cinn_state")

    def __getattribute__(self, name: str) -> Any:
        state, held = state_of(self), _own(self, "__dict__")
        if name == "__class__":
            caller = sys._getframe(1)
            if is_callee(caller):
                return state.reader.callee(state.cls)
            if "__class__" in caller.f_code.co_names:
                state.reader.watcher.whole_class(state.cls)
            return state.cls
        if name == "__dict__":
            ordered = {key: stored(self, key) for key in [*state.names(), *held]}
            held.clear()
            held.update({key: item for key, item in ordered.items() if item is not ABSENT})
            return held
        owner, found = _find(state.cls.__mro__, name)
        if name in held and not _takes_assignments(found):
            return held[name]
        if name in _OWN_METHODS and (owner is None or owner is object):
            return _own(self, name)
        if owner is not None and _is_behaviour(found) and not _shadowed(state, name, found):
            _guard_unhidden(state, owner, name)
            return bound(state.reader, owner, name, self, state.cls)
        if type(state) is not State or owner is None or isinstance(found, types.MemberDescriptorType):
            owner, _ = _find(state.cls.__mro__, "__getattr__")
            if owner and found is ABSENT and name not in state.names():
                return bound(state.reader, owner, "__getattr__", self, state.cls)(name)
            if (item := stored(self, name)) is ABSENT:
                raise AttributeError(f"{state.cls.__name__!r} object has no attribute {name!r}")
            return item
        _guard_unhidden(state, owner, name)
        return bound(state.reader, owner, name, self, state.cls)

    def __setattr__(self, name: str, value: Any) -> None:
        state = state_of(self)
        owner, setter = _find(state.cls.__mro__, "__setattr__")
        if isinstance(setter, types.FunctionType):
            assert owner is not None
            bound(state.reader, owner, "__setattr__", self, state.cls)(name, value)
        else:
            assign(self, name, value)

    def __delattr__(self, name: str) -> None:
        state = state_of(self)
        _, found = _find(state.cls.__mro__, name)
        if isinstance(found, property) and found.fdel:
            state.reader.callable(found.fdel)(self)
            return
        if stored(self, name) is ABSENT:
            raise AttributeError(name)
        del _own(self, "__dict__")[name]

    def __eq__(self, other: object) -> bool:
        theirs = state_of(other).identity() if issubclass(type(other), Proxy) else other
        return self is other or state_of(self).identity() is theirs

    def __hash__(self) -> int:
        return object.__hash__(state_of(self).identity())

    def __repr__(self) -> str:
        return f"<{state_of(self).cls.__qualname__} object in a trace>"

    def __copy__(self) -> Any:
        return local_proxy(state_of(self).reader, state_of(self).cls, vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        state_of(self).reader.note_identities()
        twin = memo[id(self)] = local_proxy(state_of(self).reader, state_of(self).cls, {})
        _own(twin, "__dict__").update({name: copy.deepcopy(item, memo) for name, item in vars(self).items()})
        return twin

    def snapshot(self) -> Any:
        """A real instance with the attributes that this one has now."""
        return instance_of(state_of(self).cls, vars(self))


_OWN_METHODS = {"__copy__", "__deepcopy__", "__eq__", "__hash__", "__repr__", "__setattr__", "__delattr__"}


def class_of(thing: Any) -> type:
    """The class that `thing` appears to have. Asking a proxy for its `__class__` would guard the whole class."""
    cls: type = state_of(thing).cls if issubclass(type(thing), Proxy) else thing.__class__
    return cls


def state_of(proxy: Any) -> State:
    return _own(proxy, "_cinn_state")


def stored(proxy: Proxy, name: str) -> Any:
    state, held = state_of(proxy), _own(proxy, "__dict__")
    if name not in held and name not in state.fetched:
        state.fetched[name] = state.fetch(name)
        if state.fetched[name] is not ABSENT:
            held[name] = state.fetched[name]
    return held.get(name, ABSENT)


def assign(proxy: Proxy, name: str, value: Any) -> None:
    state = state_of(proxy)
    owner, found = _find(state.cls.__mro__, name)
    if not _takes_assignments(found):
        _own(proxy, "__dict__")[name] = value
    elif not isinstance(found, property):
        assert owner is not None
        _descriptor(state.reader, owner, name).__set__(proxy, value)
    elif found.fset is None:
        raise AttributeError(f"property {name!r} of {state.cls.__name__!r} object has no setter")
    else:
        state.reader.callable(found.fset)(proxy, value)


def held(proxy: Proxy) -> dict[str, Any]:
    """The attributes that have been read or assigned so far."""
    return _own(proxy, "__dict__")


def refill(container: Any, items: Any) -> Any:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)
    return container


def changes(proxy: Proxy) -> dict[str, Any]:
    """The attributes that were assigned, with ABSENT for those that were deleted."""
    fetched, held = state_of(proxy).fetched, _own(proxy, "__dict__")
    now = dict.fromkeys(fetched, ABSENT) | held
    return {name: item for name, item in now.items() if item is not fetched.get(name, ABSENT)}


def _is_behaviour(found: Any) -> bool:
    stores = isinstance(found, types.MemberDescriptorType | types.GetSetDescriptorType)
    return hasattr(type(found), "__get__") and not stores


def _takes_assignments(found: Any) -> bool:
    stores = isinstance(found, types.MemberDescriptorType | types.GetSetDescriptorType)
    return hasattr(type(found), "__set__") and not stores


def _descriptor(reader: Reader, owner: type, name: str) -> Any:
    """A descriptor of the user's own, as a proxy, so that its methods are followed."""
    source = reader.script.let(f"{reader.script.pin(owner)}.__dict__[{name!r}]")
    return reader.read(vars(owner)[name], source, f"`{owner.__name__}.{name}`")


def _guard_unhidden(state: State, owner: type, name: str) -> None:
    """Neither a subclass nor the instance may gain an attribute that hides the one of `owner`."""
    script, about = state.reader.script, f"`{state.cls.__name__}.{name}`"
    for cls in state.cls.__mro__[: state.cls.__mro__.index(owner)]:
        script.require(f"{name!r} not in {script.pin(vars(cls))}", about)
    can_hide = not name.endswith("__") and not _takes_assignments(vars(owner)[name])
    if can_hide and isinstance(state, Outside) and hasattr(state.real, "__dict__"):
        script.require(f"{name!r} not in {state.source}.__dict__", about)


def _shadowed(state: State, name: str, found: Any) -> bool:
    """Whether the instance has an attribute of its own that hides the class's."""
    if _takes_assignments(found):
        return False
    return isinstance(state, Outside) and name in getattr(state.real, "__dict__", ())


def bound(reader: Reader, owner: type, name: str, instance: Any, cls: type) -> Any:
    """What the attribute `name` of the class `owner` gives for `instance`, which is a proxy or None."""
    found, script = vars(owner)[name], reader.script
    source, about = script.let(f"{script.pin(owner)}.__dict__[{name!r}]"), f"`{owner.__name__}.{name}`"
    if not _is_behaviour(found):
        return found if name.endswith("__") else reader.read(found, source, about)
    script.require(f"{source} is {script.pin(found)}", about)
    if isinstance(found, staticmethod):
        return reader.callable(found.__func__)
    if isinstance(found, classmethod):
        code = getattr(found.__func__, "__code__", None)
        if code and facts(code).compares_identities:  # `cls is Base` needs the real class.
            reader.watcher.whole_class(cls)
            return types.MethodType(reader.callable(found.__func__), cls)
        return types.MethodType(reader.callable(found.__func__), reader.callee(cls))
    if instance is None:
        return reader.callable(found) if isinstance(found, types.FunctionType) else found
    if isinstance(found, property) and found.fget:
        return reader.callable(found.fget)(instance)
    if isinstance(found, functools.cached_property):
        if real := state_of(instance).source:
            script.require(f"{name!r} not in vars({real})", about)
        return _own(instance, "__dict__").setdefault(name, reader.callable(found.func)(instance))
    if isinstance(found, types.FunctionType | LRU_CACHE):
        return types.MethodType(reader.callable(found), instance)
    if isinstance(found, functools.partialmethod):
        args, keywords = reader.read(
            (found.args, found.keywords), script.let(f"{source}.args, {source}.keywords"), about
        )
        return functools.partial(reader.callable(found.func), instance, *args, **keywords)
    if isinstance(found, functools.singledispatchmethod) and isinstance(found.func, types.FunctionType):
        return reader.dispatcher(found.dispatcher, instance)
    if name == "__setattr__":
        return functools.partial(assign, instance)
    if can_proxy(type(found)):
        return _descriptor(reader, owner, name).__get__(instance, cls)
    return found.__get__(instance if owner is not types.SimpleNamespace else Proxy.snapshot(instance), cls)


@functools.lru_cache(256)
def _proxy_class(cls: type, node: bool, sizes: tuple[int, ...]) -> type:
    """Python looks special methods up on the type, so each of the user's classes has a proxy class of its own.

    It has another once `sizes`, the numbers of the attributes of it and its bases, show that it has gained one.
    """

    def forwarded(name: str) -> Callable[..., Any]:
        if name in ("__bool__", "__float__", "__int__", "__complex__"):  # Python insists on a real number.
            return lambda self: static(getattr(self, name)(), f"`{name}`")
        return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)

    members: dict[str, Any] = {"__slots__": (), "stands_for_node": node, "__hash__": Proxy.__hash__}
    for base in reversed(cls.__mro__[:-1]):
        for name, found in vars(base).items():
            if not name.startswith("__") or not name.endswith("__") or name in _NOT_FORWARDED:
                continue
            if name in ("__dataclass_fields__", "__match_args__", "__array_priority__") or found is None:
                members[name] = found
            elif _is_behaviour(found) and not isinstance(found, property):
                members[name] = forwarded(name)
    return type(cls.__name__, (Proxy,), members)


def make_proxy(state: State) -> Any:
    script, bases = state.reader.script, state.cls.__mro__[:-1]
    for base in bases:
        script.require(f"len({script.pin(vars(base))}) == {len(vars(base))}", f"the class `{base.__name__}`")
    proxy: Any = object.__new__(_proxy_class(state.cls, is_node(state.cls), tuple(len(vars(x)) for x in bases)))
    object.__setattr__(proxy, "_cinn_state", state)
    return proxy


def local_proxy(reader: Reader, cls: type, attributes: dict[str, Any]) -> Any:
    proxy = make_proxy(State(reader, cls))
    _own(proxy, "__dict__").update(attributes)
    return proxy


def instance_of(cls: type, attributes: dict[str, Any]) -> Any:
    instance: Any = (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object).__new__(cls)
    for name, item in attributes.items():
        object.__setattr__(instance, name, item)
    return instance


class UserClass:
    """One of the user's classes, where it is called or has an attribute read."""

    def __init__(self, reader: Reader, cls: type) -> None:
        object.__setattr__(self, "_cinn_state", State(reader, cls))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        cls = state.cls
        if not state.reader.trace.root.open:
            return call_out(CallOut(cls.__name__, cls, args, kwargs))
        if not can_proxy(cls) or cls.__new__ is not object.__new__ or type(cls).__call__ is not type.__call__:
            state.reader.watcher.whole_class(cls)
            made = cls(*args, **kwargs)
            return tuple.__new__(state.reader.tuple_class(cls), made) if is_plain_tuple(made, cls) else made
        object.__new__(cls)  # An abstract class raises here.
        proxy = local_proxy(state.reader, cls, {})
        proxy.__init__(*args, **kwargs)
        return proxy

    def __getattribute__(self, name: str) -> Any:
        state = state_of(self)
        owner, _ = _find(state.cls.__mro__[:-1], name)
        if issubclass(state.cls, enum.Enum):
            state.reader.watcher.whole_class(state.cls)
        if owner is None or name in ("__dict__", "__class__", "__new__") or issubclass(state.cls, enum.Enum):
            return getattr(state.cls, name)
        _guard_unhidden(state, owner, name)
        return bound(state.reader, owner, name, None, state.cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if not state_of(self).reader.trace.root.open:
            setattr(state_of(self).cls, name, value)
        elif getattr(self, name, ABSENT) is not value:  # `+=` on an array assigns that very array.
            state_of(self).reader.refuse_global(f"{state_of(self).cls.__name__}.{name}")

    def __eq__(self, other: object) -> bool:
        return state_of(self).cls is (state_of(other).cls if type(other) is UserClass else other)

    def __hash__(self) -> int:
        return hash(state_of(self).cls)

    def __getitem__(self, key: Any) -> Any:
        found = state_of(self).cls[key]  # type: ignore[index]
        return self if typing.get_origin(found) is state_of(self).cls else found

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, state_of(self).cls)


def is_plain_tuple(thing: Any, cls: type) -> bool:
    """Whether it is an instance of `cls` that holds nothing but its items."""
    return type(thing) is cls and isinstance(thing, tuple) and not getattr(thing, "__dict__", None)


class _FollowedMember:
    def __init__(self, cls: type, owner: type, name: str) -> None:
        self.cls, self.owner, self.name = cls, owner, name

    def __get__(self, instance: Any, _: Any = None) -> Any:
        if current_frame.get() is None:
            return vars(self.owner)[self.name].__get__(instance, self.cls)
        return bound(active_reader(), self.owner, self.name, instance, self.cls)


@functools.lru_cache(256)
def followed_tuple(cls: type) -> type:
    """A subclass of a tuple class whose methods are traced copies, or the class itself if it has no such methods."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        for name, found in vars(base).items():
            function = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
            if type(function) is types.FunctionType and is_users_function(function) and name not in _NOT_FORWARDED:
                members[name] = _FollowedMember(cls, base, name)
    if not members or type(cls) is not type or cls in CUSTOM_NODES:
        return cls
    return type(cls.__name__, (cls,), {**members, "__slots__": (), "__class__": cls, "__module__": cls.__module__})


class Super:
    """Stands for `super`, so that the methods that it finds are followed too."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __call__(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        start, instance = args
        if type(instance) is not UserClass and not issubclass(type(instance), Proxy):
            return super(start, instance)
        return _Parents(start, instance)


class _Parents:
    def __init__(self, start: type, instance: Any) -> None:
        self.arguments = start, instance

    def __getattribute__(self, name: str) -> Any:
        start, instance = _own(self, "arguments")
        state = state_of(instance)
        owner, _ = _find(state.cls.__mro__[state.cls.__mro__.index(start) + 1 :], name)
        if owner is None:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        return bound(state.reader, owner, name, None if type(instance) is UserClass else instance, state.cls)
