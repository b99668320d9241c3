"""Traces a function to a Graph while another is being traced. Every transform and all control flow start here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cinn.prim.base.errors import DTypeError
from cinn.prim.core.graph import Graph
from cinn.prim.core.ir import ArrayType, Value
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import Frame, active_frame
from cinn.tracer.core.operands import as_value, has_tracer, is_array, wrap
from cinn.tracer.core.scalars import DEFAULT_DTYPES, Weak
from cinn.tracer.core.tracer import Storage, Tracer


class Parameter(NamedTuple):
    """A leaf of the arguments that becomes an input of the graph."""

    type: ArrayType
    weak: bool = False  # It acts as a Python number, and must have that number's default dtype.
    equals: Value | None = None  # The outer value that it always has, so that it is known whenever that is.
    like: Tracer | None = None  # The array whose layout and mutability it has.
    differentiated: bool = False

    @staticmethod
    def standing_for(leaf: Any, differentiated: bool = False) -> Parameter:
        value = as_value(leaf)
        like = leaf if type(leaf) is Tracer else None
        return Parameter(value.type, is_weak(leaf), value, like, differentiated)


class Traced(NamedTuple):
    """The graph takes the parameters, then `captured`. It gives the result's arrays, then new values for `written`."""

    graph: Graph
    captured: list[Value]
    tree: pytrees.TreeDef
    leaves: list[Any]  # of the result, as the function gave them; only their kinds may be used
    written: list[Storage]

    @property
    def weak(self) -> list[bool]:
        """For each of the result's arrays, whether it was a Python number."""
        return [is_weak(leaf) for leaf in self.leaves if is_data(leaf)]

    def result(self, outputs: Sequence[Value]) -> Any:
        """The function's result with these outputs as its arrays. Carries out the writes to outer arrays."""
        count = len(outputs) - len(self.written)
        for storage, value in zip(self.written, outputs[count:]):
            storage.store(value)
        return self.tree_of(outputs[:count])

    def tree_of(self, values: Sequence[Value]) -> Any:
        given = iter(values)
        return pytrees.unflatten(self.tree, [wrap(next(given)) if is_data(x) else x for x in self.leaves])


def is_weak(leaf: Any) -> bool:
    return type(leaf) in DEFAULT_DTYPES or (type(leaf) is Tracer and leaf.weak is not None)


def is_data(leaf: Any) -> bool:
    return type(leaf) in DEFAULT_DTYPES or has_tracer(leaf) or is_array(leaf)


def trace_function(
    function: Callable[..., Any],
    tree: pytrees.TreeDef,
    leaves: Sequence[Any],
    kind: str,
    writes_outside: bool = False,
    only_arrays: bool = True,
) -> Traced:
    """Traces `function(*arguments)`, where the tuple of arguments is `tree` filled with `leaves`.

    A leaf that is a `Parameter` becomes an input. Any other is passed as it is, an array as a private copy.
    `kind` names the caller in messages. Writes to captured arrays are refused unless `writes_outside`.
    Without `only_arrays`, the result may have leaves such as strings, which the graph leaves out.
    """
    trace = active_frame().trace
    function = followed(function)
    inputs: list[Value] = []

    def argument(leaf: Any) -> Any:
        if not isinstance(leaf, Parameter):
            return leaf.private_copy() if type(leaf) is Tracer else wrap(leaf)
        value = Value(leaf.type)
        inputs.append(value)
        trace.names[value] = f"an argument of the function given to `{kind}`"
        if leaf.equals is not None:
            trace.aliases[value] = leaf.equals
        if leaf.differentiated:
            trace.differentiated.add(value)
        if leaf.weak:
            return Tracer.of_weak(Weak(value))
        return wrap(value) if leaf.like is None else leaf.like.private_copy(value)

    frame = Frame(kind, trace, writes_outside)
    try:
        with frame:
            results, result_tree = pytrees.flatten(function(*pytrees.unflatten(tree, list(map(argument, leaves)))))
            for leaf in results if only_arrays else ():
                if not is_data(leaf):
                    raise DTypeError(f"The function given to `{kind}` returned {type(leaf).__name__}, not an array.")
            outputs = [as_value(leaf) for leaf in results if is_data(leaf)]
            outputs += [storage.value for storage in frame.overwritten]
    finally:
        trace.differentiated.difference_update(inputs)
        for storage, before in frame.overwritten.items():
            storage.value = before
    graph, captured = frame.scope.close(inputs, outputs)
    return Traced(graph, captured, result_tree, results, list(frame.overwritten))
