"""Fits the parameters of a plain NumPy simulation to noisy measurements, with SciPy's optimiser and cinn's gradient.

A rod is heated at one spot for a while and then cools. Three thermometers along it are all that we see. From their
readings we recover the rod's diffusivity, its loss of heat to the air, and the power and position of the heater.

    python examples/fit_simulation.py [picture.png]
"""

import sys
import time

import numpy as np
import scipy.optimize

import cinn

NAMES = ("diffusivity", "loss", "power", "position")
TRUTH = np.array([0.012, 0.3, 90.0, 0.38])
GUESS = np.array([0.005, 0.1, 40.0, 0.55])
BOUNDS = np.array([(0.001, 0.02), (0.01, 2.0), (1.0, 500.0), (0.1, 0.9)])  # A diffusivity over 0.02 is unstable.
SENSORS = np.array([0.2, 0.45, 0.7])
AIR, NOISE, DT = 20.0, 0.5, 0.015


def simulate(diffusivity: float, loss: float, power: float, position: float, steps: int) -> np.ndarray:
    """The thermometers' readings at each step. This is ordinary NumPy: it writes in place and knows nothing of cinn."""
    x, dx = np.linspace(0, 1, 41, retstep=True)
    heater = power * np.exp(-(((x - position) / 0.06) ** 2))
    T = np.full_like(x, AIR)
    readings = np.zeros((steps, len(SENSORS)))
    for step in range(steps):
        T[1:-1] += DT * diffusivity * np.diff(T, 2) / dx**2
        T -= DT * loss * (T - AIR)
        if step < steps // 3:
            T += DT * heater
        T[0], T[-1] = T[1], T[-2]  # The ends are insulated.
        readings[step] = np.interp(SENSORS, x, T)
    return readings


def misfit(logarithms: np.ndarray, measured: np.ndarray) -> float:
    """The mean squared error. Fitting logarithms keeps the parameters positive and of one scale."""
    return np.mean((simulate(*np.exp(logarithms), len(measured)) - measured) ** 2)


def measure(steps: int) -> np.ndarray:
    return simulate(*TRUTH, steps) + np.random.default_rng(0).normal(scale=NOISE, size=(steps, len(SENSORS)))


def fit(measured: np.ndarray) -> np.ndarray:
    """The parameters that explain the readings best."""
    gradient = cinn.jit(cinn.grad(misfit))
    started = time.perf_counter()
    gradient(np.log(GUESS), measured)
    compiled = time.perf_counter()
    result = scipy.optimize.minimize(
        cinn.jit(misfit), np.log(GUESS), (measured,), jac=gradient, bounds=np.log(BOUNDS), tol=1e-12
    )
    print(f"The gradient of {len(measured)} steps compiled in {compiled - started:.1f} s.")
    print(f"{result.nit} iterations left an error of {np.sqrt(result.fun):.2f} °C; the noise is {NOISE} °C.")
    return np.exp(result.x)


def plot(measured: np.ndarray, fitted: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, times = figure.subplots(), DT * np.arange(1, len(measured) + 1)
    before, after = simulate(*GUESS, len(measured)), simulate(*fitted, len(measured))
    for n, place in enumerate(SENSORS):
        axes.plot(times, measured[:, n], ".", color=f"C{n}", markersize=4, alpha=0.5)
        axes.plot(times, before[:, n], ":", color=f"C{n}")
        axes.plot(times, after[:, n], color=f"C{n}", label=f"thermometer at x = {place}")
    for style, label in ((".", "measured"), (":", "first guess"), ("-", "fit")):
        axes.plot([], [], style, color="grey", label=label)
    axes.set(xlabel="time (s)", ylabel="temperature (°C)", title="A heated rod, fitted through its NumPy simulation")
    axes.legend(frameon=False, ncols=2)
    figure.savefig(path, dpi=120)


def main(path: str = "fit_simulation.png", steps: int = 150) -> np.ndarray:
    measured = measure(steps)
    fitted = fit(measured)
    print(f"{'':12}{'guess':>9}{'fit':>9}{'truth':>9}")
    for name, *values in zip(NAMES, GUESS, fitted, TRUTH):
        print(f"{name:12}" + "".join(f"{value:9.4g}" for value in values))
    plot(measured, fitted, path)
    print(f"The plot is in {path}.")
    return fitted


if __name__ == "__main__":
    main(*sys.argv[1:2])
