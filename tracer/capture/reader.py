"""Brings an object from outside into the trace: arrays become inputs, code is copied, and the rest is guarded."""

from __future__ import annotations

import collections
import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError
from cinn.prim.core.ir import ArrayType
from cinn.prim.symbolic.sizes import Size
from cinn.tracer.capture import arrays, builtins, libraries, objects, outsiders, overlaps, weak
from cinn.tracer.capture.arrays import ArrayRead
from cinn.tracer.capture.functions import FunctionCopier, Globals, UserModule
from cinn.tracer.capture.journal import Journal
from cinn.tracer.capture.logs import Log
from cinn.tracer.capture.objects import Proxy, UserClass
from cinn.tracer.capture.ownership import Role, is_users, is_users_function
from cinn.tracer.capture.sequences import Integers, SizedRange
from cinn.tracer.capture.strategy import Strategy
from cinn.tracer.capture.watcher import Watcher, refuse_assignment
from cinn.tracer.core import pytrees
from cinn.tracer.core.callouts import CallOut
from cinn.tracer.core.frames import Trace, current_frame
from cinn.tracer.core.interfaces import Buffered, Opaque, Varying
from cinn.tracer.core.locations import is_ours, user_location
from cinn.tracer.core.operands import is_array, static
from cinn.tracer.core.scalars import DEFAULT_DTYPES, PythonScalar, equality, identical
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import opaque
from cinn.tracer.dispatch.facts import Facts
from cinn.tracer.dispatch.fallback import call_out
from cinn.tracer.dispatch.masks import Selection
from cinn.tracer.dispatch.slices import RunTimeSlice
from cinn.tracer.numpy.arrays.functional import Vectorized
from cinn.tracer.numpy.numerics.series import Series, is_series_class

_ATOMS = {type(None), str, bytes, range, slice, frozenset, type(Ellipsis), *DEFAULT_DTYPES}
_OURS = {Tracer, Size, Selection, RunTimeSlice, UserClass, UserModule, Log, Integers, SizedRange, weak.Reference}
_OURS |= {libraries.LibraryModule, outsiders.OutsideModule}


class ContainerRead(NamedTuple):
    real: Any
    source: str
    copy: Any
    items: list[Any]  # what the copy held at first
    about: str


def contents(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


class Reader:
    def __init__(self, trace: Trace, strategy: Strategy, helpers: Any) -> None:
        """`helpers` is the module that rewritten code calls."""
        self.helpers = helpers
        self.trace, self.script, self.strategy, self.shared = trace, trace.script, strategy, strategy.shared
        self.met_tuple_methods = self.has_traced_bools = self.uses_identities = False
        self.functions = FunctionCopier(self)
        self.arrays: list[ArrayRead] = []
        self.numbers: dict[str, tuple[Any, str]] = {}  # those that are traced, by their sources, with their names
        self.containers: list[ContainerRead] = []
        self.proxies: list[Proxy] = []
        self.logs: list[Log] = []
        self.integers: list[Integers] = []
        self.mutables: list[tuple[Any, str]] = []  # what a function might reach with no path that a journal can find
        self._journals: list[Journal] = []
        self.spans: dict[overlaps.Span, ArrayRead] = {}
        self.on_device = False  # whether one of the arrays is CuPy's
        self.sources: dict[int, str] = {}  # for the id of each thing that was handed out, the original's name
        self._by_source: dict[str, Any] = {}
        self._reals: dict[str, Any] = {}
        self._by_id: dict[int, tuple[str, Any]] = {}
        self.watcher = Watcher(trace)

    def release(self) -> None:
        for held in (
            self.arrays,
            self.containers,
            self.proxies,
            self.logs,
            self.mutables,
            self.spans,
            self.integers,
            self._by_source,
            self._reals,
            self._by_id,
        ):
            held.clear()
        self.functions.free_variables.clear()

    def read(self, thing: Any, source: str, about: str, role: Role = Role.CONSTANT) -> Any:
        """What the trace sees of `thing`, which the script calls `source`."""
        kind = type(thing)
        if kind in DEFAULT_DTYPES and role and kind is not bool:  # A bool stays real, so `flag is True` works.
            if id(thing) in self.strategy.sentinels:
                self.script.require(f"{source} is {self.script.pin(thing)}", about)
                return thing
            self.numbers[source] = thing, about
            return Tracer.of_weak(PythonScalar(self.trace, source, thing, about))
        if _is_atom(thing) or issubclass(kind, np.dtype) or (issubclass(kind, np.generic) and not role):
            self.script.require(equality(source, thing, self.script.pin), about)
            return thing
        if source not in self._by_source:
            if id(thing) in self._by_id:
                first, seen = self._by_id[id(thing)]
                self.script.require(f"{source} is {first}", about)
                return seen
            seen = self._by_source[source] = self._read(thing, source, about, role)
            if seen is not thing:
                self.sources.setdefault(id(seen), source)
            self._reals[source] = thing
        return self._by_source[source]

    def variable(self, thing: Any, source: str, about: str, role: Role = Role.CONSTANT) -> Any:
        """`read` for a variable, each use of which decides how a class in it is seen."""
        if not isinstance(thing, type):
            return self.read(thing, source, about, role)
        self.script.require(f"{source} is {self.script.pin(thing)}", about)
        return thing

    def identity(self, seen: Any) -> int:
        """`id` of the real thing, if what the trace sees is from outside."""
        source = self.sources.get(id(seen))
        if source not in self._reals:
            return id(seen)
        self.script.require(f"id({source}) == {id(self._reals[source])}", "the `id` of an object")
        return id(self._reals[source])

    def real_of(self, seen: Any) -> Any:
        """The thing from outside that the trace sees as `seen`, or else that itself."""
        return self._reals.get(self.sources.get(id(seen), ""), seen)

    def is_from_outside(self, thing: Any) -> bool:
        return any(real is thing for real in self._reals.values())

    def note_identities(self) -> None:
        self.uses_identities = True

    def needs_real_bool(self) -> bool:
        self.has_traced_bools = True
        return self.strategy.real_bools

    def tuple_class(self, cls: type) -> type:
        followed = objects.followed_tuple(cls)
        self.met_tuple_methods |= followed is not cls
        return followed if self.strategy.follows_tuples else cls

    def _read(self, thing: Any, source: str, about: str, role: Role) -> Any:
        kind, script = type(thing), self.script
        if kind is np.ndarray:
            return self._array(thing, source, about, role)
        if kind in weakref.ProxyTypes:  # This comes early, since `isinstance` takes it for its object.
            script.require(f"type({source}) is {script.pin(kind)}", f"the type of {about}")
            return self.read(weak.referent(thing), script.let(f"{script.pin(weak.referent)}({source})"), about, role)
        if kind is weakref.ref:
            script.require(f"type({source}) is {script.pin(kind)}", f"the type of {about}")
            return weak.Reference(lambda: self.read(thing(), script.let(f"{source}()"), about, role))
        if kind in _OURS or issubclass(kind, Proxy | Opaque | Varying | Buffered):
            return thing
        if isinstance(thing, tuple | list | dict | collections.deque) and thing is not sys.modules:
            return self._container(thing, source, about, role)
        if is_array(thing):
            return self._array(thing, source, about, role)
        if kind is types.MethodType and is_users(getattr(thing.__func__, "__module__", "builtins")):
            function = self.read(thing.__func__, script.let(f"{source}.__func__"), about)
            owner = self.read(thing.__self__, script.let(f"{source}.__self__"), f"the `self` of {about}", Role.STATE)
            return types.MethodType(function, self.callee(owner) if type(thing.__self__) is type else owner)
        if kind is np.vectorize:
            script.require(f"type({source}) is {script.pin(kind)}", f"the type of {about}")
            names = ("pyfunc", "otypes", "excluded", "signature", "cache")
            return Vectorized(
                *(self.read(getattr(thing, name), script.let(f"{source}.{name}"), about) for name in names)
            )
        if is_series_class(kind):
            script.require(f"type({source}) is {script.pin(kind)}", f"the type of {about}")
            parts = ("coef", "domain", "window", "symbol")
            return Series(kind, *(self.read(getattr(thing, n), script.let(f"{source}.{n}"), about) for n in parts))
        if kind is functools.partial:
            script.require(f"type({source}) is {script.pin(kind)}", about)
            function, args, keywords = (
                self.read(getattr(thing, name), script.let(f"{source}.{name}"), about)
                for name in ("func", "args", "keywords")
            )
            return functools.partial(
                self.callee(function) if isinstance(function, type) else function, *args, **keywords
            )
        if objects.can_proxy(kind):
            script.require(f"type({source}) is {script.pin(kind)}", f"the type of {about}")
            proxy = objects.make_proxy(objects.Outside(self, thing, source, about, role))
            self.proxies.append(proxy)
            self.track(proxy, about)
            self._by_id[id(thing)] = source, proxy
            return proxy
        if kind in pytrees.CUSTOM_NODES:
            return self._node(thing, source, about, role)
        if kind in (set, frozenset) and not _are_keys(thing):
            members = kind(self.read(list(thing), script.let(f"[*{source}]"), about))
            script.require(f"type({source}) is {script.pin(kind)}", f"the type of {about}")
            return members if kind is frozenset else self._tracked(thing, source, about, members)
        if isinstance(thing, set | bytearray):
            self.watcher.content(source, thing, about)
            return self._tracked(thing, source, about, copy.copy(thing))
        if isinstance(thing, types.MethodType | types.BuiltinMethodType) and not _is_module(thing.__self__):
            return self._library_method(thing, source, about)
        if kind is np.poly1d:
            self.watcher.content(f"{source}.coeffs", thing.coeffs, about)
        elif kind.__name__ == "rv_continuous_frozen" and type(thing.dist).__name__ == "norm_gen":
            script.require(f"type({source}.dist) is {script.pin(type(thing.dist))}", f"the type of {about}")
            args, kwargs = self.read((thing.args, thing.kwds), script.let(f"{source}.args, {source}.kwds"), about)
            return libraries.stand_in(thing.dist)(*args, **kwargs)
        elif not (outsiders.is_code(thing) or outsiders.is_value(thing) or libraries.stand_in(thing) is not thing):
            return self._opaque(thing, source, about)
        script.require_same(source, thing, about, weakly=_may_hold_arrays(thing))
        return self._code(thing, source, about)

    def _library_method(self, method: Any, source: str, about: str) -> Any:
        """Such as `table.get` or `weights.dot`, which is made anew each time that it is looked up."""
        if (replacement := libraries.stand_in(method)) is not method and not is_array(method.__self__):
            self.script.require(f"{source} == {self.script.pin(method)}", about)
            return replacement
        if getattr(method.__self__, method.__name__, None) != method:
            return self._opaque(method, source, about)
        self.script.require(f"{source}.__name__ == {method.__name__!r}", about)
        owner = self.read(method.__self__, self.script.let(f"{source}.__self__"), about)
        owner = self.callee(owner) if type(owner) is type else owner
        return method if owner is method.__self__ else getattr(owner, method.__name__)

    def _code(self, thing: Any, source: str, about: str) -> Any:
        if type(thing) is types.FunctionType:
            if isinstance(thing.__globals__, Globals) or is_ours(thing.__code__.co_filename):
                return thing
            if is_users_function(thing):
                return self.functions.copy(thing)
            if thing.__globals__ is vars(functools) and hasattr(thing, "dispatch"):
                return self.dispatcher(thing)
            if _wraps(thing):
                return self.functions.copy(thing, own_globals=False)
        if isinstance(thing, types.ModuleType):
            if is_users(thing.__name__, getattr(thing, "__file__", None)):
                return UserModule(self.functions.globals(vars(thing)))
            if (replacement := libraries.stand_in(thing)) is not thing or thing.__name__.partition(".")[0] == "cinn":
                return replacement
            return outsiders.OutsideModule(thing, self)
        if type(thing) is objects.LRU_CACHE and _wraps(thing):
            return self._memoised(thing)
        if callable(thing) and type(thing) is types.BuiltinFunctionType and thing in builtins.FUNCTIONS:
            return builtins.FUNCTIONS[thing]
        if (replacement := libraries.stand_in(thing)) is not thing:
            return replacement
        if isinstance(thing, type) or outsiders.is_value(thing) or type(thing) is np.poly1d:
            self.watcher.whole_class(thing if isinstance(thing, type) else type(thing))
            return thing
        return outsiders.function(thing)

    def _array(self, thing: Any, source: str, about: str, role: Role) -> Any:
        if not arrays.is_compilable(thing):
            return self._opaque(thing, source, about)
        tracer = arrays.read_array(self, thing, source, about, role)
        if self.shared:
            self._by_id[id(thing)] = source, tracer
        return tracer

    def _opaque(self, thing: Any, source: str, about: str) -> Any:
        """Any other object of its class can take its place in a later call."""
        self.script.require(f"type({source}) is {self.script.pin(type(thing))}", f"the type of {about}")
        made = opaque.opaque(Facts(thing, type(thing), about, source))
        if self.shared:
            self._by_id[id(thing)] = source, made
        return made

    def _integers(self, thing: list[Any], source: str, about: str) -> Integers | None:
        """For a list of them whose length keeps changing."""
        trace, script, kinds = self.trace, self.script, set(map(type, thing))
        if trace.history is None or kinds not in ({int}, {np.int64}):
            return None
        length = trace.length(trace.visit(about, list), len(thing), f"len({source})")
        if type(length) is not Size:
            return None
        script.require(f"set(map(type, {source})) == {script.pin(kinds)}", f"the type of {about}")
        name = script.let(f"{script.pin(np.array)}({source}, {script.pin(dtypes.int64)})")
        value = trace.add_input(ArrayType((length,), dtypes.int64), about, name, None)
        self.integers.append(Integers(Tracer(value, False, trace.root), thing))
        return self.integers[-1]

    def _container(self, thing: Any, source: str, about: str, role: Role) -> Any:
        script, kind = self.script, type(thing)
        script.require(f"type({source}) is {script.pin(kind)}", f"the type of {about}")
        if kind is list and self.trace.outside.decide(lambda: about in self.strategy.logs):
            self.logs.append(Log(thing, source, lambda: self.trace.outside.is_due))
            self.track(self.logs[-1], about)
            return self.logs[-1]
        if kind is list and role and (integers := self._integers(thing, source, about)) is not None:
            return integers
        if kind not in (tuple, list, dict):
            self.watcher.whole_class(kind)
        is_dict = isinstance(thing, dict)
        items = list(thing.values() if is_dict else thing)
        labels = list(thing) if is_dict else range(len(items))
        if is_dict and not _are_keys(thing):
            labels = self.read(labels, script.let(f"[*{source}]"), f"a key of {about}")
        elif is_dict:
            keys = script.pin(list(thing))
            plain = all(type(key) is str for key in thing)
            script.require(
                f"[*{source}] == {keys}" if plain else f"{script.pin(identical)}([*{source}], {keys})", about
            )
        result = None if isinstance(thing, tuple) else copy.copy(thing)
        if result is not None:  # It may hold itself.
            self._by_id[id(thing)] = source, result
        listed = f"{source}.values()" if is_dict else source
        if len(items) > 4 and all(map(_is_atom, items)) and not role:
            script.require(f"{script.pin(_same_items)}({listed}, {script.pin(items)})", about)
        else:
            items = [
                self.read(item, name, _item_name(about, label), role)
                for item, name, label in zip(items, script.unpack(listed, len(items), f"the length of {about}"), labels)
            ]
        if result is None:
            return self._tuple(thing, source, about, items)
        if not self.shared:
            del self._by_id[id(thing)]
        if is_dict:
            result.clear()
        for key, item in zip(labels, items):
            result[key] = item
        if kind not in (list, dict):
            self._attributes(thing, source, about, role, result)
        return self._tracked(thing, source, about, result)

    def _tuple(self, thing: Any, source: str, about: str, items: list[Any]) -> Any:
        kind = type(thing)
        if kind is not tuple and objects.is_plain_tuple(thing, kind):
            kind = self.tuple_class(kind)
        if kind is type(thing) and all(a is b for a, b in zip(items, thing)) and not getattr(thing, "__dict__", None):
            return thing
        result = tuple.__new__(kind, items)
        self._attributes(thing, source, about, Role.CONSTANT, result)
        return result

    def _attributes(self, thing: Any, source: str, about: str, role: Role, result: Any) -> None:
        """Gives the copy of a container what the original has beside its items."""
        script = self.script
        if isinstance(thing, collections.deque):
            script.require(f"{source}.maxlen == {thing.maxlen}", about)
        if isinstance(thing, collections.defaultdict):
            result.default_factory = self.read(thing.default_factory, script.let(f"{source}.default_factory"), about)
        if type(thing).__dictoffset__ and is_users(type(thing).__module__):
            own = vars(thing) is thing  # A common way to make items readable as attributes.
            seen = (
                result if own else self.read(vars(thing), script.let(f"vars({source})"), about, min(role, Role.STATE))
            )
            object.__setattr__(result, "__dict__", seen)

    def _tracked(self, thing: Any, source: str, about: str, result: Any) -> Any:
        self.containers.append(ContainerRead(thing, source, result, contents(result), about))
        self.track(result, about)
        return result

    def _node(self, thing: Any, source: str, about: str, role: Role) -> Any:
        script = self.script
        flatten, unflatten = pytrees.CUSTOM_NODES[type(thing)]
        children, aux = flatten(thing)[:2]
        script.require(f"type({source}) is {script.pin(type(thing))}", f"the type of {about}")
        parts = script.let(f"{script.pin(flatten)}({source})")
        script.require(equality(f"{parts}[1]", aux, script.pin), about)
        return unflatten(aux, self.read(list(children), script.let(f"[*{parts}[0]]"), about, role))

    def dispatcher(self, function: Any, *instance: Any) -> Callable[..., Any]:
        """For `functools.singledispatch`, or with an `instance` for its method."""

        @functools.wraps(function)
        def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            cls, pin = builtins.apparent_type(first), self.script.pin
            source = self.script.let(f"{pin(function.dispatch)}({pin(cls)})")
            return self.read(function.dispatch(cls), source, f"`{function.__name__}`")(
                *instance, first, *args, **kwargs
            )

        return call

    def _memoised(self, function: Any) -> Callable[..., Any]:
        """A cached function runs outside the trace, so that no tracer is left in its cache."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(issubclass(type(x), Proxy) for x in (*args, *kwargs.values())):
                if current_frame.get() is not self.trace.root or self.trace.history is None:
                    return self.callable(function.__wrapped__)(*args, **kwargs)
                return call_out(CallOut(f"the cached `{function.__name__}`", function, args, kwargs))
            args, kwargs = static(args), {name: static(x) for name, x in kwargs.items()}
            token = current_frame.set(None)
            try:
                result = function(*args, **kwargs)
            finally:
                current_frame.reset(token)
            source = self.script.let(f"{self.script.pin(functools.partial(function, *args, **kwargs))}()")
            return self.read(result, source, f"the result of `{function.__name__}`")

        return call

    def callable(self, function: Any) -> Any:
        """The version of `function` to call in the trace. It may be from outside the trace or from inside."""
        if issubclass(type(function), Opaque):
            return function
        inner = function
        while type(inner) in (functools.partial, types.MethodType):
            inner = inner.func if type(inner) is functools.partial else inner.__func__
        if isinstance(getattr(inner, "__globals__", None), Globals):
            return function
        if type(function) is types.FunctionType and is_ours(function.__code__.co_filename):
            return function
        if not callable(function):
            raise DTypeError(f"A function is needed here, not {type(function).__name__}.", user_location())
        name = getattr(inner, "__name__", type(inner).__name__)
        found = self.read(function, self.script.pin(function), f"`{name}`", Role.STATE)
        return self.callee(found) if isinstance(found, type) else found

    def callee(self, cls: type) -> Any:
        """What to call, or to read attributes from, in place of a class."""
        if cls in builtins.CLASSES:
            return builtins.CLASSES[cls]
        if is_users(cls.__module__) and not issubclass(cls, BaseException):
            return UserClass(self, cls)
        return libraries.class_stand_in(cls) if libraries.is_ours_to_follow(cls) else outsiders.class_stand_in(cls)

    def adopt(self, tree: Any) -> Any:
        """A tree that has just been built, with proxies for the instances of the user's classes in it."""
        kind = type(tree)
        if kind in (tuple, list):
            return kind(map(self.adopt, tree))
        if kind is dict:
            return {key: self.adopt(item) for key, item in tree.items()}
        if issubclass(kind, Proxy) or not pytrees.is_node_class(kind) or not objects.can_proxy(kind):
            return tree
        attributes = {name: self.adopt(getattr(tree, name)) for name in objects.attribute_names(tree)}
        return objects.local_proxy(self, kind, attributes)

    def track(self, thing: Any, about: str) -> None:
        """Notes a thing from outside that the traced code could change."""
        self.mutables.append((thing, about))
        for journal in self._journals:
            journal.note([(thing, about)])

    def journal(self, *roots: Any) -> Journal:
        journal = Journal(self._journals)
        journal.note([*((root, "an argument") for root in roots), *self.mutables])
        return journal

    def real_globals(self, names: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return names.real if isinstance(names, Globals) else None

    def refuse_global(self, name: str) -> None:
        refuse_assignment(name)


def _is_atom(thing: Any) -> bool:
    return type(thing) in _ATOMS and (type(thing) is not frozenset or _are_keys(thing))


def _are_keys(things: Iterable[Any]) -> bool:
    """Whether they are plain values, with no state or code to follow."""
    return all(
        _are_keys(x) if type(x) is tuple else _is_atom(x) or isinstance(x, np.generic | np.dtype) for x in things
    )


def _may_hold_arrays(thing: Any) -> bool:
    if type(thing) is types.FunctionType:
        return bool(thing.__closure__ or thing.__defaults__ or thing.__kwdefaults__ or vars(thing))
    return not isinstance(thing, types.ModuleType | types.BuiltinFunctionType | np.ufunc | type)


def _is_module(owner: Any) -> bool:
    return owner is None or isinstance(owner, types.ModuleType)


def _wraps(function: Any) -> bool:
    """Whether a function is a decorator's wrapper around one of the user's."""
    inner = getattr(function, "__wrapped__", None)
    return type(inner) is types.FunctionType and is_users_function(inner)


def _item_name(about: str, key: Any) -> str:
    return f"{about[:-1]}[{key!r}]`" if about.endswith("`") else about


def _same_items(items: Sequence[Any], expected: list[Any]) -> bool:
    return len(items) == len(expected) and all(map(identical, items, expected))
