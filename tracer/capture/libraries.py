"""What stands for NumPy, CuPy, SciPy and `math` in a traced function. The modules themselves are never changed."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from cinn.prim.base import dtypes
from cinn.prim.base.errors import CinnError, ShapeError
from cinn.prim.ops.checks import require
from cinn.tracer.capture import scipy_routines
from cinn.tracer.capture.builtins import pattern_class
from cinn.tracer.capture.callees import facts, is_callee
from cinn.tracer.core import pytrees
from cinn.tracer.core.callouts import Effect
from cinn.tracer.core.frames import active_frame, current_frame, refuse
from cinn.tracer.core.handlers import is_handled
from cinn.tracer.core.interfaces import is_opaque, taking_choices
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import has_tracer
from cinn.tracer.core.scalars import Weak
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch import opaque
from cinn.tracer.dispatch.entries import TABLE, original
from cinn.tracer.dispatch.fallback import untraceable
from cinn.tracer.dispatch.masks import Selection
from cinn.tracer.dispatch.methods import entry_for, in_python, is_number, weakened
from cinn.tracer.numpy.numerics.series import SeriesClass, is_series_class

_PACKAGES = {"numpy", "cupy", "cupyx", "scipy", "math"}
# NumPy's functions that reach files or settings
_ACTING = {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "save", "savez", "savez_compressed", "savetxt"}
_ACTING |= {"set_printoptions", "get_printoptions", "printoptions", "open_memmap", "frombuffer", "geterr", "info"}
_INDEXED = ("r_", "c_", "mgrid", "ogrid")
_MATH_NAMES = {
    **{name: name for name in ("exp", "exp2", "expm1", "log2", "log10", "log1p", "sqrt", "cbrt", "sin", "cos", "tan")},
    **{name: name for name in ("sinh", "cosh", "tanh", "fabs", "fmod", "copysign", "degrees", "radians", "nextafter")},
    **{name: name for name in ("isnan", "isinf", "isfinite", "log", "hypot")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"pow": "power", "erf": "scipy.special.erf", "erfc": "scipy.special.erfc", "gamma": "scipy.special.gamma"},
    "lgamma": "scipy.special.gammaln",
}
# These raise for no finite argument.
_TOTAL = {"sin", "cos", "tan", "tanh", "cbrt", "fabs", "copysign", "atan", "atan2", "asinh", "erf", "erfc", "radians"}
_TOTAL |= {"degrees", "nextafter", "isnan", "isinf", "isfinite"}


def _as_numpy(path: str) -> str:
    """The table's name for a path under one of the packages."""
    package, _, rest = path.partition(".")
    return rest if package in ("numpy", "cupy", "cupyx") else path


class LibraryModule(ModuleType):
    """One of those modules, or a submodule, as a traced function sees it."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self.__wrapped__ = module

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        found = getattr(self.__wrapped__, name)
        if isinstance(found, type):
            caller = sys._getframe(1)
            if caller.f_lasti in facts(caller.f_code).matched:
                return pattern_class(found)
            return class_stand_in(found) if _has_stand_in(found) and is_callee(caller) else found
        result = stand_in(found, path)
        if result is found and callable(found) and path.startswith("scipy."):  # such as a routine of LAPACK
            result = untraceable(path, found)
        setattr(self, name, result)
        return result

    def __eq__(self, other: object) -> bool:
        return getattr(other, "__wrapped__", other) is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


_library = functools.cache(LibraryModule)


def _package(thing: Any) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__.partition(".")[0]
    if isinstance(thing, np.ufunc):
        return "numpy"
    return str(getattr(thing, "__module__", None) or type(thing).__module__).partition(".")[0]


def stand_in(thing: Any, path: str | None = None) -> Any:
    """Our version of one of those modules or of something in it; anything else as it is."""
    owner = getattr(thing, "__self__", None) if callable(thing) and not isinstance(thing, type) else None
    if owner is not None and opaque.is_generator(type(owner)):
        return opaque.constant(thing, f"`{path or thing.__name__}`", Effect.DRAW, "numpy")
    if isinstance(owner, np.ufunc):
        return getattr(entry_for(owner), thing.__name__, thing)
    package = _package(thing)
    if package not in _PACKAGES or isinstance(thing, type):
        return thing
    if isinstance(thing, ModuleType):
        return _library(thing)
    for name in _INDEXED:
        if thing is getattr(np, name) or path == f"cupy.{name}":
            return _Indexed(name)
    if type(thing).__name__ == "norm_gen":
        return _NormalDistribution(thing)
    if type(thing).__name__ == "multivariate_normal_gen":
        return _JointNormal(thing)
    name = getattr(thing, "__name__", "")
    if package == "cupy" and type(thing).__name__ == "ufunc" and path is None:  # Its name is its path.
        path = name.replace("cupyx_scipy_special_", "cupyx.scipy.special.").replace("cupy_", "cupy.")
    if package == "scipy" and path and callable(thing) and not inspect.isroutine(thing):  # such as a distribution
        return opaque.constant(thing, f"`{path}`")
    if not callable(thing) or not name:
        return thing
    module = str(getattr(thing, "__module__", None) or package)
    if path is None and owner is None and not isinstance(thing, np.ufunc) and not _is_at_home(thing, module, name):
        return thing
    if (package == "numpy" and name in _ACTING) or module.startswith(("scipy.io", "scipy.datasets")):
        return opaque.constant(thing, f"`{path or name}`", package="io" if name.startswith("save") else "files")
    if thing is np.seterr:
        return _error_state(thing)
    if package == "math":
        return _math_function(name)
    if isinstance(thing, np.ufunc):
        return entry_for(thing)
    if "random" in module.split(".") or (package == "scipy" and _takes_a_seed(thing)):
        return opaque.constant(thing, f"`{path or name}`", Effect.DRAW)
    if package == "numpy" and path is None:  # Its module tells `np.polynomial.polynomial.polyval` from `np.polyval`.
        return entry_for(thing)
    public = ".".join(part for part in module.split(".")[:3] if part in _PACKAGES or part in _SUBMODULES)
    name = _as_numpy(path or f"{public}.{name}")
    if package.startswith("cupy") and name not in TABLE:
        return _cupy_function(name, thing)
    if package == "scipy" and name not in TABLE:
        return scipy_routines.stand_in(f"{[*module.split('.'), ''][1]}.{thing.__name__}", thing)
    return TABLE.get(name) or (entry_for(thing) if package == "numpy" else untraceable(name, thing))


_SUBMODULES = {"linalg", "fft", "special", "scipy", "signal", "ndimage", "lib", "stride_tricks", "integrate"}


def _takes_a_seed(function: Any) -> bool:
    """Such a function of SciPy's draws from NumPy's global generator by default."""
    try:
        return not {"rng", "seed", "random_state"}.isdisjoint(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return False


def _is_at_home(function: Any, module: str, name: str) -> bool:
    """Whether it is what its name says. A wrapper such as `grad(np.sin)` has the name and module of what it wraps."""
    return any(getattr(sys.modules.get(home), name, None) is function for home in (module, module.partition(".")[0]))


def _error_state(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **modes: Any) -> Any:
        if frame := current_frame.get():
            frame.trace.outside.handed_over(None)
        if current_frame.get() and any(mode in ("raise", "call") for mode in (*args, *modes.values())):
            problem = f"Compiled code cannot react to floating-point faults, as `np.{theirs.__name__}` asks here."
            refuse(problem, "Test the result with np.isfinite.")
        return theirs(*args, **modes)

    return call


def _cupy_function(name: str, theirs: Any) -> Any:
    if name == "asnumpy":
        return TABLE["array"]
    if name == "get_array_module":
        return lambda *_: _library(np)
    twin = original(name)
    return stand_in(twin) if twin else theirs


class _NormalDistribution:
    """`scipy.stats.norm`, which works in float64 and gives NaN for a scale that is not positive."""

    def __init__(self, theirs: Any) -> None:
        self.__wrapped__ = theirs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Frozen(self, args, kwargs, ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "ppf"))

    def __getattr__(self, name: str) -> Any:
        entry = TABLE.get(f"cinn.scipy.stats.norm.{name}")
        if entry is None:
            return _method(self.__wrapped__, name)

        def method(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
            x, loc, scale = (
                TABLE["astype" if type(given) is Selection else "asarray"](given, dtypes.float64)
                for given in (x, loc, scale)
            )
            result = TABLE["where"](scale > 0, entry(x, loc, scale), math.nan)
            return result if type(result) is Selection else result[()]

        return method


class _JointNormal:
    """`scipy.stats.multivariate_normal`."""

    def __init__(self, theirs: Any) -> None:
        self.__wrapped__ = theirs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Frozen(self, args, kwargs, () if "seed" in kwargs else ("pdf", "logpdf"))

    def __getattr__(self, name: str) -> Any:
        theirs = getattr(self.__wrapped__, name)
        if name in ("pdf", "logpdf"):
            return scipy_routines.stand_in(f"stats.multivariate_normal.{name}", theirs)
        return _method(self.__wrapped__, name)


def _method(family: Any, name: str) -> Any:
    found = getattr(family, name)
    effect = Effect.DRAW if name == "rvs" else Effect.PURE
    return untraceable(f"scipy.stats.{name}", found, effect) if callable(found) else found


class Frozen:
    """A distribution with its parameters. SciPy's own is made only for what is not among `methods`."""

    def __init__(self, family: Any, args: Any, kwargs: dict[str, Any], methods: tuple[str, ...]) -> None:
        self.family, self._methods = family, methods
        self.given, self.named = pytrees.tree_map(copy.copy, (args, kwargs))

    @functools.cached_property
    def __wrapped__(self) -> Any:
        return opaque.constant(self.family.__wrapped__, "`scipy.stats`")(*self.given, **self.named)

    def __getattr__(self, name: str) -> Any:
        if name in self._methods:
            return lambda x: getattr(self.family, name)(x, *self.given, **self.named)
        return getattr(self.__wrapped__, name)


class _Indexed:
    """`np.r_` and its like. The table's entry of that name, if there is one, takes the key."""

    def __init__(self, name: str) -> None:
        self.__wrapped__ = getattr(np, name)
        self._get = TABLE.get(name) or untraceable(name, self.__wrapped__.__getitem__)

    def __getitem__(self, key: Any) -> Any:
        return self._get(key)


@functools.cache
def _math_function(name: str) -> Callable[..., Any]:
    theirs = getattr(math, name)

    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not has_tracer(args) or name in ("floor", "ceil", "trunc", "prod"):
            return theirs(*args, **kwargs)
        if any(map(is_opaque, args)):
            return untraceable(f"math.{name}", theirs)(*args, **kwargs)
        if not kwargs and (result := in_python(theirs, *args)) is not NotImplemented:
            return result
        if name == "fsum" or name not in _MATH_NAMES or kwargs:
            return untraceable(f"math.{name}", theirs)(*args, **kwargs)
        numbers = [TABLE["asarray"](x, dtypes.float64).reshape(()) for x in args]
        entry = TABLE.get(_MATH_NAMES[name]) or untraceable(f"math.{name}", theirs)
        if name == "log":
            return weakened(functools.reduce(operator.truediv, map(entry, numbers)))
        return weakened(functools.reduce(entry, numbers, 0.0) if name == "hypot" else entry(*numbers))

    @functools.wraps(theirs)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        is_checked = type(result) is Tracer and type(result.weak) is Weak and name in _MATH_NAMES.keys() - _TOTAL
        if is_checked and (active_frame().trace.check_bounds or is_handled()):
            _require_finite(name, result, args)
        return result

    return taking_choices(checked)


@located
def _require_finite(name: str, result: Any, args: tuple[Any, ...]) -> None:
    """`math` raises where NumPy gives NaN or an infinity."""
    ok = functools.reduce(operator.or_, (~TABLE["isfinite"](x) for x in args), TABLE["isfinite"](result))
    error = _RangeError if name in ("exp", "exp2", "expm1", "sinh", "cosh") else ShapeError
    require(ok.read(), f"The argument of `math.{name}` is out of its range.", error)


class _RangeError(CinnError, OverflowError):
    pass


def _has_stand_in(cls: type) -> bool:
    if cls in (np.ndarray, np.vectorize, np.poly1d, np.ndenumerate, np.errstate, np.nditer) or is_series_class(cls):
        return True
    if issubclass(cls, np.generic) and cls.__name__ == "bfloat16":
        return True
    return issubclass(cls, np.number | np.bool_) or _makes_objects(cls)


def _makes_objects(cls: type) -> bool:
    """Whether its instances are opaque."""
    if issubclass(cls, np.ndarray) or opaque.is_generator(cls):
        return cls is not np.ndarray
    return _package(cls) in ("scipy", "cupyx") and not issubclass(cls, BaseException | tuple)


class _ScalarType:
    """`np.float32` where it is called."""

    def __init__(self, cls: type) -> None:
        self.__wrapped__ = cls

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @taking_choices
    def __call__(self, *args: Any) -> Any:
        if not has_tracer(args) and (not args or is_number(args[0]) or np.isscalar(args[0]) or not current_frame.get()):
            return self.__wrapped__(*args)
        array: Tracer = TABLE["array"](*args, self.__wrapped__)
        return array if array.ndim else array[()]


class _ArrayClass(_ScalarType):
    """`np.ndarray` where it is called."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("shape", "dtype", "buffer", "offset", "strides", "order"), args)) | kwargs
        if not current_frame.get() or any(given.get(name) is not None for name in ("buffer", "strides")):
            return untraceable("ndarray", np.ndarray)(*args, **kwargs)
        return TABLE["empty"](given.get("shape"), given.get("dtype") or float, order=given.get("order") or "C")


def _nditer(*args: Any, **kwargs: Any) -> Any:
    if has_tracer(args):
        refuse("`np.nditer` cannot walk a traced array.", "Use np.ndindex, np.ndenumerate or `.flat`.")
    return np.nditer(*args, **kwargs)


def is_ours_to_follow(thing: Any) -> bool:
    return _package(thing) in _PACKAGES


def class_stand_in(cls: type) -> Any:
    """What to call in place of one of those packages' classes."""
    if not _has_stand_in(cls):
        return cls
    if _makes_objects(cls):
        effect = Effect.DRAW if opaque.is_generator(cls) else Effect.ACT
        return opaque.constant(cls, f"`{'.'.join(cls.__module__.split('.')[:2])}.{cls.__name__}`", effect)
    if cls is np.nditer:
        return _nditer
    if cls is np.ndarray:
        return _ArrayClass(cls)
    if cls is np.errstate:
        return _error_state(cls)
    if is_series_class(cls):
        return SeriesClass(cls) if current_frame.get() else cls
    return (
        _ScalarType(cls) if issubclass(cls, np.generic) else TABLE.get(cls.__name__) or untraceable(cls.__name__, cls)
    )
