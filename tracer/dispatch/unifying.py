"""Makes operands fit whose lengths are equal in this call, but are different symbols that nobody asked for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from cinn.prim.base.errors import ShapeError
from cinn.prim.ops import layout
from cinn.prim.symbolic.sizes import Size, agree, is_symbolic
from cinn.tracer.core.frames import active_frame
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.core.views import IndexMap
from cinn.tracer.dispatch.arguments import Contents, substituted

F = TypeVar("F", bound=Callable[..., Any])


def unifying(operation: F) -> F:
    """If the shapes do not fit, it is tried with one length for each value, and then with ints. That is guarded."""

    @functools.wraps(operation)
    def call(*args: Any) -> Any:
        try:
            return operation(*args)
        except ShapeError as error:
            dynamic = active_frame().trace.dynamic
            if not dynamic or not dynamic.chosen or dynamic.has_names:
                raise
            failure = error
        # A clamped length may fit once it is guarded instead, which the driver tries first if nothing has run yet.
        may_retry = dynamic.sizes.has_clamped and not dynamic.script.in_stages
        for to_ints in (False,) if may_retry else (False, True):
            if (unified := _unified(args, to_ints)) is not args:
                with contextlib.suppress(ShapeError):
                    return operation(*unified)
        raise failure

    return call  # type: ignore[return-value]


def _unified(args: tuple[Any, ...], to_ints: bool) -> Any:
    lengths: dict[int, Any] = {1: 1}
    for size in (size for x in Contents(args).tracers for size in x.shape):
        if type(size) is Size:
            lengths.setdefault(size.value, size.value if to_ints else size)
        else:
            lengths[size] = size

    def common(size: Any) -> Any:
        other = lengths.get(size.value, size) if type(size) is Size else size
        return other if repr(other) != repr(size) and agree(size, other) else size

    def seen(x: Any) -> Any:
        if type(x) is not Tracer or not is_symbolic(*x.shape):
            return common(x) if type(x) is Size else x
        shape = tuple(map(common, x.shape))
        if repr(shape) == repr(x.shape):
            return x
        index_map = IndexMap.of(lambda source: layout.reshape(source, shape), x.read().type)
        return x.viewed_at(index_map.read(x.read()), index_map)

    return substituted(args, seen)
