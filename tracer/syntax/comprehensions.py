"""Writes a list comprehension, or `sum`, `any` or `all` of a generator, as a function with loops, which can compile."""

from __future__ import annotations

import ast
import copy
from typing import Any

from cinn.tracer.syntax.expressions import helper
from cinn.tracer.syntax.names import INLINE, Names

# The first statement, that for each element, and the last.
_FORMS = {
    "list": ("_cinn_total = []", "_cinn_total.append(_)", "return _cinn_total"),
    "sum": ("_cinn_total = 0", "_cinn_total = _cinn_total + _", "return _cinn_total"),
    "any": ("pass", "if _: return True", "return False"),
    "all": ("pass", "if not _: return False", "return True"),
}
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def with_loops(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Each such function is defined just before the statement that calls it."""
    result: list[ast.stmt] = []
    for old in statements:
        new: Any = old if isinstance(old, _SCOPES) else copy.copy(old)
        functions: list[ast.stmt] = []
        if isinstance(old, _SIMPLE):
            new = _replaced(old, functions)
        elif isinstance(old, ast.If):
            new.test = _replaced(old.test, functions)
        if isinstance(old, ast.If | ast.For | ast.While | ast.With):
            new.body = with_loops(old.body)
        if isinstance(old, ast.If | ast.For | ast.While):
            new.orelse = with_loops(old.orelse)
        result += [*functions, new]
    return result


def _replaced(node: Any, functions: list[ast.stmt]) -> Any:
    if isinstance(node, list):
        return [_replaced(item, functions) for item in node]
    if isinstance(node, ast.ListComp):
        return _call("list", node, functions) if _can_move(node) else node
    if not isinstance(node, ast.AST) or isinstance(node, _SCOPES):
        return node
    kind = getattr(getattr(node, "func", None), "id", None)
    if isinstance(node, ast.Call) and kind in ("sum", "any", "all") and len(node.args) == 1 and not node.keywords:
        items = node.args[0]
        if isinstance(items, ast.GeneratorExp) and _can_move(items):
            test = helper(node, "is_built_in", node.func, kind)
            return ast.copy_location(ast.IfExp(test, _call(kind, items, functions), node), node)
    new = copy.copy(node)
    for name, old in ast.iter_fields(node):
        setattr(new, name, _replaced(old, functions))
    return new


def _can_move(node: Any) -> bool:
    names, first = Names([node]), node.generators[0]
    hides = Names([first.iter]).mentioned & Names(each.target for each in node.generators).assigned
    return not (names.assigned or names.yields or hides or "super" in names.read)


def _call(kind: str, node: Any, functions: list[ast.stmt]) -> ast.expr:
    name, (first, each, last) = f"{INLINE}{len(functions)}", _FORMS[kind]
    function: Any = ast.parse(f"def {name}():\n {first}\n {each}\n {last}").body[0]
    call = ast.Call(ast.Name(name, ast.Load()), [], [])
    for part in (*ast.walk(function), *ast.walk(call)):
        ast.copy_location(part, node)
    body = _Element(node.elt).visit(function.body[1])
    for generator in reversed(node.generators):
        for test in reversed(generator.ifs):
            body = ast.copy_location(ast.If(test, [body], []), test)
        body = ast.copy_location(ast.For(generator.target, generator.iter, [body], []), generator.iter)
    function.body[1] = body
    functions.append(function)
    return call


class _Element(ast.NodeTransformer):
    def __init__(self, element: ast.expr) -> None:
        self._element = element

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._element if node.id == "_" else node
