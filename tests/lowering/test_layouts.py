"""Large arrays are read where they lie, and large results keep the order of what they come from."""

import ctypes
import mmap
import random
import tracemalloc

import numpy as np
import pytest

import cinn
from cinn.lowering import layouts


def grid(*shape):
    return np.sin(np.arange(float(np.prod(shape)))).reshape(shape)


VIEWS = {
    "Fortran order": lambda: grid(300, 200).T,
    "every other": lambda: grid(400, 601)[::2, 1::2],
    "interior": lambda: grid(202, 302)[1:-1, 1:-1],
    "reversed": lambda: grid(200, 300)[::-1, ::-1],
    "broadcast": lambda: np.broadcast_to(grid(300), (200, 300)),
    "a channel": lambda: grid(300, 200, 3)[..., 1].T,
}


@pytest.mark.parametrize("view", VIEWS)
def test_an_argument_or_a_captured_array_is_not_copied(view):
    a, v = VIEWS[view](), grid(300)
    for function, args in ((lambda a, v: (a @ v, a.max(0)), (a, v)), (lambda v: (a @ v, a.max(0)), (v,))):
        compiled = cinn.jit(function, target="cpu")
        compiled(*args)
        tracemalloc.start()
        got = compiled(*args)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 0.7 * a.nbytes and not cinn.explain(compiled, *args).copies
        for y, want in zip(got, function(*args)):
            np.testing.assert_allclose(y, want, atol=1e-12)


def random_view(rng):
    x = grid(*(rng.randint(1, 7) for _ in range(rng.randint(1, 4))))
    x = x[tuple(slice(rng.randrange(n), None, rng.choice([1, 1, 2, 3, -1, -2])) for n in x.shape)]
    x = np.broadcast_to(x, (3, *x.shape)) if rng.random() < 0.2 else x
    return x.transpose(rng.sample(range(x.ndim), x.ndim))


def test_any_view_gives_numpys_results(target, monkeypatch):
    monkeypatch.setattr(layouts, "LEAST_BYTES", 0)

    def function(x, n):
        return 2 * x, x.sum(0), x[n % len(x)] + 1, x.ravel() - 1

    for x in map(random_view, map(random.Random, range(60 if target == "cpu" else 6))):
        for got, want in zip(cinn.jit(function)(x, np.array(5)), function(x, np.array(5))):
            np.testing.assert_allclose(got, want, atol=1e-13)


def test_nothing_beyond_the_last_element_is_read():
    rows, page = 40, mmap.PAGESIZE
    memory = mmap.mmap(-1, (rows + 1) * page)
    whole = np.frombuffer(memory, np.float64, rows * page // 8).reshape(rows, -1)
    whole[:] = grid(*whole.shape)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + rows * page), page, 0)

    def function(x, n):
        row = x[n]
        return np.exp(row[:, None] * row).sum(0), np.sort(x[n]), x.sum()

    for x in (whole[:, 300:], whole[:, 1::2]):
        for got, want in zip(cinn.jit(function, target="cpu")(x, np.array(-1)), function(x, -1)):
            np.testing.assert_allclose(got, want, atol=1e-10)


def test_layouts_past_the_limit_are_copied_and_still_right():
    compiled, base = cinn.jit(lambda x: x.sum(1), target="cpu"), grid(80, 4000)
    for width in range(101, 101 + 2 * layouts._MOST_VARIANTS):
        x = base.ravel()[: 80 * width].reshape(80, width)[:, :100]
        np.testing.assert_allclose(compiled(x), x.sum(1), atol=1e-12)
    assert compiled.cache_info().misses == 1


EXPRESSIONS = [
    *(
        "2 * f + 1",
        "np.exp(c.T)",
        "f + c",
        "np.clip(f, 0, 1)",
        "np.where(f > 0, f, 0)",
        "f.astype('f4')",
        "f[1:] - f[:-1]",
    ),
    *("(2 * f).copy()", "np.ascontiguousarray(2 * f)", "np.array(2 * f, order='C')", "f.astype('f4', 'C')", "f @ c"),
    *(
        "np.add(f, 1, order='C')",
        "np.array(f, order='C') + 1",
        "(f + 1).ravel()",
        "f * c[0]",
        "np.copy(f + 1, order='C')",
    ),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_large_result_has_numpys_order(expression, target):
    function = eval(f"lambda f, c: {expression}")
    compiled = cinn.jit(function)
    for first in (grid(100, 100).T, grid(100, 100)):
        got, want = compiled(first, grid(100, 100)), function(first, grid(100, 100))
        np.testing.assert_allclose(got, want, 1e-6, 1e-12)
        assert got.strides == want.strides and got.flags.writeable
