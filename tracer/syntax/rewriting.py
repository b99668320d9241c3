"""Gives a function's code with its formatting of text turned into calls, since `str` has no hook for a stand-in."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import weakref
from types import CodeType
from typing import Any

HELPERS = "__cinn_text__"  # the global that the new code finds its functions in
_METHODS = {"format", "format_map", "join"}
_originals: weakref.WeakKeyDictionary[CodeType, CodeType] = weakref.WeakKeyDictionary()


def rewritten(code: CodeType, names: dict[str, Any]) -> CodeType:
    """The code as it is if it makes no text, or if its file does not compile to it. `names` are its globals."""
    if not any(map(_makes_text, nested_codes(code))):
        return code
    return _versions(code.co_filename, "".join(linecache.getlines(code.co_filename, names))).get(code, code)


def original(code: CodeType) -> CodeType:
    return _originals.get(code, code)


def nested_codes(code: CodeType) -> list[CodeType]:
    """The code, and that of the functions and comprehensions in it."""
    codes = [code]
    for outer in codes:
        codes += [inner for inner in outer.co_consts if isinstance(inner, CodeType)]
    return codes


@functools.lru_cache(1024)
def _makes_text(code: CodeType) -> bool:
    steps = dis.get_instructions(code)
    return not _METHODS.isdisjoint(code.co_names) or any(
        x.opname.startswith("FORMAT") or x.argrepr == "%" for x in steps
    )


@functools.lru_cache(32)
def _versions(file: str, source: str) -> dict[CodeType, CodeType]:
    try:
        tree = ast.parse(source, file)
        before = nested_codes(compile(tree, file, "exec", dont_inherit=True))
    except SyntaxError:  # The file has been edited, or is a notebook's cell with an `await`.
        return {}
    after = nested_codes(compile(ast.fix_missing_locations(_Texts().visit(tree)), file, "exec", dont_inherit=True))
    if [(x.co_qualname, x.co_freevars) for x in before] != [(x.co_qualname, x.co_freevars) for x in after]:
        return {}
    _originals.update((new, old) for old, new in zip(before, after) if new != old)
    return dict(zip(before, after))


def _call(like: ast.AST, helper: str, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HELPERS, ast.Load()), helper, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), []), like)


class _Texts(ast.NodeTransformer):
    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return _call(node, "joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ast.Constant("")
        conversion = ast.Constant(chr(node.conversion) if node.conversion > 0 else "")
        return _call(node, "field", self.visit(node.value), conversion, spec)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _call(node, "percent", node.left, node.right) if isinstance(node.op, ast.Mod) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
            node.func = _call(node.func, "method", node.func.value, ast.Constant(node.func.attr))
        return node

    def visit_Interpolation(self, node: Any) -> ast.AST:
        """That of a template string, whose format must stay a literal."""
        node.value = self.visit(node.value)
        return node
