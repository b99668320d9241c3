import numpy as np
import pytest

import cinn
from cinn.lowering import compiler
from tests.tracer.agreement import agrees, grid


@pytest.fixture
def cuts(monkeypatch):
    """For each graph that is cut, the keys of its pieces."""
    found, real = [], compiler.pieces_of

    def pieces_of(graph):
        pieces = real(graph)
        found.extend([[piece.graph.key for piece in pieces]] * bool(pieces))
        return pieces

    monkeypatch.setattr(compiler, "pieces_of", pieces_of)
    return found


def layer(x, w):
    for k in tuple(range(12)):
        x = np.tanh(x @ w + k * x.mean(0)) / (1 + k % 3)
    return np.cumsum(x, 0) / len(x)


def stacked(x, weights, caches):
    for w, cache in zip(weights, caches):
        x = layer(x, w)
        cache[: len(x)] = x[::-1]
    return x, x.sum()


def test_equal_layers_share_one_plan_and_still_write_in_place(cuts):
    compiled = cinn.jit(stacked, target="cpu")
    for n in (3, 4, 5, 9, 2):
        agrees(stacked, grid(n, 4), list(grid(5, 4, 4)), list(np.ones((5, 9, 4))), compiled=compiled)
    (keys,) = cuts
    assert len(keys) >= 5 and len(set(keys)) <= 3 and compiled.cache_info().misses == 2
    one = np.ones((9, 4))
    agrees(stacked, grid(6, 4), list(grid(5, 4, 4)), [one] * 5, compiled=compiled)


def test_a_check_after_a_write_keeps_the_graph_whole(cuts):
    def f(x, weights, caches, pick):
        return stacked(x, weights, caches)[0][pick]

    compiled, caches = cinn.jit(f, target="cpu"), list(np.ones((5, 9, 4)))
    for n in (3, 4):
        compiled(grid(n, 4), list(grid(5, 4, 4)), [cache.copy() for cache in caches], np.array([1]))
    with pytest.raises(IndexError):
        compiled(grid(5, 4), list(grid(5, 4, 4)), caches, np.array([7]))
    assert not cuts and np.all(np.array(caches) == 1)
