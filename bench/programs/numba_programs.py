"""Programs as people write them for Numba. `PROGRAMS` maps a name to the function and a maker of its arguments."""

import math
from typing import Any

import numpy as np


def biquad(x: Any, b: Any, a: Any) -> Any:
    """A second-order recursive filter."""
    y = np.zeros_like(x)
    for n in range(2, len(x)):
        y[n] = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2] - a[0] * y[n - 1] - a[1] * y[n - 2]
    return y


def biquad_args() -> Any:
    return np.random.default_rng(0).normal(size=2_000_000), np.array([0.2, 0.4, 0.2]), np.array([-0.4, 0.2])


def escape_times(xs: Any, ys: Any, most: Any) -> Any:
    """The Mandelbrot set: independent points, each with a loop of its own length."""
    counts = np.zeros((len(ys), len(xs)), np.int32)
    for row, y in enumerate(ys):
        for column, x in enumerate(xs):
            c, z = complex(x, y), 0j
            for step in range(most):
                z = z * z + c
                if z.real * z.real + z.imag * z.imag > 4.0:
                    counts[row, column] = step + 1
                    break
    return counts


def escape_times_args() -> Any:
    n = 400
    return np.linspace(-2.0, 0.6, n), np.linspace(-1.2, 1.2, n), 100


def over_relax(u: Any, source: Any, omega: Any, tolerance: Any) -> Any:
    """Gauss-Seidel sweeps in place, until they change little."""
    change, sweeps = 1.0, 0
    while change > tolerance and sweeps < 200:
        change = 0.0
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                delta = omega * (
                    0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - source[i, j]) - u[i, j]
                )
                u[i, j] += delta
                change = max(change, abs(delta))
        sweeps += 1
    return sweeps


def over_relax_args() -> Any:
    n = 150
    return np.zeros((n, n)), np.random.default_rng(0).normal(size=(n, n)), 1.6, 1e-3


def thomas(rhs: Any, lower: Any, diagonal: Any, upper: Any) -> Any:
    """Many tridiagonal systems, one for each row of `rhs`."""
    count, n = rhs.shape
    x = np.empty_like(rhs)
    for k in range(count):
        c, d = np.empty(n), np.empty(n)
        c[0], d[0] = upper[0] / diagonal[0], rhs[k, 0] / diagonal[0]
        for i in range(1, n):
            pivot = diagonal[i] - lower[i] * c[i - 1]
            c[i] = upper[i] / pivot
            d[i] = (rhs[k, i] - lower[i] * d[i - 1]) / pivot
        x[k, -1] = d[-1]
        for i in range(n - 2, -1, -1):
            x[k, i] = d[i] - c[i] * x[k, i + 1]
    return x


def thomas_args() -> Any:
    count, n = (2000, 500)
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, n)), rng.uniform(-1, 1, n), rng.uniform(3, 4, n), rng.uniform(-1, 1, n)


def time_warp(a: Any, b: Any) -> Any:
    """Dynamic time warping."""
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[-1, -1]


def time_warp_args() -> Any:
    n = 1200
    return np.random.default_rng(0).normal(size=n), np.sin(np.arange(n + 3.0))


def sparse_product(values: Any, columns: Any, starts: Any, x: Any) -> Any:
    """A compressed-row matrix times a vector: slices whose limits are data."""
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        first, last = starts[row], starts[row + 1]
        y[row] = np.sum(values[first:last] * x[columns[first:last]])
    return y


def sparse_product_args() -> Any:
    n, rng = 100_000, np.random.default_rng(0)
    starts = np.concatenate([[0], np.cumsum(rng.integers(0, 20, n))])
    return rng.normal(size=starts[-1]), rng.integers(0, n, starts[-1]), starts, rng.normal(size=n)


def cholesky(a: Any) -> Any:
    """Slices whose length grows with the loop variable."""
    n = len(a)
    factor = np.zeros_like(a)
    for i in range(n):
        for j in range(i):
            factor[i, j] = (a[i, j] - np.dot(factor[i, :j], factor[j, :j])) / factor[j, j]
        factor[i, i] = math.sqrt(a[i, i] - np.dot(factor[i, :i], factor[i, :i]))
    return factor


def cholesky_args() -> Any:
    n = 500
    m = np.random.default_rng(0).normal(size=(n, n))
    return (m @ m.T + n * np.eye(n),)


def pair_forces(position: Any, box: Any, cutoff: Any) -> Any:
    """Lennard-Jones forces over each pair once, with small temporary arrays."""
    force, energy = np.zeros_like(position), 0.0
    for i in range(len(position)):
        for j in range(i + 1, len(position)):
            d = position[i] - position[j]
            d -= box * np.rint(d / box)
            r2 = np.sum(d * d)
            if r2 > cutoff**2:
                continue
            s6 = (1.0 / r2) ** 3
            energy += 4.0 * s6 * (s6 - 1.0)
            push = 24.0 * s6 * (2.0 * s6 - 1.0) / r2 * d
            force[i] += push
            force[j] -= push
    return force, energy


def pair_forces_args() -> Any:
    side = 8
    lattice = np.indices((side,) * 3).reshape(3, -1).T * 1.2
    return (
        np.ascontiguousarray(lattice + 0.05 * np.random.default_rng(0).normal(size=lattice.shape)),
        side * 1.2 + 0.5,
        2.0,
    )


def shell_sort(x: Any) -> Any:
    """In place, with an index that only `and` keeps in range."""
    gap = len(x) // 2
    while gap > 0:
        for i in range(gap, len(x)):
            held, j = x[i], i
            while j >= gap and x[j - gap] > held:
                x[j] = x[j - gap]
                j -= gap
            x[j] = held
        gap = 1 if gap == 2 else gap * 5 // 11


def shell_sort_args() -> Any:
    return (np.random.default_rng(0).normal(size=100_000),)


def ising(spins: Any, beta: Any, flips: Any, rng: Any) -> Any:
    """Metropolis flips. How many numbers are drawn depends on the data."""
    n, accepted = len(spins), 0
    for _ in range(flips):
        i, j = int(rng.random() * n), int(rng.random() * n)
        around = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        cost = 2 * spins[i, j] * around
        if cost <= 0 or rng.random() < math.exp(-beta * cost):
            spins[i, j] *= -1
            accepted += 1
    return accepted


def ising_args() -> Any:
    n, flips = (128, 500_000)
    return np.random.default_rng(0).choice([-1, 1], (n, n)), 0.4, flips, np.random.default_rng(5)


def plucked_string(u: Any, c: Any, steps: Any) -> Any:
    """A long time loop over whole arrays, which swaps its buffers and records now and then."""
    before, after, probes = u.copy(), np.zeros_like(u), []
    u = u.copy()
    for step in range(steps):
        after[1:-1] = 2 * u[1:-1] - before[1:-1] + c * (u[2:] - 2 * u[1:-1] + u[:-2])
        before, u, after = u, after, before
        if step % 10 == 0:
            probes.append(u[len(u) // 3])
    return u, np.array(probes)


def plucked_string_args() -> Any:
    n, steps = (2000, 10_000)
    x = np.linspace(0, 1, n)
    return np.minimum(x, 0.25 * (1 - x)), 0.8, steps


def distances(points: Any) -> Any:
    """A perfect nest of scalar loops, whose outer steps are independent."""
    n, dimensions = points.shape
    result = np.empty((n, n))
    for i in range(n):
        for j in range(n):
            total = 1e-9
            for k in range(dimensions):
                total += (points[i, k] - points[j, k]) ** 2
            result[i, j] = math.sqrt(total)
    return result


def distances_args() -> Any:
    return (np.random.default_rng(0).normal(size=(1000, 16)),)


def peaks(signal: Any, height: Any, spacing: Any) -> Any:
    """A result whose length depends on the data."""
    found, last = [], -spacing
    for i in range(1, len(signal) - 1):
        if signal[i] > height and signal[i - 1] < signal[i] >= signal[i + 1] and i - last >= spacing:
            found.append(i)
            last = i
    return np.array(found)


def peaks_args() -> Any:
    return np.random.default_rng(0).normal(size=2_000_000), 1.0, 4


def conjugate_gradient(b: Any, diagonal: Any, tolerance: Any) -> Any:
    """Whole-array steps until the residual is small, with an early return."""
    x, r = np.zeros_like(b), b.copy()
    p, rr = r.copy(), np.sum(r * r)
    for step in range(5000):
        q = diagonal * p
        q[1:] -= p[:-1]
        q[:-1] -= p[1:]
        alpha = rr / np.sum(p * q)
        x += alpha * p
        r -= alpha * q
        previous, rr = rr, np.sum(r * r)
        if np.sqrt(rr) < tolerance:
            return x, step
        p = r + rr / previous * p
    raise RuntimeError("No convergence.")


def conjugate_gradient_args() -> Any:
    n = 100_000
    return np.random.default_rng(0).normal(size=n), np.linspace(2.1, 3.0, n), 1e-10


SMOOTH = [
    biquad,
    thomas,
    time_warp,
    sparse_product,
    cholesky,
    pair_forces,
    plucked_string,
    distances,
    conjugate_gradient,
]
_OTHERS = [escape_times, over_relax, shell_sort, ising, peaks]
PROGRAMS = {kernel.__name__: (kernel, globals()[f"{kernel.__name__}_args"]) for kernel in (*SMOOTH, *_OTHERS)}
