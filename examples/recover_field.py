"""Recovers a plate's conductivity from its temperatures, by differentiating through an unchanged iterative solver.

The solver sweeps `while error > tolerance`, as it would be written for Numba. A hidden patch conducts heat well and
another badly. We see the temperatures for four places of a heater, and look for the field that explains them.

    python examples/recover_field.py [picture.png]
"""

import sys
import time

import numpy as np
import scipy.optimize

import cinn

HEATERS = ((0.25, 0.25), (0.25, 0.75), (0.75, 0.25), (0.75, 0.75))
SMOOTHNESS = 1e-6


def solve(k: np.ndarray, heat: np.ndarray, tolerance: float) -> np.ndarray:
    """The steady temperatures of a plate whose edges are cold, by over-relaxation. It knows nothing of cinn."""
    n, T, error = len(k), np.zeros_like(k), np.inf
    while error > tolerance:
        error = 0.0
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                inflow, total = heat[i, j] / n**2, 0.0
                for di, dj in ((1, 0), (-1, 0), (0, 1), (0, -1)):
                    link = (k[i, j] + k[i + di, j + dj]) / 2
                    inflow += link * T[i + di, j + dj]
                    total += link
                change = 1.8 * (inflow / total - T[i, j])
                T[i, j] += change
                error = max(error, abs(change))
    return T


def bump(n: int, x: float, y: float, width: float) -> np.ndarray:
    line = np.linspace(0, 1, n)
    return np.exp(-((line[:, None] - x) ** 2 + (line - y) ** 2) / width**2)


def temperatures(log_k: np.ndarray, heats: np.ndarray) -> np.ndarray:
    return np.array([solve(np.exp(log_k), heat, 1e-9) for heat in heats])


def misfit(log_k: np.ndarray, heats: np.ndarray, measured: np.ndarray) -> float:
    roughness = np.sum(np.diff(log_k, axis=0) ** 2) + np.sum(np.diff(log_k, axis=1) ** 2)
    return np.sum((temperatures(log_k, heats) - measured) ** 2) / np.sum(measured**2) + SMOOTHNESS * roughness


def recover(heats: np.ndarray, measured: np.ndarray, rounds: int) -> np.ndarray:
    both, shape, start = cinn.jit(cinn.value_and_grad(misfit), strict=True), measured.shape[1:], time.perf_counter()
    seen = []

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = both(flat.reshape(shape), heats, measured)
        if len(seen) % 25 == 0:
            print(f"gradient {len(seen):3}: misfit {value:.2e} after {time.perf_counter() - start:.1f} s", flush=True)
        seen.append(value)
        return value, slope.ravel()

    options = {"maxiter": rounds, "ftol": 0, "gtol": 0}
    result = scipy.optimize.minimize(objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(shape)


def plot(truth: np.ndarray, measured: np.ndarray, found: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.3), layout="constrained")
    scale = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}
    panels = [
        ("The true conductivity (log)", truth, scale),
        ("One measurement of four", measured[0], {"cmap": "inferno"}),
        ("The recovered conductivity (log)", found, scale),
    ]
    for axes, (title, field, colours) in zip(figure.subplots(1, 3), panels):
        figure.colorbar(axes.imshow(field, **colours), shrink=0.8)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main(path: str = "recover_field.png", n: int = 32, rounds: int = 150) -> float:
    truth = bump(n, 0.35, 0.6, 0.15) - bump(n, 0.68, 0.35, 0.13)
    heats = np.array([100 * bump(n, x, y, 0.1) for x, y in HEATERS])
    measured = cinn.jit(temperatures)(truth, heats)
    found = recover(heats, measured, rounds)
    error = float(np.linalg.norm(found - truth) / np.linalg.norm(truth))
    plot(truth, measured, found, path)
    print(f"The recovered field is within {error:.1%} of the true one. The plot is in {path}.")
    return error


if __name__ == "__main__":
    main(*sys.argv[1:2])
