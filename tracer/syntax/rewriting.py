"""Gives the code to run in a trace in place of a function's own. It has the same lines and free variables."""

from __future__ import annotations

import ast
import copy
import dis
import functools
import weakref
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

from cinn.tracer.syntax.comprehensions import with_loops
from cinn.tracer.syntax.expressions import HELPERS, TEXT_METHODS, Expressions, no_arguments
from cinn.tracer.syntax.names import Names, parameters
from cinn.tracer.syntax.sources import Source, compiled, nested_codes, source_of
from cinn.tracer.syntax.statements import FLOW, ITEM, Site, Statements, as_function, has_flow

_FLOW_STEPS = ("JUMP", "POP_JUMP", "FOR_ITER", "IS_OP", "UNARY_NOT", "CONTAINS_OP")
_SEES_ITS_VARIABLES = {"locals", "eval", "exec", "breakpoint"}
_originals: weakref.WeakKeyDictionary[CodeType, CodeType] = weakref.WeakKeyDictionary()
_versions: weakref.WeakKeyDictionary[CodeType, dict[str, CodeType | None]] = weakref.WeakKeyDictionary()


def rewritten(code: CodeType, names: dict[str, Any], helpers: Any, with_text: bool) -> CodeType | None:
    """None if it would gain by that but cannot, for lack of a source. `names` are its globals.

    Code without loops or branches is rewritten only `with_text`, for the sake of its formatting.
    """
    kinds = set().union(*map(_features, nested_codes(code)))
    if "flow" not in kinds and not (with_text and "text" in kinds):
        return code
    versions = _versions.setdefault(code, {})  # Equal code may come from several files.
    if code.co_filename not in versions:
        source = source_of(code, names)
        versions[code.co_filename] = source and _Rewriter(code, source, helpers).code()
    return versions[code.co_filename]


def original(code: CodeType) -> CodeType:
    return _originals.get(code, code)


@functools.lru_cache(1024)
def _features(code: CodeType) -> frozenset[str]:
    steps = list(dis.get_instructions(code))
    formats = any(x.opname.startswith("FORMAT") or x.argrepr == "%" for x in steps)
    found = {
        "flow": any(x.opname.startswith(_FLOW_STEPS) for x in steps),
        "text": formats or not TEXT_METHODS.isdisjoint(code.co_names),
    }
    return frozenset(name for name, is_there in found.items() if is_there)


class SiteTable:
    """The sites of one function. Their blocks are compiled when they are first staged."""

    def __init__(self, rewriter: _Rewriter, name: str, statements: Statements) -> None:
        self.file, self.sites = rewriter.file, statements.sites
        self._rewriter, self._name, self._names = rewriter, name, statements.names
        self._codes: dict[tuple[Site, int], CodeType] = {}

    @functools.cached_property
    def depth(self) -> int:
        """Of its deepest loop."""
        return max((site.depth for site in self.sites), default=0)

    def block(self, site: Site, number: int, variables: Sequence[str]) -> CodeType:
        """The code of a function of the activation and a loop's item. Its free variables are among the `variables`."""
        if (site, number) not in self._codes:
            arguments = no_arguments()
            arguments.args = [ast.arg(FLOW), ast.arg(ITEM)]
            node = _definition(self._name, arguments, as_function(site, number, self._names))
            node.lineno = node.end_lineno = site.line
            self._codes[site, number] = self._rewriter.compile(node, variables)
        return self._codes[site, number]


def _definition(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> Any:
    node: Any = ast.parse(f"def {name}(): pass").body[0]
    node.args, node.body, node.end_col_offset = arguments, body, 0
    return node


class _Rewriter:
    def __init__(self, code: CodeType, source: Source, helpers: Any) -> None:
        self.file, self._source = code.co_filename, source
        self._like = code.replace()  # An equal one, so that the caches do not keep their own key alive.
        self._constants: dict[str, Any] = {HELPERS: helpers}

    def code(self) -> CodeType | None:
        node = self._function(self._source.node, self._source.owner != "_")
        node.args = copy.copy(node.args)
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        try:
            code = self.compile(node, self._like.co_freevars)
        except (SyntaxError, RecursionError):  # It is nested too deeply.
            return None
        return code if code.co_freevars == self._like.co_freevars else None

    def _function(self, node: Any, is_method: bool = False) -> Any:
        new = copy.copy(node)
        if isinstance(node, ast.ClassDef):
            new.body = [self._function(x, True) if isinstance(x, ast.FunctionDef) else x for x in node.body]
            return new
        body = node.body if isinstance(node.body, list) else [node.body]
        names, given = Names(body), parameters(node)
        is_mangled = any(x.startswith("__") and not x.endswith("__") for x in names.mentioned)
        if is_mangled or not _SEES_ITS_VARIABLES.isdisjoint(names.read):
            return new
        receiver = given[0].arg if is_method and given and "super" in names.read else None
        if is_plain := isinstance(node, ast.FunctionDef) and not names.yields:
            node = copy.copy(node)
            body = node.body = with_loops(body)
            names = Names(body)
        if is_plain and has_flow(node):
            statements, constant = Statements(node, names, receiver, self._function), f"<cinn {len(self._constants)}>"
            self._constants[constant] = SiteTable(self, node.name, statements)
            new.body = statements.body(constant)
        else:
            body = list(map(Expressions((), receiver, self._function).visit, body))
            new.body = body[0] if isinstance(node, ast.Lambda) else body
        return new

    def compile(self, function: Any, variables: Sequence[str]) -> CodeType:
        """In a class, whose scope hides the function's own name, in a function that has the `variables`."""
        owner = self._source.owner
        hidden = "" if owner in variables else f"global {owner}"
        outer: Any = ast.parse(f"def outer({', '.join(variables)}):\n {hidden}\n class {owner}: pass").body[0]
        outer.body[-1].body = [ast.Expr(function) if isinstance(function, ast.Lambda) else function]
        code, name = compiled([ast.fix_missing_locations(outer)], self._like), getattr(function, "name", "<lambda>")
        code = next(x for x in nested_codes(code)[3:] if x.co_name == name)
        return self._finished(code, code.co_qualname)

    def _finished(self, code: CodeType, prefix: str) -> CodeType:
        def constant(x: Any) -> Any:
            if isinstance(x, CodeType):
                return self._finished(x, prefix)
            return self._constants.get(x, x) if type(x) is str else x

        name = self._like.co_qualname + code.co_qualname.removeprefix(prefix)
        new = code.replace(co_consts=tuple(map(constant, code.co_consts)), co_qualname=name)
        if old := self._old.get(_place(code)):
            _originals[new] = old
        return new

    @functools.cached_property
    def _old(self) -> Mapping[Any, CodeType]:
        return {_place(code): code for code in nested_codes(self._like)}


def _place(code: CodeType) -> Any:
    """What tells a function from the others around it, and is the same once it is rewritten."""
    columns = [column for _, _, column, end in code.co_positions() if end] if code.co_name == "<lambda>" else []
    return code.co_name, code.co_firstlineno, code.co_varnames[: code.co_argcount], min(columns, default=0)  # type: ignore[type-var]
