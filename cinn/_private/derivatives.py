"""Jacobians, users' own derivatives, and checkpoints."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from cinn._private.compiling import staged
from cinn._private.shapes import type_of
from cinn._private.transforms import LinearMap, transformed
from cinn.checkpoint_policies import everything_saveable
from cinn.prim.base.errors import DTypeError, UnsupportedError
from cinn.tracer.control import branches, custom, implicit
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import active_frame, current_frame
from cinn.tracer.core.locations import user_location
from cinn.tracer.core.ported import as_jax_passes, is_ported
from cinn.tracer.transforms import jacobians, transforms

Function = Callable[..., Any]
Numbers = int | Sequence[int]
_forward, _reverse = functools.partial(jacobians.jacobian, True), functools.partial(jacobians.jacobian, False)


def jacfwd(fun: Function, argnums: Numbers = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """The Jacobian by forward mode, which suits few inputs. A block has the result's axes, then the argument's."""
    return transformed(fun, _forward, argnums, has_aux, holomorphic)


def jacrev(
    fun: Function, argnums: Numbers = 0, has_aux: bool = False, holomorphic: bool = False, allow_int: bool = False
) -> Function:
    """The Jacobian by reverse mode, which suits few results."""
    return transformed(fun, _reverse, argnums, has_aux, holomorphic, allow_int)


def hessian(fun: Function, argnums: Numbers = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """The second derivatives, by forward mode over reverse mode."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


class Pushforward(LinearMap):
    """Takes a tangent for each primal, and gives that of the result."""

    def __call__(self, *tangents: Any) -> Any:
        return self._apply(tangents)


def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)` and its JVP there, as a function that does not run `fun` again; then `aux` if there is one."""
    return Pushforward._made_by(jacobians.linearize, fun, primals, has_aux)


def linear_transpose(fun: Function, *primals: Any) -> Function:
    """The transpose of the linear `fun`, which gives a tuple like `primals`. Only their shapes and dtypes are used."""
    leaves, tree = pytrees.flatten(primals)
    types = list(map(type_of, leaves))
    return lambda cotangent: staged(lambda given: transforms.linear_transpose(fun, types, tree, given), cotangent)


def closure_convert(fun: Function, *example_args: Any) -> tuple[Function, list[Any]]:
    """`fun` with the traced values that it closes over as further arguments, and the list of those values."""
    return (fun, []) if current_frame.get() is None else implicit.closure_convert(fun, example_args)


def checkpoint(
    fun: Function | None = None,
    *,
    prevent_cse: bool = True,
    policy: Function | None = None,
    static_argnums: Numbers = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """Makes reverse mode keep only the arguments of `fun`, and run it again when its derivative is needed.

    Python's numbers reach `fun` as they are, so no argument need be marked as static. `prevent_cse` changes nothing.
    A `policy` changes no value: with `everything_saveable` nothing is run again, and with any other all of `fun` is.
    """
    if policy is not None and not callable(policy):
        raise DTypeError(f"A `policy` must be a function, not {type(policy).__name__}.", user_location())
    if fun is None:
        return functools.partial(checkpoint, policy=policy)
    if not callable(fun):
        raise DTypeError(f"A function is needed here, not {type(fun).__name__}.", user_location())

    @functools.wraps(fun, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_ported(fun):
            args, kwargs = as_jax_passes(args), {name: as_jax_passes(x) for name, x in kwargs.items()}
        if current_frame.get() is None:
            return fun(*args, **kwargs)
        if policy is everything_saveable:
            return followed(fun)(*args, **kwargs)
        return branches.checkpoint(fun, args, kwargs)

    return call


jacobian, remat = jacrev, checkpoint  # JAX's other names for them


class _Custom:
    def __init__(
        self, fun: Function, nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        if not callable(fun):
            raise DTypeError(f"A function is needed here, not {type(fun).__name__}.", user_location())
        functools.update_wrapper(self, fun, updated=())
        names = list(inspect.signature(fun).parameters) if nondiff_argnames else []
        if unknown := set(nondiff_argnames) - set(names):
            raise DTypeError(f"nondiff_argnames has {unknown.pop()!r}, which is not a parameter.", user_location())
        self.fun, self.nondiff_argnums = fun, (*nondiff_argnums, *map(names.index, nondiff_argnames))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_frame.get() is None:
            return self.fun(*args, **kwargs)
        return self._traced(self._positional(args, kwargs))

    def _traced(self, args: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def _guard(self, *rules: str) -> None:
        """A rule that is set anew must be seen by the next call."""
        script = active_frame().trace.script
        for rule in rules if custom.derivatives_ahead() > 0 else ():
            script.require(f"{script.pin(self)}.{rule} is {script.pin(getattr(self, rule))}", f"the rule `{rule}`")

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A rule takes every argument by position, defaults included."""
        try:
            signature = inspect.signature(followed(self.fun))
        except (TypeError, ValueError):
            signature = inspect.signature(lambda *args: None)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if by_keyword := [name for name in kwargs if name in bound.kwargs]:
            problem = f"`{by_keyword[0]}` can only be passed by keyword, so it cannot reach a custom derivative."
            raise DTypeError(problem, user_location())
        return bound.args


def _no_symbolic_zeros(wanted: bool) -> None:
    if wanted:
        raise UnsupportedError("`symbolic_zeros` is not supported.", user_location())


class custom_jvp(_Custom):
    """A function with a forward derivative of its own, from which reverse mode follows."""

    jvp: Function | None = None

    def defjvp(self, jvp: Function, symbolic_zeros: bool = False) -> Function:
        """Sets the rule `jvp(*nondiff, primals, tangents) -> (result, tangent)`, which must be linear in `tangents`."""
        _no_symbolic_zeros(symbolic_zeros)
        self.jvp = jvp
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Sets a rule `(tangent, result, *primals) -> tangent` for each argument, or None where it is zero."""
        if self.nondiff_argnums:
            raise DTypeError("`defjvps` cannot be used with nondiff_argnums.", user_location())

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            result, follow = self(*primals), followed
            terms = [follow(rule)(t, result, *primals) for rule, t in zip(jvps, tangents) if rule]
            if not terms:
                return result, pytrees.tree_map(lambda _: None, result)
            return result, pytrees.tree_map(lambda first, *rest: sum(rest, first), *terms)

        self.jvp = jvp

    def _traced(self, args: tuple[Any, ...]) -> Any:
        self._guard("jvp")
        return custom.custom_jvp(self.fun, self.jvp, args, self.nondiff_argnums)


class custom_vjp(_Custom):
    """A function with a reverse derivative of its own."""

    fwd: Function | None = None
    bwd: Function | None = None

    def defvjp(self, fwd: Function, bwd: Function, symbolic_zeros: bool = False, optimize_remat: bool = False) -> None:
        """Sets `fwd(*args) -> (result, residuals)` and `bwd(*nondiff, residuals, cotangent) -> cotangents`."""
        _no_symbolic_zeros(symbolic_zeros)
        self.fwd, self.bwd = fwd, bwd

    def _traced(self, args: tuple[Any, ...]) -> Any:
        self._guard("fwd", "bwd")
        return custom.custom_vjp(self.fun, self.fwd, self.bwd, args, self.nondiff_argnums)


def custom_gradient(fun: Function) -> custom_vjp:
    """A `custom_vjp` from a function that gives its result and, as a closure, its backward function."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        frame = current_frame.get()
        return (followed(fun) if frame else fun)(*args, **kwargs)

    def with_count(*args: Any) -> Any:
        result, pull = forward(*args)
        return result, (pull, len(args))

    def backward(residuals: tuple[Function, int], cotangent: Any) -> Any:
        pull, count = residuals
        found = pull(cotangent)
        return found if count > 1 or (isinstance(found, tuple) and len(found) == 1) else (found,)

    function = custom_vjp(functools.wraps(fun, updated=())(lambda *args, **kwargs: forward(*args, **kwargs)[0]))
    function.defvjp(with_count, backward)
    return function
