"""Imports a primitive that has no rule here, if JAX defines it by other primitives.

JAX and its libraries compile many primitives by tracing a Python function: their rule for XLA hands it to
`mlir.lower_fun`. A copy of that rule is run on our values, with a `lower_fun` that imports the function's jaxpr. A rule
that makes any of XLA's own operations is refused.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from jax._src.interpreters import mlir

from cinn.prim.base.errors import CinnError, UnsupportedError
from cinn.prim.core.ir import Value, current_location
from cinn.tracer.jaxpr.table import Equation, Reading


@dataclasses.dataclass
class _Context:
    """What a rule may use of JAX's `LoweringRuleContext`."""

    reading: Reading
    primitive: Any
    avals_in: Sequence[Any]
    avals_out: Sequence[Any]
    tokens_in: None = None
    tokens_out: None = None

    def replace(self, **changes: Any) -> _Context:
        return dataclasses.replace(self, **changes)

    def set_tokens_out(self, tokens: None) -> None:
        """The graph keeps effects in order by itself."""


def _lower_fun(fun: Callable[..., Any], multiple_results: bool = True) -> Callable[..., list[Value]]:
    def lowered(context: _Context, *inputs: Value, **params: Any) -> list[Value]:
        return context.reading.through(functools.partial(fun, **params), context.avals_in, inputs)

    return lowered


_NO_OPERATIONS = types.SimpleNamespace()
_OUR_MLIR = types.SimpleNamespace(
    lower_fun=_lower_fun,
    delegate_lowering=lambda context, rule, *inputs, **changes: rule(context.replace(**changes), *inputs),
    lower_with_sharding_in_types=lambda context, value, *_: value,
)
_STAND_INS = {"mlir": _OUR_MLIR, "hlo": _NO_OPERATIONS, "chlo": _NO_OPERATIONS, "ir": _NO_OPERATIONS}


@functools.cache
def _copied(rule: Any) -> Callable[..., Any]:
    if isinstance(rule, functools.partial):
        return functools.partial(_copied(rule.func), *rule.args, **rule.keywords)
    if rule.__code__ is mlir.lower_fun(len).__code__:
        return _lower_fun(inspect.getclosurevars(rule).nonlocals["fun"])
    copy = types.FunctionType(rule.__code__, rule.__globals__ | _STAND_INS, None, rule.__defaults__, rule.__closure__)
    copy.__kwdefaults__ = rule.__kwdefaults__
    return copy


def borrowed(equation: Equation, *inputs: Value) -> list[Value]:
    eqn, reading = equation.eqn, equation.reading
    avals = [x.aval for x in eqn.invars], [y.aval for y in eqn.outvars]
    cause = None
    for table in (mlir._lowerings, mlir._platform_specific_lowerings["cpu"]):
        if eqn.primitive in table:
            try:
                with eqn.ctx.manager:
                    rule = _copied(table[eqn.primitive].rule)
                    return list(rule(_Context(reading, eqn.primitive, *avals), *inputs, **eqn.params))
            except CinnError:
                raise
            except (AttributeError, TypeError, RuntimeError, NotImplementedError) as error:
                cause = error
    advice = "Compute that part outside the function, or through jax.pure_callback."
    problem = f"JAX's primitive `{eqn.primitive.name}` is not supported."
    raise UnsupportedError(problem, current_location.get(), advice) from cause
