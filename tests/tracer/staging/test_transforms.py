"""Call-outs under derivatives and in bodies that run many times, and the reuse of traces by a plain `grad`."""

import gc
import queue
import weakref

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial

import cinn
from cinn import lax
from cinn._private import compiling, dispatching
from cinn.errors import CinnError, UnsupportedError
from tests.tracer.agreement import assert_same, grid

MATRIX = scipy.sparse.diags([-1.0, 3.0, -0.5], [-1, 0, 1], shape=(4, 4), format="csc")
SPLINE = scipy.interpolate.CubicSpline(np.arange(5.0), grid(5))


@pytest.fixture(params=[cinn.grad, lambda f: cinn.jit(cinn.grad(f))], ids=["plain", "jitted"])
def grad(request):
    return request.param


@pytest.fixture
def traces(monkeypatch):
    """One item for each trace of a whole call."""
    made = []

    def counted(real):
        return lambda *args: (made.append(1), real(*args))[1]

    for module, name in ((dispatching, "trace_call"), (dispatching, "run_in_stages"), (compiling, "run_eagerly")):
        monkeypatch.setattr(module, name, counted(getattr(module, name)))
    return made


def test_a_call_out_on_other_values_is_a_constant_of_the_derivative(grad, target):
    def loss(w, data, rng):
        rng.shuffle(data)
        return (w**2 * scipy.signal.medfilt(data, 3) * rng.normal()).sum()

    gradient, rng, twin = grad(loss), np.random.default_rng(0), np.random.default_rng(0)
    for k in range(4):
        data, shuffled = grid(4) + k, grid(4) + k
        twin.shuffle(shuffled)
        assert_same(gradient(grid(4), data, rng), 2 * grid(4) * scipy.signal.medfilt(shuffled, 3) * twin.normal())
        assert_same(data, grid(4) + k)


def test_a_differentiated_value_may_be_shown_tested_and_searched(grad, capsys):
    def loss(x):
        y = x**2
        print(f"{y.sum():.1f}", y[0])
        nearest = scipy.spatial.cKDTree(y[:, None]).query([0.0])[1]
        return y[nearest] if y.sum() > 5 else y.sum()

    gradient = grad(loss)
    for x, want in (([3.0, 1], [0.0, 2]), ([1.0, 1.5], [2.0, 3]), ([2.0, 4], [4.0, 0]), ([0.5, 1], [1.0, 2])):
        assert_same(gradient(np.array(x)), np.array(want))
        assert capsys.readouterr().out == f"{x[0] ** 2 + x[1] ** 2:.1f} {x[0] ** 2}\n"


ITEMS = queue.SimpleQueue()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: scipy.signal.medfilt(x, 3).sum(), "custom_vjp"),
        (lambda x: scipy.linalg.lapack.dgesv(np.diag(x), x)[2].sum(), "np.linalg"),
        (lambda x: scipy.sparse.linalg.spsolve(MATRIX, x).sum(), "cg"),
        (lambda x: SPLINE(x).sum(), "np.interp"),
        (lambda x: scipy.spatial.cKDTree(x[:, None]).query([0.0])[0] * x[0], "custom_vjp"),
        (lambda x: (ITEMS.put(x), ITEMS.get().sum())[1], "stop_gradient"),
        (lambda x: (np.random.shuffle(y := x * np.arange(4)), y[0])[1], "stop_gradient"),
    ],
)
def test_a_derivative_through_a_call_out_is_an_error_with_a_way_out(function, advice, grad):
    gradient = grad(function)
    np.random.seed(0)
    for _ in range(2):
        with pytest.raises(CinnError, match=advice) as caught:
            gradient(grid(4) + 2)
        assert "test_transforms.py" in str(caught.value) and "np.where" not in str(caught.value)


def test_a_custom_rule_may_call_a_library(grad):
    matrix = MATRIX.copy()

    @cinn.custom_vjp
    def solve(b):
        return scipy.sparse.linalg.spsolve(matrix, b)

    solve.defvjp(lambda b: (solve(b), None), lambda _, g: (scipy.sparse.linalg.spsolve(matrix.T.tocsc(), g),))
    gradient = grad(lambda b: (solve(b) ** 2).sum())
    for k in range(4):
        matrix.data *= 2
        inverse = np.linalg.inv(matrix.toarray())
        assert_same(gradient(grid(4) + k), 2 * inverse.T @ inverse @ (grid(4) + k))


def test_a_sparse_product_is_differentiated_with_the_entries_of_each_call(grad):
    matrix = MATRIX.copy()
    gradient = grad(lambda x: lax.fori_loop(0, 2, lambda _, y: matrix @ y, matrix.dot(x) @ matrix).sum())
    for _ in range(4):
        matrix.data += 1
        dense = matrix.toarray()
        assert_same(gradient(grid(4)), (dense @ dense @ dense.T @ dense).sum(0))


def test_a_body_calls_a_numeric_library_for_each_lane_and_step(target):
    def f(x):
        lanes = cinn.vmap(lambda row: SPLINE(row) + scipy.signal.medfilt(row, 3))(x)
        return lanes, lax.scan(lambda c, row: (scipy.sparse.linalg.spsolve(MATRIX, c + row), None), x[0], x)[0]

    compiled = cinn.jit(f)
    for k in range(3):
        x = grid(3, 4) + k
        carry = x[0]
        for row in x:
            carry = scipy.sparse.linalg.spsolve(MATRIX, carry + row)
        assert_same(compiled(x), (np.array([SPLINE(row) + scipy.signal.medfilt(row, 3) for row in x]), carry))


def test_a_body_prints_at_each_step_and_may_do_nothing_else(capsys):
    compiled = cinn.jit(lambda x: lax.fori_loop(0, 2, lambda i, x: (print(i, x), x + 1)[1], x))
    compiled(np.zeros(1)), compiled(np.ones(1))
    assert capsys.readouterr().out == "0 [0.]\n1 [1.]\n0 [1.]\n1 [2.]\n"
    with pytest.raises(UnsupportedError, match="cannot do in the function given to `vmap`"):
        cinn.jit(cinn.vmap(lambda x: x * ITEMS.qsize()))(grid(2))


WEIGHTS = np.ones(3)


def weighted(x, power):
    return (WEIGHTS * x**power).sum()


def test_a_plain_transform_reuses_its_trace_even_if_it_is_applied_anew(traces):
    for k in (1.0, 2.0, 3.0):
        WEIGHTS[:] = k
        assert_same(cinn.grad(weighted)(grid(3) + 2, k), k * k * (grid(3) + 2) ** (k - 1))
    assert len(traces) == 1
    mapped = cinn.vmap(lambda x: x * WEIGHTS)
    assert_same([mapped(grid(2, 3)), mapped(-grid(2, 3))], [3 * grid(2, 3), -3 * grid(2, 3)])
    assert len(traces) == 2


def test_a_plain_grad_reuses_the_paths_of_a_branch(traces):
    gradient = cinn.grad(lambda x: (x**2).sum() if x[0] > 0 else x.sum())
    for k in range(20):
        x = grid(3) * (k % 2 - 0.5) * (k + 1)
        assert_same(gradient(x), 2 * x if x[0] > 0 else np.ones(3))
    assert len(traces) <= 5


def test_a_plain_grad_with_more_branches_than_stages_has_each_effect_once(monkeypatch):
    monkeypatch.setattr("cinn.tracer.staging.stages.MOST_STAGES", 5)
    items = queue.SimpleQueue()

    def loss(x):
        items.put(1)
        return sum(v * v if v > 0 else v for v in x)

    gradient = cinn.grad(loss)
    for k in range(4):
        x = grid(9) + k / 9
        assert_same(gradient(x), np.where(x > 0, 2 * x, 1))
    assert items.qsize() == 4


def test_a_reused_trace_does_not_keep_its_function_alive():
    def make():
        weights = np.ones(3)
        cinn.grad(lambda x: (x * weights).sum())(grid(3))
        return weakref.ref(weights)

    reference = make()
    gc.collect()
    gc.collect()
    assert reference() is None


def _appends(state, x):
    if x[0] > 0:
        state.seen.append(x.sum())


def _rebinds(state, x):
    if x[0] > 0:
        state.u = x + 1


def _changes_type(state, x):
    state.best = x * 2 if x[0] > 0 else None


def _appends_in_a_loop(state, x):
    state.seen.append(x[1])
    total = x[1] * 0
    while total < x[2]:
        total = total + 1
        state.seen.append(total)


@pytest.mark.parametrize("change", [_appends, _rebinds, _changes_type, _appends_in_a_loop])
@pytest.mark.parametrize("outer", [lambda f: f, cinn.jit])
def test_state_that_a_compiled_branch_or_loop_changes_outlives_a_grad(change, outer):
    class State:
        def __init__(self):
            self.seen, self.u, self.best = [], np.zeros(3), None

    ours, theirs = State(), State()

    def loss(w, x):
        change(ours, x)
        return w * x.sum()

    def step(w, x):
        slope = cinn.grad(loss)(w, x)
        ours.u[0] += 1
        return slope

    step = outer(step)
    for x in np.array([[1.0, 2, 3], [-1, 2, 1], [4, 5, 2], [-2, 0, 0]]):
        assert step(1.0, x) == x.sum()
        change(theirs, x)
        theirs.u[0] += 1
        np.testing.assert_equal(vars(ours), vars(theirs))
