"""Trains a classifier on scikit-learn's handwritten digits, with a penalty on its gradient with respect to the pixels.

The penalty makes each step a double gradient. The same code then runs under JAX, for comparison.
"""

from __future__ import annotations

import argparse
import importlib
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import cinn

BATCH, HIDDEN, PENALTY, RATE = 128, 128, 0.01, 3e-3
CHECKED_STEPS = 20  # Rounding errors grow as training goes on, so results are compared early as well as at the end.


def make_step(fw: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """One step of Adam, and the network. `fw` is `cinn` or `jax`."""
    xp = fw.numpy

    def network(params: dict[str, Any], x: Any) -> Any:
        hidden = fw.nn.gelu(x @ params["w1"] + params["b1"])
        hidden = fw.nn.gelu(hidden @ params["w2"] + params["b2"])
        return hidden @ params["w3"] + params["b3"]

    def cross_entropy(params: dict[str, Any], x: Any, y: Any) -> Any:
        return -xp.sum(y * fw.nn.log_softmax(network(params, x)))

    def loss(params: dict[str, Any], x: Any, y: Any) -> Any:
        error, slope = fw.value_and_grad(cross_entropy, argnums=1)(params, x, y)
        return (error + PENALTY * xp.sum(slope * slope)) / len(x)

    def step(params: Any, mean: Any, square: Any, rate: Any, x: Any, y: Any) -> Any:
        value, gradient = fw.value_and_grad(loss)(params, x, y)
        mean = fw.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = fw.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, square, gradient)
        params = fw.tree.map(lambda p, m, s: p - rate * m / (xp.sqrt(s) + 1e-6), params, mean, square)
        return params, mean, square, value

    return fw.jit(step), fw.jit(network)


def initial_params(rng: np.random.Generator) -> dict[str, np.ndarray]:
    params = {}
    for layer, (m, n) in enumerate([(64, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 10)], 1):
        params[f"w{layer}"] = rng.standard_normal((m, n), np.float32) / np.float32(m**0.5)
        params[f"b{layer}"] = np.zeros(n, np.float32)
    return params


def on_host(x: Any) -> np.ndarray:
    return x.get() if hasattr(x, "get") else np.asarray(x)


def train(fw: Any, put: Callable[[np.ndarray], Any], epochs: int, verbose: bool) -> dict[str, Any]:
    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.data))
    images, labels = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    count = 11 * BATCH
    targets = np.eye(10, dtype=np.float32)[labels]
    batches = [(put(images[at : at + BATCH]), put(targets[at : at + BATCH])) for at in range(0, count, BATCH)]
    params = {name: put(array) for name, array in initial_params(rng).items()}
    mean = square = {name: put(np.zeros(array.shape, np.float32)) for name, array in params.items()}
    step, network = make_step(fw)

    start = time.perf_counter()
    on_host(step(params, mean, square, 0.0, *batches[0])[-1])
    result: dict[str, Any] = {"first call": time.perf_counter() - start, "training": 0.0}
    for epoch in range(epochs):
        start = time.perf_counter()
        for number, batch in enumerate(batches, epoch * len(batches) + 1):
            rate = RATE * (1 - 0.999**number) ** 0.5 / (1 - 0.9**number)
            params, mean, square, value = step(params, mean, square, rate, *batch)
            if number == CHECKED_STEPS:
                result["early"] = params
        value = float(on_host(value))
        result["training"] += time.perf_counter() - start
        if verbose and (epoch + 1) % 10 == 0:
            print(f"epoch {epoch + 1:3}  loss {value:.5f}", flush=True)
    guesses = on_host(network(params, put(images[count:]))).argmax(axis=1)
    return result | {"final": params, "accuracy": float(np.mean(guesses == labels[count:]))}


def best_target() -> str:
    try:
        cinn.device_put(np.zeros(1), "cuda")
    except cinn.errors.TargetError as error:
        if shutil.which("nvidia-smi"):
            print(f"The GPU cannot be used. {error}")
        return "cpu"
    return "cuda"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    epochs = parser.parse_args().epochs
    if epochs < 2:
        parser.error("--epochs must be at least 2")

    target = best_target()
    print(f"Training with cinn on the {'GPU' if target == 'cuda' else 'CPU'}")
    ours = train(cinn, lambda x: cinn.device_put(x, target), epochs, verbose=True)
    jax = importlib.import_module("jax")
    jax.config.update("jax_default_matmul_precision", "highest")
    print(f"Training with JAX on the {jax.default_backend().upper()}")
    theirs = train(jax, jax.device_put, epochs, verbose=False)

    early, final = (
        max(np.abs(on_host(ours[when][name]) - on_host(theirs[when][name])).max() for name in ours[when])
        for when in ("early", "final")
    )
    print(f"\n{'':16}{'cinn':>10}{'JAX':>10}")
    print(f"{'test accuracy':16}{ours['accuracy']:10.1%}{theirs['accuracy']:10.1%}")
    for what in ("first call", "training"):
        print(f"{what:16}{ours[what]:8.3f} s{theirs[what]:8.3f} s   {theirs[what] / ours[what]:.1f}× JAX's speed")
    print(f"largest difference from JAX's weights: {early:.1e} after {CHECKED_STEPS} steps, {final:.1e} at the end")
    return 0 if ours["accuracy"] > 0.95 and early < 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
