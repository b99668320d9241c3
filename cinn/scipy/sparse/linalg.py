"""Linear systems that are given by their product with a vector, as in `jax.scipy.sparse.linalg`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cinn.numpy as xp
from cinn import lax, tree
from cinn._private.compiling import staged
from cinn.prim.base.errors import ShapeError
from cinn.tracer.core.following import followed
from cinn.tracer.dispatch.entries import MissingError

__all__ = ["cg"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    raise MissingError(f"`{__name__}.{name}` is not supported.")


def _as_function(operator: Any) -> Callable[[Any], Any]:
    if callable(operator):
        return followed(operator)
    if operator.ndim != 2 or operator.shape[0] != operator.shape[1]:
        raise ShapeError(f"A linear operator must be a function or a square matrix, not of shape {operator.shape}.")
    return functools.partial(xp.matmul, operator)


def _inner(x: Any, y: Any) -> Any:
    return sum(xp.real(xp.vdot(a, b)) for a, b in zip(tree.leaves(x), tree.leaves(y)))


def _plus(x: Any, factor: Any, y: Any) -> Any:
    return tree.map(lambda a, b: a + xp.asarray(factor, b.dtype) * b, x, y)


def cg(
    A: Any, b: Any, x0: Any = None, *, tol: Any = 1e-5, atol: Any = 0.0, maxiter: Any = None, M: Any = None
) -> tuple[Any, None]:
    """Solves `A x = b` by conjugate gradients, for a Hermitian positive definite `A`. Gives `(x, None)`.

    `A` and the preconditioner `M` are matrices, or functions on trees like `b`. The iteration ends once the residual's
    norm is at most `max(tol * norm(b), atol)`. A derivative is another such solve.
    """

    def traced(A: Any, b: Any, x0: Any, tol: Any, atol: Any, maxiter: Any, M: Any) -> Any:
        b = tree.map(xp.asarray, b)
        start = tree.map(xp.zeros_like, b) if x0 is None else x0
        limit = 10 * sum(leaf.size for leaf in tree.leaves(b)) if maxiter is None else maxiter
        precondition = (lambda r: r) if M is None else _as_function(M)

        def solve(product: Callable[[Any], Any], b: Any) -> Any:
            enough = xp.maximum(tol * tol * _inner(b, b), atol * atol)

            def step(state: Any) -> Any:
                count, x, residual, direction, weight = state
                image = product(direction)
                length = weight / _inner(direction, image)
                residual = _plus(residual, -length, image)
                eased = precondition(residual)
                after = _inner(residual, eased)
                return count + 1, _plus(x, length, direction), residual, _plus(eased, after / weight, direction), after

            residual = _plus(b, -1, product(start))
            eased = precondition(residual)
            first = 0, start, residual, eased, _inner(residual, eased)
            return lax.while_loop(lambda s: (_inner(s[2], s[2]) > enough) & (s[0] < limit), step, first)[1]

        real = not any(xp.iscomplexobj(leaf) for leaf in tree.leaves(b))
        return lax.custom_linear_solve(_as_function(A), b, solve, solve, real)

    return staged(traced, A, b, x0, tol, atol, maxiter, M), None
