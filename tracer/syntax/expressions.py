"""Turns the expressions for which Python has no hook into calls: short circuits, `not`, `is`, `in`, and text."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Container
from typing import Any

from cinn.tracer.syntax.names import Names

HELPERS = "<cinn helpers>"  # a constant, which the compiled code gets the module `flow.helpers` in place of
TEXT_METHODS = {"format", "format_map", "join"}
_WALKS = {"range", "prange", "enumerate", "zip", "reversed", "ndindex", "product"}


def helper(like: ast.AST, name: str, *args: Any) -> ast.expr:
    return method(like, ast.Constant(HELPERS), name, *args)


def method(like: ast.AST, owner: ast.expr, name: str, *args: Any) -> ast.expr:
    """A call with the position of `like`. An argument that is no expression becomes a constant."""
    given = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args]
    callee: Any = ast.copy_location(ast.Attribute(owner, name, ast.Load()), like)
    callee.end_lineno, callee.end_col_offset = callee.lineno, callee.col_offset  # A method's call is on its last line.
    return ast.copy_location(ast.Call(callee, given, []), like)


def no_arguments() -> ast.arguments:
    return ast.arguments([], [], None, [], [], None, [])


def _later(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(no_arguments(), node), node)


def _can_wait(nodes: list[ast.expr]) -> bool:
    """Whether they mean the same in a function of their own."""
    names = Names(nodes)
    return not (names.assigned or names.yields)


class Expressions(ast.NodeTransformer):
    """Gives new nodes, and leaves the old ones as they are. `nested` rewrites a function in the one at hand."""

    def __init__(self, doubtful: Container[str], receiver: str | None, nested: Callable[[Any], Any]) -> None:
        """The `doubtful` variables may be unset where they are read. `receiver` is a method's first parameter."""
        self._doubtful, self._receiver, self._nested = doubtful, receiver, nested

    def generic_visit(self, node: Any) -> Any:
        new = copy.copy(node)
        for name, old in ast.iter_fields(node):
            if isinstance(old, ast.AST):
                setattr(new, name, self.visit(old))
            elif isinstance(old, list):
                setattr(new, name, [self.visit(x) if isinstance(x, ast.AST) else x for x in old])
        return new

    def visit_Constant(self, node: Any) -> Any:
        return node

    visit_Load = visit_Store = visit_Constant

    def visit_Lambda(self, node: Any) -> Any:
        return self._nested(node)

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_doubtful = isinstance(node.ctx, ast.Load) and node.id in self._doubtful
        return helper(node, "present", node, node.id) if is_doubtful else node

    def test(self, node: ast.expr) -> ast.expr:
        """For an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _can_wait(node.values[1:]):
            first, *rest = map(self.test, node.values)
            return helper(node, "all_of" if isinstance(node.op, ast.And) else "any_of", first, *map(_later, rest))
        return self.visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if not _can_wait(node.values[1:]):
            return self.generic_visit(node)
        first, *rest = map(self.visit, node.values)
        return helper(node, "and_" if isinstance(node.op, ast.And) else "or_", first, *map(_later, rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        is_not = isinstance(node.op, ast.Not)
        return helper(node, "not_", self.test(node.operand)) if is_not else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        if not _can_wait([node.body, node.orelse]):
            return self.generic_visit(node)
        return helper(node, "choose", self.test(node.test), *(_later(self.visit(x)) for x in (node.body, node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        is_plain = len(node.ops) == 1 and not isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn)
        if is_plain or not _can_wait(node.comparators[1:]):
            return self.generic_visit(node)
        first, second, *rest = map(self.visit, (node.left, *node.comparators))
        return helper(node, "compare", tuple(type(op).__name__ for op in node.ops), first, second, *map(_later, rest))

    def walk(self, node: ast.expr) -> ast.expr:
        """For what a `for` goes through, whose length may be left to the run."""
        if not isinstance(node, ast.Call) or getattr(node.func, "id", getattr(node.func, "attr", "")) not in _WALKS:
            return self.visit(node)
        call: Any = helper(node, "walk", self.visit(node.func), *map(self.walk, node.args))
        call.keywords = list(map(self.visit, node.keywords))
        return call

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        new = self.generic_visit(node)
        if not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple) and not isinstance(node.ctx, ast.Del):
            new.value = helper(node.value, "indexable", new.value)
        return new

    def visit_Call(self, node: ast.Call) -> ast.expr:
        new, callee = self.generic_visit(node), node.func
        if isinstance(callee, ast.Subscript) and not isinstance(callee.value, ast.Call):  # as in `Stack[int]()`
            new.func = self.generic_visit(callee)
        elif isinstance(callee, ast.Attribute) and callee.attr in TEXT_METHODS:
            new.func = helper(callee, "text_method", new.func.value, callee.attr)
        elif isinstance(callee, ast.Name) and callee.id == "super" and not node.args and self._receiver:
            new.args = [ast.copy_location(ast.Name(name, ast.Load()), node) for name in ("__class__", self._receiver)]
        return new

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return helper(node, "joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return helper(node, "field", self.visit(node.value), chr(node.conversion) if node.conversion > 0 else "", spec)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        new = self.generic_visit(node)
        return helper(node, "percent", new.left, new.right) if isinstance(node.op, ast.Mod) else new

    def visit_Interpolation(self, node: Any) -> Any:
        """That of a template string, whose format must stay a literal."""
        new = copy.copy(node)
        new.value = self.visit(node.value)
        return new
