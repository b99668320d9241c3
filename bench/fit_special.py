"""Writes prim/composites/special_coefficients.py: Chebyshev interpolants, as powers of a variable in [-1, 1]."""

from __future__ import annotations

import pathlib
import textwrap
from collections.abc import Callable
from typing import Any

import mpmath as mp

mp.mp.dps = 60
TOLERANCES = {4: 2.0**-25, 8: 2.0**-54}
# Each piece: whether its variable is the square root of w, and that variable's range.
INVERSE_PIECES = {
    4: [(False, 0, 5), (True, 5**0.5, 4.125), (True, 4.125, 10.25)],
    8: [(False, 0, 6.25), (True, 2.5, 4), (True, 4, 6.125), (True, 6.125, 12), (True, 12, 27.5)],
}


def fit(function: Callable[[Any], Any], tolerance: float, nodes: int = 48) -> tuple[float, ...]:
    """The coefficients, from the highest power down, of the shortest series that is within `tolerance`."""
    angles = [mp.pi * (k + 0.5) / nodes for k in range(nodes)]
    values = [function(mp.cos(angle)) for angle in angles]
    series = [2 * sum(y * mp.cos(n * angle) for y, angle in zip(values, angles)) / nodes for n in range(nodes)]
    series[0] /= 2
    count = next(n for n in range(nodes) if sum(map(abs, series[n:])) < tolerance * min(values))
    powers = mp.taylor(lambda t: sum(c * mp.chebyt(n, t) for n, c in enumerate(series[:count])), 0, count - 1)
    return tuple(float(c) for c in reversed(powers))


def inverse_ratio(w: Any) -> Any:
    """`erfinv(x) / x`, where `w` is `-log(1 - x * x)`."""
    x = mp.sqrt(-mp.expm1(-w))
    target = -w - mp.log(1 + x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - target, mp.sqrt(w)) / x


def inverse_piece(rooted: bool, low: float, high: float, tolerance: float) -> tuple[Any, ...]:
    middle, scale = (low + high) / 2, 2 / (high - low)
    coefficients = fit(lambda t: inverse_ratio((middle + t / scale) ** (1 + rooted)), tolerance)
    return low * low, middle, scale, coefficients


def scaled_complement(t: Any) -> Any:
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.erfc(x) * mp.exp(x * x)


def bessel_pieces(order: int, tolerance: float) -> tuple[Any, ...]:
    def smooth(x: Any) -> Any:
        return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(1 + x) * ((1 + x) / x) ** order

    return fit(lambda t: smooth(2 * (1 + t) / (1.5 - t)), tolerance), fit(lambda t: smooth(16 / (1 + t)), tolerance)


def main() -> None:
    inverse = {size: [inverse_piece(*p, TOLERANCES[size]) for p in pieces] for size, pieces in INVERSE_PIECES.items()}
    complement = {size: fit(scaled_complement, tolerance) for size, tolerance in TOLERANCES.items()}
    bessel = {size: [bessel_pieces(n, tolerance) for n in (0, 1)] for size, tolerance in TOLERANCES.items()}

    def wrapped(table: Any) -> str:
        return "\n    ".join(textwrap.wrap(repr(table), 98))

    pathlib.Path(__file__).parents[1].joinpath("prim/composites/special_coefficients.py").write_text(
        '"""Written by bench/fit_special.py. Keys are the sizes of floats, and the highest power comes first."""\n\n'
        "from typing import Any\n\n# fmt: off\n"
        "# erfinv(x) / x, with w = -log(1 - x * x). A piece is (the least w, middle, scale, coefficients), and its\n"
        "# variable is (w - middle) * scale for the first, and (sqrt(w) - middle) * scale for the others.\n"
        f"INVERSE_ERF: Any = {wrapped(inverse)}\n\n"
        "# (1 + 2 * x) * erfcx(x), in the variable (x - 4) / (x + 4).\n"
        f"SCALED_ERFC: Any = {wrapped(complement)}\n\n"
        "# For n of 0 and 1, exp(-x) * In(x) * sqrt(1 + x) * ((1 + x) / x)**n: up to 8 in (1.5 * x - 2) / (x + 2);\n"
        "# from there in 16 / x - 1.\n"
        f"BESSEL_I: Any = {wrapped(bessel)}\n"
    )


if __name__ == "__main__":
    main()
