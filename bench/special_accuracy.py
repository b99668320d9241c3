"""Prints the worst error of each special function that has a kernel of ours, against mpmath, as a Markdown table."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

import cinn
from cinn.scipy import special

mp.mp.dps = 40
Draw = Callable[[np.random.Generator, int, Any], np.ndarray]


class Case(NamedTuple):
    name: str
    domain: str
    draws: tuple[Draw, ...]
    exact: Callable[..., Any]
    has_roots: bool = False  # A result below 1 is then measured in the units of 1.
    function: Callable[..., Any] | None = None


def sizes(low: float | None, high: float, signed: bool = False) -> Draw:
    """Half spread evenly up to 30, and half evenly in their logarithm. With no `low`, from the least normal number."""

    def draw(rng: np.random.Generator, count: int, dtype: Any) -> np.ndarray:
        least = low or float(np.finfo(dtype).tiny)
        spread = np.exp(rng.uniform(np.log(least), np.log(high), count))
        x = np.where(rng.random(count) < 0.5, spread, rng.uniform(least, min(high, 30), count))
        return (x * rng.choice([-1, 1], count) if signed else x).astype(dtype)

    return draw


def probabilities(rng: np.random.Generator, count: int, dtype: Any) -> np.ndarray:
    near_one = 1 - sizes(float(np.finfo(dtype).eps), 1)(rng, count, dtype)
    return np.where(rng.random(count) < 0.5, sizes(None, 1)(rng, count, dtype), near_one)


def erfcinv(q: Any) -> Any:
    if q > 0.01:
        return mp.erfinv(1 - q)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / q), mp.sqrt(-mp.log(q)))


def log_ndtr(x: Any) -> Any:
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


WIDE, POSITIVE = sizes(1e-6, 1e4, signed=True), sizes(1e-6, 1e6)
CASES = [
    Case("erfinv", "(0, 1)", (probabilities,), mp.erfinv),
    Case("erfcinv", "(0, 1)", (probabilities,), erfcinv),
    Case("erfcx", "±10⁴", (WIDE,), lambda x: mp.erfc(x) * mp.exp(x * x)),
    Case("ndtr", "±10⁴", (WIDE,), mp.ncdf),
    Case("log_ndtr", "±10⁴", (WIDE,), log_ndtr),
    Case("ndtri", "(0, 1)", (probabilities,), lambda p: -mp.sqrt(2) * erfcinv(2 * p)),
    Case("logit", "(0, 1)", (probabilities,), lambda p: mp.log(p / (1 - p))),
    Case("expit", "±10⁴", (WIDE,), lambda x: 1 / (1 + mp.exp(-x))),
    Case("digamma", "(0, 10⁶)", (POSITIVE,), mp.digamma, True),
    Case("digamma", "(-100, 0)", (lambda *given: -sizes(1e-6, 100)(*given),), mp.digamma, True),
    Case("polygamma(1, x)", "(0, 10⁶)", (POSITIVE,), lambda x: mp.psi(1, x), False, lambda x: special.polygamma(1, x)),
    Case("betaln", "(0, 10⁶)²", (POSITIVE, POSITIVE), lambda a, b: mp.log(mp.beta(a, b)), True),
    Case("i0", "±10⁴", (WIDE,), lambda x: mp.besseli(0, x)),
    Case("i1", "±10⁴", (WIDE,), lambda x: mp.besseli(1, x)),
    Case("i0e", "±10⁴", (WIDE,), lambda x: mp.besseli(0, x) * mp.exp(-abs(x))),
    Case("i1e", "±10⁴", (WIDE,), lambda x: mp.besseli(1, x) * mp.exp(-abs(x))),
]


def worst_error(case: Case, dtype: Any, count: int) -> float:
    """In units of the last place, over the samples whose result does not overflow."""
    rng = np.random.default_rng(0)
    inputs = [draw(rng, count, dtype) for draw in case.draws]
    results = cinn.jit(case.function or getattr(special, case.name))(*inputs)
    worst = 0.0
    for got, *point in zip(results.tolist(), *(x.tolist() for x in inputs)):
        exact = case.exact(*map(mp.mpf, point))
        if abs(exact) < float(np.finfo(dtype).max):
            unit = float(np.spacing(dtype(max(abs(exact), case.has_roots))))
            worst = max(worst, float(abs(got - exact) / unit) if got == got else np.inf)
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    count = parser.parse_args().samples
    print("| Function | Arguments | float32 | float64 |\n|---|---|---|---|")
    for case in CASES:
        errors = " | ".join(f"{worst_error(case, dtype, count):.1f}" for dtype in (np.float32, np.float64))
        print(f"| `{case.name}`{' *' * case.has_roots} | {case.domain} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
