"""The ways from the root of a tree to its leaves, in JAX's terms."""

from __future__ import annotations

from collections import deque
from typing import Any, ClassVar

from cinn.tracer.core.pytrees import TreeDef


class _Key:
    """Not a dataclass, which would be a tree itself."""

    __match_args__: ClassVar[tuple[str, ...]] = ("key",)
    _pattern: ClassVar[str]

    def __init__(self, key: Any) -> None:
        self.key = key

    @property
    def _entry(self) -> Any:
        return getattr(self, self.__match_args__[0])

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and isinstance(other, _Key) and other._entry == self._entry

    def __hash__(self) -> int:
        return hash((type(self), self._entry))

    def __str__(self) -> str:
        return self._pattern.format(self._entry)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__match_args__[0]}={self._entry!r})"


class DictKey(_Key):
    _pattern = "[{!r}]"


class FlattenedIndexKey(_Key):
    _pattern = "[<flat index {}>]"


class SequenceKey(_Key):
    __match_args__ = ("idx",)
    _pattern = "[{}]"

    def __init__(self, idx: int) -> None:
        self.idx = idx


class GetAttrKey(_Key):
    __match_args__ = ("name",)
    _pattern = ".{}"

    def __init__(self, name: str) -> None:
        self.name = name


def keystr(keys: Any, *, simple: bool = False, separator: str = "") -> str:
    """A path as text: `['a'][0].b`, or if `simple`, the bare entries."""
    return separator.join(str(key._entry if simple and isinstance(key, _Key) else key) for key in keys)


def _keys(node: TreeDef) -> list[Any]:
    kind: Any = node.type
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and node.kind.name != "CUSTOM":
        return list(map(GetAttrKey, kind._fields))
    if node.kind.name != "CUSTOM":
        return list(map(SequenceKey if issubclass(kind, tuple | list | deque) else DictKey, node.entries()))
    made: dict[type, Any] = {str: GetAttrKey, int: FlattenedIndexKey}
    return [made[type(entry)](entry) if type(entry) in made else entry for entry in node.entries()]


def paths(treedef: TreeDef) -> list[tuple[Any, ...]]:
    """One for each leaf, in order."""
    found: list[tuple[Any, ...]] = []
    stack: list[tuple[tuple[Any, ...], TreeDef]] = [((), treedef)]
    while stack:
        path, node = stack.pop()
        if node.is_leaf():
            found.append(path)
        else:
            stack += reversed([((*path, key), child) for key, child in zip(_keys(node), node.children())])
    return found
