"""Strips on CUDA: the memory of huge chains, and the results of small ones that are cut in the same way."""

import numpy as np
import pytest

import cinn
from cinn.lowering.cuda.schedule import strips
from tests.lowering.cuda.harness import assert_same, normal


def attention(q, k, v):
    return cinn.nn.softmax(q @ k.swapaxes(-1, -2) / 8) @ v


def convolution(x, w):
    return cinn.lax.conv_general_dilated(x, w, (1, 1), "SAME")


def channels_last(x, w):
    return cinn.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def causal(q, k, v):
    return cinn.nn.dot_product_attention(q, k, v, is_causal=True)


def gradient(f):
    return lambda *arrays: cinn.grad(lambda arrays: (f(*arrays) ** 2).sum())(arrays)


def in_a_loop(q, k, v):
    return cinn.lax.fori_loop(0, 3, lambda _, q: attention(q, k, v), q)


def with_halos(x, w):
    y = np.tanh(x @ w)
    return (y[2:] + y[:-2] - y[1:-1]) @ w.T


def with_a_transpose(x, w):
    return np.tanh(x @ w).swapaxes(1, 2).reshape(len(x), -1, 16) @ w[:, :16]


# A function, its shapes at full size, and small ones.
HEADS, IMAGES = ([(8, 16, 4096, 64)] * 3, [(3, 5, 64, 16)] * 3), [(256, 64, 56, 56), (64, 64, 3, 3)]
PLANAR, PIXELS = (
    (IMAGES, [(13, 8, 14, 14), (16, 8, 3, 3)]),
    ([(256, 56, 56, 64), (3, 3, 64, 64)], [(13, 14, 14, 8), (3, 3, 8, 16)]),
)
CASES = {
    "attention": (attention, *HEADS),
    "attention's gradient": (gradient(attention), *HEADS),
    "one head's gradient": (gradient(attention), [(32768, 64)] * 3, [(301, 16)] * 3),
    "causal attention": (causal, [(8, 4096, 16, 64)] * 3, [(4, 128, 6, 16)] * 3),
    "in a loop": (in_a_loop, *HEADS),
    "convolution": (convolution, *PLANAR),
    "convolution's gradient": (gradient(convolution), *PLANAR),
    "channels last": (channels_last, *PIXELS),
    "its gradient": (gradient(channels_last), *PIXELS),
    "halos": (with_halos, [(2**18, 64), (64, 4096)], [(700, 16), (16, 200)]),
    "a transpose": (with_a_transpose, [(64, 4096, 16), (16, 4096)], [(12, 48, 16), (16, 160)]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_huge_chain_needs_little_memory(name):
    function, shapes, _ = CASES[name]
    arrays = [cinn.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    results = sum(np.prod(y.shape) * 4 for y in cinn.tree.leaves(cinn.eval_shape(function, *arrays)))
    assert cinn.explain(function, *arrays, target="cuda").peak_bytes <= max(1.5e9, results + 1e9)


@pytest.mark.parametrize("name", CASES)
def test_strips_give_what_the_whole_does(cuda_target, monkeypatch, name):
    function, _, shapes = CASES[name]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    whole = cinn.explain(function, *arrays, target="cuda").peak_bytes
    monkeypatch.setattr(strips, "WINDOW_BYTES", 128 << 10)
    assert cinn.explain(function, *arrays, target="cuda").peak_bytes < whole
    results, wanted = cinn.jit(function, target=cuda_target)(*arrays), cinn.jit(function, target="cpu")(*arrays)
    for got, want in zip(cinn.tree.leaves(results), cinn.tree.leaves(wanted), strict=True):
        assert_same(got, want, 1e-5)


def test_strips_follow_a_symbolic_size(cuda_target, monkeypatch):
    monkeypatch.setattr(strips, "WINDOW_BYTES", 128 << 10)
    function = cinn.jit(gradient(attention), target=cuda_target, dynamic_axes={n: {0: "batch"} for n in range(3)})
    for size in (9, 14, 2):
        arrays = [normal(size, 64, 16, seed=seed) for seed in range(3)]
        for got, want in zip(function(*arrays), cinn.jit(gradient(attention), target="cpu")(*arrays), strict=True):
            assert_same(got, want, 1e-5)


@pytest.mark.parametrize("extents", [[7], [3, 4], [2, 1, 3, 2]])
def test_boxes_cover_any_range_of_points_once_and_in_order(extents):
    points = np.arange(np.prod(extents)).reshape(extents)
    for first, last in np.ndindex(points.size + 1, points.size + 1):
        covered = [n for box in strips._boxes(first, last, extents) for n in points[np.ix_(*box)].flat]
        assert covered == list(range(first, last))
