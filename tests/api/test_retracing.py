import warnings

import numpy as np
import pytest

import cinn

X = np.ones(3)
scale = 1.0


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CINN_TARGET", "cpu")


def warnings_of(f, calls, **options):
    jitted = cinn.jit(f, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for args in calls:
            jitted(*args)
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


def rescaled(number):
    globals()["scale"] = number / 2
    return (X,)


CASES = {
    "shape": (lambda w, x: [*x], lambda n: (X, np.ones(n)), "shape of the argument `x`", "from (7,) to (8,)", "Pad"),
    "leaf": (lambda p: [*p["b"]], lambda n: ({"a": X, "b": np.ones(n)},), "`p['b']`", "Pad"),
    "dtype": (lambda x: x, lambda n: (np.ones(2, "bBhHiIlLfdeFD"[n - 1]),), "dtype of the argument `x`", "Convert"),
    "needed": (lambda x, n: [x] * n, lambda n: (X, n), "value of the argument `n`", "cinn.lax.fori_loop"),
    "static": (lambda x, rate: x, lambda n: (X, n / 2), "the argument `rate`", "`static_argnums`"),
    "string": (lambda x, name: x, lambda n: (X, f"step {n}"), "the argument `name`", "leave it out"),
    "function": (lambda x, g: g(x), lambda n: (X, lambda y: y), "the argument `g`", "Define the function once"),
    "length": (lambda xs: xs[0], lambda n: ([X] * n,), "length of the argument `xs`", "Stack"),
    "global": (lambda x: x * scale, rescaled, "the global `scale`", "Pass it as an argument"),
    "behind a flag": (lambda flag, x: [*x], lambda n: (n % 2 == 0, np.ones(n)), "shape of the argument `x`"),
}


@pytest.mark.parametrize("case", CASES)
def test_one_warning_names_what_changes_and_the_fix(case):
    f, arguments, *phrases = CASES[case]
    (message,) = warnings_of(f, map(arguments, range(1, 12)), static_argnums=[1] * (case == "static"))
    assert [phrase for phrase in phrases if phrase not in message] == []


def test_a_few_shapes_and_many_numbers_are_no_cause_for_a_warning():
    assert warnings_of(lambda x, rate: x * rate, [(np.ones(1 + n % 7), n / 3) for n in range(100)]) == []
