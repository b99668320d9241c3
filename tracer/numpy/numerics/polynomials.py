"""Polynomials: NumPy's older functions, with the highest power first, and the series of `np.polynomial`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import ConcretizationError, DTypeError, ShapeError, UnsupportedError
from cinn.prim.composites.statistics import squared_modulus
from cinn.prim.core.ir import Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import constant, full, full_like, iota
from cinn.prim.ops.elementwise import cast
from cinn.tracer.core.axes import as_axis, as_shape
from cinn.tracer.core.locations import located, user_location
from cinn.tracer.core.operands import as_value, has_tracer, wrap
from cinn.tracer.core.promotion import Operand, convert, inexact, promote, result_type
from cinn.tracer.dispatch.entries import TABLE, Raw, function
from cinn.tracer.numpy.basics.elementwise import add, conjugate, multiply
from cinn.tracer.numpy.basics.joining import concatenate, stack, unstack
from cinn.tracer.numpy.basics.known import deciding_shape, require
from cinn.tracer.numpy.basics.products import matmul, outer
from cinn.tracer.numpy.basics.ranges import along, vander
from cinn.tracer.numpy.basics.reductions import sum_
from cinn.tracer.numpy.basics.shapes import at_least, transpose
from cinn.tracer.numpy.numerics.calculus import convolve, divide, part, subtract


@function("polyval")
def polyval(p: Raw, x: Value, *, unroll: int = 16) -> Value:
    """JAX's `unroll` is a hint that does not change the result."""
    result = full_like(x, 0)
    for coefficient in unstack(as_value(p._coefficients if isinstance(p, TracedPolynomial) else p)):
        result = add(multiply(result, x), coefficient)
    return result


def _aligned(a1: Value, a2: Value) -> list[Value]:
    a1, a2 = at_least(1, a1), at_least(1, a2)
    size = max(a1.shape[0], a2.shape[0])
    return [layout.pad(p, [(size - p.shape[0], 0), *[(0, 0)] * (p.ndim - 1)]) for p in (a1, a2)]


def _coefficients(p: Any) -> Value:
    if isinstance(p, np.poly1d | TracedPolynomial):
        raise UnsupportedError("This function cannot take an `np.poly1d` here.", advice="Pass its coefficients.")
    return as_value(p)


@function("polyadd")
def polyadd(a1: Raw, a2: Raw) -> Value:
    return add(*_aligned(_coefficients(a1), _coefficients(a2)))


@function("polysub")
def polysub(a1: Raw, a2: Raw) -> Value:
    return subtract(*_aligned(_coefficients(a1), _coefficients(a2)))


def _without_leading_zeros(p: Value, name: str, advice: str) -> Value:
    (used,) = deciding_shape(e.ne(p, 0), name, advice).nonzero()
    return part(p, 0, int(used[0]) if used.size else -1, None)


@function("polymul")
def polymul(a1: Raw, a2: Raw) -> Value:
    """NumPy drops leading zeros first, so the length of the result depends on the values."""
    advice = "Use np.convolve, which keeps leading zeros."
    first, second = (_without_leading_zeros(at_least(1, _coefficients(p)), "polymul", advice) for p in (a1, a2))
    return convolve(first, second)


@function("cinn.polymul")
def _polymul_untrimmed(a1: Value, a2: Value, *, trim_leading_zeros: bool = False) -> Value:
    return polymul(a1, a2) if trim_leading_zeros else convolve(a1, a2)


@function("cinn.polydiv")
def _polydiv_untrimmed(u: Value, v: Value) -> tuple[Value, Value]:
    """As in JAX, the remainder keeps the length of `u`."""
    rest, v = promote(inexact(at_least(1, u)), inexact(at_least(1, v)))
    quotient = []
    for start in range(rest.size - v.size + 1):
        quotient.append(part(rest, 0, start, start + 1) / part(v, 0, 0, 1))
        rest = layout.update_slice(rest, part(rest, 0, start, start + v.size) - quotient[-1] * v, [start])
    return concatenate(quotient) if quotient else full((1,), 0, rest.dtype), rest


@function("cinn.roots")
def _roots_untrimmed(p: Value, *, strip_zeros: bool = True) -> Value:
    """As in JAX, the roots are always complex. With `strip_zeros=False` the first coefficient must not be zero."""
    p = inexact(at_least(1, p))
    if strip_zeros:
        p = _without_leading_zeros(p, "roots", "Give cinn.numpy.roots `strip_zeros=False`.")
    if p.size < 2:
        return full((0,), 0, result_type(p, 1j))
    leading, shifts = part(p, 0, 0, 1), constant(np.eye(p.size - 1, k=-1), p.dtype)
    require(e.ne(leading, 0), "The first coefficient given to `roots` is zero.")
    companion = layout.update_slice(shifts, along(-part(p, 0, 1, None) / leading, 1, 2), [0, 0])
    return as_value(TABLE["cinn.linalg.eigvals"](wrap(companion)))


def _register_data_dependent(name: str, what: str, advice: str) -> None:
    @function(name)
    def refused(*args: Raw, **kwargs: Raw) -> None:
        raise ConcretizationError(f"The {what} of the result of `{name}` depends on traced data.", advice=advice)


# NumPy itself still computes these from known values.
_register_data_dependent("roots", "type", "Use cinn.numpy.roots with `strip_zeros=False`.")
_register_data_dependent("polydiv", "shape", "Use cinn.numpy.polydiv, which keeps the remainder's leading zeros.")
for _name in ("sqrt", "log", "log2", "log10", "logn", "power", "arccos", "arcsin", "arctanh"):
    _register_data_dependent(f"lib.scimath.{_name}", "dtype", "Make the argument complex and use the plain function.")


@function("polyder")
def polyder(p: Raw, m: int = 1) -> Value:
    result = _coefficients(p)
    if result.ndim != 1:
        raise ShapeError(f"A polynomial's coefficients must be a vector, not {result.type}.")
    for _ in range(*as_shape(m)):
        result = part(result, 0, None, -1)
        result = multiply(result, result.size - iota(result.shape))
    return result


@function("polyint")
def polyint(p: Raw, m: int = 1, k: Value | None = None) -> Value:
    result, (count,) = _coefficients(p), as_shape(m)
    constants = full((1,), 0, dtypes.float64) if k is None else at_least(1, k)
    if 1 < constants.size < count:
        raise ShapeError(f"`polyint` needs one constant of integration, or {count}.")
    for number in range(count):
        scaled = divide(result, result.size - iota(result.shape))
        result = concatenate([scaled, layout.slice_axis(constants, 0, number % constants.size, 1)])
    return result


@function("poly")
def poly(seq_of_zeros: Value) -> Any:
    roots = at_least(1, seq_of_zeros)
    if roots.ndim > 1 or roots.dtype in dtypes.COMPLEX:
        problem = "Whether the result of `poly` is real depends on traced data, unless it is given real roots."
        raise ConcretizationError(problem, advice="Multiply the factors with np.convolve.")
    roots = roots if roots.dtype == dtypes.float32 else cast(roots, dtypes.float64)
    result = full((1,), 1, roots.dtype)
    for root in unstack(roots):
        result = layout.pad(result, [(0, 1)]) - root * layout.pad(result, [(1, 0)])
    return result if roots.size else 1.0


def _least_squares(design: Value, y: Value, w: Value | None, rcond: Any) -> tuple[Any, ...]:
    """The coefficients, the weighted design with columns of norm 1, and those columns' norms."""
    if y.ndim not in (1, 2) or y.shape[0] != design.shape[0] or not y.shape[0]:
        raise DTypeError(f"A fit to {design.shape[0]} points cannot take the values {y.type}.")
    if w is not None:
        if w.shape != design.shape[:1]:
            raise DTypeError(f"A fit to {design.shape[0]} points cannot take the weights {w.type}.")
        design, y = multiply(design, along(w, 0, 2)), multiply(y, along(w, 0, y.ndim))
    norms = e.sqrt(sum_(design * conjugate(design), 0))
    norms = e.select(e.eq(norms, 0), 1, norms)
    solution = TABLE["cinn.linalg.lstsq"](wrap(design / norms), wrap(y), rcond)[0].read()
    return divide(solution, along(norms, 0, y.ndim)), design / norms, norms, y


def _default_cutoff(x: Value, rcond: Any) -> Any:
    return x.size * float(np.finfo(x.dtype).eps) if rcond is None else rcond


def _refuse_full(full_: bool) -> None:
    if full_:
        problem = "With `full=True` the shape of the residuals depends on the rank, and so on traced data."
        raise ConcretizationError(problem, advice="Compute the residuals from the coefficients.")


@function("polyfit")
def polyfit(
    x: Value, y: Value, deg: int, rcond: Any = None, full: bool = False, w: Value | None = None, cov: Any = False
) -> Any:
    _refuse_full(full)
    x, (degree,) = inexact(x), as_shape(deg)
    design = vander(x, degree + 1)
    result, scaled, norms, values = _least_squares(design, inexact(y), w, _default_cutoff(x, rcond))
    if not cov:
        return result
    unscaled = TABLE["linalg.inv"](wrap(matmul(transpose(scaled), scaled))).read() / outer(norms, norms)
    if cov == "unscaled":
        return result, unscaled if y.ndim == 1 else layout.reshape(unscaled, (*unscaled.shape, 1))
    if x.size <= degree + 1:
        raise ShapeError("Scaling the covariance needs more points than coefficients.")
    misses = subtract(matmul(scaled * norms, result), values)
    variance = sum_(squared_modulus(misses), 0) / (x.size - degree - 1)
    return result, multiply(layout.reshape(unscaled, unscaled.shape + (1,) * variance.ndim), variance)


class TracedPolynomial:
    """An `np.poly1d` of traced coefficients. It offers what does not depend on which leading ones are zero."""

    def __init__(self, coefficients: Value) -> None:
        self._coefficients = coefficients

    @located
    def __call__(self, x: Any) -> Any:
        return wrap(polyval(self._coefficients, as_value(x)))

    def deriv(self, m: int = 1) -> TracedPolynomial:
        return TracedPolynomial(polyder(self._coefficients, m))

    def integ(self, m: int = 1, k: Any = 0) -> TracedPolynomial:
        return TracedPolynomial(polyint(self._coefficients, m, as_value(k)))

    def recipe(self) -> tuple[Any, tuple[Any, ...]]:
        """What makes NumPy's own object, and from what."""
        return np.poly1d, (wrap(self._coefficients),)

    def _refuse(self, *_: Any) -> NoReturn:
        problem = "This use of an `np.poly1d` depends on which of its traced coefficients are zero."
        raise ConcretizationError(problem, user_location(), "Work with the array of coefficients.")

    __eq__ = __ne__ = __len__ = __getitem__ = __neg__ = __pow__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.poly1d, name):
            raise AttributeError(name)
        self._refuse()


@function("poly1d")
def poly1d(c_or_r: Raw, r: bool = False, variable: str | None = None) -> Any:
    if not has_tracer(c_or_r):
        return np.poly1d(c_or_r, r, variable)
    given = at_least(1, as_value(c_or_r))
    if given.ndim > 1:
        raise ShapeError(f"A polynomial's coefficients must be a vector, not {given.type}.")
    return TracedPolynomial(poly(given) if r else given)


# For each family, (a, b, c) in the recurrence P[n + 1] = (a x + b) P[n] - c P[n - 1].
_FAMILIES: dict[str, Callable[[int], tuple[float, float, float]]] = {
    "polynomial.poly": lambda n: (1, 0, 0),
    "chebyshev.cheb": lambda n: (2 if n else 1, 0, 1),
    "legendre.leg": lambda n: ((2 * n + 1) / (n + 1), 0, n / (n + 1)),
    "laguerre.lag": lambda n: (-1 / (n + 1), (2 * n + 1) / (n + 1), n / (n + 1)),
    "hermite.herm": lambda n: (2, 0, 2 * n),
    "hermite_e.herme": lambda n: (1, 0, n),
}


def _register_family(prefix: str) -> None:
    recurrence, name = _FAMILIES[prefix], f"polynomial.{prefix}"

    def factor(n: int, x: Value) -> Value:
        slope, offset, _ = recurrence(n)
        return x * slope + offset if offset else x * slope

    @function(f"{name}val")
    def evaluate(x: Operand, c: Value, tensor: bool = True) -> Value:
        """By Clenshaw's recurrence, which for powers is Horner's."""
        c = inexact(at_least(1, c))
        x = convert(x, result_type(x, c))
        c = layout.reshape(cast(c, x.dtype), c.shape + (1,) * (x.ndim if tensor else 0))
        *lower, current = unstack(c)
        later = None
        for n, coefficient in reversed(list(enumerate(lower))):
            total = coefficient + factor(n, x) * current
            weight = recurrence(n + 1)[2]
            current, later = total - weight * later if weight and later is not None else total, current
        return current if lower else current + x * 0

    @function(f"{name}vander")
    def design(x: Value, deg: int) -> Value:
        x = inexact(at_least(1, x))
        columns = [x * 0 + 1]
        for n in range(*as_shape(deg)):
            column, weight = factor(n, x) * columns[-1], recurrence(n)[2]
            columns.append(column - weight * columns[-2] if n and weight else column)
        return stack(columns, -1)

    @function(f"{name}fit")
    def fit(x: Value, y: Value, deg: Any, rcond: Any = None, full: bool = False, w: Value | None = None) -> Any:
        _refuse_full(full)
        if np.ndim(deg):
            raise UnsupportedError("Fitting chosen terms alone is not supported.")
        if x.ndim != 1:
            raise DTypeError(f"A fit needs a vector of points, not {x.type}.")
        return _least_squares(design(x, deg), inexact(y), w, _default_cutoff(inexact(x), rcond))[0]

    def register_linear(suffix: str) -> None:
        @function(f"{name}{suffix}")
        def linear(c: Value, m: int = 1, *args: Any, axis: int = 0, **kwargs: Any) -> Value:
            """It is affine in the coefficients, so NumPy's own function gives its matrix."""
            c = inexact(at_least(1, c))
            theirs = functools.reduce(getattr, f"{name}{suffix}".split("."), np)
            *args, axis = args if len(args) == (2 if suffix == "der" else 4) else (*args, axis)  # type: ignore[assignment]
            n = as_axis(axis, c.ndim)
            size = c.shape[n]
            if suffix == "int" and size == 1:
                raise UnsupportedError("The integral of a constant series is not supported.")
            images = theirs(np.eye(size, size + 1), m, *args, **kwargs)  # type: ignore[operator]
            offset = images[:, -1]
            matrix = constant((images[:, :-1] - offset[:, None]).T, c.dtype)
            return layout.move_axis(matmul(layout.move_axis(c, n, -1), matrix) + constant(offset, c.dtype), -1, n)

    register_linear("der")
    register_linear("int")


for _prefix in _FAMILIES:
    _register_family(_prefix)
