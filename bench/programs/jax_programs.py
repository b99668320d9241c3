"""Whole programs on JAX and Flax. Each function gives a program and its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

Program = tuple[Callable[..., Any], tuple[Any, ...]]
PROGRAMS: list[Callable[[], Program]] = []
_KEY = jax.random.key(0)


def _listed(make: Callable[[], Program]) -> Callable[[], Program]:
    PROGRAMS.append(make)
    return make


def _normal(*shape: int) -> Any:
    return jnp.asarray(np.random.default_rng(sum(shape)).standard_normal(shape, np.float32))


def _integers(limit: int, *shape: int) -> Any:
    return jnp.asarray(np.random.default_rng(sum(shape)).integers(0, limit, shape, np.int32))


def _training(layers: Callable[[Any], Any], x: Any) -> Program:
    """One step of momentum on the mean square of what the layers give."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            return layers(x)

    def step(weights: Any, state: Any, x: Any) -> Any:
        loss, gradient = jax.value_and_grad(lambda weights: jnp.mean(Model().apply(weights, x) ** 2))(weights)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(weights, updates), state, loss

    optimiser, weights = optax.sgd(0.01, 0.9), jax.jit(Model().init)(_KEY, x)
    return step, (weights, optimiser.init(weights), x)


@_listed
def language_model() -> Program:
    def layers(tokens: Any) -> Any:
        x = nn.Embed(2000, 128)(tokens)
        for _ in range(2):
            x = x + nn.MultiHeadDotProductAttention(4)(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
            x = x + nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.RMSNorm()(x))))
        return optax.softmax_cross_entropy_with_integer_labels(nn.Dense(2000)(x), jnp.roll(tokens, -1, 1))

    return _training(layers, _integers(2000, 4, 256))


@_listed
def residual_network() -> Program:
    def layers(x: Any) -> Any:
        x = nn.max_pool(nn.silu(nn.Conv(32, (5, 5), 2)(x)), (3, 3), (2, 2), "SAME")
        for width in (64, 128):
            y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(8)(nn.Conv(width, (3, 3), 2)(x))))
            x = nn.silu(y + nn.Conv(width, (1, 1), 2)(x))
        return nn.Dense(10)(x.mean((1, 2)))

    return _training(layers, _normal(32, 64, 64, 3))


@_listed
def digits_network() -> Program:
    def layers(x: Any) -> Any:
        for width in (16, 32):
            x = nn.max_pool(nn.tanh(nn.Conv(width, (5, 5))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))

    return _training(layers, _normal(64, 28, 28, 1))


@_listed
def u_net() -> Program:
    def layers(x: Any) -> Any:
        wide = nn.silu(nn.Conv(16, (3, 3))(x))
        narrow = nn.silu(nn.Conv(32, (3, 3), 2)(wide))
        back = nn.ConvTranspose(32, (4, 4), (2, 2))(nn.silu(nn.Conv(64, (3, 3), 2)(narrow))) + narrow
        return nn.Conv(3, (3, 3))(jnp.concatenate([jax.image.resize(back, (8, 64, 64, 32), "nearest"), wide], -1))

    return _training(layers, _normal(8, 64, 64, 3))


@_listed
def patch_mixer() -> Program:
    def layers(x: Any) -> Any:
        x = nn.Conv(128, (8, 8), 8)(x).reshape(len(x), -1, 128)
        x = x + nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x).mT))).mT
        return (x + nn.Dense(128)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))).mean(1)

    return _training(layers, _normal(32, 64, 64, 3))


@_listed
def gated_recurrence() -> Program:
    return _training(lambda x: nn.RNN(nn.GRUCell(64))(x), _normal(16, 200, 16))


@_listed
def state_space() -> Program:
    def layers(x: Any) -> Any:
        decay, u = nn.sigmoid(nn.Dense(64)(x)), nn.Dense(64)(x)
        return lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, u), axis=1)[1]

    return _training(layers, _normal(8, 1024, 32))


@_listed
def graph_network() -> Program:
    senders, receivers = _integers(5000, 2, 40000)

    def layers(x: Any) -> Any:
        for _ in range(2):
            x = nn.tanh(jax.ops.segment_sum(nn.Dense(64)(x)[senders], receivers, len(x)))
        return x

    return _training(layers, _normal(5000, 32))


@_listed
def recommender() -> Program:
    def layers(pairs: Any) -> Any:
        return (nn.Embed(50000, 32)(pairs[0]) * nn.Embed(50000, 32)(pairs[1])).sum(-1) - 1

    return _training(layers, _integers(50000, 2, 8192))


@_listed
def per_example_convolution() -> Program:
    def loss(weights: Any, x: Any) -> Any:
        for w in weights:
            x = jnp.tanh(lax.conv(x, w / 10, (1, 1), "VALID"))
        return (x**2).mean()

    weights = [_normal(16, 3, 3, 3), _normal(32, 16, 3, 3)]
    return jax.vmap(jax.grad(loss), (None, 0)), (weights, _normal(32, 1, 3, 24, 24))


@_listed
def decoding() -> Program:
    def generate(table: Any, mixing: Any, cache: Any) -> Any:
        def step(state: Any, n: Any) -> Any:
            cache, token = state
            q, k, v = (table[token] @ mixing / 16).reshape(3, 4, 64)
            cache = cache.at[:, n].set(jnp.stack([k, v]))
            scores = jnp.where(jnp.arange(128) <= n, jnp.einsum("hd,thd->ht", q, cache[0]) / 8, -jnp.inf)
            logits, tokens = lax.top_k(table @ jnp.einsum("ht,thd->hd", nn.softmax(scores), cache[1]).ravel(), 20)
            token = tokens[jax.random.categorical(jax.random.fold_in(_KEY, n), logits)]
            return (cache, token), token

        return lax.scan(step, (cache, jnp.int32(0)), jnp.arange(128))[1]

    return generate, (_normal(2000, 256), _normal(256, 768), jnp.zeros((2, 128, 4, 64), "f4"))


@_listed
def particle_filter() -> Program:
    def run(particles: Any, observations: Any) -> Any:
        def step(x: Any, given: Any) -> Any:
            x = 0.9 * x + jax.random.normal(given[0], x.shape)
            weights = nn.softmax(-((x - given[1]) ** 2))
            chosen = jnp.searchsorted(jnp.cumsum(weights), (jnp.arange(len(x)) + 0.5) / len(x))
            return x[chosen], weights @ x

        return lax.scan(step, particles, (jax.random.split(_KEY, len(observations)), observations))[1].round(0).mean()

    return run, (_normal(4096), jnp.full(50, 5.0))


@_listed
def hidden_markov() -> Program:
    def likelihood(transitions: Any, evidence: Any) -> Any:
        def step(belief: Any, seen: Any) -> Any:
            return nn.logsumexp(belief[:, None] + nn.log_softmax(transitions), 0) + seen, None

        return nn.logsumexp(lax.scan(step, evidence[0], evidence[1:])[0])

    return jax.value_and_grad(likelihood), (_normal(32, 32), _normal(1000, 32))


@_listed
def langevin_sampler() -> Program:
    def sample(w: Any, x: Any) -> Any:
        force = jax.grad(lambda w: nn.log_sigmoid(x @ w).sum() - w @ w / 2)

        def step(w: Any, key: Any) -> Any:
            return w + 1e-4 * force(w) + 0.014 * jax.random.normal(key, w.shape), w

        return lax.scan(step, w, jax.random.split(_KEY, 300))[1]

    return sample, (_normal(25), _normal(2000, 25))


@_listed
def gaussian_process() -> Program:
    def loss(scales: Any, x: Any) -> Any:
        kernel = jnp.exp(-(((x[:, None] - x) * scales) ** 2).sum(-1)) + jnp.eye(len(x))
        factor = jnp.linalg.cholesky(kernel)
        return x[:, 0] @ jax.scipy.linalg.cho_solve((factor, True), x[:, 0]) / 2 + jnp.log(jnp.diag(factor)).sum()

    return jax.value_and_grad(loss), (jnp.ones(4), _normal(600, 4))


@_listed
def neural_ode() -> Program:
    def loss(weights: Any, x: Any) -> Any:
        def slope(x: Any) -> Any:
            return jnp.tanh(x @ weights[0]) @ weights[1] / 8

        return (lax.scan(lambda x, _: (x + 0.02 * slope(x + 0.01 * slope(x)), None), x, length=100)[0] ** 2).mean()

    return jax.grad(loss), ([_normal(4, 64), _normal(64, 4)], _normal(128, 4))


@_listed
def transport() -> Program:
    def sinkhorn(x: Any, y: Any) -> Any:
        cost = ((x[:, None] - y) ** 2).sum(-1)

        def step(_: Any, g: Any) -> Any:
            return -nn.logsumexp(-nn.logsumexp(g - cost, 1)[:, None] - cost, 0)

        return lax.fori_loop(0, 20, step, jnp.zeros(len(y)))

    return sinkhorn, (_normal(512, 3), _normal(500, 3))


@_listed
def clustering() -> Program:
    def k_means(x: Any) -> Any:
        def step(_: Any, centres: Any) -> Any:
            nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
            return jax.ops.segment_sum(x, nearest, 32) / jnp.bincount(nearest, length=32)[:, None]

        return lax.fori_loop(0, 3, step, x[:32])

    return k_means, (_normal(20000, 16),)


@_listed
def curvature() -> Program:
    def loss(w: Any, x: Any) -> Any:
        return jnp.mean(jnp.tanh(jnp.tanh(x @ w[:160].reshape(8, 20)) @ w[160:]) ** 2)

    return jax.hessian(loss), (_normal(180), _normal(256, 8))


@_listed
def spectral_layer() -> Program:
    def layers(x: Any) -> Any:
        modes = jnp.fft.rfft2(nn.Dense(16)(x), axes=(1, 2))
        return nn.gelu(jnp.fft.irfft2(modes / (1 + jnp.arange(33)[:, None]), axes=(1, 2)))

    return _training(layers, _normal(8, 64, 64, 4))
