"""Puts a function's loops and branches under the control of a `flow.activation.Activation`.

They stay Python's own statements, which run as before wherever their conditions are known. For any other, the
activation runs the blocks of its `Site` in their place, and then lets Python pass over them.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cinn.tracer.syntax.expressions import Expressions, helper, method, no_arguments
from cinn.tracer.syntax.liveness import NORMAL, RETURN, Live, Liveness, break_code, continue_code
from cinn.tracer.syntax.names import Names, parameters

FLOW, ITEM, _STEP = "_cinn_flow", "_cinn_item", "_cinn_step"
_LOOPS = (ast.For, ast.While)


@dataclasses.dataclass(eq=False)
class Site:
    """An `if` with its two blocks, a `for` with its step, a `while` with its step and its test, or a `rest`.

    That is what follows a statement that may have left by `break`, `continue` or `return`.
    """

    kind: str
    line: int
    column: int
    blocks: list[list[ast.stmt]]
    names: Names
    live: Mapping[int, Live]  # by the code of each way in which a block may end
    depth: int  # of the loop that a `break` in a block ends
    has_loop: bool  # in a block
    is_pinned: bool  # Python must take its exits itself, for the sake of a `finally`.


def _blocks(node: Any) -> list[list[ast.stmt]]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    inner = [part.body for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))]
    return [*inner, *(getattr(node, name) for name in ("body", "orelse", "finalbody") if hasattr(node, name))]


def _has(statements: Sequence[ast.stmt], kinds: Any) -> bool:
    return any(isinstance(x, kinds) or any(_has(block, kinds) for block in _blocks(x)) for x in statements)


def _may_leave(statements: Sequence[ast.stmt]) -> bool:
    return any(
        _has(x.body, ast.Return) or _may_leave(x.orelse)
        if isinstance(x, _LOOPS)
        else isinstance(x, ast.Return | ast.Break | ast.Continue) or any(map(_may_leave, _blocks(x)))
        for x in statements
    )


def _flow(like: ast.AST, name: str, *args: Any) -> ast.expr:
    return method(like, ast.Name(FLOW, ast.Load()), name, *args)


def _at(like: ast.AST, node: Any) -> Any:
    return ast.copy_location(node, like)


def has_flow(function: Any) -> bool:
    return _has(function.body, (*_LOOPS, ast.If, ast.Assert))


class Statements:
    """Rewrites the body of one function. Its `sites` are numbered by their places in that list."""

    def __init__(self, function: Any, names: Names, receiver: str | None, nested: Callable[[Any], Any]) -> None:
        self.sites: list[Site] = []
        self.names, self._function = names, function
        self._body = [*function.body, _at(function.body[-1], ast.Return(None))]
        self._liveness = Liveness(self._body, frozenset(names.captured | names.nonlocals | {receiver or ""}))
        own = names.assigned - names.nonlocals - names.globals
        unset = self._liveness.at_entry - {x.arg for x in parameters(function)}
        self._doubtful = own & (unset | names.deleted)
        self._expressions = Expressions(self._doubtful, receiver, nested)
        self._extra = {receiver, "__class__"} if receiver and "super" in names.read else set()
        self._is_pinned = False

    def body(self, table: str) -> list[ast.stmt]:
        """`table` is a constant that stands for the sites. The variables become cells, which the blocks share."""
        first, block = self._body[0], self._block(self._body, 0)
        variables = ast.Tuple([ast.Name(x, ast.Load()) for x in sorted(self.names.mentioned | self._extra)], ast.Load())
        begin = helper(first, "Activation", table, ast.Lambda(no_arguments(), variables))
        start = [*declarations(self.names, self.names.nonlocals), ast.Assign([ast.Name(FLOW, ast.Store())], begin)]
        end = _at(self._body[-1], ast.Return(_flow(self._body[-1], "returned")))
        return [*(_at(first, x) for x in start), *block, end]

    def _site(self, kind: str, node: Any, parts: list[Any], blocks: Any, live: Mapping[int, Live], depth: int) -> int:
        """`parts` are the old nodes of the `blocks`."""
        names = Names(parts)
        names.read |= self._extra if "super" in names.read else set()
        is_pinned = self._is_pinned and (_has(parts, ast.Return) if kind in ("for", "while") else _may_leave(parts))
        has_loop = _has(parts, _LOOPS)
        self.sites.append(Site(kind, node.lineno, node.col_offset, blocks, names, live, depth, has_loop, is_pinned))
        return len(self.sites) - 1

    def _block(self, statements: Sequence[ast.stmt], depth: int) -> list[ast.stmt]:
        new: list[ast.stmt] = []
        for number in reversed(range(len(statements))):
            if new and _blocks(statements[number]) and _may_leave([statements[number]]):
                new = self._guarded(statements[number + 1 :], new, depth)
            new = [*self._statement(statements[number], depth), *new]
        return new

    def _guarded(self, old: Sequence[ast.stmt], new: list[ast.stmt], depth: int, **more: Any) -> list[ast.stmt]:
        live = {**more.get("live", {}), **self._liveness.ends[old[-1]]}
        site = self._site("rest", old[0], list(old), [new], live, depth)
        return [_at(old[0], ast.If(_flow(old[0], "goes_on", site), new, []))]

    def _statement(self, node: Any, depth: int) -> list[ast.stmt]:
        visit, new = self._expressions.visit, copy.copy(node)
        match node:
            case ast.If():
                return self._if(node, node.test, node.body, node.orelse, depth)
            case ast.Assert():
                error = helper(node, "assertion", *([visit(node.msg)] if node.msg else []))
                test = helper(node, "not_", self._expressions.test(node.test))
                blocks = [[_at(node, ast.Raise(helper(node, "raised", error), None))], []]
                site = self._site("if", node, [node], blocks, self._liveness.ends[node], depth)
                check = _at(node, ast.If(_flow(node, "test", site, test), blocks[0], []))
                return [_at(node, ast.If(ast.Name("__debug__", ast.Load()), [check], []))]
            case ast.For() | ast.While():
                return self._loop(node, depth)
            case ast.Raise() if node.exc and not node.cause:
                new.exc = helper(node.exc, "raised", visit(node.exc))
            case ast.With():
                new.items, new.body = list(map(visit, node.items)), self._block(node.body, depth)
            case ast.Try() | ast.TryStar():
                self._try(node, new, depth)
            case ast.Match():
                new.subject, new.cases = helper(node, "resolved", visit(node.subject)), list(map(copy.copy, node.cases))
                for case in new.cases:
                    case.guard, case.body = case.guard and visit(case.guard), self._block(case.body, depth)
            case ast.Global() | ast.Nonlocal():
                new = _at(node, ast.Pass())
            case ast.AnnAssign():  # A cell of another function's cannot be annotated.
                new = _at(node, ast.Assign([visit(node.target)], visit(node.value)) if node.value else ast.Pass())
            case ast.AugAssign(target=ast.Name(id=name)) if name in self._doubtful:
                read = visit(_at(node, ast.Name(name, ast.Load())))
                return [_at(node, ast.Assign([node.target], read)), visit(node)]
            case _:
                new = visit(node)
        return [new]

    def _if(self, node: Any, test: ast.expr, body: Any, orelse: Any, depth: int) -> list[ast.stmt]:
        blocks = [self._block(body, depth), self._block(orelse, depth)]
        site = self._site("if", node, [*body, *orelse], blocks, self._liveness.ends[node], depth)
        otherwise = [_at(node, ast.If(_flow(test, "is_false"), blocks[1], []))] if orelse else []
        return [_at(node, ast.If(_flow(test, "test", site, self._expressions.test(test)), blocks[0], otherwise))]

    def _loop(self, node: Any, depth: int) -> list[ast.stmt]:
        head, ends = self._liveness.heads[node], self._liveness.ends[node]
        own = {continue_code(depth + 1): head, break_code(depth + 1): ends[NORMAL]}
        live = {NORMAL: head, RETURN: ends[RETURN], **own}
        is_pinned, self._is_pinned = self._is_pinned, self._is_pinned and _has(node.body, ast.Return)
        body, self._is_pinned = self._block(node.body, depth + 1), is_pinned
        if isinstance(node, ast.For):
            target = self._expressions.visit(node.target)
            step = [_at(node.target, ast.Assign([target], ast.Name(ITEM, ast.Load()))), *body]
            site = self._site("for", node, [node.target, *node.body], [step], live, depth + 1)
            steps = _flow(node.iter, "items", site, self._expressions.walk(node.iter))
        else:
            target, test = ast.Name(_STEP, ast.Store()), _at(node.test, ast.Return(self._expressions.test(node.test)))
            site = self._site("while", node, [node.test, *node.body], [body, [test]], live, depth + 1)
            steps = _flow(node.test, "steps", site)
        orelse = self._block(node.orelse, depth)
        if orelse and _may_leave(node.body):
            orelse = self._guarded(node.orelse, orelse, depth, live=own)
        end = _at(node, ast.Expr(_flow(node, "end_loop", site)))
        return [_at(node, ast.For(target, steps, body, orelse)), *[end] * _has(node.body, ast.Break)]

    def _try(self, node: Any, new: Any, depth: int) -> None:
        is_pinned, self._is_pinned = self._is_pinned, self._is_pinned or bool(node.finalbody)
        new.body, new.orelse = self._block(node.body, depth), self._block(node.orelse, depth)
        if node.orelse and _may_leave(node.body):
            new.orelse = self._guarded(node.orelse, new.orelse, depth)
        new.handlers = list(map(copy.copy, node.handlers))
        for handler in new.handlers:
            handler.body = self._block(handler.body, depth)
        self._is_pinned = is_pinned
        new.finalbody = self._block(node.finalbody, depth)


def declarations(names: Names, nonlocals: set[str]) -> list[ast.stmt]:
    groups = (ast.Global, names.globals), (ast.Nonlocal, nonlocals)
    return [kind(sorted(group)) for kind, group in groups if group]


def as_function(site: Site, number: int, names: Names) -> list[ast.stmt]:
    """The body of a function that runs a block, and gives what the user's `return` does or else how the block ended."""

    def end(how: str) -> ast.stmt:
        return ast.Return(ast.Attribute(ast.Name(FLOW, ast.Load()), how, ast.Load()))

    once = ast.For(
        ast.Name(_STEP, ast.Store()),
        ast.Tuple([ast.Constant(0)], ast.Load()),
        [*site.blocks[number], end("END")],
        [end("CONTINUE")],
    )
    return [*declarations(names, site.names.assigned - names.globals), once, end("BREAK")]
