import numpy as np

from tests.operations.table import Arg, Op

ONE = ("float64",)
TWO = ("int8", "float64")


def with_rising_second(first, second, *rest):
    return first, np.cumsum(abs(second) + 0.2) - 3, *rest


def series(name, in_powers):
    """JAX has no orthogonal series, so it gets the same polynomial in powers of x."""

    def in_jax(x, c):
        import jax.numpy as jnp

        basis = [np.pad(in_powers(row), (0, 4))[:4] for row in np.eye(4)]
        return jnp.polyval((c @ np.array(basis))[::-1], x)

    family, function = name.split(".")
    return Op(name, lambda xp, x, c: getattr(getattr(xp.polynomial, family), function)(x, c), "a 4", ONE, jax=in_jax)


ROWS = [
    Op("diff", lambda xp, x: (xp.diff(x, axis=0), xp.diff(x, 2, prepend=x[:, :1])), dtypes=("bool", *TWO), order=1),
    Op("gradient", lambda xp, x, h: list(xp.gradient(x, h, 2.0)), ["a,b", Arg("()", (1, 2))]),
    Op("gradient, uneven", lambda xp, x, t: xp.gradient(x, t), "6 6", ONE, prepare=with_rising_second),
    Op("trapezoid", lambda xp, y, x: xp.trapezoid(y, x), "a,b b", ulps=32),
    Op("interp", lambda xp, *args: xp.interp(*args), "a,b 5 5", ONE, prepare=with_rising_second),
    Op(
        "interp, long",
        lambda xp, x, t, f: xp.interp(9 * x, t, f),
        "a,b 20 20",
        ONE,
        prepare=with_rising_second,
        order=1,
    ),
    Op("convolve", lambda xp, x, y: xp.convolve(x, y, "same"), "9 b", ("complex64", *TWO)),
    Op("correlate, long", lambda xp, x, y: xp.correlate(x, y, "full"), "50 35", order=1),
    Op("unwrap", lambda xp, x: xp.unwrap(x), "a,6", ONE, (-9, 9), order=1),
    Op("polyval", lambda xp, p, x: xp.polyval(p, x), "4 a,b", TWO),
    Op("polyder, polyint, poly", lambda xp, p: (xp.polyder(p), xp.polyint(p), xp.poly(p)), "4", ONE),
    Op("polyfit", lambda xp, y, x: xp.polyfit(x, y, 2), "7 7", ONE, prepare=with_rising_second, ulps=512, order=1),
    series("chebyshev.chebval", np.polynomial.chebyshev.cheb2poly),
    series("laguerre.lagval", np.polynomial.laguerre.lag2poly),
    Op("modf, heaviside", lambda xp, x, y: (*xp.modf(x), xp.heaviside(x, y)), "a,b b", special=True, order=1),
    Op(
        "frexp, ldexp",
        lambda xp, x, n: (*xp.frexp(x), xp.ldexp(x, n)),
        ["a,b", Arg("b", (-9, 9), "int32")],
        ("float16", "float32", "float64"),
        special=True,
        ulps=0,
        order=0,
    ),
    Op("spacing", lambda xp, x: xp.spacing(x), domain=(0.5, 3), ulps=0, order=0),
    Op(
        "gcd, lcm, bitwise_count",
        lambda xp, x, y: (xp.gcd(x, y), xp.lcm(x, y), xp.bitwise_count(x)),
        "a,b b",
        ("int8",),
        (-99, 99),
    ),
    Op("sinc", lambda xp, x: xp.sinc(x)),
    Op("nan_to_num", lambda xp, x: xp.nan_to_num(x, posinf=7, neginf=-7), special=True, order=1),
    Op(
        "isclose",
        lambda xp, x, y: (xp.isclose(x, y, 0.5, equal_nan=True), xp.allclose(x, y)),
        "a,b b",
        special=True,
        order=0,
    ),
    Op("ufunc.reduce", lambda xp, x: (xp.logaddexp.reduce(x, 1), xp.subtract.reduce(x)), "a,7", ONE),
    Op("ufunc.outer", lambda xp, x, y: xp.subtract.outer(x, y), "a b", TWO, order=1),
    Op(
        "ufunc.reduceat",
        lambda xp, x: xp.add.reduceat(x, np.arange(0, 20, 2)),
        "20,b",
        ONE,
        order=1,
        jax=lambda x: x[::2] + x[1::2],
    ),
]
