"""Programs that are called in a loop on their own results. Each takes the framework and a scale, as a workload does."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from bench.programs.workloads import Case, normal


def classifier_step(fw: Any, scale: int, one_hot: bool = False) -> Case:
    """One step of gradient descent on a network of four layers. It gives the new weights and the loss."""
    xp, batch, widths = fw.numpy, 128 * scale, (784, 512, 256, 256, 10)

    def loss(weights: Any, x: Any, labels: Any) -> Any:
        for w, b in weights[:-1]:
            x = xp.maximum(x @ w + b, 0)
        scores = fw.nn.log_softmax(x @ weights[-1][0] + weights[-1][1])
        return -xp.mean(xp.sum(scores * labels, axis=1) if one_hot else scores[xp.arange(len(x)), labels])

    def step(weights: Any, x: Any, labels: Any) -> Any:
        value, gradient = fw.value_and_grad(loss)(weights, x, labels)
        return fw.tree.map(lambda w, g: w - 0.01 * g, weights, gradient), value

    layers = [normal((m, n), (n,)) for m, n in pairwise(widths)]
    labels = np.random.default_rng(0).integers(10, size=batch)
    weights = [(w / len(w) ** 0.5, 0.1 * b) for w, b in layers]
    return step, [weights, *normal((batch, widths[0])), np.eye(10, dtype=np.float32)[labels] if one_hot else labels]


def heat_steps(fw: Any, scale: int) -> Case:
    """1,000 steps of a five-point stencil, by `fori_loop`."""

    def step(_: Any, u: Any) -> Any:
        return u.at[1:-1, 1:-1].set(
            0.6 * u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        )

    return (lambda u: fw.lax.fori_loop(0, 1000, step, u)), normal((32 * scale, 1024))
