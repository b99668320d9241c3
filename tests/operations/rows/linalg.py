import dataclasses

import numpy as np

from tests.operations.rows.indexing import as_in_jax
from tests.operations.table import Op

BOTH = ("float32", "float64", "complex128")


def dominant(a, *rest):
    return (a + 12 * np.eye(*a.shape[-2:], dtype=a.dtype), *rest)


def positive(a, *rest):
    return dominant(a @ a.conj().swapaxes(-1, -2), *rest)


def row(name, args="2,4,4", prepare=dominant, dtypes=BOTH, order=2, **options):
    def call(xp, *arrays):
        return getattr(xp.linalg, name)(*arrays, **options)

    return Op(f"{name} {options}", call, args, dtypes, prepare=prepare, ulps=64, order=order)


def in_complex(name, call, args, prepare=None, order=1):
    return Op(f"complex {name}", call, args, ("complex128",), prepare=prepare, ulps=64, order=order, vmap=False)


def from_scipy(name, call, args, prepare=dominant, dtypes=("float64",), order=1):
    return as_in_jax(
        name, lambda fw, *xs: call(fw.scipy.linalg, *xs), args, dtypes, prepare=prepare, ulps=64, order=order
    )


def solved_from_the_upper_triangle(a, b):
    """JAX 0.10's own derivative of `cho_factor` is right only along a symmetric change."""
    import jax.numpy as jnp

    return jnp.linalg.solve(jnp.triu(a) + jnp.triu(a, 1).T, b)


ROWS = [
    row("solve", "2,4,4 4"),
    Op(
        "large solve",
        lambda xp, a, b: xp.linalg.solve(a / 9 + xp.eye(33)[::-1] * 5, b),
        "33,33 33",
        ("float64",),
        ulps=64,
    ),
    row("cholesky", "33,33", positive, order=0),
    row("inv", "3,3"),
    row("cholesky", prepare=positive),
    row("det"),
    row("det", "3,3"),
    row("slogdet"),
    row("eigh", prepare=positive),
    row("qr", "4,3"),
    row("svd", "4,3", None, full_matrices=False),
    row("pinv", "3,4", order=1),
    row("matrix_power", "3,3", n=-3, order=0),
    row("matrix_rank", order=0),
    row("cond", order=0),
    *(row("norm", "3,4", None, ("float64",), 1, ord=kind) for kind in (None, 1, "nuc", -np.inf)),
    *(row("norm", "3,4", None, ("float64",), 1, ord=kind, axis=0, keepdims=True) for kind in (0, 3, np.inf)),
    Op("lstsq", lambda xp, a, b: xp.linalg.lstsq(a, b)[:2], "5,3 5,2", ("float64",), ulps=256, order=1),
    Op("solve for many", lambda xp, a, b: xp.linalg.solve(a + 12 * xp.eye(3), b), "3,3 2,3,2", ("float64",), order=0),
    in_complex("slogdet", lambda xp, a: xp.linalg.slogdet(a), "3,3"),
    in_complex("cholesky", lambda xp, a: xp.linalg.cholesky(a, upper=True), "3,3", positive),
    in_complex("eigh", lambda xp, a: [abs(y) for y in xp.linalg.eigh(a)], "3,3", positive),
    in_complex("qr", lambda xp, a: xp.linalg.qr(a), "4,3"),
    in_complex("svd", lambda xp, a: [abs(y) for y in xp.linalg.svd(a, full_matrices=False)], "2,3"),
    in_complex("eigvals", lambda xp, a: xp.linalg.eigvals(a), "3,3"),
    from_scipy("solve_triangular", lambda la, a, b: la.solve_triangular(a, b, lower=True), "3,3 3", order=2),
    from_scipy("unit triangular", lambda la, a, b: la.solve_triangular(a, b, "T", unit_diagonal=True), "3,2,2 3,2,3"),
    from_scipy("cho_solve", lambda la, a, b: la.cho_solve(la.cho_factor((a + a.T) / 2), b), "3,3 3,2", positive),
    dataclasses.replace(
        from_scipy("one triangle", lambda la, a, b: la.cho_solve(la.cho_factor(a), b), "3,3 3,2", positive),
        jax=solved_from_the_upper_triangle,
    ),
    from_scipy("lu_solve", lambda la, a, b: la.lu_solve(la.lu_factor(a[::-1]), b, 1), "3,3 3"),
    from_scipy("lu", lambda la, a: la.lu(a), "4,3", None, order=0),
    from_scipy("expm", lambda la, a: la.expm(a), "3,3", None, order=0),
]
