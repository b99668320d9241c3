"""Traces a function to a Graph while another is being traced. Every transform and all control flow start here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cinn.prim.base.errors import DTypeError
from cinn.prim.control import ranges
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.symbolic.intervals import Interval
from cinn.tracer.core import pytrees
from cinn.tracer.core.aliases import Aliases
from cinn.tracer.core.following import Changes, followed, follower
from cinn.tracer.core.frames import Frame, active_frame, refuse_change
from cinn.tracer.core.interfaces import Buffered, Varying, is_opaque
from cinn.tracer.core.links import Links
from cinn.tracer.core.operands import as_value, has_tracer, is_array, wrap
from cinn.tracer.core.ported import as_jax_passes, is_called_by_ported_code
from cinn.tracer.core.scalars import DEFAULT_DTYPES, Weak
from cinn.tracer.core.tracer import Storage, Tracer


class Parameter(NamedTuple):
    """A leaf of the arguments that becomes an input of the graph."""

    type: ArrayType
    weak: bool = False  # It acts as a Python number, and must have that number's default dtype.
    equals: Value | None = None  # The outer value that it always has, so that it is known whenever that is.
    like: Tracer | None = None  # The array whose layout and mutability it has.
    differentiated: bool = False
    origin: Any = None  # The leaf that it stands for, which may share memory with others.
    bounds: Interval | None = None  # of an integer

    @staticmethod
    def standing_for(leaf: Any, differentiated: bool = False) -> Parameter:
        value = as_value(leaf)
        like = leaf if type(leaf) is Tracer else None
        return Parameter(value.type, is_weak(leaf), value, like, differentiated, leaf)


class Traced(NamedTuple):
    """The graph takes the parameters, then `captured`. It gives the result's arrays, then new values for `written`."""

    graph: Graph
    captured: list[Value]
    tree: pytrees.TreeDef
    leaves: list[Any]  # of the result, as the function gave them; only their kinds may be used
    written: list[Storage]
    aliases: Aliases

    @property
    def weak(self) -> list[bool]:
        """For each of the result's arrays, whether it was a Python number."""
        return [is_weak(leaf) for leaf in self.leaves if is_data(leaf)]

    def result(self, outputs: Sequence[Value]) -> Any:
        """The function's result with these outputs as its arrays. Carries out the writes to outer arrays."""
        count = len(outputs) - len(self.written)
        for storage, value in zip(self.written, outputs[count:]):
            storage.assign(value)
        return self.tree_of(outputs[:count])

    def tree_of(self, values: Sequence[Value]) -> Any:
        given = iter(values)
        return pytrees.unflatten(self.tree, [wrap(next(given)) if is_data(x) else x for x in self.leaves])


def is_weak(leaf: Any) -> bool:
    return type(leaf) in DEFAULT_DTYPES or (type(leaf) is Tracer and leaf.weak is not None)


def is_data(leaf: Any) -> bool:
    return type(leaf) in DEFAULT_DTYPES or (has_tracer(leaf) and not is_opaque(leaf)) or is_array(leaf)


def trace_function(
    function: Callable[..., Any],
    tree: pytrees.TreeDef,
    leaves: Sequence[Any],
    kind: str,
    writes_outside: bool = False,
    only_arrays: bool = True,
    keeps: tuple[Any, Callable[..., Any]] | None = None,
) -> Traced:
    """Traces `function(*arguments)`, where the tuple of arguments is `tree` filled with `leaves`.

    A leaf that is a `Parameter` becomes an input. Any other is passed as it is, an array as a private copy.
    `kind` names the caller in messages. Changes to what is outside the function are refused unless `writes_outside`.
    With `keeps=(arguments, inner)`, those to the `arguments` are undone, apart from what `inner` also captures.
    Without `only_arrays`, the result may have leaves such as strings, which the graph leaves out.
    """
    trace = active_frame().trace
    function = followed(function)
    inputs: list[Value] = []
    made: dict[int, Any] = {}

    def once_each(leaf: Any) -> Any:
        if not isinstance(leaf, Parameter) or leaf.origin is None:
            return argument(leaf)
        if id(leaf) not in made:
            made[id(leaf)] = argument(leaf)
        return made[id(leaf)]

    def argument(leaf: Any) -> Any:
        if not isinstance(leaf, Parameter):
            return leaf.private_copy() if type(leaf) is Tracer else wrap(leaf)
        value = Value(leaf.type)
        inputs.append(value)
        trace.names[value] = f"an argument of the function given to `{kind}`"
        if leaf.equals is not None:
            trace.aliases[value] = leaf.equals
        if leaf.bounds is not None:
            ranges.declare(value, leaf.bounds)
        if leaf.differentiated:
            trace.differentiated.add(value)
        if leaf.weak:
            return Tracer.of_weak(Weak(value))
        return wrap(value) if leaf.like is None else leaf.like.private_copy(value)

    frame = Frame(kind, trace, writes_outside)
    journal = follower().journal(function, *(leaf for leaf in leaves if not isinstance(leaf, Parameter | Tracer)))
    try:
        with frame:
            given = list(map(once_each, leaves))
            aliases = Aliases(frame, [x.origin if isinstance(x, Parameter) else x for x in leaves], given)
            arguments = pytrees.unflatten(tree, given)
            if is_called_by_ported_code():
                arguments = as_jax_passes(arguments, copies=False)
            results, result_tree = pytrees.flatten(function(*arguments))
            for leaf in results if only_arrays else ():
                if not is_data(leaf):
                    raise DTypeError(f"The function given to `{kind}` returned {type(leaf).__name__}, not an array.")
            outputs = [as_value(leaf) for leaf in results if is_data(leaf)]
            _settle(frame, journal, keeps)
            outputs += [storage.value for storage in frame.overwritten]
    except BaseException:
        for change in () if writes_outside else journal.changes():
            change.undo()
        raise
    finally:
        journal.close()
        trace.differentiated.difference_update(inputs)
        for storage, before in frame.overwritten.items():
            storage.value = before
    graph, captured = frame.scope.close(inputs, outputs)
    return Traced(graph, captured, result_tree, results, list(frame.overwritten), aliases)


def _settle(frame: Frame, journal: Changes, keeps: tuple[Any, Callable[..., Any]] | None) -> None:
    """Refuses, undoes or keeps each change that the frame's function has made outside it."""
    changes = journal.changes()
    if not frame.writes_outside:
        for change in changes:
            if change.about:
                refuse_change(frame, f"changes {change.about}")
            change.undo()
        return
    own: set[int] = set()
    if keeps and (changes or frame.overwritten):
        own = _identities(journal.reachable(keeps[0], False)) - _identities(journal.reachable(keeps[1], True))
        for storage in [storage for storage in frame.overwritten if id(storage) in own]:
            storage.value = frame.overwritten.pop(storage)
    for change in changes:
        if id(change.thing) in own:
            follower().note_identities()  # The trace depends on which of the arguments are one object.
            change.undo()
    kept = [change.thing for change in changes if id(change.thing) not in own]
    _hand_over(frame, journal, journal.reachable(kept, True) if kept else [])


def _hand_over(frame: Frame, journal: Changes, things: list[Any]) -> None:
    """The frame's arrays among the things outlive it, with those that a compiled loop or branch has tied to them."""
    things += [storage.links for storage in frame.overwritten]
    seen: dict[int, Any] = {}
    while things:
        thing = things.pop()
        if id(thing) in seen or is_opaque(thing):
            continue
        seen[id(thing)], kind = thing, type(thing)
        if kind is Tracer:
            things.append(thing.storage)
        elif kind is Storage and thing.frame is frame:
            thing.hand_over()
            things.append(thing.links)
        elif kind is Links:
            things += thing.parts
        elif issubclass(kind, Varying):
            things += [flag for flag, _ in thing.options]
        elif issubclass(kind, Buffered):
            things += [*thing.storages, *journal.reachable(thing.head, True)]


def _identities(things: Sequence[Any]) -> set[int]:
    return {id(thing.storage if type(thing) is Tracer else thing) for thing in things}
