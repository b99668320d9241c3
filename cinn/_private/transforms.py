"""The transforms from function to function. Each works inside a trace, and outside one makes its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cinn._private.compiling import staged
from cinn._private.reuse import Reused, reused_for
from cinn.prim.base.errors import DTypeError
from cinn.tracer.core import pytrees
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.locations import user_location
from cinn.tracer.transforms import transforms

Function = Callable[..., Any]


def transformed(fun: Function, transform: Function, *options: Any) -> Function:
    """A function with the name and signature of `fun` that gives `transform(fun, args, kwargs, *options)`."""
    if not callable(fun):
        raise DTypeError(f"A function is needed here, not {type(fun).__name__}.", user_location())
    reused: list[Reused] = []

    @functools.wraps(fun, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if current_frame.get() is not None:
            return staged(transform, fun, args, kwargs, *options)
        if not reused:
            reused.append(reused_for(fun, transform, options))
        return reused[0](*args, **kwargs)

    return call


def _value_and_grad(fun: Function, args: Any, kwargs: Any, argnums: Any, has_aux: bool, *flags: bool) -> Any:
    value, aux, gradient = transforms.value_and_grad(fun, args, kwargs, argnums, has_aux, *flags)
    return ((value, aux) if has_aux else value), gradient


def _grad(fun: Function, args: Any, kwargs: Any, argnums: Any, has_aux: bool, *flags: bool) -> Any:
    _, aux, gradient = transforms.value_and_grad(fun, args, kwargs, argnums, has_aux, *flags)
    return (gradient, aux) if has_aux else gradient


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """A function that gives `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`."""
    return transformed(fun, _value_and_grad, argnums, has_aux, holomorphic, allow_int)


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """The gradient of a function with a scalar result, with respect to the arguments at `argnums`.

    With `has_aux`, `fun` gives `(value, aux)` and the new function gives `(gradient, aux)`.
    """
    return transformed(fun, _grad, argnums, has_aux, holomorphic, allow_int)


def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`fun(*primals)` and its derivative along `tangents`, and then `aux` if there is one."""
    return staged(lambda primals, tangents: transforms.jvp(fun, primals, tangents, has_aux), primals, tangents)


class LinearMap:
    """The function that `vjp` or `linearize` gives. It is a tree of its residuals."""

    def __init__(self, linearization: Any, residuals: Sequence[Any]) -> None:
        self._linearization, self._residuals = linearization, residuals

    def _apply(self, argument: Any) -> Any:
        apply = self._linearization.apply
        return staged(lambda residuals, argument: apply(residuals, argument), self._residuals, argument)

    def __init_subclass__(cls) -> None:
        pytrees.register_node(cls, lambda node: (node._residuals, node._linearization), cls)

    @classmethod
    def _made_by(cls, transform: Function, fun: Function, primals: Sequence[Any], has_aux: bool) -> Any:
        """`fun(*primals)` and its linear map there, and then `aux` if there is one."""

        def forward(*primals: Any) -> Any:
            value, aux, linearization, residuals = transform(fun, primals, has_aux)
            linear = cls(linearization, residuals)
            return (value, linear, aux) if has_aux else (value, linear)

        return staged(forward, *primals)


class Pullback(LinearMap):
    """Takes a cotangent for the result, and gives a tuple with one for each primal."""

    def __call__(self, cotangent: Any) -> Any:
        return self._apply(cotangent)


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)` and its pullback, and then `aux` if there is one."""
    return Pullback._made_by(transforms.vjp, fun, primals, has_aux)


def vmap(
    fun: Function, in_axes: Any = 0, out_axes: Any = 0, axis_name: Any = None, axis_size: int | None = None
) -> Function:
    """Maps `fun` over the axes `in_axes` of its arguments, where None means not at all; keywords over axis 0.

    `lax.psum` and the other collectives find the mapped axis by its `axis_name`.
    """
    return transformed(fun, transforms.vmap, in_axes, out_axes, axis_size, axis_name)
