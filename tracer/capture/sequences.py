"""Sequences of integers whose length is a symbolic size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from cinn.prim.symbolic.sizes import Dim
from cinn.tracer.core.frames import refuse
from cinn.tracer.core.interfaces import Deferred, StandIn
from cinn.tracer.core.tracer import Tracer
from cinn.tracer.dispatch.entries import TABLE
from cinn.tracer.dispatch.methods import weakened

_AS_A_LIST = ["iter", "reversed", "setitem", "delitem", "contains", "add", "radd", "iadd", "mul", "rmul", "imul", "len"]
_AS_A_LIST += ["eq", "ne", "lt", "le", "gt", "ge", "copy", "deepcopy", "array", "repr", "getattr"]


class Integers(Deferred, StandIn):
    """A list of them that keeps changing its length, such as a text's tokens. It is one input of the graph.

    It may be used as an array, measured, indexed and sliced. After any other use, the trace is made again without it.
    """

    def __init__(self, items: Tracer, real: list[int] | None = None) -> None:
        self.items, self.real = items, real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    @property
    def length(self) -> Dim:
        return self.items.shape[0]

    def as_tracer(self) -> Tracer:
        return Tracer(self.items.read())

    def __bool__(self) -> bool:
        return bool(self.length)

    def __getitem__(self, key: Any) -> Any:
        return Integers(Tracer(self.items[key].read())) if type(key) is slice else weakened(self.items[key])

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse("A list whose length keeps changing is used item by item.")

    stands_for_node = True
    snapshot = _refuse


for _name in _AS_A_LIST:
    setattr(Integers, f"__{_name}__", Integers._refuse)


class SizedRange(Deferred, Sequence[int]):
    """A `range` with a symbolic bound. As an index or an array it needs no value for that."""

    def __init__(self, bounds: tuple[Any, ...]) -> None:
        self.bounds = bounds

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return range

    def as_tracer(self) -> Any:
        return TABLE["arange"](*self.bounds)

    def __getattr__(self, name: str) -> Any:
        return getattr(range(*self.bounds), name)

    def __iter__(self) -> Any:
        return iter(range(*self.bounds))

    def __bool__(self) -> bool:
        return bool(self.as_tracer().shape[0])

    def __len__(self) -> int:
        return len(range(*self.bounds))

    def __getitem__(self, key: Any) -> Any:
        return range(*self.bounds)[key]

    def __eq__(self, other: object) -> bool:
        return range(*self.bounds) == other

    def __hash__(self) -> int:
        return hash(range(*self.bounds))

    def __repr__(self) -> str:
        return repr(range(*self.bounds))
