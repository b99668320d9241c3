"""When a loop is compiled, unrolled or left to Python, and what transforms make of it."""

import ctypes
import linecache
import mmap
import traceback

import numpy as np
import pytest

import cinn
from cinn.errors import ConcretizationError
from tests.tracer.agreement import agrees, grid


def heat(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])


def test_a_new_count_of_steps_needs_no_new_trace():
    compiled = cinn.jit(heat)
    for steps in (100, 7, 1000):
        agrees(heat, grid(30), steps, compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_the_program_does_not_grow_with_the_steps():
    sizes = {len(cinn.jit(heat, static_argnums=1).lower(grid(30), n).as_text().splitlines()) for n in (100, 100_000)}
    assert len(sizes) == 1


def test_each_level_of_a_nest_is_traced_about_once(monkeypatch):
    from cinn.tracer.flow.regions import Region

    def nest(a):
        total = 0
        for i in range(9):
            for j in range(9):
                for k in range(9):
                    for m in range(99):
                        total += a[i, j] * a[k, m % 9]
        return total

    runs, run = [], Region.run
    monkeypatch.setattr(Region, "run", lambda *args: runs.append(args) or run(*args))
    agrees(nest, np.arange(81).reshape(9, 9))
    assert len(runs) <= 14


def test_neighbouring_elementwise_steps_fuse():
    def logistic(x, steps):
        for _ in range(steps):
            x = 2.5 * x * (1 - x)
        return x

    x = np.linspace(0.1, 0.9, 200_000)
    for options in ({}, {"static_argnums": 1}):
        agrees(logistic, x, 75, compiled=cinn.jit(logistic, **options))
    assert cinn.explain(cinn.jit(logistic, static_argnums=1), x, 160).bytes_moved < 30 * x.nbytes


def test_a_short_loop_is_unrolled_and_a_counter_stays_known():
    def f(x):
        size = 1
        for _ in range(3):
            x = np.sin(x)
        for step in range(200):
            x = 0.9 * x + 1
            if step % 50 == 0:
                size += 1
        return x[:size].reshape(size, 1)

    agrees(f, grid(9), compiled=cinn.jit(f, strict=True))
    assert len(cinn.explain(f, grid(9)).loops) == 1


def test_explain_says_why_a_loop_is_unrolled():
    def f(x, layers):
        for i in range(len(layers)):
            x = np.tanh(layers[i] @ x)
        return x

    layers = [grid(2, 2)] * 6
    agrees(f, grid(2), layers)
    (note,) = cinn.explain(f, grid(2), layers).loops
    assert note.how == "unrolled" and "the loop's variable" in note.why and "for i in" in note.location.text


def test_a_branch_that_cannot_be_compiled_is_decided_by_python_at_that_place():
    def f(x):
        label = "up" if x[0] > 0 else "down"
        for i in range(1, len(x)):
            x[i] += x[i - 1]
        return label

    compiled = cinn.jit(f)
    for x in (grid(99), -grid(99)):
        agrees(f, x, compiled=compiled)
    assert "Decided by Python" in repr(cinn.explain(f, grid(99)))
    with pytest.raises(ConcretizationError, match="one text or another"):
        cinn.jit(f, strict=True)(grid(99))


def with_a_kept_array(x):
    kept = []
    for _ in range(70):
        x = x + 1
        kept.append(x)
    x[0] = 0
    return kept[-1].copy()


def with_a_chosen_list(x):
    a, b = [1.0], [2.0]
    chosen = a if x[0] > 0 else b
    chosen[0] = 5.0
    return x * a[0] + b[0]


def with_an_iterator(x):
    numbers = iter(range(99))
    for i in range(len(x)):
        x[i] += next(numbers)


def with_finally(x):
    for i in range(len(x)):
        try:
            if x[i] < 0:
                break
        finally:
            x[i] += 1


def recursive(x):
    return x if x.max() < 0.1 else recursive(x / 2)


def with_a_sorted_list(x):
    found = []
    for value in x:
        if value > 0:
            found.append(value)
    found.sort()
    return found


@pytest.mark.parametrize(
    "function", [with_a_kept_array, with_a_chosen_list, with_an_iterator, with_finally, recursive, with_a_sorted_list]
)
def test_what_cannot_be_compiled_still_agrees(function):
    compiled = cinn.jit(function)
    for x in (grid(6), -grid(6)):
        agrees(function, x, compiled=compiled)


def test_a_loop_that_is_far_too_long_to_unroll_is_soon_left_to_python():
    def f(x):
        seen = {}
        for i in range(len(x)):
            seen[i] = x[i] * 2
        return len(seen)

    with pytest.warns(UserWarning, match="too long to unroll"):
        assert cinn.jit(f)(np.ones(300_000)) == 300_000


CELL = """import numpy as np
def first_negative(x):
    for i in range(len(x)):
        if np.sign(x[i]) < 0:
            return i
    return x.missing
"""


def as_a_notebook_runs(name, monkeypatch):
    """IPython compiles each statement alone, and keeps the cell's text in `linecache`."""
    import ast

    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(keepends=True), name))
    names = {"__name__": "__main__"}
    for statement in ast.parse(CELL.replace("x.missing", "-1") if "whole" in name else CELL).body:
        exec(compile(ast.Module([statement], []), name, "exec"), names)
    return names["first_negative"]


def test_a_function_of_a_notebook_compiles_and_its_traceback_has_its_lines(monkeypatch):
    function = as_a_notebook_runs("<cell 1>", monkeypatch)
    with pytest.raises(ConcretizationError, match=r"no attribute 'missing'.*\n  <cell 1>:6"):
        cinn.jit(function, strict=True)(grid(9))
    with pytest.raises(AttributeError) as caught:
        cinn.jit(function)(np.ones(9))
    assert "return x.missing" in "".join(traceback.format_exception(caught.value))


def test_a_source_that_is_not_that_of_the_code_is_not_used(monkeypatch):
    function = as_a_notebook_runs("<whole cell>", monkeypatch)
    assert cinn.jit(function)(np.ones(9)) == -1
    assert "source cannot be found" in repr(cinn.explain(function, np.ones(9)))


def relaxed(x):
    u, sweeps = x.copy(), 0
    while np.abs(u).max() > 0.3:
        for i in range(1, len(u)):
            u[i] = 0.5 * np.sin(u[i] + 0.5 * u[i - 1]) if u[i] > 0 else 0.7 * u[i]
        u[0] *= 0.6
        sweeps += 1
    return np.sum(u * x) * sweeps


def test_every_transform_goes_through_loops_and_branches(target):
    x, way, h = grid(7), grid(7)[::-1], 1e-6
    gradient = cinn.jit(cinn.grad(relaxed))
    slope = (relaxed(x + h * way) - relaxed(x - h * way)) / (2 * h)
    np.testing.assert_allclose([gradient(x) @ way, cinn.jvp(relaxed, (x,), (way,))[1]], slope, 1e-6)
    second = cinn.jit(cinn.grad(lambda x: cinn.grad(relaxed)(x) @ way))(x)
    np.testing.assert_allclose(second, (gradient(x + h * way) - gradient(x - h * way)) / (2 * h), 1e-5, 1e-7)
    batch = np.stack([x, 0.1 * x, -3 * x])
    np.testing.assert_allclose(cinn.vmap(relaxed)(batch), list(map(relaxed, batch)))
    np.testing.assert_allclose(cinn.vmap(cinn.grad(relaxed))(batch), list(map(gradient, batch)))


def test_a_gradient_goes_through_a_list_that_grows():
    def f(x, steps):
        history, u = [x[0]], x
        for _ in range(steps):
            u = np.sin(u) + 0.1 * history[-1]
            if u[1] > 0.5:
                history.append(u[0] * u[2])
        return np.sum(np.array(history) ** 2)

    x, way = grid(3), np.array([0.3, -1.0, 0.5])
    slope = (f(x + 1e-6 * way, 30) - f(x - 1e-6 * way, 30)) / 2e-6
    np.testing.assert_allclose(cinn.jit(cinn.grad(f), strict=True)(x, 30) @ way, slope, 1e-6)


def test_loops_serve_arrays_of_any_length():
    def smoothed(x):
        y = x.copy()
        for i in range(1, len(x)):
            y[i] += 0.5 * y[i - 1]
        return y

    compiled = cinn.jit(smoothed)
    for n in range(20, 30):
        agrees(smoothed, grid(n), compiled=compiled)
    assert compiled.cache_info().misses == 2


def fill_rows(out, x, part):
    for i in range(100):
        out[100 * part + i] = x * i
    if x[0] > 0:
        out[100 * part, 0] = -1


def test_loops_and_branches_store_only_what_they_write():
    """The other rows lie in pages that cannot be touched."""
    memory = mmap.mmap(-1, 1000 * mmap.PAGESIZE)
    out, x = np.frombuffer(memory).reshape(1000, -1), grid(mmap.PAGESIZE // 8)
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    compiled, want = cinn.jit(fill_rows, target="cpu"), np.zeros(out.shape)
    assert not cinn.explain(compiled, want, x, 0).copies
    assert protect(out[100:].ctypes.data, 900 * mmap.PAGESIZE, 0) == 0
    try:
        compiled(out, x, 0)
    finally:
        protect(out[100:].ctypes.data, 900 * mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    with pytest.raises(IndexError):
        compiled(out, x, 10)
    fill_rows(want, x, 0)
    np.testing.assert_array_equal(out, want)


def test_a_loop_that_fails_on_what_it_has_written_leaves_its_argument_untouched(target):
    def chase(links):
        for i in range(1, len(links)):
            links[i] = links[links[i - 1]] + 4

    links = np.arange(20)
    with pytest.raises(IndexError):
        cinn.jit(chase)(links)
    np.testing.assert_array_equal(links, np.arange(20))
