"""Forward and reverse mode against central differences, in every mixture up to some order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn._private.compiling import staged
from cinn._private.transforms import jvp, vjp
from cinn.testing._comparing import difference, direction, is_inexact, magnitude, precision
from cinn.tracer.core import pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.operands import host_array, wrap

Flat = Callable[..., list[Any]]


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raises AssertionError unless the derivatives of `f` at `args` agree with finite differences of step `eps`.

    They are taken along random directions in the floating-point leaves of `args`, which are not changed. `rtol` is
    relative to the largest element of each result. The defaults suit the coarsest dtype; float64 makes a sharp check.
    """
    if order < 1 or not modes or set(modes) - {"fwd", "rev"}:
        raise ValueError("`order` must be at least 1, and `modes` must be among 'fwd' and 'rev'.")
    leaves, tree = pytrees.flatten(tuple(args))
    varied = [number for number, leaf in enumerate(leaves) if is_inexact(leaf)]
    if not varied:
        raise ValueError("No argument is floating-point, so there is no derivative to check.")

    def flat(*point: Any) -> list[Any]:
        moved = dict(zip(varied, point))
        copies = [moved[n].private_copy() if n in moved else wrap(leaf) for n, leaf in enumerate(leaves)]
        given = pytrees.unflatten(tree, copies)
        results = [y for y in pytrees.flatten(followed(f)(*given))[0] if is_inexact(y)]
        if not results:
            raise ValueError("The function has no floating-point result, so there is no derivative to check.")
        return results

    point = [leaves[n] if type(leaves[n]) in (float, complex) else host_array(leaves[n]) for n in varied]
    _Checker(point, modes, atol, rtol, eps).check(flat, order, "")


class _Checker:
    def __init__(
        self, point: list[Any], modes: Sequence[str], atol: float | None, rtol: float | None, eps: float | None
    ) -> None:
        self.point, self.modes, self.atol, self.rtol, self.eps = point, modes, atol, rtol, eps
        self.rng = np.random.default_rng(0)

    def _moved(self, tangents: list[Any], step: float) -> list[Any]:
        moved = [np.asarray(x + step * t, t.dtype) for x, t in zip(self.point, tangents)]
        return [y.item() if type(x) in (float, complex) else y for x, y in zip(self.point, moved)]

    def check(self, f: Flat, order: int, path: str) -> None:
        values = staged(f, *self.point)
        unit = precision([*self.point, *values])
        step = unit ** (1 / 3) / 4 if self.eps is None else self.eps
        rtol = min(10 * unit ** (1 / 3), 0.25) if self.rtol is None else self.rtol
        tangents = [direction(x, self.rng) for x in self.point]
        above, below = ([_wide(y) for y in staged(f, *self._moved(tangents, s))] for s in (step, -step))
        slopes = [(a - b) / (2 * step) for a, b in zip(above, below)]
        # Rounding in the values, which the division magnifies, is the least that a difference can resolve.
        noise = [16 * unit * magnitude(y) / step if self.atol is None else self.atol for y in values]
        cotangents = [direction(y, self.rng) for y in values]
        derivatives: dict[str, Flat] = {
            "fwd": lambda *point: list(jvp(f, point, tangents)[1]),
            "rev": lambda *point: list(vjp(f, *point)[1](cotangents)),
        }
        for mode in self.modes:
            found = [_wide(y) for y in staged(derivatives[mode], *self.point)]
            cases: list[tuple[Any, Any, Any]]
            if mode == "fwd":
                cases = [(y, slope, rtol * magnitude(slope) + floor) for y, slope, floor in zip(found, slopes, noise)]
            else:
                terms = [slope * c for slope, c in zip(slopes, map(_wide, cotangents))]
                slack = sum(rtol * np.linalg.norm(x) + floor * x.size**0.5 for x, floor in zip(terms, noise))
                got = sum((g * _wide(t)).real.sum() for g, t in zip(found, tangents))
                cases = [(got, sum(x.real.sum() for x in terms), slack)]
            name = f"{mode} of {path}" if path else mode
            for got, want, tolerance in cases:
                if problem := difference(got, want, 0, tolerance):
                    raise AssertionError(f"The derivative ({name}) differs from finite differences: {problem}.")
            if order > 1:
                self.check(derivatives[mode], order - 1, name)


def _wide(x: Any) -> np.ndarray:
    array = host_array(x)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
