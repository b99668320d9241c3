import numpy as np

from tests.operations.rows.indexing import as_in_jax
from tests.operations.table import Arg, Op

KINDS = ("float64", "int8")
MORE = (*KINDS, "bool", "float16", "complex64")


def affine(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def accumulating(name, dtypes=KINDS):
    return Op(f"{name}.accumulate", lambda xp, x: getattr(xp, name).accumulate(x, 1), dtypes=dtypes, order=0)


def descending(xp, x):
    return xp.argsort(-x, stable=True) if xp is np else xp.argsort(x, descending=True)


ROWS = [
    Op("sort", lambda xp, x: xp.sort(x, axis=0), dtypes=MORE, special=True),
    Op("sort flat", lambda xp, x: xp.sort(x, axis=None), dtypes=("float32", "bfloat16")),
    Op("argsort", lambda xp, x: xp.argsort(x, axis=0, stable=True), dtypes=MORE, special=True, order=0),
    Op("argsort long", lambda xp, x: xp.argsort(x, stable=True), "600", ("float32",), special=True, order=0),
    Op("argsort descending", descending, "a,9", ("int8",)),
    Op("lexsort", lambda xp, x, y: xp.lexsort((x, y)), ["a,9", Arg("a,9", (0, 3), "int32")], KINDS, order=0),
    Op("partition", lambda xp, x: xp.partition(x, 3)[:, 3], "a,7", KINDS, order=0),
    as_in_jax("top_k", lambda fw, x: fw.lax.top_k(x, 3), ["a,7"], KINDS),
    as_in_jax("top_k long", lambda fw, x: fw.lax.top_k(x, 3), ["a,90"], KINDS, order=0),
    as_in_jax("sort_key_val", lambda fw, x, y: fw.lax.sort_key_val(x, y, 0), ["a,b", "a,b"], KINDS),
    Op("cumsum", lambda xp, x: xp.cumsum(x, 0), dtypes=MORE, special=True),
    Op("cumsum of long rows", lambda xp, x: x.cumsum(1), "2,3,256", ("int32",)),
    Op("cumsum flat", lambda xp, x: x.cumsum(), dtypes=("float32",)),
    Op("cumprod", lambda xp, x: xp.cumprod(x * (abs(x) > 0.5), 1), "a,5", MORE),
    Op("cumulative_sum", lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True), dtypes=KINDS),
    *(accumulating(name) for name in ("maximum", "subtract", "logical_or")),
    accumulating("bitwise_xor", ("int8",)),
    accumulating("logaddexp", ("float64",)),
    accumulating("divide", ("float64",)),
    as_in_jax("cummax", lambda fw, x: fw.lax.cummax(x, 1, reverse=True), ["a,5"], KINDS),
    as_in_jax("cumlogsumexp", lambda fw, x: fw.lax.cumlogsumexp(x), ["3"], ("float64",)),
    as_in_jax("associative_scan", lambda fw, *xs: fw.lax.associative_scan(affine, xs, True), ["6", "6"], ("float64",)),
]
