"""Further programs, in the form of `workloads`, that exercise the other schedules. They have no bar of their own."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from bench.programs.workloads import Case, normal, row_softmax, standardize
from examples import gpt2


def batch_norm_grad(fw: Any, scale: int) -> Case:
    """Reductions over axes on both sides of the one that is kept."""

    def loss(x: Any, gamma: Any, beta: Any, dy: Any) -> Any:
        return fw.numpy.sum(dy * (standardize(fw.numpy, x, (0, 2, 3)) * gamma + beta))

    images = (32 * scale, 64, 40, 40)
    return fw.grad(loss, argnums=(0, 1, 2)), normal(images, (64, 1, 1), (64, 1, 1), images)


def rotary(fw: Any, scale: int) -> Case:
    """Interleaved loads and stores."""

    def f(x: Any, cos: Any, sin: Any) -> Any:
        even, odd = x[..., 0::2], x[..., 1::2]
        return fw.numpy.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1).reshape(x.shape)

    return f, normal((8 * scale, 16, 512, 64), (512, 32), (512, 32))


def swiglu_grad(fw: Any, scale: int) -> Case:
    """The gradient of a split."""

    def loss(x: Any, dy: Any) -> Any:
        gate, value = x[:, :1024], x[:, 1024:]
        return fw.numpy.sum(dy * gate / (1 + fw.numpy.exp(-gate)) * value)

    return fw.grad(loss), normal((2048 * scale, 2048), (2048 * scale, 1024))


def transpose_add(fw: Any, scale: int) -> Case:
    """A transpose with a stride that is a power of two."""
    return (lambda x, y: fw.numpy.tanh(x.T) + y), normal((2048, 2048 * scale), (2048 * scale, 2048))


def short_softmax(fw: Any, scale: int) -> Case:
    """Rows shorter than a vector."""
    return (lambda x: row_softmax(fw.numpy, x)), normal((400_000 * scale, 10))


def huber_loss(fw: Any, scale: int) -> Case:
    """A full reduction of a prime length."""
    xp = fw.numpy

    def f(a: Any, b: Any) -> Any:
        gap = xp.abs(a - b)
        return xp.mean(xp.where(gap < 1, 0.5 * gap * gap, gap - 0.5))

    return f, normal((4_000_037 * scale,), (4_000_037 * scale,))


def kernel_density(fw: Any, scale: int) -> Case:
    """A reduction inside a reduction."""
    xp = fw.numpy

    def f(points: Any, samples: Any) -> Any:
        return xp.sum(xp.exp(-xp.sum((points[:, None] - samples[None]) ** 2, axis=-1)), axis=1)

    return f, normal((1024 * scale, 8), (2048, 8))


def attention_grad(fw: Any, scale: int) -> Case:
    """Batched products, forward and back."""
    xp = fw.numpy

    def loss(q: Any, k: Any, v: Any) -> Any:
        return xp.sum((row_softmax(xp, q @ xp.swapaxes(k, 1, 2) / 8.0) @ v) ** 2)

    return fw.grad(loss, argnums=(0, 1, 2)), normal(*[(8 * scale, 256, 64)] * 3)


def bfloat16_swiglu(fw: Any, scale: int) -> Case:
    """A chain that is rounded to half precision after every operation."""
    arrays = [x.astype(ml_dtypes.bfloat16) for x in normal((2048 * scale, 1024), (2048 * scale, 1024))]
    return (lambda gate, x: gate / (1 + fw.numpy.exp(-gate)) * x), arrays


def embedding(fw: Any, scale: int) -> Case:
    """Rows gathered from a table, whose indices are checked."""
    tokens = np.random.default_rng(0).integers(50_000, size=(4 * scale, 1024))
    return (lambda table, positions, tokens: table[tokens] + positions), [*normal((50_000, 768), (1024, 768)), tokens]


def gpt2_decode(fw: Any, scale: int) -> Case:
    """16 tokens from DistilGPT-2, one at a time, with a cache of 128. It downloads the model, and does not scale."""
    forward, (weights, config) = gpt2.make_forward(fw), gpt2.load()

    def decode(weights: Any, cache: Any, first: Any) -> Any:
        def step(state: Any, position: Any) -> Any:
            logits, cache = forward(weights, *state, position)
            return (cache, logits.argmax(axis=-1)), logits[0, :100]

        return fw.lax.scan(step, (cache, first), fw.numpy.arange(16))[1]

    return decode, [weights, gpt2.empty_cache(config, 128), np.array([464])]


FURTHER = [
    batch_norm_grad, rotary, swiglu_grad, transpose_add, short_softmax, huber_loss, kernel_density, attention_grad,
]  # fmt: skip
