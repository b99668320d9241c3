"""`np.polynomial.Polynomial` and the other classes of series, as a traced function sees them."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from cinn.prim.base.errors import ShapeError, UnsupportedError
from cinn.tracer.core.locations import located, user_location
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.fallback import untraceable
from cinn.tracer.numpy.basics.known import require

_PREFIXES = {
    **{"Polynomial": "polynomial.poly", "Chebyshev": "chebyshev.cheb", "Legendre": "legendre.leg"},
    **{"Laguerre": "laguerre.lag", "Hermite": "hermite.herm", "HermiteE": "hermite_e.herme"},
}


def is_series_class(cls: type) -> bool:
    return cls.__name__ in _PREFIXES and getattr(sys.modules.get("numpy.polynomial"), cls.__name__, None) is cls


def _on_known_values(name: str, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lets NumPy's own class do it, which needs the coefficients' values."""

    def call(parts: list[Any], **options: Any) -> Any:
        given = [x.kind(*part) if isinstance(x, Series) else part for x, part in zip(args, parts)]
        return theirs(*given, **options)

    parts = [x.recipe()[1] if isinstance(x, Series) else x for x in args]
    options = {key: x.__wrapped__ if isinstance(x, SeriesClass) else x for key, x in kwargs.items()}
    result = untraceable(name, call)(parts, **options)
    if is_series_class(type(result)):
        return SeriesClass(type(result))(result.coef, result.domain, result.window, result.symbol)
    return result


class Series:
    """It can be evaluated, differentiated and integrated with traced coefficients. The rest needs known ones."""

    __array_ufunc__ = None

    def __init__(self, kind: Any, coef: Any, domain: Any, window: Any, symbol: str) -> None:
        vars(self).update(kind=kind, coef=coef, domain=domain, window=window, symbol=symbol)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.kind

    def __setattr__(self, name: str, _: Any) -> None:
        raise UnsupportedError(f"Assigning to the `{name}` of a series is not supported.", user_location())

    def recipe(self) -> tuple[Any, tuple[Any, ...]]:
        """What makes NumPy's own object, and from what."""
        return self.kind, (self.coef, self.domain, self.window, self.symbol)

    def _function(self, suffix: str) -> Any:
        return TABLE[f"polynomial.{_PREFIXES[self.kind.__name__]}{suffix}"]

    def _with(self, coef: Any) -> Series:
        return SeriesClass(self.kind)(coef, self.domain, self.window, self.symbol)

    def mapparms(self) -> tuple[Any, Any]:
        """The offset and the scale that take the domain to the window."""
        (start, stop), (low, high) = self.domain, self.window
        return (stop * low - start * high) / (stop - start), (high - low) / (stop - start)

    def __call__(self, arg: Any) -> Any:
        offset, scale = self.mapparms()
        return self._function("val")(offset + scale * TABLE["asarray"](arg), self.coef)

    def __len__(self) -> int:
        return len(self.coef)

    def __iter__(self) -> Any:
        return iter(self.coef)

    def degree(self) -> int:
        return len(self) - 1

    def deriv(self, m: int = 1) -> Series:
        return self._with(self._function("der")(self.coef, m) * self.mapparms()[1] ** m)

    def integ(self, m: int = 1, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or len(self) == 1:
            return self.__getattr__("integ")(m, *args, **kwargs)
        return self._with(self._function("int")(self.coef, m) / self.mapparms()[1] ** m)

    @located
    def convert(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self.kind.__name__ != "Polynomial":
            return self.__getattr__("convert")(*args, **kwargs)
        if len(self) > 1:
            require((self.coef[-1] != 0).read(), "`convert` would drop the last coefficient, which is zero.")
        line, result = TABLE["stack"](self.mapparms()), self.coef[-1:].copy()
        for coefficient in self.coef[-2::-1]:
            result = TABLE["convolve"](result, line)
            result[0] += coefficient
        return SeriesClass(self.kind)(result, symbol=self.symbol)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(self.kind, name)):
            raise AttributeError(name)

        def method(real: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(real, name)(*args, **kwargs)

        return functools.partial(_on_known_values, f"{self.kind.__name__}.{name}", method, self)


def _operator(special: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        name = f"{operands[0].kind.__name__}.__{special}__"
        return _on_known_values(name, getattr(operator, special), *operands[:: -1 if reflected else 1])

    return method


for _special in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Series, f"__r{_special}__", _operator(_special, reflected=True))
for _special in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "eq", "ne"):
    setattr(Series, f"__{_special}__", _operator(_special))


class SeriesClass:
    """One of the classes, where it is called or has an attribute read."""

    def __init__(self, kind: Any) -> None:
        self.__wrapped__ = kind

    @located
    def __call__(self, coef: Any, domain: Any = None, window: Any = None, symbol: str = "x") -> Series:
        kind = self.__wrapped__
        given = coef, kind.domain if domain is None else domain, kind.window if window is None else window
        coef, domain, window = (TABLE["array"](x, ndmin=1) * 1.0 for x in given)
        if coef.ndim != 1 or not coef.size or domain.shape != (2,) or window.shape != (2,):
            raise ShapeError("A series needs a vector of coefficients, and two numbers each for its domain and window.")
        return Series(kind, coef, domain, window, symbol)

    @located
    def fit(
        self, x: Any, y: Any, deg: int, domain: Any = None, rcond: Any = None, full: bool = False, w: Any = None
    ) -> Series:
        x = TABLE["asarray"](x)
        if x.dtype.kind == "c":
            raise UnsupportedError("Fitting a series to complex points is not supported.")
        if domain is None:
            low, high = x.min(), x.max()
            domain = [low - (low == high), high + (low == high)]
        empty = self(0, domain if len(domain) else None)
        offset, scale = empty.mapparms()
        return empty._with(empty._function("fit")(offset + scale * x, y, deg, rcond, full, w))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        return functools.partial(_on_known_values, name, found) if callable(found) else found
