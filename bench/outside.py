"""Code that cannot be compiled, each figure beside the same code with no compiler: `python -m bench.outside`."""

from __future__ import annotations

import argparse
import math
import os
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.interpolate
import scipy.sparse

import cinn


def microseconds(*calls: Callable[[], Any]) -> list[float]:
    """The best time of each, taken by turns."""
    for call in calls * 3:
        call()
    rounds = [[timeit.timeit(call, number=500) * 2e3 for call in calls] for _ in range(15)]
    return [min(times) for times in zip(*rounds)]


def call_outs() -> None:
    x, rng = np.ones(8), np.random.default_rng(0)
    spline, matrix = scipy.interpolate.CubicSpline(np.arange(5.0), np.ones(5)), scipy.sparse.eye_array(8, format="csr")
    routines: dict[str, Callable[[Any], Any]] = {
        "a generator's draw": lambda y: rng.normal(size=8),
        "a spline": lambda y: spline(y),
        "a sparse product": lambda y: matrix @ y,
        "a clock": lambda y: time.time(),
    }
    alone = cinn.jit(lambda x: np.sin(x * 2) + x)
    print("Added by a call-out between two kernels, beyond the routine itself")
    for name, routine in routines.items():
        f = cinn.jit(lambda x, routine=routine: np.sin(routine(x * 2)) + x)
        whole, own, kernels = microseconds(lambda f=f: f(x), lambda routine=routine: routine(x), lambda: alone(x))  # type: ignore[misc]
        print(f"  {name:20} {whole - own - kernels:5.1f} us")


def last_resort() -> None:
    def f(x: Any) -> Any:
        with np.errstate(all="raise"):
            return np.sin(x) + 1

    x, jitted = np.ones(100), cinn.jit(f)
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = microseconds(lambda: jitted(x), lambda: f(x))
    print(f"A function of {theirs:.1f} us that is left to Python takes {ours / theirs:.2f} times that")


def plain_gradient() -> None:
    def loss(w: Any, x: Any) -> Any:
        for _ in range(20):
            x = np.tanh(x @ w)
        return x.sum()

    w, x = np.eye(32), np.ones((64, 32))
    plain, jitted = cinn.grad(loss), cinn.jit(cinn.grad(loss))
    kept, anew, best = microseconds(lambda: plain(w, x), lambda: cinn.grad(loss)(w, x), lambda: jitted(w, x))
    print(f"grad(f) takes {kept / best:.2f} times the {best:.0f} us of jit(grad(f)), or {anew / best:.2f} if made anew")


def normalised(x: Any, p: dict[str, Any]) -> Any:
    return p["g"] * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) + p["b"]


def linear(x: Any, p: dict[str, Any]) -> Any:
    return x @ p["w"] + p["b"]


def attended(q: Any, k: Any, v: Any, root: Callable[[float], Any]) -> Any:
    later = 1 - np.tri(len(q), len(k), len(k) - len(q), dtype=q.dtype)
    scores = q @ k.T / root(q.shape[-1]) - 1e10 * later
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def block(x: Any, p: dict[str, Any], remember: Callable[[Any], Any], root: Callable[[float], Any] = math.sqrt) -> Any:
    mixed = linear(normalised(x, p["ln1"]), p["qkv"])
    width = x.shape[1]
    parts = mixed[:, :width], *np.split(remember(mixed[:, width:]), 2, axis=-1)
    heads = zip(*(np.split(part, width // 64, axis=-1) for part in parts))
    x = x + linear(np.hstack([attended(q, k, v, root) for q, k, v in heads]), p["out"])
    h = linear(normalised(x, p["ln2"]), p["up"])
    return x + linear(0.5 * h * (1 + np.tanh(root(2 / np.pi) * (h + 0.044715 * h * h * h))), p["down"])


def as_first_written(tokens: list[int], p: dict[str, Any]) -> Any:
    """`np.sqrt` of a number widens everything to float64, and every position gets its scores."""
    x = p["wte"][tokens] + p["wpe"][range(len(tokens))]
    for layer in p["blocks"]:
        x = block(x, layer, lambda rows: rows, np.sqrt)
    return (normalised(x, p["ln"]) @ p["wte"].T)[-1]


def in_float32(tokens: list[int], p: dict[str, Any]) -> Any:
    x = p["wte"][tokens] + p["wpe"][range(len(tokens))]
    for layer in p["blocks"]:
        x = block(x, layer, lambda rows: rows)
    return normalised(x[-1], p["ln"]) @ p["wte"].T


def with_a_cache(tokens: Any, n: int, p: dict[str, Any], caches: Any) -> Any:
    x = p["wte"][tokens] + p["wpe"][n : n + len(tokens)]
    for layer, cache in zip(p["blocks"], caches):

        def remember(rows: Any, cache: Any = cache) -> Any:
            cache[n : n + len(rows)] = rows
            return cache[: n + len(rows)]

        x = block(x, layer, remember)
    return normalised(x[-1], p["ln"]) @ p["wte"].T


def generation(layers: int, width: int) -> None:
    """GPT-2 with random weights, written for NumPy, writes 100 tokens. Tracing and compiling are counted."""
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> Any:
        return 0.05 * rng.standard_normal(shape, np.float32)

    def norm() -> dict[str, Any]:
        return {"g": 1 + weights(width), "b": weights(width)}

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    blocks = [
        {name: {"w": weights(a * width, b * width), "b": weights(b * width)} for name, (a, b) in shapes.items()}
        | {"ln1": norm(), "ln2": norm()}
        for _ in range(layers)
    ]
    p = {"wte": weights(50257, width), "wpe": weights(1024, width), "blocks": blocks, "ln": norm()}

    def write(model: Any, is_cached: bool) -> tuple[float, list[int]]:
        tokens, n, start = list(range(10)), 0, time.perf_counter()
        caches = [np.zeros((1024, 2 * width), np.float32) for _ in range(layers)]
        for _ in range(100):
            scores = model(np.array(tokens[n:]), n, p, caches) if is_cached else model(tokens, p)
            n = len(tokens)
            tokens.append(int(scores.argmax()))
        return time.perf_counter() - start, tokens

    models: list[Any] = [as_first_written, in_float32, with_a_cache]
    for model in models:
        name = model.__name__.replace("_", " ")
        jitted = cinn.jit(model)
        (theirs, wanted), (ours, tokens) = (write(each, model is with_a_cache) for each in (model, jitted))
        if tokens != wanted:
            raise AssertionError(f"GPT-2 {name}: the tokens differ from NumPy's.")
        traces = jitted.cache_info().misses
        print(f"GPT-2 {name}: {theirs / ours:.2f} times the speed of NumPy's {theirs:.1f} s, in {traces} traces")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CINN_CACHE_DIR"] = folder
        call_outs()
        last_resort()
        plain_gradient()
        generation(options.layers, options.width)


if __name__ == "__main__":
    main()
