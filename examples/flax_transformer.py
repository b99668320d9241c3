"""Trains a small Flax transformer with Optax to continue English text, under `cinn.jax.jit` and under `jax.jit`.

The text is the Python language reference that comes with Python. Only the choice of `jit` differs between the two runs.

    python examples/flax_transformer.py [picture.png]
"""

import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cinn.jax

BATCH, CONTEXT, SYMBOLS = 16, 64, 128


class Transformer(nn.Module):
    width: int
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(SYMBOLS, self.width)(tokens) + nn.Embed(CONTEXT, self.width)(jnp.arange(CONTEXT))
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(4, use_bias=False)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(SYMBOLS)(nn.LayerNorm()(x))


class Run(NamedTuple):
    params: Any
    losses: list[float]
    seconds: list[float]  # since the start, after each step


def train(name: str, jit: Callable[..., Any], model: Transformer, params: Any, steps: int) -> Run:
    words = " ".join(" ".join(topics.values()).split())
    text = jnp.asarray(np.frombuffer(words.encode("ascii", "ignore"), np.uint8))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    def loss(params: Any, passages: jax.Array) -> jax.Array:
        logits = model.apply(params, passages[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, 1:]).mean()

    @jit
    def step(params: Any, moments: Any, key: jax.Array) -> tuple[Any, Any, jax.Array, jax.Array]:
        key, own = jax.random.split(key)
        starts = jax.random.randint(own, (BATCH, 1), 0, len(text) - CONTEXT)
        value, gradient = jax.value_and_grad(loss)(params, text[starts + jnp.arange(CONTEXT + 1)].astype(jnp.int32))
        updates, moments = optimizer.update(gradient, moments, params)
        return optax.apply_updates(params, updates), moments, key, value

    moments, key, losses, seconds = optimizer.init(params), jax.random.key(1), [], []
    start = time.perf_counter()
    for number in range(1, steps + 1):
        params, moments, key, value = step(params, moments, key)
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
        if number == 1 or number % 100 == 0:
            print(f"{name:12}  step {number:4}  loss {losses[-1]:.4f}  {seconds[-1]:5.1f} s", flush=True)
    return Run(params, losses, seconds)


def continuation(model: Transformer, params: Any, prompt: str, length: int) -> str:
    def draw(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        token = jax.random.categorical(key, 2 * model.apply(params, window[None])[0, -1]).astype(window.dtype)
        return jnp.append(window[1:], token), token

    window = np.frombuffer(prompt.rjust(CONTEXT).encode(), np.uint8).astype(np.int32)
    write = cinn.jax.jit(lambda window, key: jax.lax.scan(draw, window, jax.random.split(key, length))[1])
    return prompt + bytes(write(window, jax.random.key(2)).tolist()).decode()


def plot(runs: dict[str, Run], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (name, run), width in zip(runs.items(), (2.5, 1)):
        by_step.plot(run.losses, label=name, linewidth=width)
        by_time.plot(run.seconds, run.losses, linewidth=1)
    by_step.set(xlabel="Step", ylabel="Loss, in nats a character")
    by_time.set(xlabel="Seconds, with compilation", xlim=(0, None))
    by_step.legend()
    figure.savefig(path, dpi=120)


def main(path: str = "flax_transformer.png", steps: int = 500, width: int = 128) -> dict[str, Run]:
    model = Transformer(width)
    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, CONTEXT), jnp.int32))
    jits = {"cinn.jax.jit": cinn.jax.jit, "jax.jit": jax.jit}
    runs = {name: train(name, jit, model, params, steps) for name, jit in jits.items()}
    for name, run in runs.items():
        each = 1e3 * np.median(np.diff(run.seconds))
        print(f"{name}: the first step took {run.seconds[0]:.1f} s, and the others {each:.1f} ms each.")
    ours, theirs = runs.values()
    gap = np.abs(np.subtract(ours.losses, theirs.losses))[:50].max()
    print(f"Over the first 50 steps, the losses differ by at most {gap:.1e}.")
    print(f"The model writes: {continuation(model, ours.params, 'If the object is ', 160)!r}")
    plot(runs, path)
    print(f"The plot is in {path}.")
    return runs


if __name__ == "__main__":
    main(*sys.argv[1:2])
