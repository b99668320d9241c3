import fractions
import functools
import math
import typing

import numpy as np
import pytest

import cinn
from cinn.errors import UnsupportedError
from tests.tracer.agreement import agrees, grid


@functools.singledispatch
def weight(_):
    return 0


weight.register(np.ndarray, lambda _: 1)
weight.register(float, lambda _: 2)


def matched(thing):
    match thing:
        case int():
            return 1
        case float(value):
            return value
        case np.ndarray():
            return 3
    return 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: (weight(x), weight(k), weight(x[0]), matched(x), matched(k), matched(int(k))),
        lambda x, k: (getattr(k, "shape", None), k.conjugate(), int(k).numerator, pow(int(k), 3, 5)),
        lambda x, k: ((k > 3) is True, (k > 3) is False),
        lambda x, k: (str(k), f"{k:.1f}", float(fractions.Fraction(1, 2) * k)),
        lambda x, k: (any(x > 0), all(x > 0), sum(x[x > 0]), max((v for v in x), default=0), list(map(float, x))),
        lambda x, k: (x == "auto", np.array(complex(x[0], x[1] * math.inf)), isinstance(np.sin, np.ufunc)),
    ],
)
def test_python_sees_a_tracer_as_what_it_stands_for(function):
    agrees(function, grid(4), 3.25, compiled=agrees(function, grid(4), 2.5))


def test_a_test_that_numpy_computes_from_numbers_guards_only_its_outcome():
    def program(x, rate, span):
        for _ in [None] * int(np.ceil(span / rate)):
            x = x * rate if np.sqrt(rate) < 1 else -x
        return x

    compiled = cinn.jit(program)
    for rate, span, traces in [(0.5, 1.0, 1), (0.6, 1.1, 1), (0.6, 1.3, 2), (1.5, 4.0, 3), (0.7, 1.0, 3)]:
        agrees(program, grid(2), np.float64(rate), span, compiled=compiled)
        assert compiled.cache_info().misses == traces


def test_printing_a_number_makes_no_new_trace(capsys):
    compiled = cinn.jit(lambda k: print(k))
    compiled(1.0), compiled(2.0)
    assert capsys.readouterr().out == "1.0\n2.0\n" and compiled.cache_info().misses == 1


def test_rounding_a_float_is_pythons_and_not_numpys():
    rounded = cinn.jit(lambda x: round(x.item(), 2))
    for number in [n / 1000 for n in range(-2995, 3000, 10)] + [1e300, math.inf, 0.123]:
        assert rounded(np.array(number)) == round(number, 2)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: int(x[0]) ** 50, "64 bits"),
        (lambda x: float(x[1]) ** 0.5, "complex"),
        (lambda x: f"sum: {x.sum():.2f}", "format it outside"),
    ],
)
def test_what_only_python_could_give_is_refused(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        cinn.jit(function, strict=True)(np.array([3.0, -2.0]))


def test_an_array_of_rank_0_is_not_a_scalar():
    def program(x):
        return x, x + 1, x[()], np.where(x > 0, x, 0), np.zeros(())

    assert list(map(type, cinn.jit(program)(np.array(2.0)))) == list(map(type, program(np.array(2.0))))


def test_equal_arguments_that_behave_differently_are_told_apart():
    def program(x, things):
        return x * next(iter(things)) + getattr(things, "stop", 0)

    compiled = cinn.jit(program)
    for things in (frozenset([1]), frozenset([1.0]), range(1, 2, 5), range(1, 3, 5)):
        agrees(program, np.arange(2), things, compiled=compiled)


def test_generic_classes_and_methods_that_dispatch_are_followed():
    class Scaler(typing.Generic[typing.AnyStr]):
        @functools.singledispatchmethod
        def scale(self, _):
            return 0

        scale.register(np.ndarray, lambda self, x: 2 * x)

    agrees(lambda x: (Scaler[str]().scale(x), Scaler().scale(x[0])), grid(2))


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (lambda x: int(x[0]), -2.5, np.nan, ValueError),
        (lambda x: round(x[0]), 2.5, -np.inf, OverflowError),
        (lambda x: math.floor(x[0]), -2.5, 1e20, UnsupportedError),
        (lambda x: int(x[0]), np.uint64(2**63 - 1), np.uint64(2**63), UnsupportedError),
        (lambda x: int(x[0]) + int(x[0]), -(2**62), 2**62, UnsupportedError),
        (lambda x: -1 - int(x[0]) - 1, 2**63 - 2, 2**63 - 1, UnsupportedError),
        (lambda x: -int(x[0]), 1 - 2**63, -(2**63), UnsupportedError),
        (lambda x: abs(int(x[0])), 1 - 2**63, -(2**63), UnsupportedError),
        (lambda x: 10 // int(x[0]), -3, 0, ZeroDivisionError),
        (lambda x: 1 / float(x[0]), 4.0, 0.0, ZeroDivisionError),
    ],
)
def test_a_number_from_an_array_is_pythons_or_an_error(function, good, bad, error, target):
    compiled = cinn.jit(function)
    agrees(function, np.array([good]), compiled=compiled)
    with pytest.raises(error):
        compiled(np.array([bad]))


def outcome(function, *args):
    try:
        with np.errstate(over="ignore"):
            return np.asarray(function(*args)).tolist()
    except (ValueError, OverflowError, cinn.errors.UnsupportedError):
        return "raises"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: max(x[0], 10) * 30,
        lambda x: -min(x[0], 10),
        lambda x: min(max(x[0], 10), 250) + 100 + 150,
        lambda x: max(x[0], 10) * max(x[0], 30),
    ],
)
def test_a_python_int_that_wins_against_a_narrow_one_never_wraps_round(function):
    compiled = cinn.jit(function)
    for number in (3, 10, 200, 255):
        x = np.array([number], np.uint8)
        assert outcome(compiled, x) in (outcome(function, x), "raises")
    assert outcome(cinn.jit(lambda x: max(x[0], 10) * 2), np.array([3], np.uint8)) == 20


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: a + int(x[0]),
        lambda x, a: a > int(x[0]),
        lambda x, a: a + math.sqrt(x[0]),
        lambda x, a: math.exp(x[0]),
    ],
)
def test_a_number_from_an_array_raises_where_python_or_numpy_does(function):
    compiled, a = cinn.jit(function), np.ones(2, np.uint8)
    for number in (0.0, 1024.0, -1.0):
        got, want = outcome(compiled, np.array([number]), a), outcome(function, np.array([number]), a)
        assert got == want or np.allclose(got, want, 1e-15, 0)


UNSET = -1.5


@pytest.mark.parametrize("test", ["p is np.inf", "math.inf is not p", "p is UNSET"])
def test_is_sees_the_very_number_that_was_passed(test):
    function = eval(f"lambda x, p: x if {test} else x + 1")
    compiled, x = cinn.jit(function), np.zeros(1)
    for p in (2.0, np.inf, 3.0, math.inf, float("inf"), UNSET, float("-1.5")):
        assert compiled(x, p) == function(x, p)
    assert compiled.cache_info().misses <= 3
