"""Lists that a function only appends to. Their items are not read, so that growing makes no new trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableSequence
from typing import Any, NoReturn

from cinn.tracer.core.interfaces import StandIn, is_opaque

_READS = ["len", "iter", "reversed", "getitem", "setitem", "delitem", "contains", "add", "radd", "mul", "rmul", "imul"]
_READS += ["eq", "ne", "lt", "le", "gt", "ge", "copy", "deepcopy", "array", "repr", "getattr"]
_LOOKS = {"len", "iter", "reversed", "getitem", "contains", "repr"}


class LogIsRead(Exception):
    pass


class Log(StandIn):
    """Stands for such a list. Any other use ends this attempt at the trace."""

    def __init__(self, real: list[Any], source: str, is_last: Callable[[], bool]) -> None:
        """`is_last` tells whether there can be no other attempt, and this one serves no other call."""
        self.real, self.source, self._is_last = real, source, is_last
        self.added: list[Any] = []
        self.is_read = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def append(self, item: Any) -> None:
        Log._receiver(self).append(item)

    def extend(self, items: Iterable[Any]) -> None:
        Log._receiver(self).extend(items)

    def _receiver(self) -> Any:
        """Python may take over the call between the lookup of a method and its call. This then stands for the list."""
        return self if is_opaque(self) else self.added

    def __iadd__(self, items: Iterable[Any]) -> Log:
        self.extend(items)
        return self

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        self.is_read = True  # The exception may be caught.
        raise LogIsRead

    stands_for_node = True
    snapshot = _read  # To walk it as a tree is to read it too.


def _looking(name: str) -> Callable[..., Any]:
    def method(log: Log, *args: Any) -> Any:
        return getattr([*log.real, *log.added], name)(*args) if log._is_last() else log._read()

    return method


for _name in _READS:
    setattr(Log, f"__{_name}__", _looking(f"__{_name}__") if _name in _LOOKS else Log._read)
MutableSequence.register(Log)  # so that a `case` asks for its length
