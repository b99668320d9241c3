"""Times cinn's CPU matrix products beside NumPy's BLAS: `python -m bench.matmul`."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import cinn

# m, k, n, and which operand is stored transposed
SHAPES = (
    (256, 256, 256, ""),
    (1024, 1024, 1024, ""),
    (1024, 1024, 1024, "a"),
    (2048, 2048, 2048, ""),
    (1000, 784, 100, ""),
    (4096, 64, 64, ""),
    (64, 4096, 64, "a"),
    (8, 768, 3072, ""),
    (1, 768, 3072, ""),
    (1, 768, 50257, "b"),
)


def best_seconds(call: Callable[[], object], seconds: float = 0.3) -> float:
    time.sleep(0.15)  # The other contender's threads may still be spinning.
    times: list[float] = []
    while sum(times) < seconds or len(times) < 5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def product(a: np.ndarray, b: np.ndarray, transposed: str, out: np.ndarray | None = None) -> np.ndarray:
    return np.matmul(a.T if transposed == "a" else a, b.T if transposed == "b" else b, out=out)


def main() -> None:
    rng, compiled = np.random.default_rng(0), cinn.jit(product)
    print("| m × k × n | Transposed | cinn, GFLOP/s | NumPy, GFLOP/s | Ratio |\n|---|---|---|---|---|")
    for m, k, n, transposed in SHAPES:
        a = rng.standard_normal((k, m) if transposed == "a" else (m, k), np.float32)
        b = rng.standard_normal((n, k) if transposed == "b" else (k, n), np.float32)
        out = product(a, b, transposed)
        np.testing.assert_allclose(compiled(a, b, transposed), out, atol=1e-6 * k)
        calls = partial(compiled, a, b, transposed), partial(product, a, b, transposed, out)
        rounds = [[best_seconds(call) for call in calls] for _ in range(2)]
        ours, theirs = (2e-9 * m * k * n / min(times) for times in zip(*rounds))
        print(f"| {m} × {k} × {n} | {transposed} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
