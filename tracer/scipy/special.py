"""`scipy.special`. A ufunc with no kernel of ours, or one given complex numbers, becomes a call to SciPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.prim.composites import arithmetic, gamma, neural, normal
from cinn.prim.composites.arithmetic import widen
from cinn.prim.composites.bessel import bessel_i
from cinn.prim.composites.composite import composite
from cinn.prim.composites.statistics import spread
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full_like, iota
from cinn.prim.ops.elementwise import cast, eq, ne, select
from cinn.prim.ops.literals import uniform_value
from cinn.prim.ops.reductions import reduce
from cinn.prim.routines.special import SPECIAL, scipy_ufunc, special
from cinn.prim.symbolic.sizes import is_empty
from cinn.tracer.core.axes import as_integer
from cinn.tracer.core.promotion import Operand, inexact, loop_dtypes, promote
from cinn.tracer.dispatch.entries import Raw, Ufunc, function, ufunc
from cinn.tracer.numpy.basics.elementwise import absolute, floats, sign
from cinn.tracer.numpy.basics.reductions import reduced_axes, reduction, with_kept_axes

_HIGHEST_POLYGAMMA = 6  # Higher orders are left to SciPy.


def _by_scipy(name: str, *inputs: Value) -> Any:
    theirs = scipy_ufunc(name)
    loop = loop_dtypes(theirs, None, "same_kind", *(x.dtype for x in inputs))
    results = SPECIAL.bind(*inputs, function=theirs.__name__, dtypes=loop[len(inputs) :])
    return tuple(results) if len(results) > 1 else results[0]


def _widened(*operands: Operand) -> list[Operand]:
    """SciPy has no loops for half precision."""
    return [widen(x) if isinstance(x, Value) else x for x in operands]


@functools.cache
def library_entry(name: str) -> Ufunc:
    entry = Ufunc(f"scipy.special.{name}", functools.partial(_by_scipy, name), _widened)
    entry.ufunc = scipy_ufunc(name)
    return entry


@function("scipy.special.*")
def _any_other(theirs: Raw, *args: Raw, **kwargs: Raw) -> Any:
    if scipy_ufunc(theirs.__name__) is not theirs:
        raise UnsupportedError(f"The ufunc `{theirs.__name__}` is not supported on traced values.")
    return library_entry(theirs.__name__).apply(args, kwargs)


def _kernel(*names: str) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    def register(on_reals: Callable[..., Value]) -> Callable[..., Any]:
        def implementation(*inputs: Value) -> Any:
            return on_reals(*inputs) if all(x.dtype in dtypes.FLOAT for x in inputs) else _by_scipy(names[0], *inputs)

        return ufunc(*(f"scipy.special.{name}" for name in names), prepare=_widened)(implementation)

    return register


_KERNELS: dict[str, Callable[..., Value]] = {
    **{"erf": e.erf, "erfc": e.erfc, "psi digamma": gamma.digamma, "betaln": gamma.log_beta},
    **{"erfinv": normal.erfinv, "erfcinv": normal.erfcinv, "erfcx": normal.erfcx, "logit": normal.logit},
    **{"ndtr": normal.ndtr, "ndtri": normal.ndtri, "log_ndtr": normal.log_ndtr, "expit": neural.sigmoid},
    **{"log1p": e.log1p, "expm1": e.expm1, "exp2": e.exp2, "cbrt": e.cbrt},
}
for _names, _on_reals in _KERNELS.items():
    _kernel(*_names.split())(_on_reals)
for _order in (0, 1):
    _kernel(f"i{_order}")(functools.partial(bessel_i, order=_order, scaled=False))
    _kernel(f"i{_order}e")(functools.partial(bessel_i, order=_order, scaled=True))


@_kernel("gammaln")
def gammaln(x: Value) -> Value:
    return select(eq(x, -math.inf), -math.inf, e.lgamma(x))  # SciPy's differs from C's there.


@_kernel("log_expit")
def log_expit(x: Value) -> Value:
    return -arithmetic.log_add_exp(-x, full_like(x, 0))


@composite
def times_log(x: Value, y: Value, *, plus_one: bool) -> Value:
    """`x * log(y)`, or with `log1p`, which is 0 where `x` is, unless `y` is NaN."""
    return select(eq(x, 0) & eq(y, y), 0, x * (e.log1p if plus_one else e.log)(y))


@times_log.tangent
def _(tangents: Any, result: Value, x: Value, y: Value, *, plus_one: bool) -> Value:
    dx, dy = tangents
    terms = [] if dx is None else [dx * (e.log1p if plus_one else e.log)(y)]
    argument = 1 + y if plus_one else y
    terms += [] if dy is None else [dy * (x / select(eq(x, 0) & eq(argument, 0), 1, argument))]
    return sum(terms[1:], terms[0])


_kernel("xlogy")(functools.partial(times_log, plus_one=False))
_kernel("xlog1py")(functools.partial(times_log, plus_one=True))


@_kernel("entr")
def entr(x: Value) -> Value:
    return select(x < 0, -math.inf, 0 - times_log(x, x, plus_one=False))


def _relative_entropy(x: Value, y: Value) -> Value:
    inside = (x > 0) & (y > 0)
    p, q = select(inside, x, 1), select(inside, y, 1)
    ratio = e.stop_gradient(p / q)
    near, extreme = (ratio > 0.5) & (ratio < 2), (ratio < 1e-30) | (ratio > 1e30)
    logarithm = select(extreme, e.log(p) - e.log(q), e.log(select(extreme, 1, p) / select(extreme, 1, q)))
    logarithm = select(near, e.log1p(select(near, p - q, 0) / q), logarithm)
    outside = select(ne(x, x) | ne(y, y), math.nan, select(eq(x, 0) & (y >= 0), 0, full_like(x, math.inf)))
    return select(inside, p * logarithm, outside)


_kernel("rel_entr")(_relative_entropy)
_kernel("kl_div")(lambda x, y: _relative_entropy(x, y) + select(((x > 0) & (y > 0)) | (eq(x, 0) & (y >= 0)), y - x, 0))


@_kernel("gammasgn")
def gammasgn(x: Value) -> Value:
    x = e.stop_gradient(x)
    whole = e.floor(x)
    result = select(x < 0, select(eq(e.floor(whole * 0.5) * 2, whole), 1, full_like(x, -1)), e.copysign(1, x))
    return select(ne(x, x) | ((x < 0) & eq(x, whole)), math.nan, result)


@function("scipy.special.zeta")
def zeta(x: Operand, q: Operand | None = None, out: None = None) -> Value:
    entry, operands = (library_entry("_riemann_zeta"), [x]) if q is None else (library_entry("_zeta"), [x, q])
    return entry.on_values(*operands)


@function("scipy.special.comb")
def comb(N: Operand, k: Operand, *, repetition: bool = False) -> Value:
    n, k = (cast(x, dtypes.float64) for x in floats(N, k))
    if repetition:
        return special("binom", select(eq(k, 0) & (n >= 0), 0, n + k - 1), k)
    possible = (k <= n) & (k >= 0)
    return select(possible, special("binom", select(possible, n, 0), select(possible, k, 0)), 0)


@function("cinn.scipy.special.polygamma")
def polygamma(n: Value, x: Operand) -> Value:
    (x,) = floats(x)
    x, order = layout.broadcast_to(x, layout.broadcast_shapes(n.shape, x.shape)), uniform_value(n)
    if order in range(_HIGHEST_POLYGAMMA + 1):
        return gamma.polygamma(x, n=int(order)) if order else gamma.digamma(x)
    n = layout.broadcast_to(e.stop_gradient(cast(n, x.dtype)), x.shape)
    higher = select(eq(n, 0), 1, n) + 1
    return select(
        eq(n, 0), gamma.digamma(x), e.pow_(-1, higher) * special("gamma", higher) * special("_zeta", higher, x)
    )


@function("lax.polygamma")
def _polygamma_of_lax(m: Value, x: Operand) -> Value:
    return polygamma(m, x)


@function("scipy.special.polygamma")
def _polygamma_in_double(n: Value, x: Value) -> Value:
    return polygamma(n, cast(floats(x)[0], dtypes.float64))


@function("scipy.special.multigammaln")
def multigammaln(a: Operand, d: int) -> Value:
    (a,), d = floats(a), as_integer(d, "`d`")
    if d < 1:
        raise ShapeError(f"The dimension of `multigammaln` must be positive, not {d}.")
    steps = layout.reshape(a, (*a.shape, 1)) - 0.5 * cast(iota((d,)), a.dtype)
    return reduction("add", e.lgamma(steps), -1) + d * (d - 1) / 4 * math.log(math.pi)


@function("cinn.scipy.special.factorial")
def factorial(n: Operand, exact: bool = False) -> Value:
    if exact:
        raise UnsupportedError("`factorial` with `exact=True` is not supported.")
    (n,) = floats(n)
    return select(n < 0, 0, special("gamma", select(n < 0, 0, n) + 1))


@function("scipy.special.factorial")
def _factorial_in_double(n: Value, exact: bool = False) -> Value:
    return factorial(cast(floats(n)[0], dtypes.float64), exact)


@function("i0", new=True)
def i0(x: Value) -> Value:
    return cast(bessel_i(*floats(x), order=0, scaled=False), inexact(x).dtype)


@function("scipy.special.logsumexp", "nn.logsumexp")
def logsumexp(
    a: Value,
    axis: Any = None,
    b: Operand | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: Value | None = None,
) -> Any:
    """`log(sum(b * exp(a)))`, which does not overflow. With `return_sign`, that of the sum's modulus, and its sign."""
    operands = [inexact(x) for x in promote(a, *[b] * (b is not None))]
    shape, dtype = layout.broadcast_shapes(*(x.shape for x in operands)), operands[0].dtype
    x, *weights = (layout.broadcast_to(widen(y), shape) for y in operands)
    for kept in [cast(y, dtypes.bool_) for y in (*weights, where) if y is not None]:
        x = select(kept, x, -math.inf)
    axes, size = reduced_axes(x, axis), e.stop_gradient(cast(x, dtypes.real_part(x.dtype)))
    peak = reduction("maximum", size, axes, initial=-math.inf if any(x.shape[n] == 0 for n in axes) else None)
    peak = cast(select(e.abs_(peak) < math.inf, peak, 0), x.dtype)
    terms = e.exp(x - spread(peak, x, axes))
    total = reduction("add", terms * weights[0] if weights else terms, axes)
    result = e.log(cast(absolute(total), x.dtype) if return_sign else total) + peak
    if not return_sign:
        return with_kept_axes(cast(result, dtype), x, axes, keepdims)
    return tuple(
        with_kept_axes(y, x, axes, keepdims) for y in (cast(result, dtypes.real_part(dtype)), cast(sign(total), dtype))
    )


@function("scipy.special.softmax")
def _softmax(x: Value, axis: Any = None) -> Value:
    return neural.softmax(inexact(x), axes=reduced_axes(x, axis))


@function("scipy.special.log_softmax")
def _log_softmax(x: Value, axis: Any = None) -> Value:
    x, axes = inexact(x), reduced_axes(x, axis)
    result = neural.log_softmax(x, axes=axes)
    if x.dtype in dtypes.COMPLEX or is_empty(x.shape):
        return result
    peak = spread(reduce("maximum", x, axes), x, axes)
    return select(eq(peak, math.inf) & ne(x, math.inf), -math.inf, result)
