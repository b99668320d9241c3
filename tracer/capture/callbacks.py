"""`debug.callback`, `debug.print` and `pure_callback`, inside a trace."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import UnsupportedError
from cinn.prim.control.bodies import negated, pick, spread
from cinn.prim.control.callback import CALLBACK, PURE_CALLBACK
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops.constants import full
from cinn.tracer.capture import builtins, libraries, objects, outsiders
from cinn.tracer.capture.current import active_reader
from cinn.tracer.capture.functions import Globals, UserModule
from cinn.tracer.capture.reader import Reader
from cinn.tracer.core import pytrees
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, has_tracer, static, wrap
from cinn.tracer.core.scalars import PythonScalar
from cinn.tracer.core.subtrace import is_data
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.syntax import rewriting


class _Bound:
    """A function, with all of its arguments but the arrays."""

    def __init__(
        self, function: Callable[..., Any], tree: pytrees.TreeDef, traced: list[bool], rest: list[Any]
    ) -> None:
        self.function, self.tree, self.traced, self.rest = function, tree, traced, rest

    def __call__(self, *arrays: Any) -> Any:
        args, kwargs = self.tree.unflatten(spread(arrays, self.traced, self.rest))
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def _bind(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], is_operand: Callable[[Any], bool]
) -> tuple[_Bound, list[Value]]:
    leaves, tree = pytrees.flatten((tuple(args), kwargs))
    traced = list(map(is_operand, leaves))
    real = Originals(active_reader()).of
    bound = _Bound(real(function), tree, traced, list(map(real, pick(leaves, negated(traced)))))
    # A library call needs an operand, by whose dtype its routine is found.
    return bound, [as_value(leaf) for leaf in pick(leaves, traced)] or [full((), True, dtypes.bool_)]


@located
def callback(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    bound, operands = _bind(function, args, kwargs, lambda leaf: has_tracer(leaf) and is_data(leaf))
    CALLBACK.bind(*operands, function=bound)


class _Flattened:
    """A bound function that gives the leaves of its result."""

    def __init__(self, bound: _Bound, tree: pytrees.TreeDef) -> None:
        self.bound, self.tree = bound, tree

    def __call__(self, *arrays: Any) -> list[Any]:
        token = current_frame.set(None)  # A trace may ask for the result, and the function is no part of it.
        try:
            return pytrees.flatten_up_to(self.tree, self.bound(*arrays), f"The result of the callback `{self.bound}`")
        finally:
            current_frame.reset(token)

    def __repr__(self) -> str:
        return repr(self.bound)


@located
def pure_callback(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tree: pytrees.TreeDef,
    results: Sequence[ArrayType],
    vmap_method: str | None,
) -> Any:
    bound, operands = _bind(function, args, kwargs, is_data)
    options = {"function": _Flattened(bound, tree), "results": tuple(results), "vmap_method": vmap_method}
    return pytrees.unflatten(tree, wrap(PURE_CALLBACK.bind(*operands, **options)))


class Originals:
    """A callback runs after the trace, so it needs the user's own objects and not the trace's copies of them."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.reads = {id(read.copy): (read.real, read.source) for read in reader.containers}
        self.reads |= {id(read.tracer): (read.array, read.source) for read in reader.arrays}
        self.known: dict[int, Any] = {id(copy): real for real, copy in reader.functions.copies.items()}
        self.known |= {id(copy): real for real, copy in reader.functions.cells.values()}
        self.known |= {id(ours): theirs for theirs, ours in builtins.FUNCTIONS.items()}

    def of(self, thing: Any) -> Any:
        if id(thing) in self.reads:
            real, source = self.reads[id(thing)]
            self.reader.script.require(f"{source} is {self.reader.script.pin(real)}", "what a callback uses")
            return real
        return self.known[id(thing)] if id(thing) in self.known else self._rebuilt(thing)

    def _rebuilt(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Tracer:
            if isinstance(thing.weak, PythonScalar):
                return static(thing)
            problem = "A callback uses a traced value from around it, which has no array by the time that it runs."
            raise UnsupportedError(problem, advice="Pass the value as an argument of the callback.")
        if is_opaque(thing):
            return self.reader.trace.outside.constant(thing)
        if issubclass(kind, objects.Proxy):
            found = objects.state_of(thing).identity()
            if isinstance(found, objects.State):
                return objects.instance_of(
                    objects.class_of(thing), {name: self.of(x) for name, x in vars(thing).items()}
                )
            return found
        if kind is types.FunctionType and isinstance(thing.__globals__, Globals):
            return self._function(thing)
        if kind is types.MethodType:
            return types.MethodType(self.of(thing.__func__), self.of(thing.__self__))
        if kind is types.BuiltinMethodType and id(thing.__self__) in self.reads:
            return getattr(self.of(thing.__self__), thing.__name__)
        if kind is functools.partial:
            keywords = {name: self.of(x) for name, x in thing.keywords.items()}
            return functools.partial(self.of(thing.func), *map(self.of, thing.args), **keywords)
        if kind is tuple:
            return tuple(map(self.of, thing))
        if kind is UserModule:
            return types.SimpleNamespace(**thing._cinn_globals.real)
        return thing.__wrapped__ if kind in (libraries.LibraryModule, outsiders.OutsideModule) else thing

    def _function(self, function: Any) -> Any:
        """One that was defined in the trace."""
        old = function.__closure__ or ()
        cells = tuple(self.known.get(id(cell)) or types.CellType() for cell in old)
        code = rewriting.original(function.__code__)
        real = types.FunctionType(code, function.__globals__.real, function.__name__, None, cells)
        self.known[id(function)] = real
        for before, cell in zip(old, cells):
            if id(before) not in self.known:
                self.known[id(before)] = cell
                cell.cell_contents = self.of(before.cell_contents)
        real.__defaults__ = self.of(function.__defaults__)
        real.__kwdefaults__ = {name: self.of(x) for name, x in (function.__kwdefaults__ or {}).items()}
        return real
