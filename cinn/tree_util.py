"""The functions of `cinn.tree` under the names of `jax.tree_util`, and the registration of new kinds of node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cinn import tree as _tree
from cinn.tracer import pytrees as _pytrees
from cinn.tracer.capture.objects import instance_of as _instance_of
from cinn.tracer.frames import current_frame as _current_frame

_C = TypeVar("_C", bound=type)

PyTreeDef = _pytrees.TreeDef
tree_all, tree_flatten, tree_leaves, tree_map = _tree.all, _tree.flatten, _tree.leaves, _tree.map
tree_reduce, tree_structure = _tree.reduce, _tree.structure
tree_transpose, tree_unflatten = _tree.transpose, _tree.unflatten


def register_pytree_node(nodetype: type, flatten_func: Callable[..., Any], unflatten_func: Callable[..., Any]) -> None:
    """`flatten_func(node)` gives `(children, aux)`, and `unflatten_func(aux, children)` gives the node back."""
    _pytrees.register_node(nodetype, flatten_func, unflatten_func)


def register_pytree_node_class(cls: _C) -> _C:
    """Decorates a class that has the method `tree_flatten` and the class method `tree_unflatten`."""
    register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_dataclass(
    nodetype: _C, data_fields: Sequence[str] | None = None, meta_fields: Sequence[str] | None = None
) -> _C:
    """Needed only to name the fields that are not leaves; `field(metadata={"static": True})` does that too."""
    if data_fields is not None and meta_fields is not None:
        names = [*data_fields, *meta_fields]
        register_pytree_node(
            nodetype,
            lambda node: ([getattr(node, x) for x in data_fields], tuple(getattr(node, x) for x in meta_fields)),
            lambda aux, children: _instance_of(nodetype, dict(zip(names, [*children, *aux]))),
        )
    return nodetype


class Partial(functools.partial[Any]):
    """`functools.partial` whose arguments are leaves, so that it can be passed to and returned from a transform."""

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        frame = _current_frame.get()
        function = frame.trace.reader.callable(self.func) if frame else self.func
        return function(*self.args, *args, **(self.keywords | keywords))


register_pytree_node(
    Partial, lambda p: ((p.args, p.keywords), p.func), lambda func, parts: Partial(func, *parts[0], **parts[1])
)
