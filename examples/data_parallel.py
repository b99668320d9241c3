"""Trains a classifier on scikit-learn's handwritten digits, with each batch shared out among the ranks.

    mpiexec -n 4 python examples/data_parallel.py

Rank 0 then trains again on whole batches, and compares the weights.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import cinn
from cinn import distributed as dist

BATCH, BATCHES, HIDDEN = 120, 12, 128  # 120 rows can be shared by 1 to 6, 8, 10 or 12 ranks.
RATE, MOMENTUM, PENALTY = 0.1, 0.9, 0.01

Params = dict[str, Any]


def network(params: Params, x: Any) -> Any:
    hidden = cinn.nn.gelu(x @ params["w1"] + params["b1"])
    hidden = cinn.nn.gelu(hidden @ params["w2"] + params["b2"])
    return hidden @ params["w3"] + params["b3"]


def loss(params: Params, x: Any, y: Any) -> Any:
    """The cross-entropy, and a penalty on its gradient with respect to the pixels, for each row on average."""
    error, slope = cinn.value_and_grad(lambda x: -np.sum(y * cinn.nn.log_softmax(network(params, x))))(x)
    return (error + PENALTY * np.sum(slope * slope)) / len(x)


def update(params: Params, velocity: Params, gradient: Params) -> tuple[Params, Params]:
    velocity = cinn.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradient)
    return cinn.tree.map(lambda p, v: p - RATE * v, params, velocity), velocity


@cinn.jit
def shared_step(params: Params, velocity: Params, batch: Any) -> Any:
    value, gradient = dist.all_reduce(cinn.value_and_grad(loss)(params, *dist.split(batch)), "mean")
    return value, *update(params, velocity, gradient)


@cinn.jit
def whole_step(params: Params, velocity: Params, batch: Any) -> Any:
    value, gradient = cinn.value_and_grad(loss)(params, *batch)
    return value, *update(params, velocity, gradient)


def initial_params(rng: np.random.Generator) -> Params:
    params = {}
    for layer, (m, n) in enumerate([(64, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 10)], 1):
        params[f"w{layer}"], params[f"b{layer}"] = rng.standard_normal((m, n)) / m**0.5, np.zeros(n)
    return params


def train(step: Any, params: Params, batches: list[Any], epochs: int, verbose: bool) -> Params:
    velocity = cinn.tree.map(np.zeros_like, params)
    for epoch in range(1, epochs + 1):
        for batch in batches:
            value, params, velocity = step(params, velocity, batch)
        if verbose and epoch % 5 == 0:
            print(f"epoch {epoch:3}  loss {value:.5f}", flush=True)
    return params


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs

    digits, count = load_digits(), BATCH * BATCHES
    order = np.random.default_rng(0).permutation(len(digits.data))
    images, labels = digits.data[order] / 16, digits.target[order]
    batches = [(images[at : at + BATCH], np.eye(10)[labels[at : at + BATCH]]) for at in range(0, count, BATCH)]
    start = dist.broadcast(initial_params(np.random.default_rng(dist.rank())))
    shared = train(shared_step, start, batches, epochs, verbose=dist.rank() == 0)
    if dist.rank() != 0:
        return 0

    whole = train(whole_step, start, batches, epochs, verbose=False)
    accuracy = np.mean(network(shared, images[count:]).argmax(axis=1) == labels[count:])
    difference = max(np.abs(shared[name] - whole[name]).max() for name in start)
    print(f"test accuracy with {dist.size()} rank{'s' * (dist.size() > 1)}: {accuracy:.1%}")
    print(f"largest difference from one process's weights: {difference:.1e}")
    return 0 if difference < 1e-6 else 1


if __name__ == "__main__":
    sys.exit(main())
