"""Generates text with DistilGPT-2, written in the JAX style, with a key-value cache.

    pip install ".[gpt2]"
    python examples/gpt2.py "The history of the city began when"

The first run downloads the model (350 MB) from huggingface.co. `--check` also compares the logits with those of the
transformers library, which needs `pip install transformers torch`. With CINN_TARGET=cuda it runs on the GPU.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cinn

MODEL = "distilbert/distilgpt2"
Weights = dict[str, Any]
Cache = list[tuple[Any, Any]]  # Each layer's keys and values, as [heads, length, width].


def fetch(model: str, name: str) -> str:
    """The path of one file of a model on the hub, or in a folder."""
    from huggingface_hub import hf_hub_download

    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def load(model: str = MODEL) -> tuple[Weights, dict[str, Any]]:
    from safetensors.numpy import load_file

    stored = load_file(fetch(model, "model.safetensors"))
    weights = {name.removeprefix("transformer."): x for name, x in stored.items() if not name.endswith(".attn.bias")}
    return weights, json.loads(Path(fetch(model, "config.json")).read_text())


def empty_cache(config: dict[str, Any], length: int) -> Cache:
    shape = (config["n_head"], length, config["n_embd"] // config["n_head"])
    return [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in range(config["n_layer"])]


def make_forward(fw: Any) -> Callable[..., tuple[Any, Cache]]:
    """The logits after each of `tokens`, which stand at `start`, and the cache with them. `fw` is `cinn` or `jax`."""
    xp = fw.numpy

    def forward(weights: Weights, cache: Cache, tokens: Any, start: Any) -> tuple[Any, Cache]:
        def norm(x: Any, name: str) -> Any:
            centred = x - x.mean(axis=-1, keepdims=True)
            scaled = centred * fw.lax.rsqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)
            return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def dense(x: Any, name: str) -> Any:
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

        heads, length, width = cache[0][0].shape
        positions = start + xp.arange(len(tokens))
        visible = xp.arange(length) <= positions[:, None]
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
        updated = []
        for layer, (keys, values) in enumerate(cache):
            parts = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            q, k, v = parts.reshape(len(tokens), 3, heads, width).transpose(1, 2, 0, 3)
            keys = fw.lax.dynamic_update_slice_in_dim(keys, k, start, axis=1)
            values = fw.lax.dynamic_update_slice_in_dim(values, v, start, axis=1)
            updated.append((keys, values))
            scores = xp.where(visible, q @ keys.transpose(0, 2, 1) / width**0.5, -xp.inf)
            mixed = (fw.nn.softmax(scores) @ values).transpose(1, 0, 2).reshape(x.shape)
            x = x + dense(mixed, f"h.{layer}.attn.c_proj")
            hidden = fw.nn.gelu(dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc"))
            x = x + dense(hidden, f"h.{layer}.mlp.c_proj")
        return norm(x, "ln_f") @ weights["wte.weight"].T, updated

    return forward


def generate(weights: Weights, config: dict[str, Any], prompt: Sequence[int], count: int) -> Iterator[tuple[int, Any]]:
    """The likeliest next token, `count` times over, each with the logits of the call that chose it."""
    forward = cinn.jit(make_forward(cinn), donate_argnums=1)
    weights, cache = cinn.device_put((weights, empty_cache(config, len(prompt) + count)))
    tokens, start = np.array(prompt), 0
    for _ in range(count):
        logits, cache = forward(weights, cache, tokens, start)
        logits = cinn.device_get(logits)
        start, tokens = start + len(tokens), logits[-1:].argmax(axis=-1)
        yield int(tokens[0]), logits


def reference_logits(model: str, tokens: Sequence[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        return np.asarray(AutoModelForCausalLM.from_pretrained(model).eval()(torch.tensor([tokens])).logits[0])


def main() -> int:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The history of the city began when")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 model's name on the hub, or its folder")
    parser.add_argument("--check", action="store_true", help="compare the logits with the transformers library's")
    options = parser.parse_args()
    weights, config = load(options.model)
    tokenizer = Tokenizer.from_file(fetch(options.model, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From version 1 on, only the compiled form encodes.
        tokenizer = tokenizer.compile()
    tokens = tokenizer.encode(options.prompt).ids
    if not tokens or not 0 < options.tokens <= config["n_positions"] - len(tokens):
        parser.error(f"the prompt and the new tokens must each be at least 1, and together {config['n_positions']}")

    logits, times, shown = [], [], ""
    for token, scores in generate(weights, config, list(tokens), options.tokens):
        tokens.append(token)
        logits.append(scores)
        times.append(time.perf_counter())
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # A character may take more than one token.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(f"\n\n{1e3 * np.median(np.diff(times)):.1f} ms per token" if len(times) > 3 else "")
    if not options.check:
        return 0
    difference = np.abs(np.concatenate(logits) - reference_logits(options.model, tokens[:-1])).max()
    print(f"largest difference from the logits of transformers: {difference:.1e}")
    return int(not difference <= 1e-3)


if __name__ == "__main__":
    sys.exit(main())
