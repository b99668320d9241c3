"""What a graph does alike to many arrays is lowered once."""

import copy

import numpy as np
import pytest

import cinn
from cinn.lowering import outlining
from cinn.lowering.fusion import assemble


def leaves(seed, count=24):
    rng = np.random.default_rng(seed)
    return [rng.random([(70, 64), (5,), ()][n % 3]) for n in range(count)]


def adam(params, gradients, moments, rate):
    moments = [0.9 * m + 0.1 * g * g for m, g in zip(moments, gradients)]
    return [p - rate * g / (np.sqrt(m) + 1e-8) for p, g, m in zip(params, gradients, moments)], moments


def clipped(params, gradients, moments, rate):
    scale = np.minimum(1, 1 / np.sqrt(sum(np.sum(g * g) for g in gradients)))
    return adam(params, [g * scale for g in gradients], moments, rate), scale


def trusted(params, gradients, moments, rate):
    steps = [np.tanh(g) + m for g, m in zip(gradients, moments)]
    return [p - rate * np.abs(p).max() / np.abs(s).mean() * s for p, s in zip(params, steps)], steps[0]


def in_place(params, gradients, moments, rate):
    for p, g, m in zip(params, gradients, moments):
        m *= 0.9
        m += g
        p -= rate * m
    return params[0][np.argmax(moments[1])], np.sort(gradients[1])


@pytest.mark.parametrize("step", [adam, clipped, trusted, in_place])
def test_results_are_numpys(step, target, monkeypatch):
    monkeypatch.setattr(outlining, "FEWEST_NODES", 60)
    theirs = [list(map(np.asarray, leaves(seed))) for seed in range(3)]
    ours, compiled = copy.deepcopy(theirs), cinn.jit(step)
    for _ in range(2):
        got, want = compiled(*ours, 0.1), step(*theirs, 0.1)
        for x, y in zip(*map(cinn.tree.leaves, ((got, ours), (want, theirs))), strict=True):
            np.testing.assert_allclose(x, y, 1e-12, 1e-15)


def test_the_kernels_to_build_do_not_grow_with_the_leaves(monkeypatch):
    built, build = [], assemble.build_launch
    monkeypatch.setattr(assemble, "build_launch", lambda *args: built.append(1) or build(*args))
    arrays = [[np.ones((4, 8 + n % 2)) for n in range(400)] for _ in range(3)]
    lowered = cinn.jit(adam).lower(*arrays, 0.1, target="cpu")
    assert len(lowered.instructions) == 400 and len(built) == 2


def test_effects_keep_their_order(monkeypatch):
    monkeypatch.setattr(outlining, "FEWEST_NODES", 10)
    seen = []

    def function(arrays):
        for x in arrays:
            cinn.debug.callback(lambda total: seen.append(float(total)), (x / x.sum()).sum() * x.size)
            cinn.debug.callback(lambda y: seen.append(y.size), x)
        return [2 * x + 1 for x in arrays]

    cinn.jit(function)([np.ones(4) for _ in range(6)])
    assert seen == [4.0, 4] * 6 and list(map(type, seen)) == [float, int] * 6
