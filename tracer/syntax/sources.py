"""Finds the source of a function, and makes sure that it is the source of the code that runs."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Source(NamedTuple):
    node: Function
    owner: str  # the innermost class around it, which decides what private names mean


def nested_codes(code: CodeType) -> list[CodeType]:
    """The code, and that of the functions and comprehensions in it."""
    codes = [code]
    for outer in codes:
        codes += [inner for inner in outer.co_consts if isinstance(inner, CodeType)]
    return codes


def compiled(statements: list[ast.stmt], like: CodeType) -> CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them once already.
        code: CodeType = compile(ast.Module(statements, []), like.co_filename, "exec", flags, dont_inherit=True)
    return code


def source_of(code: CodeType, names: dict[str, Any]) -> Source | None:
    """`names` are the function's globals. A notebook's cells are in `linecache`, like files."""
    try:
        statements, imports = _parsed("".join(linecache.getlines(code.co_filename, names)))
        around = [x for x in statements if _first_line(x) <= code.co_firstlineno <= (x.end_lineno or 0)]
        # Calls on imported names compile differently, and IPython compiles each statement alone.
        if not any(code in nested_codes(compiled([*before, *around], code)) for before in (imports, [])):
            return None
    except (SyntaxError, ValueError):  # The file has been edited.
        return None
    found = [source for statement in around for source in _functions(statement, "_") if _is_of(source.node, code)]
    return found[-1] if found else None


@functools.lru_cache(16)
def _parsed(text: str) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The statements of a file, and those of them that import, at any depth outside its functions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        statements = ast.parse(text).body
    found: list[ast.AST] = list(statements)
    for node in found:
        if not isinstance(node, (*_DEFINITIONS, ast.expr)):
            found += ast.iter_child_nodes(node)
    imports = (x for x in found if isinstance(x, ast.Import | ast.ImportFrom))
    return statements, [x for x in imports if getattr(x, "module", None) != "__future__"]


def _first_line(node: Any) -> int:
    return int(min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))))


def _functions(node: ast.AST, owner: str) -> Iterator[Source]:
    """The outer ones come first."""
    if isinstance(node, Function):
        yield Source(node, owner)
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _is_of(node: Function, code: CodeType) -> bool:
    if _first_line(node) != code.co_firstlineno or getattr(node, "name", "<lambda>") != code.co_name:
        return False
    if not isinstance(node, ast.Lambda):
        return True
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if d]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)
