"""`custom_jvp` and `custom_vjp`, inside a trace.

A rule may use traced values from around the call, so it is traced while those still exist: as deep as there are
derivatives ahead. Only a rule that is needed beyond that is traced on demand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.control.bodies import UsersPullback, UsersRule, pick, spread
from cinn.prim.control.custom import TRANSPOSED, custom_call
from cinn.prim.core.graph import Graph, build
from cinn.prim.core.ir import ArrayType, Value, current_location
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, stop_gradient
from cinn.tracer.control.agreement import refilled, same_structure
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import carries_derivative, current_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, wrap
from cinn.tracer.core.subtrace import Parameter, Traced, is_data, is_weak, trace_function
from cinn.tracer.core.tracer import Tracer

Function = Callable[..., Any]
_RULE = "custom derivative"


def derivatives_ahead() -> int:
    """How often what is being traced now will be differentiated."""
    frame, count = current_frame.get(), 0
    while frame is not None:
        count += (frame.kind in ("grad", "jvp", "vjp")) - (frame.kind == _RULE)
        frame = frame.parent
    return count


def _fitted(leaf: Any, type_: ArrayType, what: str) -> Value:
    value = as_value(leaf, type_.dtype if is_weak(leaf) else None)
    if value.type != type_:
        error = ShapeError if value.shape != type_.shape else DTypeError
        raise error(f"{what} is {value.type}, where {type_} is needed.")
    return value


def _slope(leaf: Any, type_: ArrayType, what: str) -> Value:
    return full_like(type_, 0) if leaf is None or type_.dtype not in dtypes.INEXACT else _fitted(leaf, type_, what)


def _cotangent(leaf: Any, type_: ArrayType, what: str) -> Value:
    """As in JAX, it may have another precision than its argument, which is usual where that is a Python number."""
    if leaf is not None and type_.dtype in dtypes.INEXACT and not is_weak(leaf):
        leaf = as_value(leaf)
        if leaf.dtype in (dtypes.FLOAT if type_.dtype in dtypes.FLOAT else dtypes.INEXACT):
            leaf = cast(leaf, type_.dtype)
    return _slope(leaf, type_, what)


class _Call:
    """A call with a rule. The arguments at `fixed` are not differentiated."""

    def __init__(self, kind: str, function: Function, args: Sequence[Any], fixed: Sequence[int]) -> None:
        if any(not -len(args) <= number < len(args) for number in fixed):
            raise DTypeError(f"`{kind}` has nondiff_argnums={tuple(fixed)}, but the call has {len(args)} arguments.")
        self.name = getattr(function, "__name__", type(function).__name__)
        self.free = [number not in fixed and number - len(args) not in fixed for number in range(len(args))]
        self.fixed = [_detached(arg) for arg, free in zip(args, self.free) if not free]
        self.leaves, self.tree = pytrees.flatten(tuple(pick(args, self.free)))
        self.data = list(map(is_data, self.leaves))
        self.parameters = [Parameter.standing_for(leaf) for leaf in pick(self.leaves, self.data)]
        self.primals: list[Any] = [parameter.equals for parameter in self.parameters]
        inner = followed(function)

        def value(*primals: Any) -> Any:
            given = [x for x in pytrees.flatten(primals)[0] if type(x) is Tracer]
            result = inner(*self.arguments(primals))
            if any(x.storage.written for x in given):
                raise UnsupportedError(f"`{self.name}` has a `{kind}`, so it may not write to its arguments.")
            return result

        self.body = trace_function(value, self.tree, self._filled(self._opaque()), kind, only_arrays=False)
        self.results = list(map(is_data, self.body.leaves))

    def _opaque(self) -> list[Parameter]:
        """The parameters, for code whose own derivative is never taken: it may use their values in any way."""
        return [parameter._replace(equals=stop_gradient(x)) for parameter, x in zip(self.parameters, self.primals)]

    def _filled(self, items: Sequence[Any]) -> list[Any]:
        return spread(items, self.data, [leaf for leaf, data in zip(self.leaves, self.data) if not data])

    def arguments(self, primals: Sequence[Any]) -> list[Any]:
        return spread(primals, self.free, self.fixed)

    def values(self, result: Any, what: str) -> list[Value]:
        """The arrays of what a rule gave as the function's result."""
        leaves, tree = pytrees.flatten(result)
        same_structure(self.body.tree, tree, f"The result of `{self.name}`", ("in the function", f"in {what}"))
        pairs = zip(pick(leaves, self.results), self.body.graph.output_types)
        return [_fitted(leaf, type_, f"A result of {what} of `{self.name}`") for leaf, type_ in pairs]

    def _trace(self, rule: Function, parameters: Sequence[Parameter]) -> Traced:
        tangents = [Parameter(parameter.type, parameter.weak) for parameter in parameters]
        leaves = [*self._filled(parameters), *self._filled(tangents)]
        return trace_function(lambda *pair: wrap(rule(*pair)), pytrees.tuple_of(self.tree, self.tree), leaves, _RULE)

    def finish(self, rule: Function, label: type[UsersRule]) -> Any:
        """Makes the call. `rule(primals, tangents)` gives Values: the results, and then their tangents."""
        depth, location = derivatives_ahead(), current_location.get()
        early: Traced | Exception | None = None
        if depth > 0:
            try:
                early = self._trace(rule, self.parameters if depth > 1 else self._opaque())
            except Exception as error:  # This is an error only if a derivative reaches the call.
                early = error
        count = len(self.primals)
        captured = list(dict.fromkeys([*self.body.captured, *(early.captured if isinstance(early, Traced) else ())]))
        types = [x.type for x in (*self.primals, *captured)]

        def over_all(traced: Traced, *inputs: Value) -> list[Value]:
            inner = dict(zip(captured, inputs[count:]))
            return traced.graph(*inputs[:count], *inputs[len(types) :], *(inner[x] for x in traced.captured))

        @functools.cache
        def derivative() -> Graph:
            if isinstance(early, Exception):
                raise early
            traced = early or self._trace(rule, [Parameter(p.type, p.weak) for p in self.parameters])
            if not set(traced.captured) <= set(captured):
                problem = f"The rule of `{self.name}` uses an array from outside it, which is gone by now."
                raise UnsupportedError(problem, location, "Pass the array as an argument.")
            return build(functools.partial(over_all, traced), [*types, *types[:count]])

        body = build(functools.partial(over_all, self.body), types)
        outputs = custom_call(label(f"custom[{self.name}]"), body, [*self.primals, *captured], count, derivative)
        return pytrees.unflatten(self.body.tree, refilled(self.body, outputs))


def _detached(arg: Any) -> Any:
    leaves, tree = pytrees.flatten(arg)
    active = [type(leaf) is Tracer and carries_derivative(leaf.read()) for leaf in leaves]
    if not any(active):
        return arg
    stopped = [x.private_copy(stop_gradient(x.read())) if flag else x for x, flag in zip(leaves, active)]
    return pytrees.unflatten(tree, stopped)


def _pair(result: Any, what: str, parts: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DTypeError(f"{what} must return a pair: {parts}.")
    return result[0], result[1]


def _missing(name: str, method: str) -> DTypeError:
    return DTypeError(f"`{name}` is differentiated, but has no rule yet.", advice=f"Give it one with `.{method}`.")


@located
def custom_jvp(function: Function, jvp: Function | None, args: Sequence[Any], fixed: Sequence[int]) -> Any:
    call = _Call("custom_jvp", function, args, fixed)

    def rule(primals: Any, tangents: Any) -> list[Value]:
        if jvp is None:
            raise _missing(call.name, "defjvp")
        given = followed(jvp)(*call.fixed, primals, tangents)
        result, tangent = _pair(given, f"The JVP rule of `{call.name}`", "the result and its tangent")
        values = call.values(result, "the JVP rule")
        slopes = pick(pytrees.flatten_up_to(call.body.tree, tangent, f"The tangent of `{call.name}`"), call.results)
        return [*values, *(_slope(t, y.type, f"A tangent of `{call.name}`") for t, y in zip(slopes, values))]

    return call.finish(rule, UsersRule)


@located
def custom_vjp(
    function: Function, forward: Function | None, backward: Function | None, args: Sequence[Any], fixed: Sequence[int]
) -> Any:
    call = _Call("custom_vjp", function, args, fixed)

    def pull(residuals: Any, cotangent: Any) -> Any:
        found = followed(backward)(*call.fixed, residuals, cotangent)
        subtrees = call.tree.children()
        if not isinstance(found, tuple | list) or len(found) != len(subtrees):
            problem = f"The backward function of `{call.name}` must return a tuple of {len(subtrees)} cotangents"
            raise DTypeError(f"{problem}, one for each differentiable argument.")
        # None stands for zeros throughout an argument, or a part of one.
        leaves = pytrees.broadcast_prefix(tuple(found), call.tree, "The list of arguments")
        what = f"A cotangent from the backward function of `{call.name}`"
        return wrap([_cotangent(leaf, x.type, what) for leaf, x in zip(pick(leaves, call.data), call.primals)])

    def rule(primals: Any, tangents: Any) -> list[Value]:
        if forward is None:
            raise _missing(call.name, "defvjp")
        given = followed(forward)(*call.arguments(primals))
        result, residuals = _pair(given, f"The forward function of `{call.name}`", "the result and the residuals")
        values = call.values(result, "the forward function")
        tree = pytrees.tuple_of(call.body.tree)
        cotangents = spread([Parameter(y.type) for y in values], call.results)
        traced = trace_function(lambda cotangent: pull(residuals, cotangent), tree, cotangents, "custom_vjp")
        slopes = map(as_value, pick(pytrees.flatten(tangents)[0], call.data))
        return [*values, *TRANSPOSED.bind(*slopes, *traced.captured, backward=traced.graph, count=len(values))]

    return call.finish(rule, UsersPullback)
