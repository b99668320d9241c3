"""Measures the error of the CPU target's math routines, in units in the last place, and prints a Markdown table.

Run it as `python -m bench.accuracy [--stride N] [--samples N] [--hosts LEVEL...] [FUNCTION...]`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mpmath
import numpy as np
import scipy.special

from bench.elementwise import compile_loop
from cinn.lowering.cpu.llvm.host import HOST, X86_LEVELS, Host, pretend
from cinn.prim.base.dtypes import DType, float32, float64

REFERENCES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{
        name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "pow", "atan2", "hypot")
    },
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "lgamma": scipy.special.gammaln,
}
PERIODIC = ("sin", "cos", "tan")
BINARY = ("pow", "atan2", "hypot")
# SciPy has these in nothing wider than float64.
MPMATH = {"erf": mpmath.erf, "erfc": mpmath.erfc, "lgamma": lambda x: mpmath.loggamma(x).real}
SLOWER = 50  # They get this many times fewer float64 samples.
Arguments = tuple[np.ndarray, ...]


def hosts() -> dict[str, Host]:
    """Each level of x86-64 that this machine can run, newest first, or else the machine itself."""
    levels = {level: HOST.limited_to(level) for level in reversed(X86_LEVELS) if HOST.can_run(level)}
    return levels or {"native": Host(**vars(HOST))}


def reference(name: str, arguments: Arguments) -> np.ndarray:
    """The function in float64 for float32, and in long double for float64."""
    [x, *_] = arguments
    with np.errstate(all="ignore"):
        if x.dtype == float32 or name not in MPMATH:
            values = REFERENCES[name](*(a.astype(float64 if x.dtype == float32 else np.longdouble) for a in arguments))
        else:
            values = REFERENCES[name](x).astype(np.longdouble)
            regular = np.isfinite(x) & (x != 0) & ((x > 0) | (x != np.floor(x)) if name == "lgamma" else abs(x) < 30)
            with mpmath.workdps(30):
                values[regular] = [np.longdouble(str(MPMATH[name](number))) for number in x[regular].tolist()]
    return np.where(np.isinf(x), np.inf, values) if name == "lgamma" else values  # As in C, also at minus infinity.


def ulp_errors(name: str, arguments: Arguments, actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """A wrong NaN, infinity or sign of zero counts as an infinite error."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        size = np.clip(abs(exact), info.tiny, info.max)
        if name == "lgamma":  # Near the negative roots, the error is absolute.
            size = np.where(arguments[0] < 0, np.maximum(size, 1), size)
        unit = np.ldexp(exact.dtype.type(1), np.frexp(size)[1] - 1 - info.nmant)
        beyond = np.ldexp(exact.dtype.type(1), info.maxexp)  # Infinity is the number after the greatest.
        errors = abs(np.clip(actual.astype(exact.dtype), -beyond, beyond) - np.clip(exact, -beyond, beyond)) / unit
    wrong = np.isnan(errors) | (np.signbit(actual) != np.signbit(exact)) | (np.isinf(exact) & np.isfinite(actual))
    wrong |= (exact == 0) & (actual != 0)
    return np.where(np.isnan(actual) & np.isnan(exact), 0, np.where(wrong, np.inf, errors)).astype(float64)


def samples(name: str, dtype: DType, count: int, seed: int = 0) -> Arguments:
    """About `count` arguments: any bits at all, everyday sizes, and the places where the function is hard."""
    rng, size, info = np.random.default_rng(seed), count // 8, np.finfo(dtype)
    least, most = float(np.log(info.smallest_subnormal)) - 2, float(np.log(info.max)) + 2

    def signed(x: np.ndarray) -> np.ndarray:
        return x * rng.choice([-1, 1], size)

    def draw() -> list[np.ndarray]:
        return [
            np.frombuffer(rng.bytes(size * dtype.itemsize), dtype),
            rng.uniform(-1.2, 1.2, size),
            rng.uniform(0, 4, size),
            rng.uniform(-10, 30, size),
            signed(2 ** rng.uniform(-30, 45, size)),
            signed(1 + signed(2 ** rng.uniform(-info.nmant, 0, size))),
            rng.uniform(least, most, size) * (np.log2(np.e) if name == "exp2" else 1),
            np.floor(2 ** rng.uniform(0, 42, size)) * (np.pi / 2) if name in PERIODIC else rng.random(size),
        ]

    with np.errstate(all="ignore"):
        x = np.concatenate(draw()).astype(dtype)
        if name not in BINARY:
            return (x,)
        y = np.concatenate(draw()).astype(dtype)
        y = np.where(rng.random(len(y)) < 0.5, y, rng.permutation(y))
        if name == "pow":  # Half of the exponents spread the results over the whole range.
            spread = rng.uniform(least, most, len(x)) / np.log(abs(x))
            y = np.where(rng.random(len(y)) < 0.5, y, np.where(x < 0, np.rint(spread), spread)).astype(dtype)
    return x, y


def sweep(name: str, stride: int) -> Iterator[Arguments]:
    """Every `stride`th float32, and fewer of those that the routine leaves to the C library's slow reduction."""
    for start in range(0, 2**32, stride << 15):
        x = np.arange(start, min(start + (stride << 15), 2**32), stride, np.uint32).view(float32)
        is_left = name in PERIODIC and all(2**18 < abs(end) < np.inf for end in x[[0, -1]])
        yield (x[::31] if is_left else x,)


def worst_errors(name: str, dtype: DType, batches: Iterable[Arguments], machines: Iterable[Host]) -> list[float]:
    routines = []
    for host in machines:
        with pretend(host):
            routines.append(compile_loop(name, [dtype] * (2 if name in BINARY else 1), dtype, 16))
    worst = [0.5] * len(routines)  # That of correctly rounded results, which are most, and are not measured singly.
    bits = f"u{dtype.itemsize}"
    for arguments in batches:
        exact = reference(name, arguments)
        with np.errstate(all="ignore"):
            nearest = exact.astype(dtype)
        defined = nearest == nearest
        for number, routine in enumerate(routines):
            actual = routine(*arguments)
            [off] = np.nonzero((actual.view(bits) != nearest.view(bits)) & (defined | (actual == actual)))
            if off.size:
                errors = ulp_errors(name, tuple(x[off] for x in arguments), actual[off], exact[off])
                worst[number] = max(worst[number], errors.max())
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=list(REFERENCES), metavar="FUNCTION")
    parser.add_argument("--stride", type=int, default=1, help="test every Nth float32 (default: all of them)")
    parser.add_argument("--samples", type=int, default=2**20, help="arguments for float64 and binary functions")
    parser.add_argument("--hosts", nargs="+", choices=list(hosts()), default=list(hosts()))
    options = parser.parse_args()
    if unknown := set(options.functions) - set(REFERENCES):
        parser.error(f"no function is called {', '.join(sorted(unknown))}")
    if options.stride < 1 or options.samples < 8 * SLOWER:
        parser.error(f"--stride must be at least 1, and --samples at least {8 * SLOWER}")
    if np.finfo(np.longdouble).nmant < 63:
        parser.error("this platform's long double is too short to be a reference for float64")
    machines = [hosts()[level] for level in options.hosts]
    columns = [f"{dtype} {level}" for dtype in (float32, float64) for level in options.hosts]
    print(f"| Function | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in options.functions:
        singles = [samples(name, float32, options.samples)] if name in BINARY else sweep(name, options.stride)
        doubles = [samples(name, float64, options.samples // (SLOWER if name in MPMATH else 1))]
        errors = worst_errors(name, float32, singles, machines) + worst_errors(name, float64, doubles, machines)
        print(f"| `{name}` | {' | '.join(f'{error:.2f}' for error in errors)} |", flush=True)


if __name__ == "__main__":
    main()
