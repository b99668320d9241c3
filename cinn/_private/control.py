"""The control flow of `cinn.lax`. Each function works inside a trace, and outside one makes its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cinn._private.compiling import staged
from cinn.tracer.control import branches as choices
from cinn.tracer.control import implicit, loops

Function = Callable[..., Any]
_ABSENT: Any = object()


def scan(
    f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False, unroll: int | bool = 1
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row `x` of the tree `xs`. Gives the last carry and the stacked `y`.

    `f` is compiled once; `unroll` changes nothing.
    """
    return staged(lambda init, xs: loops.scan(f, init, xs, length, reverse), init, xs)


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any, *, max_steps: int | None = None) -> Any:
    """Runs `value = body_fun(value)` for as long as `cond_fun(value)` holds.

    A loop that would take more than `max_steps` raises a RuntimeError.
    """
    return staged(lambda init: loops.while_loop(cond_fun, body_fun, init, max_steps), init_val)


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: int | bool | None = None) -> Any:
    """Runs `value = body_fun(i, value)` for `i` in `range(lower, upper)`."""
    return staged(lambda lower, upper, init: loops.fori_loop(lower, upper, body_fun, init), lower, upper, init_val)


def map(f: Function, xs: Any, *, batch_size: int | None = None) -> Any:
    """Stacks `f(x)` for each row `x` of the tree `xs`: one row after another, or `batch_size` at a time."""
    return staged(lambda xs: loops.map_(f, xs, batch_size), xs)


def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any, operand: Any = _ABSENT) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is not zero, and otherwise `false_fun(*operands)`."""
    operands = operands if operand is _ABSENT else (*operands, operand)
    return staged(lambda pred, operands: choices.cond(pred, true_fun, false_fun, operands), pred, operands)


def switch(index: Any, branches: Sequence[Function], *operands: Any, operand: Any = _ABSENT) -> Any:
    """`branches[index](*operands)`, with an index out of range clamped."""
    operands = operands if operand is _ABSENT else (*operands, operand)
    return staged(lambda index, operands: choices.switch(index, list(branches), operands), index, operands)


def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False
) -> Any:
    """`solve(f, initial_guess)`, differentiated as a root of `f` in the values that `f` closes over.

    `tangent_solve(g, y)` gives the `x` with `g(x) = y`, for the linear `g` that approximates `f` at the root.
    """
    return staged(lambda guess: implicit.custom_root(f, guess, solve, tangent_solve, has_aux), initial_guess)


def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, differentiated as the `x` with `matvec(x) = b`.

    Reverse mode needs `transpose_solve(vecmat, b)`, unless the system is `symmetric`.
    """
    return staged(lambda b: implicit.custom_linear_solve(matvec, b, solve, transpose_solve, symmetric, has_aux), b)
