"""Five programs in plain NumPy, at realistic sizes. None of them knows of cinn.

`PROGRAMS` maps a name to `(function, make_args)`. A result is what the function returns together with what it did to
its arguments, so compare contenders on fresh arguments. Each program stays bounded over repeated calls.
"""

from typing import Any

import numpy as np
from scipy.special import erf

GRAVITY = 9.81
SOFTENING = 0.05


def heat(T: np.ndarray, alpha: float, dt: float, dx: float) -> float:
    """20 explicit steps of conduction in a plate with a hot edge and an insulated edge, in place."""
    r = alpha * dt / dx**2
    for _ in range(20):
        T[1:-1, 1:-1] += r * (T[2:, 1:-1] + T[:-2, 1:-1] + T[1:-1, 2:] + T[1:-1, :-2] - 4 * T[1:-1, 1:-1])
        T[0, :] = 100.0
        T[-1, :] = T[-2, :]
    return T.mean()


def heat_args() -> tuple[Any, ...]:
    return 20 + 5 * np.random.default_rng(1).random((1024, 1024)), 0.8, 0.002, 0.1


def shallow_water(h: np.ndarray, u: np.ndarray, v: np.ndarray, coriolis: float, dt: float, dx: float) -> float:
    """10 forward-backward steps on a periodic staggered grid, in place. Gives the energy."""
    for _ in range(10):
        flux_x = u * 0.5 * (h + np.roll(h, -1, axis=1))
        flux_y = v * 0.5 * (h + np.roll(h, -1, axis=0))
        h -= dt / dx * (flux_x - np.roll(flux_x, 1, axis=1) + flux_y - np.roll(flux_y, 1, axis=0))
        u += dt * (coriolis * v - GRAVITY * (np.roll(h, -1, axis=1) - h) / dx)
        v -= dt * (coriolis * u + GRAVITY * (np.roll(h, -1, axis=0) - h) / dx)
    return 0.5 * np.sum(h * (u**2 + v**2) + GRAVITY * h**2)


def shallow_water_args() -> tuple[Any, ...]:
    x, y = np.meshgrid(np.linspace(-1, 1, 512), np.linspace(-1, 1, 512))
    h = 100 + 0.1 * np.exp(-40 * (x**2 + y**2))
    return h, np.zeros_like(h), np.zeros_like(h), 1e-4, 10.0, 1000.0


def accelerations(position: np.ndarray, mass: np.ndarray) -> np.ndarray:
    d = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    r2 = (d**2).sum(axis=2) + SOFTENING**2
    pull = mass / (r2 * np.sqrt(r2))
    return (d * pull[:, :, np.newaxis]).sum(axis=1)


def n_body(position: np.ndarray, velocity: np.ndarray, mass: np.ndarray, dt: float) -> float:
    """Two leapfrog steps of softened gravity between all pairs, in place. Gives the kinetic energy."""
    for _ in range(2):
        position += 0.5 * dt * velocity
        velocity += dt * accelerations(position, mass)
        position += 0.5 * dt * velocity
    return 0.5 * np.sum(mass * (velocity**2).sum(axis=1))


def n_body_args() -> tuple[Any, ...]:
    rng = np.random.default_rng(2)
    return rng.normal(size=(1024, 3)), 0.2 * rng.normal(size=(1024, 3)), rng.uniform(0.5, 1.5, 1024) / 1024, 0.01


def normal_cdf(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + erf(x / np.sqrt(2)))


def option_pricing(
    spot: np.ndarray, strike: np.ndarray, expiry: np.ndarray, volatility: np.ndarray, is_call: np.ndarray, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Black-Scholes prices and deltas of a book of calls and puts."""
    spread = volatility * np.sqrt(expiry)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * expiry) / spread
    present_strike = strike * np.exp(-rate * expiry)
    call = spot * normal_cdf(d1) - present_strike * normal_cdf(d1 - spread)
    price = np.where(is_call, call, call - spot + present_strike)
    price[price < 0.01] = 0.01
    return price, normal_cdf(d1) - ~is_call


def option_pricing_args() -> tuple[Any, ...]:
    rng, count = np.random.default_rng(3), 1_000_000
    spot, strike = rng.uniform(60, 140, count), rng.uniform(60, 140, count)
    return spot, strike, rng.uniform(0.1, 2, count), rng.uniform(0.1, 0.5, count), rng.random(count) < 0.5, 0.03


def training_step(
    W1: np.ndarray, b1: np.ndarray, W2: np.ndarray, b2: np.ndarray, X: np.ndarray, labels: np.ndarray, rate: float
) -> float:
    """One step of gradient descent on a two-layer classifier, derived by hand. The weights change in place."""
    n = X.shape[0]
    H = np.maximum(X @ W1 + b1, 0)
    scores = H @ W2 + b2
    scores -= scores.max(axis=1, keepdims=True)
    P = np.exp(scores)
    P /= P.sum(axis=1, keepdims=True)
    loss = -np.mean(np.log(P[np.arange(n), labels]))
    P[np.arange(n), labels] -= 1
    P /= n
    dH = P @ W2.T
    dH[H <= 0] = 0
    W2 -= rate * (H.T @ P)
    b2 -= rate * P.sum(axis=0)
    W1 -= rate * (X.T @ dH)
    b1 -= rate * dH.sum(axis=0)
    return loss


def training_step_args() -> tuple[Any, ...]:
    rng = np.random.default_rng(4)
    weights = [0.1 * rng.standard_normal(shape, dtype=np.float32) for shape in ((64, 256), 256, (256, 10), 10)]
    return *weights, rng.standard_normal((4096, 64), dtype=np.float32), rng.integers(0, 10, 4096), 0.1


PROGRAMS = {
    "heat": (heat, heat_args),
    "shallow_water": (shallow_water, shallow_water_args),
    "n_body": (n_body, n_body_args),
    "option_pricing": (option_pricing, option_pricing_args),
    "training_step": (training_step, training_step_args),
}
