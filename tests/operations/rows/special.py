import dataclasses

import scipy.special

import cinn
from tests.operations.rows.indexing import as_in_jax
from tests.operations.table import FLOATS, Arg, Op


def row(name, args="7", domain=(-3, 3), order=2, special=False, dtypes=FLOATS, ulps=8, **options):

    def in_jax(*arrays):
        import jax

        return getattr(jax.scipy.special, name)(*arrays, **options)

    def call(xp, *arrays):
        return getattr(cinn.scipy.special, name)(*arrays, **options)

    def in_scipy(*arrays):
        return getattr(scipy.special, name)(*arrays, **options)

    return Op(name, call, args, dtypes, domain, in_scipy, in_jax, order, ulps, special, vmap=args != "7")


POSITIVE, UNIT = (0.2, 4), (0.01, 0.99)
ROWS = [
    row("erf", dtypes=(*FLOATS, "int32"), special=True),
    dataclasses.replace(row("erf", dtypes=("complex128",), special=True, order=0), on_gpu=False),
    *(row(name, special=True) for name in ("erfc", "erfcx", "expit", "ndtr", "log_ndtr")),
    *(row(name, domain=UNIT, special=True) for name in ("erfinv", "ndtri", "logit", "entr")),
    *(row(name, domain=POSITIVE) for name in ("gammaln", "gamma")),
    row("digamma", special=True, ulps=16),
    row("gammasgn", special=True, order=0),
    *(row(name, "a,b b", POSITIVE, ulps=32) for name in ("betaln", "beta")),
    *(row(name, "a,b b", POSITIVE, special=True) for name in ("xlogy", "xlog1py", "rel_entr")),
    dataclasses.replace(row("kl_div", "a,b b", POSITIVE, special=True), normwise=True),
    *(row(name, order=1, ulps=64) for name in ("i0", "i1", "i0e", "i1e")),
    row("gammainc", "a a", POSITIVE, order=1),
    row("multigammaln", domain=(2, 9), d=3, dtypes=("float64",)),
    row("logsumexp", "a,b", axis=0, special=True),
    as_in_jax("norm.logpdf", lambda fw, *xs: fw.scipy.stats.norm.logpdf(*xs), "a a ()", ("float64",), domain=POSITIVE),
    as_in_jax(
        "multivariate_normal.logpdf",
        lambda fw, x, mean, a: fw.scipy.stats.multivariate_normal.logpdf(x, mean, a @ a.T + 9 * fw.numpy.eye(3)),
        "a,3 3 3,3",
        ("float64",),
        order=0,
    ),
    as_in_jax("polygamma", lambda fw, x: fw.scipy.special.polygamma(2, x), [Arg("7", POSITIVE)], ("float64",), order=1),
    as_in_jax(
        "logsumexp with weights",
        lambda fw, x, b: fw.scipy.special.logsumexp(x, 1, b, True, True),
        "a,b b",
        ("float64",),
        ulps=256,
    ),
]
