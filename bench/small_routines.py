"""Small routines inside a `scan`, beside jax.jit: `python -m bench.small_routines`."""

from __future__ import annotations

import os
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

STEPS = 1000


def routines(library: Any, xp: Any, linalg: Any) -> Iterator[tuple[str, Callable[[Any], Any], tuple[int, ...]]]:
    for n in (8, 64, 1024):
        yield f"cumsum {n}", xp.cumsum, (n,)
        yield f"cummax {n}", lambda x: library.lax.cummax(x, 0), (n,)
    for n in (8, 32, 128, 512):
        yield f"sort {n}", xp.sort, (n,)
        yield f"argsort {n}", xp.argsort, (n,)
        yield f"top 4 of {n}", lambda x: library.lax.top_k(x, 4)[0], (n,)
    for n in (3, 8, 32):
        yield f"cholesky {n}", xp.linalg.cholesky, (n, n)
        yield f"lu {n}", lambda a: linalg.lu_factor(a)[0], (n, n)
        yield f"solve_triangular {n}", lambda a: linalg.solve_triangular(a, a[0], lower=True), (n, n)
        yield f"solve {n}", lambda a: xp.linalg.solve(a, a[0]), (n, n)


def scanned(library: Any, routine: Callable[[Any], Any]) -> Any:
    """Each step depends on the one before, so that none can run beside another."""

    def step(carry: Any, x: Any) -> tuple[Any, None]:
        y = routine(x + carry).ravel()
        return 1e-9 * (y * np.cos(np.arange(y.size))).sum(), None

    return library.jit(lambda xs: library.lax.scan(step, 0.0, xs)[0])


def main() -> None:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")
    import jax
    import jax.scipy.linalg

    import cinn
    import cinn.numpy
    import cinn.scipy.linalg

    pairs = zip(routines(cinn, cinn.numpy, cinn.scipy.linalg), routines(jax, jax.numpy, jax.scipy.linalg))
    for (name, ours, shape), (_, theirs, _) in pairs:
        xs = np.random.default_rng(0).normal(size=(STEPS, *shape))
        if len(shape) == 2:
            xs = xs @ xs.transpose(0, 2, 1) + np.eye(shape[0])
        calls = [(scanned(cinn, ours), xs), (scanned(jax, theirs), jax.numpy.asarray(xs))]
        np.testing.assert_allclose(*(float(f(x)) for f, x in calls), rtol=1e-6)
        own, peer = (min(timeit.repeat(lambda f=f, x=x: float(f(x)), number=1, repeat=9)) for f, x in calls)  # type: ignore[misc]
        print(f"{name:22}{1e6 * own / STEPS:8.3f} us a step, {peer / own:6.2f} times the speed of jax.jit")


if __name__ == "__main__":
    main()
