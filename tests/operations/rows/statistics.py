import numpy as np

from tests.operations.table import Arg, Op

ONE = ("float64",)
TWO = ("int8", "float64")
LABELS = Arg("9", (0, 5), "int32")


def with_gaps(x):
    return [np.where(np.arange(x.size).reshape(x.shape) % 4 == 1, np.nan, x).astype(x.dtype)]


def skipping_nan(*names, **options):
    def call(xp, x):
        return [getattr(xp, f"nan{name}")(x, 1) for name in names]

    return Op(", ".join(f"nan{name}" for name in names), call, "a,7", ONE, prepare=with_gaps, **options)


def with_a_size(name, call, in_numpy, args="a,b"):
    return Op(f"{name} with a size", call, args, ("int8",), numpy=in_numpy)


def cut_or_filled(x, size):
    return np.pad(x, (0, size), constant_values=-1)[:size]


ROWS = [
    Op("ptp, count_nonzero", lambda xp, x: (xp.ptp(x, 0), xp.count_nonzero(x, 1)), dtypes=TWO, order=1),
    Op("average", lambda xp, x, w: xp.average(x, 1, w), ["a,b", Arg("b", (1, 3))]),
    Op("cov, corrcoef", lambda xp, x: (xp.cov(x), xp.corrcoef(x)[0, 1:]), "a,6", ONE),
    skipping_nan("sum", "prod", "cumsum", "max", order=1),
    skipping_nan("mean", "std"),
    skipping_nan("argmin", "median", order=0),
    Op(
        "nanmax, nanvar of special values",
        lambda xp, x: (xp.nanmax(x, 0), xp.nanvar(x, 0)),
        dtypes=("float32",),
        special=True,
        order=0,
    ),
    Op("median", lambda xp, x: (xp.median(x, 0), xp.median(x)), dtypes=TWO, special=True, order=1),
    Op("quantile", lambda xp, x, q: xp.quantile(x, q, 1), ["a,7", Arg("b", (0, 1))]),
    Op("nanpercentile", lambda xp, x: xp.nanpercentile(x, 30.0, 1), "a,7", ONE, prepare=with_gaps, order=0),
    Op("histogram", lambda xp, x, w: xp.histogram(x, 11, (-2, 2), weights=w), "a,9 a,9", ONE, order=0),
    Op("histogram of its own range", lambda xp, x: xp.histogram(x, 4), "a,9", ("int8", "float32"), order=0),
    Op(
        "histogram's weights",
        lambda xp, w: xp.histogram(np.arange(9.0), 4, weights=w, density=True)[0],
        "9",
        ONE,
        (1, 2),
    ),
    Op("histogram2d", lambda xp, x, y: xp.histogram2d(x, y, (2, 3)), "9 9", ONE, order=0),
    Op(
        "bincount",
        lambda xp, n, w: (xp.bincount(n, w, 5), xp.bincount(n, minlength=6)),
        [LABELS, "9"],
        ONE,
        order=1,
        jax=lambda n, w: (w @ (n[:, None] == np.arange(5)),),
    ),
    Op(
        "searchsorted",
        lambda xp, x, y: xp.searchsorted(xp.sort(x), y, "right"),
        "19 a,b",
        ("int8", "float32"),
        special=True,
        order=0,
    ),
    Op("digitize", lambda xp, x: xp.digitize(x, [2, 0, -1]), dtypes=("float32",), special=True, order=0),
    Op("isin", lambda xp, x, y: (xp.isin(x, y), xp.isin(x, y[:3])), "a,b 40", ("int8",), (-60, 60)),
    with_a_size(
        "flatnonzero",
        lambda xp, x: xp.flatnonzero(x, size=9, fill_value=-1),
        lambda x: cut_or_filled(np.flatnonzero(x), 9),
    ),
    with_a_size("unique", lambda xp, x: xp.unique(x, size=7, fill_value=-1), lambda x: cut_or_filled(np.unique(x), 7)),
]
