"""Speed workloads made of loops. Each takes the framework and a scale, and gives a function and its NumPy inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Workload = tuple[Callable[..., Any], list[np.ndarray]]


def lstm_grad(fw: Any, scale: int) -> Workload:
    """The gradient of an LSTM over 100 steps, by `scan`."""
    xp = fw.numpy
    steps, batch, features, hidden = 100, 32 * scale, 64, 128

    def loss(w: Any, b: Any, xs: Any, targets: Any) -> Any:
        def cell(state: Any, x: Any) -> Any:
            h, c = state
            i, f, g, o = xp.split(xp.concatenate([x, h], axis=-1) @ w + b, 4, axis=-1)
            c = fw.nn.sigmoid(f + 1) * c + fw.nn.sigmoid(i) * xp.tanh(g)
            h = fw.nn.sigmoid(o) * xp.tanh(c)
            return (h, c), h

        start = xp.zeros((batch, hidden), xs.dtype)
        return xp.sum((fw.lax.scan(cell, (start, start), xs)[1] - targets) ** 2) / batch

    rng = np.random.default_rng(0)
    shapes = (features + hidden, 4 * hidden), (4 * hidden,), (steps, batch, features), (steps, batch, hidden)
    w, b, xs, targets = (rng.standard_normal(shape, dtype=np.float32) for shape in shapes)
    return fw.grad(loss, argnums=(0, 1)), [0.07 * w, 0.1 * b, xs, targets]


def ode_solve(fw: Any, scale: int) -> Workload:
    """10,000 Runge-Kutta steps of one Lorenz system, by `scan`. It times the step, and so does not scale."""
    xp = fw.numpy
    dt = 0.002

    def solve(start: Any, parameters: Any) -> Any:
        sigma, rho, beta = parameters

        def slope(state: Any) -> Any:
            x, y, z = state
            return xp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

        def step(state: Any, _: None) -> Any:
            k1 = slope(state)
            k2 = slope(state + dt / 2 * k1)
            k3 = slope(state + dt / 2 * k2)
            k4 = slope(state + dt * k3)
            state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return state, state

        return fw.lax.scan(step, start, None, length=10_000)[1]

    # With rho below 24.7 the flow is not chaotic, so results that differ in rounding can still be compared.
    return solve, [np.array([1.0, 1.0, 1.0], np.float32), np.array([10.0, 14.0, 8 / 3], np.float32)]


PROGRAMS = [lstm_grad, ode_solve]
