"""Walks a jaxpr, and applies the rule of each equation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.state.discharge import discharge_state
from jax.extend.core import Literal

from cinn.prim.base import dtypes
from cinn.prim.base.errors import DTypeError, ShapeError, UnsupportedError
from cinn.prim.core.graph import Graph, Scope
from cinn.prim.core.ir import ArrayType, Shape, Value, current_location
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, full
from cinn.tracer.jaxpr import arithmetic, control, generators, indexing, linalg, moving, reductions  # noqa: F401
from cinn.tracer.jaxpr.borrowed import borrowed
from cinn.tracer.jaxpr.lines import location_of
from cinn.tracer.jaxpr.table import RULES, Equation, Rule
from cinn.tracer.jaxpr.types import host_array, key_shape, type_of

_FEW = 256  # elements. A larger constant is passed to the program, so that it is neither hashed nor copied.
_BORROWED = Rule(borrowed)


class Imported(NamedTuple):
    """The graph takes the jaxpr's inputs, and then the `constants`."""

    graph: Graph
    constants: list[Any]


def import_jaxpr(jaxpr: Any, platform: str = "cpu") -> Imported:
    """From a jaxpr that holds its constants."""
    inputs, reading = [Value(type_of(aval)) for aval in jaxpr.in_avals], _Reading(platform)
    with Scope() as scope:
        outputs = reading.run(_without_references(jaxpr), inputs)
    graph, captured = scope.close(inputs, outputs)
    arrays = {value: array for value, array, _ in reading.constants.values()}
    return Imported(graph, [arrays[x] for x in captured])


def _without_references(jaxpr: Any) -> Any:
    has_them = any("MutableArray" in type(effect).__name__ for effect in jaxpr.effects)
    return discharge_state(jaxpr) if has_them else jaxpr


class _Reading:
    def __init__(self, platform: str) -> None:
        self.platform = platform
        self.constants: dict[int, tuple[Value, Any, Any]] = {}  # by the identity of the original, which is the last

    def run(self, jaxpr: Any, inputs: Sequence[Value], constants: Sequence[Any] = ()) -> list[Value]:
        constants, jaxpr = getattr(jaxpr, "consts", None) or constants, getattr(jaxpr, "jaxpr", jaxpr)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = [*(self._constant(x, variable.aval) for x, variable in zip(constants, variables)), *inputs]
        env = dict(zip(variables, values, strict=True))

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        outer = current_location.get()
        try:
            for eqn in jaxpr.eqns:
                current_location.set(location_of(eqn, outer))
                env.update(zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars)))))
        finally:
            current_location.set(outer)
        return list(map(read, jaxpr.outvars))

    def through(self, function: Callable[..., Any], avals: Sequence[Any], inputs: Sequence[Value]) -> list[Value]:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
        is_wide = any(dtypes.real_part(x.dtype).itemsize == 8 for x in inputs)
        with jax.enable_x64(is_wide or jax.config.jax_enable_x64):
            jaxpr = jax.jit(lambda *args: function(*args)).trace(*shapes).lojax.jaxpr
        return self.run(_without_references(jaxpr), inputs)

    def _constant(self, x: Any, aval: Any) -> Value:
        type_ = type_of(aval)
        if math.prod(type_.shape) <= _FEW:
            array = host_array(x, type_)
            return constant(array) if array.shape else full((), array[()], type_.dtype)
        if id(x) not in self.constants:
            self.constants[id(x)] = Value(type_), x if isinstance(x, jax.Array) else np.array(host_array(x, type_)), x
        return self.constants[id(x)][0]

    def _apply(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        rule = RULES.get(name, _BORROWED)
        equation = Equation(eqn, eqn.params, [type_of(y.aval) for y in eqn.outvars], self)
        try:
            words = rule.moves_elements and next(filter(None, (key_shape(y.aval) for y in eqn.outvars)), None)
            results = _word_by_word(rule, equation, inputs, words) if words else _listed(rule.apply(equation, *inputs))
            if (found := [y.type for y in results]) != equation.types:
                raise DTypeError(f"It should give {', '.join(map(str, equation.types))}, not {found}.")
        except (DTypeError, ShapeError) as error:
            problem = f"JAX's primitive `{name}` is not supported for {', '.join(str(x.type) for x in inputs)}."
            raise UnsupportedError(f"{problem} {error.problem}", current_location.get()) from error
        return results


def _listed(results: Any) -> list[Value]:
    return [results] if isinstance(results, Value) else list(results)


def _word_by_word(rule: Rule, equation: Equation, inputs: Sequence[Value], words: Shape) -> list[Value]:
    (count,) = words
    are_keys = [key_shape(x.aval) is not None for x in equation.eqn.invars]
    one = equation._replace(types=[ArrayType(y.shape[:-1], y.dtype) for y in equation.types])

    def word(x: Value, number: int) -> Value:
        return layout.reshape(layout.slice_axis(x, x.ndim - 1, number, 1), x.shape[:-1])

    each = [
        _listed(rule.apply(one, *(word(x, number) if is_key else x for x, is_key in zip(inputs, are_keys))))
        for number in range(count)
    ]
    return [moving.stacked(parts, parts[0].ndim) for parts in zip(*each)]
