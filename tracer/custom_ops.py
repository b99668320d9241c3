"""Traces the calls of a user's operation, and the rules that the user gave it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base.errors import ConcretizationError, DTypeError, ShapeError
from cinn.prim.control.bodies import negated, pick, spread
from cinn.prim.control.custom_ops import CustomPrimitive, Signature
from cinn.prim.core.ir import ArrayType, Tangent, Value
from cinn.prim.ops.constants import constant
from cinn.prim.ops.layout import all_batched
from cinn.prim.ops.literals import instantiate
from cinn.prim.symbolic.sizes import Dim
from cinn.tracer.control.custom import custom_jvp
from cinn.tracer.core import pytrees
from cinn.tracer.core.axes import as_shape
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import concrete, current_frame
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, static, wrap
from cinn.tracer.core.promotion import as_dtype
from cinn.tracer.core.subtrace import Parameter, trace_function
from cinn.tracer.driver import Request, trace_call

Function = Callable[..., Any]
BROADCAST_ALL = "broadcast_all"
_OPTION_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, type)


class Declaration:
    """`describe(shape, dtype)` makes what the user's rules get in place of an array whose content they may not use."""

    def __init__(
        self,
        name: str,
        shape_rule: Function,
        jvp: Function | None,
        transpose: Function | None,
        vmap: Function | str | None,
        describe: Callable[..., Any],
        evaluate: Callable[[Sequence[Any], Signature], list[Any]],
    ) -> None:
        self._shape_rule, self._jvp, self._transpose, self._vmap = shape_rule, jvp, transpose, vmap
        self.name, self.describe, self.evaluate = name, describe, evaluate
        self.primitive = CustomPrimitive(name, self)

    @located
    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        options = {name: self._option(name, given) for name, given in sorted(kwargs.items())}

        def applied(*arrays: Any) -> Any:
            return self._apply([as_value(x) for x in arrays], options)

        def derivative(primals: Any, tangents: Any) -> Any:
            return _followed(self._jvp)(primals, tangents, **options)

        applied.__name__ = self.name
        return custom_jvp(applied, derivative, wrap(list(map(as_value, args))), ()) if self._jvp else applied(*args)

    def _apply(self, inputs: Sequence[Value], options: dict[str, Any]) -> Any:
        declared = self._shape_rule(*(self.describe(*x.type) for x in inputs), **options)
        several = isinstance(declared, tuple | list)
        outputs = tuple(map(self._declared_type, declared if several else [declared]))
        if not outputs:
            raise DTypeError(f"The shape rule of `{self.name}` must declare at least one result.")
        use = Signature(tuple(x.type for x in inputs), outputs, repr(_identity(tuple(options.items()))), options)
        results = wrap(self.primitive.bind(*inputs, use=use))
        return tuple(results) if several else results[0]

    def _declared_type(self, declared: Any) -> ArrayType:
        if not hasattr(declared, "shape") or not hasattr(declared, "dtype"):
            problem = f"The shape rule of `{self.name}` must give a ShapeDtypeStruct or a tuple of them"
            raise DTypeError(f"{problem}, not {type(declared).__name__}.")
        return ArrayType(as_shape(declared.shape), as_dtype(declared.dtype))

    def _option(self, name: str, given: Any) -> Any:
        given = static(given, f"The keyword argument `{name}` of `{self.name}`")
        if isinstance(given, tuple | list):
            return tuple(self._option(name, item) for item in given)
        if not isinstance(given, _OPTION_TYPES):
            problem = f"The keyword argument `{name}` of `{self.name}` cannot be {type(given).__name__}."
            advice = "Keywords take numbers, strings, dtypes, None and tuples of them. Pass arrays by position."
            raise DTypeError(problem, advice=advice)
        return given

    def transpose(
        self, cotangents: Sequence[Tangent], linear: Sequence[bool], inputs: Sequence[Value], use: Signature
    ) -> Sequence[Tangent] | None:
        if self._transpose is None:
            return None
        count, what = len(use.outputs), f"The transpose rule of `{self.name}`"
        unknown = [self.describe(*x.type) for x in pick(inputs, linear)]

        def rule(*arrays: Any) -> list[Any]:
            args = spread(unknown, linear, arrays[count:])
            cotangent = tuple(arrays[:count]) if self._gives_tuple(use) else arrays[0]
            found = _followed(self._transpose)(cotangent, *args, **use.options)
            if not isinstance(found, tuple | list) or len(found) != len(inputs):
                raise DTypeError(f"{what} must return a tuple of {len(inputs)} cotangents, one for each argument.")
            if any(x is None for x in pick(found, linear)):
                raise DTypeError(f"{what} gave None for an argument that it got as a ShapeDtypeStruct.")
            return pick(found, linear)

        given = [*map(instantiate, cotangents, use.outputs), *pick(inputs, negated(linear))]
        return spread(_traced(rule, given, pick(use.inputs, linear), what), linear)

    def _gives_tuple(self, use: Signature) -> bool:
        return isinstance(self._shape_rule(*(self.describe(*x) for x in use.inputs), **use.options), tuple | list)

    def batch(self, size: Dim, batched: Sequence[bool], inputs: Sequence[Value], use: Signature) -> list[Value] | None:
        if self._vmap is None:
            return None

        def rule(*arrays: Any) -> list[Any]:
            if self._vmap == BROADCAST_ALL:
                found = self._apply(all_batched(size, batched, list(map(as_value, arrays))), use.options)
            else:
                found = _followed(self._vmap)(size, tuple(batched), *arrays, **use.options)
            return list(found) if isinstance(found, tuple | list) else [found]

        wanted = [ArrayType((size, *y.shape), y.dtype) for y in use.outputs]
        return _traced(rule, inputs, wanted, f"The vmap rule of `{self.name}`")


def _followed(rule: Any) -> Any:
    return followed(rule)


def _identity(option: Any) -> Any:
    """What tells apart options that are equal but not the same, such as 1 and 1.0, or 0.0 and -0.0."""
    if isinstance(option, tuple):
        return list(map(_identity, option))
    if isinstance(option, float | complex | np.generic):
        return type(option), np.asarray(option).dtype.str, np.asarray(option).tobytes()
    return (option, id(option)) if isinstance(option, type) else (type(option), option)


def _traced(rule: Function, inputs: Sequence[Value], wanted: Sequence[ArrayType], what: str) -> list[Value]:
    """Applies a function on tracers to Values, which may belong to any graph that a transform is building."""
    found: list[Any] = []

    def trace() -> None:
        tree = pytrees.flatten((0,) * len(inputs))[1]
        traced = trace_function(rule, tree, [Parameter(x.type) for x in inputs], "custom_op")
        try:
            found.extend([traced.graph, [concrete(x, what) for x in traced.captured]])
        except ConcretizationError as error:
            error.advice = "Pass that array to the operation as an argument."
            raise

    if current_frame.get() is None:
        trace_call(Request(trace))
    else:
        trace()
    graph, captured = found
    if graph.output_types != list(wanted):
        error = DTypeError if [y.shape for y in graph.outputs] == [y.shape for y in wanted] else ShapeError
        gives, needed = (", ".join(map(str, types)) for types in (graph.output_types, wanted))
        raise error(f"{what} gives {gives}, where {needed} is needed.")
    return graph(*inputs, *map(constant, captured))
