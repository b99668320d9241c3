"""Every pair of dtypes and Python numbers, against NumPy. The evaluator runs them, since they make too many kernels."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import cinn
from cinn.tracer.eager import evaluate_call

DTYPES = ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8"]
NUMBERS = [True, 2, -1, 300, 0.5, 1j]
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "lshift", "lt", "eq", "ge"]
FUNCTIONS = {
    **{name: getattr(operator, name) for name in OPERATORS},
    "maximum": lambda x, y: np.maximum(x.real, y.real),
    "arctan2": lambda x, y: np.arctan2(x, y),
    "logical_or": lambda x, y: np.logical_or(x, y),
    "clip": lambda x, y: np.clip(np.real(x), np.real(y), 2),
    "concatenate": lambda x, y: np.concatenate([np.ravel(x), np.ravel(y)]),
    "array": lambda x, y: np.array([np.sum(x), np.sum(y)]),
    "in place": lambda x, y: np.array(x).__imul__(y),
}


def outcome(call):
    try:
        with np.errstate(all="ignore"):
            return np.asarray(call())
    except (TypeError, ValueError, OverflowError) as error:
        return next(kind for kind in (TypeError, ValueError, OverflowError) if isinstance(error, kind))


def same(got, want):
    if isinstance(want, type) or isinstance(got, type):
        return got is want
    return got.dtype == want.dtype and np.allclose(
        got, want, rtol=2e-3 * (want.dtype.kind in "fc"), atol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_dtypes_values_and_errors_are_numpys(name):
    function, arrays = FUNCTIONS[name], [np.array([1, 3, 0]).astype(dtype) for dtype in DTYPES]
    wrong = []
    for x, y in [*itertools.product(arrays, arrays + NUMBERS), *itertools.product(NUMBERS, arrays)]:
        want = outcome(lambda: function(x, y))  # noqa: B023
        # A number is traced when it is an argument, and a constant when it is captured.
        calls = [(function, (x, y))] + [(lambda: function(x, y), ())] * (not np.shape(x) or not np.shape(y))  # noqa: B023
        for f, args in calls:
            if not same(got := outcome(lambda: evaluate_call(f, args, {})), want):  # noqa: B023
                wrong.append(f"{x!r}, {y!r}: {got!r}, not {want!r}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(("other", "result"), [(2.5, "bfloat16"), (np.float16(1), "float32"), (np.int8(1), "bfloat16")])
def test_bfloat16_promotes_as_float16_does(other, result):
    graph = cinn.make_graph(operator.mul)(np.ones(2, ml_dtypes.bfloat16), other)
    assert graph.outputs[0].dtype.name == result
