"""Trees of containers with arrays as leaves, as in `jax.tree`."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import Any

from cinn.tracer.core import keypaths as _keypaths
from cinn.tracer.core import pytrees as _pytrees
from cinn.tracer.core.pytrees import flatten, unflatten
from cinn.tracer.core.pytrees import tree_map as map

__all__ = [
    "all",
    "broadcast",
    "flatten",
    "flatten_with_path",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "reduce",
    "structure",
    "transpose",
    "unflatten",
]
_IsLeaf = Callable[[Any], bool] | None
_NO_START: Any = object()


def __dir__() -> list[str]:
    return __all__


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: _IsLeaf = None) -> _pytrees.TreeDef:
    return flatten(tree, is_leaf)[1]


def reduce(
    function: Callable[[Any, Any], Any], tree: Any, initializer: Any = _NO_START, is_leaf: _IsLeaf = None
) -> Any:
    return functools.reduce(function, leaves(tree, is_leaf), *([] if initializer is _NO_START else [initializer]))


def all(tree: Any, *, is_leaf: _IsLeaf = None) -> bool:
    return builtins.all(leaves(tree, is_leaf))


def transpose(outer_treedef: _pytrees.TreeDef, inner_treedef: _pytrees.TreeDef | None, pytree_to_transpose: Any) -> Any:
    """Turns a tree of trees inside out."""
    subtrees = _pytrees.flatten_up_to(outer_treedef, pytree_to_transpose)
    inner = structure(subtrees[0]) if inner_treedef is None else inner_treedef
    rows = [_pytrees.flatten_up_to(inner, subtree) for subtree in subtrees]
    return unflatten(inner, [unflatten(outer_treedef, column) for column in zip(*rows)])


def broadcast(prefix_tree: Any, full_tree: Any, is_leaf: _IsLeaf = None) -> Any:
    """`full_tree`, with each leaf replaced by the one of `prefix_tree` above it."""
    return map(lambda head, subtree: map(lambda _: head, subtree), prefix_tree, full_tree, is_leaf=is_leaf)


def flatten_with_path(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[tuple[Any, Any]], _pytrees.TreeDef]:
    """The pairs `(path, leaf)`, and the structure. A path is a tuple of keys such as `tree_util.DictKey`."""
    found, treedef = flatten(tree, is_leaf)
    return list(zip(_keypaths.paths(treedef), found)), treedef


def leaves_with_path(tree: Any, is_leaf: _IsLeaf = None) -> list[tuple[Any, Any]]:
    return flatten_with_path(tree, is_leaf)[0]


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """As `map`, with the path as the first argument of `f`."""
    paths = iter(_keypaths.paths(structure(tree, is_leaf)))
    return map(lambda *items: f(next(paths), *items), tree, *rest, is_leaf=is_leaf)
