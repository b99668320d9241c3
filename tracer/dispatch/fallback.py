"""A function that the table lacks can still be computed by NumPy itself, when its arguments are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinn.prim.base.bits import bits_differ
from cinn.prim.base.errors import ConcretizationError, UnsupportedError
from cinn.tracer.core.frames import carries_derivative, concrete, current_frame, escaped, is_known
from cinn.tracer.core.interfaces import Deferred
from cinn.tracer.core.locations import located
from cinn.tracer.core.operands import as_value, has_tracer, wrap
from cinn.tracer.core.tracer import Tracer


def on_known_values(theirs: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Lets NumPy itself compute a constant. Gives NotImplemented if an argument is not known, or is differentiated."""
    found: list[Tracer] = []
    _substituted([args, kwargs], found.append)
    if not all(is_known(x.read()) for x in found):
        return NotImplemented
    copies: dict[int, tuple[Tracer, Any, np.ndarray]] = {}

    def known(x: Tracer) -> Any:
        array = concrete(x.read(), "")
        if x.scalar:
            return array.item() if x.weak else array[()]
        return copies.setdefault(id(x), (x, array.copy(), array))[1]

    known_args, known_kwargs = _substituted([args, kwargs], known)
    result = theirs(*known_args, **known_kwargs)
    changed = [(x, copy, array) for x, copy, array in copies.values() if copy.tobytes() != array.tobytes()]
    if (changed or not _discrete(result)) and any(carries_derivative(x.read()) for x in found):
        return NotImplemented
    for x, copy, array in changed:
        x.write(as_value(copy), as_value(bits_differ(copy, array)))
    return _adopted(result, list(copies.values()))


def _adopted(result: Any, copies: Sequence[tuple[Tracer, Any, np.ndarray]]) -> Any:
    if isinstance(result, tuple | list):
        items = [_adopted(item, copies) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    adopted = wrap(result)
    if (
        type(result) is np.ndarray
        and type(adopted) is Tracer
        and isinstance(result.base, memoryview | bytearray)
        and result.flags.writeable
    ):
        adopted.stand_for_foreign_memory()
    for x, copy, _ in copies if type(adopted) is Tracer else ():
        if result is copy:
            return x
        if np.may_share_memory(result, copy):
            adopted.storage.may_alias(x.storage)
    return adopted


def _discrete(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return all(map(_discrete, result))
    return isinstance(result, int | str | np.dtype) or getattr(getattr(result, "dtype", None), "kind", "f") in "biu"


def _substituted(x: Any, replace: Callable[[Tracer], Any]) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_substituted(item, replace) for item in x])
    if type(x) is dict:
        return {key: _substituted(item, replace) for key, item in x.items()}
    if type(x) is slice:
        return slice(*_substituted((x.start, x.stop, x.step), replace))
    x = x.as_tracer() if issubclass(type(x), Deferred) else x
    return replace(x) if type(x) is Tracer else x


def untraceable(name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Stands for a function that is not in the table, which can still run on values that are known."""

    @located
    def call(*args: Any, **kwargs: Any) -> Any:
        if current_frame.get() is None:
            if has_tracer([*args, *kwargs.values()]):
                raise escaped()
            return theirs(*args, **kwargs)
        result = on_known_values(theirs, args, kwargs)
        if result is not NotImplemented:
            return result
        if name in _DATA_DEPENDENT:
            raise ConcretizationError(
                f"The shape of the result of `{name}` depends on traced data.",
                advice="Keep the full shape and use a mask with np.where, or call it outside the compiled function.",
            )
        raise UnsupportedError(f"`{name}` is not supported on traced values.")

    call.__name__ = call.__qualname__ = name.rpartition(".")[2]
    return call


_DATA_DEPENDENT = {
    *("nonzero", "flatnonzero", "argwhere", "extract", "compress", "trim_zeros", "unique", "unique_all"),
    *("unique_counts", "unique_inverse", "unique_values", "union1d", "intersect1d", "setdiff1d", "setxor1d"),
}
