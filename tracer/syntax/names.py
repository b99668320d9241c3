"""Which variables a piece of a function reads and assigns."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

INLINE = "_cinn_each"  # begins the name of a function of ours that is called at once, and then dropped


class Names(ast.NodeVisitor):
    """For nodes of one scope. `exposed` and `killed` hold only for code that runs straight through."""

    def __init__(self, nodes: Iterable[ast.AST | None] = ()) -> None:
        self.read: set[str] = set()
        self.assigned: set[str] = set()
        self.rebound: set[str] = set()  # assigned other than by `+=` and the like
        self.updated: set[str] = set()  # whose array or list is probably changed in place
        self.exposed: set[str] = set()  # read before it is assigned here
        self.killed: set[str] = set()  # certain to be assigned
        self.captured: set[str] = set()  # by a function, which may read it at any later time
        self.deleted: set[str] = set()
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self.yields = False
        self._is_certain = True
        self._all(nodes)

    @property
    def mentioned(self) -> set[str]:
        return self.read | self.assigned | self.captured

    def _all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _maybe(self, nodes: Iterable[ast.AST]) -> None:
        before, self._is_certain = self._is_certain, False
        self._all(nodes)
        self._is_certain = before

    def _read(self, names: set[str]) -> None:
        self.read |= names
        self.exposed |= names - self.killed

    def _assign(self, name: str | None) -> None:
        if name is not None:
            self.assigned.add(name)
            self.rebound.add(name)
            self.killed |= {name} if self._is_certain else set()

    def _update(self, target: ast.AST) -> None:
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            self.updated.add(target.id)

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Store):
            self._read({node.id, "__class__"} if node.id == "super" else {node.id})
        if not isinstance(node.ctx, ast.Load):
            self._assign(node.id)
        if isinstance(node.ctx, ast.Del):
            self.deleted.add(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._all([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._all([node.value, node.target]) if node.value else self._maybe([node.target])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self._all([node.value, node.target])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._update(node.target)
        if isinstance(node.target, ast.Name):
            self._read({node.target.id})
            self.assigned.add(node.target.id)
        self._all([None if isinstance(node.target, ast.Name) else node.target, node.value])

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if isinstance(node.ctx, ast.Store):
            self._update(node)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("append", "extend", "pop"):
            self._update(node.func.value)
        self.visit(node.func)
        for argument in (*node.args, *node.keywords):
            is_consumed = isinstance(node.func, ast.Name) and node.func.id in ("sum", "min", "max", "any", "all")
            if is_consumed and isinstance(argument, ast.GeneratorExp):
                self.visit_ListComp(argument)
            else:
                self.visit(argument)

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self._maybe(node.values[1:])

    def visit_Compare(self, node: ast.Compare) -> None:
        self._all([node.left, node.comparators[0]])
        self._maybe(node.comparators[1:])

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._maybe([node.body, node.orelse])

    def visit_Assert(self, node: ast.Assert) -> None:
        self._maybe(ast.iter_child_nodes(node))

    def visit_Dict(self, node: ast.Dict) -> None:
        self._all(part for pair in zip(node.keys, node.values) for part in pair)

    def visit_ListComp(self, node: Any) -> set[str]:
        first, *others = node.generators
        self.visit(first.iter)
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        inner = Names([first.target, *first.ifs, *others, *results])
        own = Names(each.target for each in node.generators).assigned
        self._read(inner.read - own)
        self.assigned |= inner.assigned - own
        self.rebound |= inner.assigned - own
        self.captured |= inner.captured - own
        self.yields |= inner.yields or any(each.is_async for each in node.generators)
        return inner.mentioned - own

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> None:
        self.captured |= self.visit_ListComp(node)

    def visit_Lambda(self, node: Any) -> None:
        self._all([*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults])
        self._all([*(x.annotation for x in parameters(node)), getattr(node, "returns", None)])
        inner = Names(node.body if isinstance(node.body, list) else [node.body])
        own = (inner.assigned | {x.arg for x in parameters(node)} | inner.globals) - inner.nonlocals
        if getattr(node, "name", "").startswith(INLINE):
            self._read(inner.read - own)
            self.captured |= inner.captured - own
        else:
            self.captured |= (inner.mentioned | inner.nonlocals) - own
        self._assign(getattr(node, "name", None))

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._all([*node.decorator_list, *node.bases, *node.keywords])
        inner = Names(node.body)
        self.captured |= (inner.captured | (inner.read - inner.assigned)) - {"__class__"}
        self._assign(node.name)

    def visit_alias(self, node: ast.alias) -> None:
        self._assign(node.asname or node.name.partition(".")[0])

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._assign(node.name)
        self.deleted |= {node.name} if node.name else set()
        self.generic_visit(node)

    def visit_MatchAs(self, node: Any) -> None:
        self._assign(node.rest if isinstance(node, ast.MatchMapping) else node.name)
        self.generic_visit(node)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_Global(self, node: ast.Global) -> None:
        self.globals.update(node.names)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> None:
        self.nonlocals.update(node.names)

    def visit_Yield(self, node: Any) -> None:
        self.yields = True
        self.generic_visit(node)

    visit_YieldFrom = visit_Await = visit_Yield


def parameters(function: Any) -> list[ast.arg]:
    given = function.args
    return [*given.posonlyargs, *given.args, *given.kwonlyargs, *filter(None, (given.vararg, given.kwarg))]
