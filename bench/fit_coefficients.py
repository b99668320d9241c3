"""Derives the constants of the CPU target's math routines, and writes lowering/cpu/math/coefficients.py.

Run it as `python -m bench.fit_coefficients`. Each polynomial is the shortest minimax fit that meets its tolerance.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import count, groupby, pairwise
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "lowering/cpu/math/coefficients.py"
SINGLE, DOUBLE = 24, 53  # Bits of precision.
Real = Any
Curve = Callable[[Real], Real]


def rounded(x: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +x


def floored(x: Real, places: int) -> Real:
    return mp.floor(x * 2**places) / 2**places


def pieces(x: Real, *widths: int) -> list[Real]:
    """Numbers of so many bits each that sum to `x`. All are positive, so that zeros and infinities keep their signs."""
    parts = []
    for width in widths:
        parts.append(floored(x, width - mp.frexp(x)[1]))
        x -= parts[-1]
    return parts


def nodes(low: Real, high: Real, size: int) -> list[Real]:
    return [(low + high) / mp.mpf(2) - (high - low) * mp.cospi((k + mp.mpf(0.5)) / size) / 2 for k in range(size)]


def alternating_peaks(errors: Sequence[Real], size: int) -> list[int]:
    runs = groupby(range(len(errors)), lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > size + 1:  # Dropping neighbours together keeps the signs alternating.
        pair = min(pairwise(peaks), key=lambda pair: max(abs(errors[i]) for i in pair))
        peaks = [i for i in peaks if i not in pair]
    if len(peaks) > size:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(xs: Sequence[Real], ys: Sequence[Real], weights: Sequence[Real], terms: int, limit: Real = mp.inf) -> Any:
    """The polynomial with the least weighted error on these points, or None if that error is above `limit`."""
    chosen = [round(k * (len(xs) - 1) / terms) for k in range(terms + 1)]
    for _ in range(30):
        rows = [[xs[i] ** k for k in range(terms)] + [(-1) ** j / weights[i]] for j, i in enumerate(chosen)]
        *solution, level = mp.lu_solve(mp.matrix(rows), mp.matrix([ys[i] for i in chosen]))
        if abs(level) > limit:
            return None
        errors = [(mp.polyval(solution[::-1], x) - y) * weight for x, y, weight in zip(xs, ys, weights)]
        if max(map(abs, errors)) <= 1.01 * abs(level):
            return solution
        chosen = alternating_peaks(errors, terms + 1)
    raise ArithmeticError("The exchange did not converge.")


def fit(curve: Curve, low: Real, high: Real, weight: Curve, bits: int, tolerance: float = 0.25) -> list[Real]:
    """`weight` turns an error in `curve` into a relative error of the result; `tolerance` is in units of 2**-bits."""
    xs = nodes(low, high, 240)
    ys, weights = [curve(x) for x in xs], [abs(weight(x)) for x in xs]
    return next(filter(None, (remez(xs, ys, weights, terms, tolerance * 2.0**-bits) for terms in count(2))))


def fit_odd(function: Curve, high: Real, bits: int, tolerance: float = 0.25) -> list[Real]:
    """P such that `function(x) = x + x**3 * P(x**2)`."""

    def curve(z: Real) -> Real:
        return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    return fit(curve, 0, high**2, lambda z: z**1.5 / function(mp.sqrt(z)), bits, tolerance)


def fit_tail(function: Curve, low: Real, high: Real, bits: int, tolerance: float = 0.25) -> list[Real]:
    """P such that `function(x) = x + x**2 * P(x)`."""
    return fit(lambda x: (function(x) - x) / x**2, low, high, lambda x: x**2 / function(x), bits, tolerance)


def exponential(bits: int) -> Iterator[tuple[str, Any]]:
    size = 32 if bits == SINGLE else 16
    yield "LN2", pieces(+mp.ln2, 15 if bits == SINGLE else 40, bits)
    yield "EXP", fit_tail(mp.expm1, -0.35, 0.35, bits)
    if bits == DOUBLE:
        yield "EXP_FOR_SINGLE", fit_tail(mp.expm1, -0.35, 0.35, SINGLE + 2)
    powers = [mp.mpf(2) ** (mp.mpf(j) / size) for j in range(size)]
    yield "EXP_TABLE", powers
    yield "EXP_TABLE_ERROR", [mp.log(power / rounded(power, bits)) for power in powers]
    reach = 1.001 * mp.ln2 / (2 * size)
    for name, terms in (("EXP_STEP", 2 if bits == SINGLE else 6), ("EXP_STEP_PRECISE", 4 if bits == SINGLE else 6)):
        xs = nodes(-reach, reach, 240)
        yield name, remez(xs, [mp.expm1(x) / x for x in xs], [abs(x) for x in xs], terms)
    yield "SINH", fit_odd(mp.sinh, 1, bits)
    yield "COTH", fit_odd(lambda x: x * x / mp.tanh(x), 0.175, bits)


def logarithm(bits: int) -> Iterator[tuple[str, Any]]:
    reach = 3 - mp.sqrt(8)
    if bits == SINGLE:
        yield "LOG", fit_tail(mp.log1p, mp.sqrt(0.5) - 1, mp.sqrt(2) - 1, bits)
    else:
        yield "LOG", [2 * c for c in fit_odd(mp.atanh, reach, bits)]

        def beyond_cubic(z: Real) -> Real:
            return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2

        yield "LOG_EXTENDED", fit(beyond_cubic, 0, reach**2, lambda z: z**2 / 2, bits + 12)
        yield "LOG_FOR_SINGLE", [2 * c for c in fit_odd(mp.atanh, reach, SINGLE + 9)]
        yield "TWO_THIRDS", pieces(mp.mpf(2) / 3, bits, bits)
    yield "LOG2_E", pieces(1 / mp.ln2, bits, bits)
    yield "LOG10_E", pieces(1 / mp.ln10, bits, bits)
    yield "LOG10_2", pieces(mp.log10(2), 15 if bits == SINGLE else 40, bits)

    steps = 31 if bits == SINGLE else 15
    centres = [1 + mp.mpf(j) / steps for j in range(steps + 1)]
    entries = [accurate_entry(centre, bits) for centre in centres]
    yield "LOG_INVERSE", [inverse for inverse, _ in entries]
    yield "LOG_TABLE", [value for _, value in entries]
    yield "LOG_STEP", fit_tail(mp.log1p, -0.505 / steps, 0.505 / steps, bits)
    if bits == SINGLE:
        inverses = [short_inverse(centre, 0.5 / steps) for centre in centres]
        reach = max(worst_step(centre, 0.5 / steps, inverse) for centre, inverse in zip(centres, inverses))
        yield "POW_INVERSE", inverses
        yield "POW_HIGH", [floored(-mp.log(inverse), 15) for inverse in inverses]
        yield "POW_LOW", [pieces(mp.frac(-mp.log(x) * 2**15) / 2**15, bits)[0] for x in inverses]
        yield "POW_STEP", fit_tail(mp.log1p, -reach, reach, bits + 7)


def accurate_entry(centre: Real, bits: int) -> tuple[Real, Real]:
    """A number near `1 / centre` whose logarithm happens to need no second word, and minus that logarithm.

    In the upper half the entry carries the error of the rounded ln 2, which it cancels for arguments just below 1.
    """
    offset = rounded(+mp.ln2, bits) - mp.ln2 if centre > 1.5 else 0
    nearby = [0] if centre in (1, 2) else range(-300, 300)
    candidates = [rounded(1 / centre, bits) + k * mp.mpf(2) ** -bits for k in nearby]
    entries = [(inverse, offset - mp.log(inverse)) for inverse in candidates]
    return min(entries, key=lambda entry: abs(entry[1] - rounded(entry[1], bits)))


def worst_step(centre: Real, radius: float, inverse: Real) -> Real:
    return max(abs(m * inverse - 1) for m in (max(centre - radius, 1), min(centre + radius, 2)))


def short_inverse(centre: Real, radius: float) -> Real:
    """A number near `1 / centre`, so short that `m * inverse - 1` is a float32 for each float32 `m` near `centre`."""
    for places in (7, 6):
        inverse = mp.nint(2**places / centre) / 2**places
        if worst_step(centre, radius, inverse) < 0.999 * 2.0 ** (1 - places):
            return inverse
    raise ArithmeticError(f"No inverse of {centre} is short enough.")


def trigonometric(bits: int) -> Iterator[tuple[str, Any]]:
    yield "HALF_PI", pieces(mp.pi / 2, bits, bits, bits)
    if bits == DOUBLE:
        yield "HALF_PI_SHORT", pieces(mp.pi / 2, 33, 33, 33, bits)
    yield "SIN", fit_odd(mp.sin, 0.8, bits)
    yield "COS", fit(lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, 0, 0.64, lambda z: z / mp.cos(mp.sqrt(z)), bits, 0.8)
    yield "TAN", fit_odd(mp.tan, 0.8, bits)
    yield "ASIN", fit_odd(mp.asin, 0.5, bits)
    yield "ATAN", fit_odd(mp.atan, 1, bits, 0.4)


def piecewise(function: Curve, edges: Sequence[Real], origins: Sequence[Real], degree: int) -> list[list[Real]]:
    """An odd function as a float32 polynomial in `x - origin` from each edge to the next."""
    rows = []
    for (low, high), origin in zip(pairwise(edges), origins):
        first = low < 0  # This one has no constant term, so that tiny arguments keep their accuracy.
        xs = nodes(max(low, 0), high, 24)  # Least squares on Chebyshev nodes is close to minimax.
        ys = [function(x) / (x if first else 1) for x in xs]
        xs, weights, row = [x - origin for x in xs], [1 / y for y in ys], []
        for power in reversed(range(degree + 1 - first)):  # Each term makes up for the rounding of those above.
            basis = mp.matrix([[weight * x**k for k in range(power + 1)] for x, weight in zip(xs, weights)])
            solution = mp.lu_solve(basis, mp.matrix([weight * y for y, weight in zip(ys, weights)]))
            row.insert(0, rounded(solution[power], SINGLE))
            ys = [y - row[0] * x**power for x, y in zip(xs, ys)]
        rows.append([0, *row] if first else row)
    return rows


def columns(rows: Sequence[Sequence[Real]]) -> list[list[Real]]:
    return [list(column) for column in zip(*rows)]


def tabulated() -> Iterator[tuple[str, Any]]:
    one = [1, 0, 0, 0, 0]
    stretch = 1.59375
    edges = [(2 ** (j // 8) * (1 + mp.mpf(j % 8) / 8) - mp.mpf(17) / 16) / stretch for j in range(32)]
    origins = [rounded((low + high) / 2, 12) for low, high in pairwise(edges)]
    rows = [*piecewise(mp.tanh, edges, origins, 4), one]
    rows = [[origin, *row] for origin, row in zip([*origins, 0], rows)]
    origins, *coefficients = columns(rows[8:] + rows[:8])  # The exponent field of 1 ends in two ones.
    yield "TANH_STRETCH", stretch
    yield "TANH_ORIGINS", origins
    yield "TANH_PIECES", coefficients

    origins = [mp.mpf(j) / 8 for j in range(32)]
    yield "ERF_PIECES", columns([*piecewise(mp.erf, [x - 1 / 16 for x in origins], origins, 4), one])
    step = mp.mpf(17) / 32
    origins = [j * step for j in range(9)]
    yield "ERF_AVX2_STEP", step
    yield "ERF_AVX2_PIECES", columns(piecewise(mp.erf, [x - step / 2 for x in origins], origins, 7))


def special(bits: int) -> Iterator[tuple[str, Any]]:
    single = bits == SINGLE
    if single:
        yield from tabulated()
    yield "ERF_SMALL", fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, lambda z: 1, bits)
    yield "ERF_LARGE", fit(lambda t: mp.log(mp.erfc(1 + t)), 0, 3 if single else 5, lambda t: mp.erfc(1 + t), bits)

    pivot, end = (2, 10.1) if single else (4, 27.3)

    def scaled_erfc(q: Real) -> Real:
        a = pivot * (1 + q) / (1 - q)
        return (mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a) - 1) / ((1 + q) / 2)

    yield "ERFC_PIVOT", pivot
    yield "ERFC", fit(scaled_erfc, -1, (end - pivot) / (end + pivot), lambda q: (1 + q) / 2, bits)

    def near_one(t: Real) -> Real:
        return mp.loggamma(1 + t) / (t * (t - 1))

    def near_two(t: Real) -> Real:
        return mp.loggamma(2 + t) / t

    def stirling(z: Real) -> Real:
        x = 1 / mp.sqrt(z)
        return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x

    yield "LGAMMA_ONE", fit(near_one, -0.5, 0.5, lambda t: 1 / near_one(t), bits, 0.4)
    yield "LGAMMA_TWO", fit(near_two, -0.5, 0.5, lambda t: 1 / near_two(t), bits, 0.4)
    yield "STIRLING", fit(stirling, 0, 1 / 64, lambda z: mp.sqrt(z) / 8, bits)


def spelled(value: Any, bits: int, indent: str) -> str:
    if not isinstance(value, list):
        return str(np.float32(float(rounded(value, bits)))) if bits == SINGLE else repr(float(value))
    inner = indent + "    "
    items = [f"{spelled(item, bits, inner)}," for item in value]
    if isinstance(value[0], list):
        body = "\n".join(inner + item for item in items)
    elif len(line := " ".join(items)[:-1]) < 100:
        return f"({line})"
    else:
        body = textwrap.fill(
            " ".join(items), 120, initial_indent=inner, subsequent_indent=inner, break_on_hyphens=False
        )
    return f"(\n{body}\n{indent})"


def main() -> None:
    mp.mp.dps = 80
    tables: dict[str, str] = {}
    for family in (exponential, logarithm, trigonometric, special):
        for element, bits in (("float", SINGLE), ("double", DOUBLE)):
            for name, value in family(bits):
                tables[name] = tables.get(name, "") + f'    "{element}": {spelled(value, bits, "    ")},\n'
                print(name, element, np.shape(value))
    head = '"""Written by bench/fit_coefficients.py. Keys are LLVM types; polynomials start at the constant term."""'
    body = "".join(f"{name} = {{\n{entries}}}\n" for name, entries in tables.items())
    OUTPUT.write_text(f"{head}\n\n# fmt: off\n{body}")


if __name__ == "__main__":
    main()
