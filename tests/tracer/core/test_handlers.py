import contextlib
import math

import numpy as np
import pytest

import cinn
from cinn.errors import ConcretizationError, UnsupportedError
from tests.tracer.agreement import agrees, assert_same, grid


def catches_everything(x):
    try:
        return x if x.sum() > 0 else x[1:]
    except Exception:
        return 0 * x


def suppresses(x):
    with contextlib.suppress(TypeError):
        x = np.tile(x, abs(int(x[0])))
    return x


def raises_another(x):
    try:
        return np.unique(x)
    except TypeError:
        raise KeyError from None


@pytest.mark.parametrize("function", [catches_everything, suppresses, raises_another])
def test_a_handler_cannot_swallow_a_refusal(function):
    with pytest.raises(ConcretizationError):
        cinn.jit(function, strict=True)(grid(3))


@pytest.mark.parametrize("function", [catches_everything, suppresses, raises_another])
def test_a_handler_does_not_see_the_way_to_python(function):
    compiled = agrees(function, 3 * grid(3))
    agrees(function, -3 * grid(3), compiled=compiled)


def test_a_handler_that_names_our_error_may_catch_it():
    def program(x):
        try:
            return x[x > 0].tolist()
        except ConcretizationError:
            return -x

    assert_same(cinn.jit(program, strict=True)(grid(3)), -grid(3))


def attempt(action):
    def program(x, n):
        try:
            return action(x, n)
        except (ArithmeticError, ValueError, IndexError):
            return x * 7

    return program


@pytest.mark.parametrize(
    ("action", "bad", "good"),
    [
        (lambda x, n: x * (1 / n), 0, 2),
        (lambda x, n: x * math.sqrt(n), -1.0, 4.0),
        (lambda x, n: x.astype(np.uint8) + n, 300, 3),
        (lambda x, n: x[n], np.array([9]), np.array([1])),
        (lambda x, n: np.linalg.cholesky(n), -np.eye(2), np.eye(2)),
        (lambda x, n: x * (1 / float(n)), np.array(0.0), np.array(2.0)),
        (lambda x, n: x * math.log(n), np.array(-1.0), np.array(2.0)),
    ],
)
def test_a_handler_runs_in_exactly_the_calls_that_fail(action, bad, good):
    program = attempt(action)
    for order in ((bad, good), (good, bad)):
        compiled = cinn.jit(program)
        for n in order:
            agrees(program, grid(3), n, compiled=compiled)


def test_a_failed_call_writes_once():
    def program(x, n):
        x += 1
        return attempt(lambda x, n: x[n])(x, n)

    agrees(program, grid(3), np.array([9]))


def test_a_handler_runs_under_grad():
    factor = attempt(lambda x, _: np.linalg.cholesky(np.diag(x)))
    assert cinn.grad(lambda x: factor(x, None).sum())(np.array([1.0, -1.0])).tolist() == [7, 7]


def test_a_caught_write_to_a_read_only_array_is_not_remembered():
    def doubled(x, _):
        x *= 2
        return x + 0

    compiled = cinn.jit(attempt(doubled))
    assert compiled(np.broadcast_to(np.ones(2), 2), None).tolist() == [7, 7]
    assert compiled(np.ones(2), None).tolist() == [2, 2]


def test_raising_on_floating_point_faults_is_refused():
    def program(x, mode):
        with np.errstate(invalid=mode):
            return np.log(x)

    agrees(program, grid(4), "ignore")
    with pytest.raises(UnsupportedError, match="errstate"):
        cinn.jit(program, strict=True)(grid(4), "raise")
