import numpy as np

from examples import gpt2

CONFIG = {"n_head": 4, "n_embd": 64, "n_layer": 2}


def small_weights():
    shapes = {"wte.weight": (50, 64), "wpe.weight": (80, 64), "ln_f.weight": (64,), "ln_f.bias": (64,)}
    layers = {"ln_1": (64,), "ln_2": (64,), "attn.c_attn": (64, 192), "attn.c_proj": (64, 64)}
    for layer in range(CONFIG["n_layer"]):
        for name, shape in (layers | {"mlp.c_fc": (64, 256), "mlp.c_proj": (256, 64)}).items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_decoding_with_the_cache_matches_one_pass_in_jax(target):
    import jax

    weights, prompt = small_weights(), list(range(3, 50)) + list(range(15))
    new, logits = zip(*gpt2.generate(weights, CONFIG, prompt, 6))
    tokens = np.array([*prompt, *new[:-1]])
    want, _ = jax.jit(gpt2.make_forward(jax))(weights, gpt2.empty_cache(CONFIG, len(tokens)), tokens, 0)
    np.testing.assert_allclose(np.concatenate(logits), want, atol=1e-4)
