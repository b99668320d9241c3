"""Labelled arrays and compiled helpers from other libraries."""

import numba
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cinn
from cinn.errors import CinnError
from cinn.testing import check_grads
from tests.tracer.agreement import agrees, assert_same, grid


def table(k):
    return pd.DataFrame({"p": [1.0, -2.0, k], "q": [3.0, np.nan, 5.0], "name": list("aba")}, index=[2, 0, 1])


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x: np.abs(t[["p", "q"]]).sum(),
        lambda t, x: np.sqrt(t.q) + t.p.sort_index() * x,
        lambda t, x: x * t["p"] - np.mean(t.q) + t.q.std(),
        lambda t, x: t.assign(r=x * 2).groupby("name")["r"].mean(),
        lambda t, x: pd.Series(np.cumsum(t.p.to_numpy() * x), index=t.index).rolling(2).mean(),
        lambda t, x: t[t.p > x[0]].p * len(t),
        lambda t, x: pd.Series({name: t[name].max() * x[1] for name in t.columns[:2]}),
        lambda t, x: t.p.apply(lambda v: v * x[0]).agg([np.sin, np.cos]).stack(),
    ],
)
def test_pandas_keeps_its_labels(function, target):
    compiled = cinn.jit(function)
    for k in (1.0, 2.0, 3.0):
        pd.testing.assert_series_equal(compiled(table(k), grid(3) * k), function(table(k), grid(3) * k))
    assert compiled.cache_info().misses == 1


def test_a_table_is_changed_in_place():
    def f(t, x):
        t["r"] = x + 1
        t.loc[0, "p"] *= x[0]

    ours, theirs, compiled = table(1.0), table(1.0), cinn.jit(f)
    for k in (2, 3):
        compiled(ours, grid(3) * k), f(theirs, grid(3) * k)
    pd.testing.assert_frame_equal(ours, theirs)


def test_xarray_broadcasts_by_name():
    latitude, field = xr.DataArray([0.0, 60.0], dims="lat"), xr.DataArray(grid(2, 2), dims=("lat", "lon"))

    def f(field, latitude, k):
        return np.abs(field) * np.cos(np.deg2rad(latitude)) * k

    xr.testing.assert_identical(cinn.jit(f)(field, latitude, 2.0), f(field, latitude, 2.0))


@pytest.mark.parametrize("wrap", [lambda f: f, cinn.jit])
@pytest.mark.parametrize(
    "loss",
    [
        lambda w, t: ((w[0] * t["p"] + w[1] - t["q"]) ** 2).mean(),
        lambda w, t: np.sum(np.exp(t.p * w[0]) / w[1]) + (w[1] * t.q).std() + np.std(w[1] * t.q),
        lambda w, t: ((t[["p", "p"]] @ w - t.q).abs() ** 2).sum(),
        lambda w, t: np.dot(t.p, w[0] * t.p.values) + (w[1] * t.p).to_numpy()[2],
    ],
)
def test_a_parameter_times_a_column_differentiates(loss, wrap):
    both, w = wrap(cinn.value_and_grad(loss)), np.array([0.5, 2.0])
    for k in (1.0, 2.0, 3.0):
        value, slope = both(w, table(k))
        steps = [(loss(w + h, table(k)) - loss(w - h, table(k))) / 2e-6 for h in 1e-6 * np.eye(2)]
        np.testing.assert_allclose([value, *slope], [loss(w, table(k)), *steps], rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda w, t: (w * t.p + t.q.sort_index()).sum(), "labels differ"),
        (lambda w, t: (w * t.p).rolling(2).mean().sum(), "to_numpy"),
        (lambda w, t: (w * t[["p", "q"]]).sum().sum(), "to_numpy"),
    ],
)
def test_a_derivative_that_needs_the_labels_is_refused(loss, cause):
    with pytest.raises(CinnError, match=cause):
        cinn.jit(cinn.grad(loss))(2.0, table(1.0))


@numba.njit
def running_peak(a):
    for i in range(1, len(a)):
        a[i] = max(a[i], a[i - 1])
    return a.argmax()


def test_a_numba_function_runs_between_two_kernels(target):
    def f(x):
        y = np.sin(x)
        place = running_peak(y)
        running_peak(x[2:])
        return y * x, x[place]

    compiled = cinn.jit(f)
    for k in (1, 2, 3):
        agrees(f, k * grid(7), compiled=compiled)
    assert compiled.cache_info().misses == 1


def test_a_derivative_through_numba_points_to_its_python_function():
    square = numba.njit(lambda x: x * x)
    with pytest.raises(CinnError, match="py_func"):
        cinn.grad(lambda x: square(x).sum())(grid(3))
    assert_same(cinn.grad(lambda x: square.py_func(x).sum())(grid(3)), 2 * grid(3))
    check_grads(lambda x: (x * square(grid(3))).sum() ** 2, (grid(3),), order=2)
