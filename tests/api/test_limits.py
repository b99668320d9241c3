"""Past a limit a program is refused, with its line and the way out. Below them, the work grows linearly."""

import sys

import numpy as np
import pytest

import cinn
from cinn.errors import CinnError, UnsupportedError
from cinn.lowering.memory.workspace import plan_workspace
from cinn.prim.base import limits

X = np.linspace(0.5, 1.5, 8)


def adds_forever(x, n):
    kept = {}  # A dict that grows keeps a loop from being compiled.
    while True:
        kept[len(kept)] = x = x + 1


def writes_forever(x, n):
    kept = {}
    while True:
        kept[len(kept)] = x[0] = 1


def counts_forever(x, n):
    kept = {}
    while n > 0:
        kept[len(kept)] = n = n + 1


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (cinn.jit(adds_forever, strict=True), "x = x + 1"),
        (cinn.grad(adds_forever), "x = x + 1"),
        (cinn.jit(writes_forever, strict=True), "x[0] = 1"),
        (cinn.jit(counts_forever, strict=True), "while n > 0"),
    ],
)
def test_a_loop_that_would_unroll_without_end_is_refused(function, line, monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 500)
    with pytest.raises(UnsupportedError, match="fori_loop") as caught:
        function(X.copy(), 1)
    assert caught.value.location.file == __file__ and line in caught.value.location.text
    np.testing.assert_array_equal(cinn.jit(lambda x: x + 1)(X), X + 1)


def test_a_derivative_that_grows_too_large_is_refused(monkeypatch):
    def function(x):
        return np.exp(np.sin(x) * x) / np.tanh(x)

    monkeypatch.setattr(limits, "MOST_NODES", 1000)
    for _ in range(20):
        function = cinn.grad(function)
    with pytest.raises(UnsupportedError, match="lower order"):
        function(1.0)


NESTS = {
    "cond": lambda inner, x: cinn.lax.cond(x[0] > 0, inner, lambda x: x, x),
    "scan": lambda inner, x: cinn.lax.scan(lambda c, _: (inner(c), None), x, None, length=1)[0],
    "while_loop": lambda inner, x: cinn.lax.while_loop(lambda c: c[0] < 1, inner, x),
    "vmap": lambda inner, x: cinn.vmap(inner)(x[None])[0],
}


@pytest.mark.parametrize("kind", NESTS)
def test_nesting_works_up_to_its_limit_and_no_further(kind):
    def nested(x, depth):
        return NESTS[kind](lambda x: nested(x, depth - 1), x) if depth else x + 1

    compiled = cinn.jit(nested, static_argnums=1)
    np.testing.assert_array_equal(compiled(X, limits.MOST_NESTING), X + 1)
    with pytest.raises(UnsupportedError, match=f"`{kind}` is inside 32") as caught:
        compiled(X, limits.MOST_NESTING + 1)
    assert caught.value.location.file == __file__


def test_an_array_may_have_as_many_axes_as_in_numpy(target):
    x = np.arange(12.0).reshape(2, 2, *[1] * 61, 3)
    np.testing.assert_array_equal(cinn.jit(lambda x: (x.T * 2).sum(0))(x), (x.T * 2).sum(0), strict=True)
    with pytest.raises(ValueError, match="at most 64 axes") as caught:
        cinn.jit(lambda x: x[None])(x)
    assert isinstance(caught.value, CinnError) and caught.value.location.file == __file__


def chain(x, steps):
    for _ in range(steps):
        x = np.sin(x) * 1.5
    return x


def normalised(x, steps):
    for _ in range(steps):
        x = x / (x * x).sum()
    return x


def stencil(x, steps):
    x = x.copy()
    for _ in [None] * steps:  # Such a loop is unrolled.
        x[1:-1] += 0.1 * (x[2:] - x[:-2])
    return x


def element_by_element(x, steps):
    y = np.zeros(steps + 1)
    for i in range(steps):
        y[i + 1] = y[i] * x[i % 8] + 1
    return y


def many_results(x, steps):
    return [(x * i).sum() for i in range(steps)]


def stacked(x, steps):
    return np.stack([np.sin(x + i) for i in range(steps)]).sum(0)


def gradient(x, steps):
    return cinn.grad(lambda x: normalised(x, steps).sum())(x)


GROWING = [chain, normalised, stencil, element_by_element, many_results, stacked, gradient]


def test_steps_that_reuse_memory_wait_for_few_others():
    instructions = cinn.jit(stencil, static_argnums=1).lower(np.ones(64), 100, target="cpu").instructions
    assert len(instructions) > 100
    assert max(map(len, plan_workspace(instructions).after)) < 12


def calls_to_lower(function, steps):
    """How many functions Python calls, which unlike the time is the same on every run."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        cinn.jit(function, static_argnums=1).lower(X, steps, target="cpu")
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("function", GROWING)
def test_the_work_of_compiling_grows_linearly(function):
    calls_to_lower(function, 2)
    assert calls_to_lower(function, 160) < 5.5 * calls_to_lower(function, 40)
