"""The functions of `cinn.tree` under the names of `jax.tree_util`, and the registration of new kinds of node."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cinn import tree as _tree
from cinn.prim.base.errors import DTypeError, ShapeError
from cinn.tracer.core import pytrees as _pytrees
from cinn.tracer.core.following import followed
from cinn.tracer.core.frames import current_frame as _current_frame
from cinn.tracer.core.keypaths import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey, keystr

__all__ = [
    "DictKey",
    "FlattenedIndexKey",
    "GetAttrKey",
    "Partial",
    "PyTreeDef",
    "SequenceKey",
    "keystr",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "register_pytree_with_keys",
    "register_pytree_with_keys_class",
    "register_static",
    "tree_all",
    "tree_broadcast",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_with_path",
    "tree_reduce",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
    "treedef_is_leaf",
]
_C = TypeVar("_C", bound=type)
_Function = Callable[..., Any]

PyTreeDef = _pytrees.TreeDef
tree_all, tree_flatten, tree_leaves, tree_map = _tree.all, _tree.flatten, _tree.leaves, _tree.map
tree_reduce, tree_structure = _tree.reduce, _tree.structure
tree_transpose, tree_unflatten = _tree.transpose, _tree.unflatten
tree_broadcast, tree_map_with_path = _tree.broadcast, _tree.map_with_path
tree_flatten_with_path, tree_leaves_with_path = _tree.flatten_with_path, _tree.leaves_with_path


def __dir__() -> list[str]:
    return __all__


def treedef_is_leaf(treedef: PyTreeDef) -> bool:
    """As in JAX, a node with no children counts too."""
    return treedef.num_nodes == 1


def register_pytree_node(
    nodetype: type, flatten_func: _Function, unflatten_func: _Function, flatten_with_keys_func: _Function | None = None
) -> None:
    """`flatten_func(node)` gives `(children, aux)`, and `unflatten_func(aux, children)` gives the node back."""
    if flatten_with_keys_func is None:
        _pytrees.register_node(nodetype, flatten_func, unflatten_func)
    else:
        register_pytree_with_keys(nodetype, flatten_with_keys_func, unflatten_func)


def register_pytree_with_keys(
    nodetype: type, flatten_with_keys: _Function, unflatten_func: _Function, flatten_func: _Function | None = None
) -> None:
    """`flatten_with_keys(node)` gives the pairs `(key, child)`, and `aux`. `flatten_func` is never needed."""

    def flatten(node: Any) -> tuple[list[Any], Any, list[Any]]:
        children, aux = flatten_with_keys(node)
        pairs = list(children)
        return [child for _, child in pairs], aux, [key for key, _ in pairs]

    _pytrees.register_node(nodetype, flatten, unflatten_func)


def register_pytree_node_class(cls: _C) -> _C:
    """Decorates a class that has the method `tree_flatten` and the class method `tree_unflatten`."""
    register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_pytree_with_keys_class(cls: _C) -> _C:
    """Decorates a class that has the method `tree_flatten_with_keys` and the class method `tree_unflatten`."""
    register_pytree_with_keys(cls, cls.tree_flatten_with_keys, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_static(cls: _C) -> _C:
    """Decorates a class whose instances are nodes with no leaves."""
    register_pytree_node(cls, lambda node: ((), node), lambda node, _: node)
    return cls


def register_dataclass(
    nodetype: _C,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> _C:
    """Makes the data fields the only leaves, and has the constructor rebuild an instance from the fields.

    By default the meta fields are those with `field(metadata={"static": True})`.
    """
    if (data_fields is None) != (meta_fields is None):
        raise DTypeError("Give `register_dataclass` both `data_fields` and `meta_fields`, or neither.")
    if data_fields is None and not dataclasses.is_dataclass(nodetype):
        raise DTypeError(f"{nodetype.__name__} is no dataclass, so `register_dataclass` needs its fields' names.")
    every = dataclasses.fields(nodetype) if dataclasses.is_dataclass(nodetype) else ()
    fields = {x.name: bool(x.metadata.get("static")) for x in every if x.init and x.name not in drop_fields}
    meta = [name for name, static in fields.items() if static] if meta_fields is None else list(meta_fields)
    data = [name for name in fields if name not in meta] if data_fields is None else list(data_fields)
    if unnamed := [name for name in fields if name not in (*data, *meta)]:
        raise ShapeError(f"The field `{unnamed[0]}` is in none of `data_fields`, `meta_fields` and `drop_fields`.")
    register_pytree_node(
        nodetype,
        lambda node: ([getattr(node, x) for x in data], tuple(getattr(node, x) for x in meta), data),
        lambda aux, children: nodetype(**dict(zip((*data, *meta), (*children, *aux)))),
    )
    return nodetype


class Partial(functools.partial[Any]):
    """`functools.partial` whose arguments are leaves, so that it can be passed to and returned from a transform."""

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        frame = _current_frame.get()
        function = followed(self.func) if frame else self.func
        return function(*self.args, *args, **(self.keywords | keywords))


register_pytree_node(
    Partial, lambda p: ((p.args, p.keywords), p.func), lambda func, parts: Partial(func, *parts[0], **parts[1])
)
