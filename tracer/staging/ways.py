"""The ways to treat a call-out in a trace that has no stages."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.control.callback import CALLBACK, PURE_CALLBACK
from cinn.prim.core.graph import ancestors
from cinn.prim.core.ir import ArrayType, Node, Value
from cinn.prim.ops.constants import full
from cinn.prim.symbolic.sizes import Size
from cinn.tracer.capture.arrays import has_our_dtype
from cinn.tracer.capture.callbacks import Originals
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.strategy import Retry
from cinn.tracer.core import pytrees
from cinn.tracer.core.callouts import CallOut, Effect, Surroundings
from cinn.tracer.core.frames import Trace, active_frame, concrete, current_frame, is_known, refuse, runs_once
from cinn.tracer.core.interfaces import is_opaque
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import size_scalar, wrap
from cinn.tracer.core.scalars import DEFAULT_DTYPES, Weak, equality
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import opaque
from cinn.tracer.dispatch.arguments import substituted
from cinn.tracer.dispatch.facts import Facts, facts_of, real_of
from cinn.tracer.dispatch.fallback import adopted, on_known_values, refuse_derivative

_USE_A_CALLBACK = "Call it through cinn.pure_callback, which is told the shapes and dtypes of its results."


def needed(trace: Trace, values: Iterable[Value], effects: Iterable[Node] = ()) -> tuple[list[Node], list[Value]]:
    """The nodes that compute `values` from the trace's inputs, in order, and the values that they start from."""
    nodes, sources = ancestors(values, stop=trace.inputs, nodes=effects)
    found, seen = set(nodes), set(sources)
    while inner := [trace.aliases[x] for x in sources if x in trace.aliases and x not in trace.inputs]:
        nodes, sources = ancestors(inner, stop=trace.inputs)
        sources = [x for x in sources if x not in seen]
        found.update(nodes)
        seen.update(sources)
    starts = (x for x in seen if x in trace.inputs or x not in trace.aliases)
    return sorted(found, key=lambda node: node.serial), sorted(starts, key=lambda x: x.serial)


class Known(Surroundings):
    """For a trace that serves one call, or none: a call-out is made at once, on values that are known."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.trace, self.script = reader, reader.trace, reader.script

    def call(self, call: CallOut) -> Any:
        def seen(result: Any) -> Any:
            is_plain = type(result).__module__ == "builtins" or isinstance(result, np.generic) or is_constant(result)
            if type(result) is str or (is_plain and not (call.is_differentiated and holds_derivative(result))):
                return result
            return opaque.opaque(result_facts(call, type(result), result))

        if call.effect in (Effect.DRAW, Effect.ACT):  # A compiled loop may have to trace the call again.
            self.trace.flow.is_off = "It follows a call of Python's, in a trace for one use."
        result, copies = on_known_values(call)
        if call.effect is Effect.READ and type(result) is np.ndarray and not call.is_differentiated:
            return result if runs_once(active_frame()) else wrap(result)  # A write must reach the library's own array.
        return adopted(result, copies, call, seen)

    def constant(self, thing: Any) -> Any:
        facts = facts_of(thing)
        if facts.is_tainted and self.trace.differentiated:
            refuse_derivative(CallOut(facts.name, thing))
        if facts.owner is not None:
            return getattr(self.constant(facts.owner), facts.attribute)
        real = self.decide(lambda: facts.value)
        if facts.source is not None:
            is_value = type(real) in (str, bytes) or (facts.is_result and facts.cls.__eq__ is not object.__eq__)
            is_value &= facts.cls.__hash__ is not None
            pin = self.script.pin
            condition = equality(facts.source, real, pin) if is_value else f"{facts.source} is {pin(real)}"
            self.script.require(condition, facts.name)
        return real

    @located
    def call_in_graph(self, call: CallOut, gives_result: bool) -> Any:
        later, tracers = _Later(call), []

        def placed(x: Any) -> Any:
            if is_opaque(x):
                return self._fetcher(x)
            tracers.append(Tracer.of_weak(size_scalar(x)) if type(x) is Size else x)
            return _Place(len(tracers) - 1, tracers[-1].weak is not None)

        leaves, later.tree = pytrees.flatten(substituted((call.function, call.args, dict(call.kwargs)), placed))
        later.leaves = list(map(Originals(self.reader).of, leaves))
        operands = [x.read() for x in tracers] or [full((), True, dtypes.bool_)]
        if not gives_result:
            return CALLBACK.bind(*operands, function=later) and None
        found, tree = pytrees.flatten(_tried(later, operands))
        if not all(
            type(y) in DEFAULT_DTYPES or (isinstance(y, np.ndarray | np.generic) and has_our_dtype(y)) for y in found
        ):
            refuse(f"{call.name} gives an object here, where only arrays and numbers can come from Python.")
        types = tuple(ArrayType(np.shape(y), np.asarray(y).dtype) for y in found)
        values = PURE_CALLBACK.bind(*operands, function=later, results=types, vmap_method=None)
        wrapped = [wrap(Weak(value) if type(y) in DEFAULT_DTYPES else value) for value, y in zip(values, found)]
        later.flattens = True
        return pytrees.unflatten(tree, wrapped)

    def _fetcher(self, thing: Any) -> _Fetch:
        facts = facts_of(thing)
        if facts.owner is not None:
            owner, name = self._fetcher(facts.owner), facts.attribute
            return _Fetch(lambda: getattr(owner.get(), name))
        if facts.source is None or self.trace.eager:
            real = real_of(thing)
            return _Fetch(lambda: real)
        box = threading.local()
        box.real = facts.value
        self.script.let(f"setattr({self.script.pin(box)}, 'real', {facts.source})", anew=True)
        return _Fetch(lambda: box.real)


class Unstaged(Known):
    """For the first attempt at a trace that is to serve many calls. Most functions need no more."""

    def call(self, call: CallOut) -> Any:
        raise Retry(self.reader.strategy, in_stages=True, shared=True, follows_tuples=True, real_bools=True)

    def look(self, value: Value, need: str) -> np.ndarray:
        return self.call(CallOut(need, None))

    def can_have(self, value: Value) -> bool:
        return all(x in self.trace.inputs for x in needed(self.trace, [value])[1])


def is_constant(result: Any) -> bool:
    """Whether a result is one of a few, which the trace can go by."""
    return result is None or isinstance(result, bool | enum.Enum | np.dtype | type | type(NotImplemented))


def holds_derivative(result: Any) -> bool:
    """Whether it might, if it was made from a value that has one."""
    kind = getattr(getattr(result, "dtype", None), "kind", "f") if isinstance(result, np.ndarray | np.generic) else "f"
    return not (is_constant(result) or type(result) is int or kind in "biu")


def result_facts(call: CallOut, cls: type, value: Any, source: str | None = None) -> Facts:
    is_tainted = call.is_differentiated and cls is not str
    name, effect = call.name if is_tainted else f"a `{cls.__name__}`", Effect.PURE if cls is str else Effect.ACT
    return Facts(value, cls, name, source, effect, is_result=True, is_tainted=is_tainted)


class _Place:
    def __init__(self, number: int, is_weak: bool) -> None:
        self.number, self.is_weak = number, is_weak


class _Fetch:
    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


class _Later:
    """A call-out as a function of its arrays, for a node of the graph."""

    tree: Any
    leaves: list[Any]
    flattens = False

    def __init__(self, call: CallOut) -> None:
        self._name = call.name.strip("`")

    def __call__(self, *arrays: Any) -> Any:
        def real(leaf: Any) -> Any:
            if type(leaf) is _Place:
                return arrays[leaf.number].item() if leaf.is_weak else arrays[leaf.number]
            return leaf.get() if type(leaf) is _Fetch else leaf

        token = current_frame.set(None)  # A trace may ask for the result, and the function is no part of it.
        try:
            function, args, kwargs = self.tree.unflatten(list(map(real, self.leaves)))
            result = function(*args, **kwargs)
        finally:
            current_frame.reset(token)
        return pytrees.flatten(result)[0] if self.flattens else result

    def __repr__(self) -> str:
        return self._name


def _tried(later: _Later, operands: list[Value]) -> Any:
    """The result for some arguments, which shows its types."""
    arrays = [np.array(concrete(x, ""))[()] if is_known(x, guard=False) else _example(x) for x in operands]
    before = [array.tobytes() for array in arrays]
    try:
        with np.errstate(all="ignore"):
            result = later(*arrays)
    except Exception as error:
        refuse(
            f"`{later}` was tried on made-up values, to find the types of its results, and raised {error!r}.",
            _USE_A_CALLBACK,
        )
    if before != [array.tobytes() for array in arrays]:
        refuse(f"`{later}` writes to an array, which code that runs as Python cannot do here.", "Return a new array.")
    return result


def _example(value: Value) -> Any:
    """Numbers between 0 and 1 that rise, or a matrix that is positive definite."""
    shape = tuple(map(int, value.shape))
    if value.dtype not in dtypes.INEXACT:
        return np.zeros(shape, value.dtype)[()]
    numbers = np.linspace(0.25, 0.75, int(np.prod(shape))).reshape(shape)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        numbers = numbers + numbers.swapaxes(-1, -2) + 2 * shape[-1] * np.eye(shape[-1])
    return numbers.astype(value.dtype)[()]
