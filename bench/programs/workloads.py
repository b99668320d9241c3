"""Speed workloads, each written once for cinn, JAX and torch.compile.

A workload takes `fw`, which offers `numpy` and `grad`, and `scale`, which multiplies the amount of data (1 on a CPU,
32 on a GPU). It gives a function and its NumPy inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Case = tuple[Callable[..., Any], Sequence[Any]]


def normal(*shapes: tuple[int, ...], gain: float = 1.0) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [gain * rng.standard_normal(shape, dtype=np.float32) for shape in shapes]


def row_softmax(xp: Any, x: Any) -> Any:
    e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def standardize(xp: Any, x: Any, axis: Any) -> Any:
    centered = x - xp.mean(x, axis=axis, keepdims=True)
    return centered / xp.sqrt(xp.mean(centered * centered, axis=axis, keepdims=True) + 1e-5)


def cross_entropy(xp: Any, logits: Any, targets: Any) -> Any:
    shifted = logits - xp.amax(logits, axis=-1, keepdims=True)
    log_p = shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))
    return -xp.sum(targets * log_p)


def clip_chain(fw: Any, scale: int) -> Case:
    """Broadcasts and clip in one elementwise chain."""
    xp = fw.numpy

    def f(x: Any, gain: Any, bias: Any) -> Any:
        y = xp.clip(x * gain + bias, -1.0, 1.0)
        return y * y * (3.0 - 2.0 * y)

    return f, normal((4096 * scale, 1024), (1024,), (4096 * scale, 1))


def gelu_grad(fw: Any, scale: int) -> Case:
    """The gradient of a transcendental elementwise function."""
    xp = fw.numpy

    def loss(x: Any, dy: Any) -> Any:
        return xp.sum(dy * 0.5 * x * (1.0 + xp.tanh(0.7978846 * (x + 0.044715 * x**3))))

    return fw.grad(loss), normal((4096 * scale, 1024), (4096 * scale, 1024))


def softmax(fw: Any, scale: int) -> Case:
    """Two dependent row reductions."""
    return (lambda x: row_softmax(fw.numpy, x)), normal((4096 * scale, 1024))


def layer_norm_grad(fw: Any, scale: int) -> Case:
    """Row and column reductions over the same data."""
    xp = fw.numpy

    def loss(x: Any, gamma: Any, beta: Any, dy: Any) -> Any:
        return xp.sum(dy * (standardize(xp, x, -1) * gamma + beta))

    rows = (4096 * scale, 1024)
    return fw.grad(loss, argnums=(0, 1, 2)), normal(rows, (1024,), (1024,), rows)


def cross_entropy_grad(fw: Any, scale: int) -> Case:
    """Long rows of an odd length."""
    logits, scores = normal((128 * scale, 50257), (128 * scale, 50257))
    targets = row_softmax(np, 4 * scores)
    return fw.grad(lambda x, t: cross_entropy(fw.numpy, x, t)), [logits, targets]


def group_norm_silu(fw: Any, scale: int) -> Case:
    """A reduction between two reshapes."""
    xp = fw.numpy

    def f(x: Any, gamma: Any, beta: Any) -> Any:
        y = standardize(xp, x.reshape(x.shape[0], 32, -1), -1).reshape(x.shape)
        y = y * gamma + beta
        return y / (1.0 + xp.exp(-y))

    return f, normal((16 * scale, 256, 32, 32), (256, 1, 1), (256, 1, 1))


def column_standardize(fw: Any, scale: int) -> Case:
    """Reductions along the slow axis."""
    return (lambda x: standardize(fw.numpy, x, 0)), normal((16384 * scale, 250))


def stack_double_grad(fw: Any, scale: int) -> Case:
    """A second derivative through stack and clip."""
    xp = fw.numpy

    def energy(a: Any, b: Any) -> Any:
        return xp.sum(xp.tanh(xp.clip(xp.stack([a, b, a * b], axis=1), -2.0, 2.0)) ** 2)

    def penalty(a: Any, b: Any) -> Any:
        da, db = fw.grad(energy, argnums=(0, 1))(a, b)
        return xp.sum(da * da + db * db)

    return fw.grad(penalty, argnums=(0, 1)), normal((1024 * scale, 1024), (1024 * scale, 1024))


def adam(fw: Any, scale: int) -> Case:
    """One update of 48 tensors of mixed sizes."""
    xp = fw.numpy

    def update(p: Any, g: Any, m: Any, v: Any) -> Any:
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g * g
        return p - 1e-3 * m / (xp.sqrt(v) + 1e-8), m, v

    shapes = [(256 * scale, 256), (256,), (64 * scale, 256), (64,)] * 12
    state = [normal(shape, shape, shape, shape) for shape in shapes]
    state = [(p, g, m, v * v + 0.1) for p, g, m, v in state]
    return (lambda state: [update(*leaf) for leaf in state]), [state]


def diffusion(fw: Any, scale: int) -> Case:
    """Four steps of a five-point stencil."""

    def f(u: Any) -> Any:
        for _ in range(4):
            u = 0.6 * u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        return u

    return f, normal((2048 * scale, 2048))


def gravity(fw: Any, scale: int) -> Case:
    """All pairs, with an innermost axis of length 3."""
    xp = fw.numpy

    def f(targets: Any, sources: Any, mass: Any) -> Any:
        d = sources[None, :, :] - targets[:, None, :]
        r2 = xp.sum(d * d, axis=-1, keepdims=True) + 0.1
        return xp.sum(d * (mass * mass / (r2 * xp.sqrt(r2))), axis=1)

    return f, normal((1024 * scale, 3), (2048, 3), (2048, 1))


def dense_relu(fw: Any, scale: int) -> Case:
    """A matrix product, then bias and relu."""
    xp = fw.numpy
    return (lambda x, w, b: xp.clip(x @ w + b, 0.0, None)), normal((1000 * scale, 784), (784, 100), (100,))


def mlp_grad(fw: Any, scale: int) -> Case:
    """The gradient of a three-layer classifier."""
    xp = fw.numpy

    def loss(weights: Any, x: Any, targets: Any) -> Any:
        w1, b1, w2, b2, w3 = weights
        return cross_entropy(xp, xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2) @ w3, targets)

    weights = normal((784, 256), (256,), (256, 256), (256,), (256, 10), gain=0.05)
    x, scores = normal((256 * scale, 784), (256 * scale, 10))
    return fw.grad(loss), [weights, x, row_softmax(np, scores)]


def attention(fw: Any, scale: int) -> Case:
    """Batched products around a softmax."""
    xp = fw.numpy
    shape = (8 * scale, 512, 64)
    return (lambda q, k, v: row_softmax(xp, q @ xp.swapaxes(k, 1, 2) / 8.0) @ v), normal(shape, shape, shape)


def pinn_grad(fw: Any, scale: int) -> Case:
    """Third-order differentiation: training a network on its own second derivative."""
    xp = fw.numpy

    def net(x: Any, weights: Any) -> Any:
        w1, b1, w2, b2, w3 = weights
        return xp.sum(xp.tanh(xp.tanh(x * w1 + b1) @ w2 + b2) * w3)

    def loss(weights: Any, x: Any) -> Any:
        u_xx = fw.grad(lambda x: xp.sum(fw.grad(net)(x, weights)))(x)
        return xp.mean((u_xx + xp.sin(x)) ** 2)

    weights = normal((64,), (64,), (64, 64), (64,), (64,), gain=0.3)
    return fw.grad(loss), [weights, *normal((4096 * scale, 1))]


FUSION_BOUND = [
    clip_chain, gelu_grad, softmax, layer_norm_grad, cross_entropy_grad, group_norm_silu,
    column_standardize, stack_double_grad, adam, diffusion, gravity,
]  # fmt: skip
WITH_MATMUL = [dense_relu, mlp_grad, attention, pinn_grad]
