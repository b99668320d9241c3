"""Trees of containers with arrays as leaves, through optree. A dataclass is a node with no registration."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, TypeAlias

import optree

from cinn.prim.base.errors import ShapeError
from cinn.prim.base.locks import Lock
from cinn.tracer.core.following import follower
from cinn.tracer.core.frames import current_frame
from cinn.tracer.core.interfaces import StandIn

TreeDef: TypeAlias = optree.PyTreeSpec
NAMESPACE = "cinn"

# The classes that were registered by hand, each with `flatten(node) -> (children, aux)` and `unflatten(aux, children)`.
CUSTOM_NODES: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}
_dataclasses: set[type] = set()
_lock = Lock()


# Set while `flatten` rebuilds a tree of real nodes. A node that rebuilds itself through `unflatten` must then get them
# too, and not stand-ins that would have to be opened again.
_opening: ContextVar[bool] = ContextVar("opening", default=False)


def register_node(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    with _lock:
        if cls in _dataclasses:
            optree.unregister_pytree_node(cls, namespace=NAMESPACE)
            _dataclasses.remove(cls)
        optree.register_pytree_node(cls, flatten, unflatten, namespace=NAMESPACE)
        CUSTOM_NODES[cls] = flatten, unflatten


def is_node_class(cls: type) -> bool:
    return cls in _dataclasses or cls in CUSTOM_NODES


def _is_static(field: dataclasses.Field[Any], item: Any) -> bool:
    return bool(field.metadata.get("static")) or isinstance(item, str)


def _register_dataclass(cls: type) -> None:
    def flatten(node: Any) -> tuple[list[Any], Any, list[str]]:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        items = {name: getattr(node, name) for name in fields if hasattr(node, name)} | getattr(node, "__dict__", {})
        fixed = {name: item for name, item in items.items() if name in fields and _is_static(fields[name], item)}
        names = [name for name in items if name not in fixed]
        return [items[name] for name in names], (tuple(names), tuple(fixed.items())), names

    def unflatten(aux: Any, children: Iterable[Any]) -> Any:
        node: Any = object.__new__(cls)  # `__post_init__` has already done its work on the original.
        for name, item in (*zip(aux[0], children), *aux[1]):
            object.__setattr__(node, name, item)
        return node

    with _lock:
        if cls not in _dataclasses and cls not in CUSTOM_NODES:
            optree.register_pytree_node(cls, flatten, unflatten, namespace=NAMESPACE)
            _dataclasses.add(cls)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], TreeDef]:
    """The leaves, with a dict's in the order of its sorted keys, and the structure."""
    while True:
        leaves, treedef = optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)
        closed = {cls for cls in set(map(type, leaves)) if _is_closed(cls)}
        opened = [_opened(x) if type(x) in closed and not (is_leaf and is_leaf(x)) else x for x in leaves]
        if not closed or not any(type(x) in closed and not (is_leaf and is_leaf(x)) for x in leaves):
            return leaves, treedef
        token = _opening.set(True)
        try:
            tree = treedef.unflatten(opened)
        finally:
            _opening.reset(token)


def _stands_for_node(cls: type) -> bool:
    return issubclass(cls, StandIn) and cls.stands_for_node


def _is_closed(cls: type) -> bool:
    """Whether instances are nodes that optree cannot yet see into."""
    return _stands_for_node(cls) or dataclasses.is_dataclass(cls)


def _opened(node: Any) -> Any:
    if _stands_for_node(type(node)):
        node = type(node).snapshot(node)
    if type(node) not in CUSTOM_NODES:
        _register_dataclass(type(node))
    return node


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    tree = treedef.unflatten(leaves)
    adopts = current_frame.get() and (_dataclasses or CUSTOM_NODES) and not _opening.get()
    return follower().adopt(tree) if adopts else tree


def flatten_up_to(treedef: TreeDef, tree: Any, what: str = "The tree") -> list[Any]:
    """The subtrees of `tree` at the leaves of `treedef`."""
    leaves, own = flatten(tree)
    try:
        return treedef.flatten_up_to(own.unflatten(leaves))
    except ValueError:
        raise ShapeError(f"{what} has the structure {describe(own)}, but {describe(treedef)} is needed.") from None


def describe(treedef: TreeDef) -> str:
    return str(treedef).removeprefix("PyTreeSpec(").removesuffix(")").removesuffix(f", namespace={NAMESPACE!r}")


def tree_map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    leaves, treedef = flatten(tree, is_leaf)
    return unflatten(treedef, list(map(f, leaves, *(flatten_up_to(treedef, other) for other in rest))))


def tuple_of(*children: TreeDef) -> TreeDef:
    """Made with no stand-ins for the leaves, which the constructor of a user's class might not accept."""
    return optree.treespec_tuple(children, namespace=NAMESPACE)


def broadcast_prefix(prefix: Any, whole: TreeDef, what: str) -> list[Any]:
    """For each leaf of `whole`, the leaf of `prefix` above it. None counts as a leaf of `prefix`."""
    heads, outline = flatten(prefix, lambda x: x is None)
    if not outline.is_prefix(whole):
        raise ShapeError(f"{what} has the structure {describe(whole)}, but {describe(outline)} is needed.")
    found: list[Any] = []
    stack = [(outline, whole, 0)]  # with the number of the first head in that part of the prefix
    while stack:
        above, below, first = stack.pop()
        if above.is_leaf():
            found += [heads[first]] * below.num_leaves
            continue
        starts = accumulate((child.num_leaves for child in above.children()), initial=first)
        parts = dict(zip(above.entries(), zip(above.children(), starts)))
        pairs = zip(below.entries(), below.children())  # Two kinds of dict may have the same keys in other orders.
        stack += reversed([(parts[entry][0], child, parts[entry][1]) for entry, child in pairs])
    return found
