"""Compiled complex functions against NumPy, on every pairing of zeros, infinities, NaN and extreme parts."""

import numpy as np
import pytest

import cinn

FUNCTIONS = [np.exp, np.exp2, np.expm1, np.log, np.sqrt, np.reciprocal, np.sin, np.cos, np.tan, np.sinh, np.cosh]
FUNCTIONS += [np.tanh, np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh]


def plane(sizes, dtype):
    parts = [*sizes, *(-size for size in sizes), np.nan]
    return np.array([complex(a, b) for a in parts for b in parts], dtype)


def assert_parts_close(got, want, ulps, name):
    """Each part is NaN or infinite where NumPy's is, and otherwise close in the units of the larger part."""
    assert got.dtype == want.dtype
    info = np.finfo(want.dtype)
    got, want = (np.stack([z.real, z.imag]).astype(float) for z in (got, want))
    unit = float(info.eps) * np.abs(np.nan_to_num(want, posinf=0, neginf=0)).max(0) + float(info.smallest_subnormal)
    wrong = ~np.isclose(got, want, 0, ulps * unit, equal_nan=True).all(0)
    assert not wrong.any(), f"{name}: {got[:, wrong].T} for {want[:, wrong].T}"


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_elementary_functions_have_the_special_values_of_numpy(dtype):
    info = np.finfo(dtype)
    z = plane([0.0, info.tiny / 8, 1e-10, 0.5, 1, 30, np.log(info.max) + 0.3, 1000, info.max * 0.9, np.inf], dtype)
    with np.errstate(all="ignore"):
        for function, got in zip(FUNCTIONS, cinn.jit(lambda z: [f(z) for f in FUNCTIONS], target="cpu")(z)):
            # NumPy's exp2 rounds the product of its argument and log(2).
            assert_parts_close(got, function(z), 1000 if function is np.exp2 else 16, function.__name__)


def test_powers_and_comparisons_have_the_special_values_of_numpy():
    def f(x, y):
        return x**y, x**-2, x < y, x >= y, np.fmax(x, y), np.fmin(x, y)

    x, y = (z.ravel() for z in np.meshgrid(*[plane([0.0, 0.5, 1, 2, np.inf], complex)] * 2))
    with np.errstate(all="ignore"):
        got, want = cinn.jit(f, target="cpu")(x, y), f(x, y)
        for g, w in zip(got[:2], want[:2]):
            assert_parts_close(g, w, 16, "power")
    np.testing.assert_equal(got[2:], want[2:])


def test_whole_powers_of_a_gaussian_integer_are_exact(target):
    z, n = np.array([[1j], [1 + 1j], [-2]]), np.arange(-9, 40)
    np.testing.assert_array_equal(cinn.jit(np.power)(z, n), z**n)
