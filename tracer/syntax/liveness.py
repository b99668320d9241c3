"""Which variables a function may still read, at each of its statements. The others need not leave a loop or branch."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from cinn.tracer.syntax.names import Names

Live = frozenset[str]
NORMAL, RETURN = 0, 1  # How a block ends. `break` and `continue` have a code for each depth of loop.


def break_code(depth: int) -> int:
    return 2 * depth


def continue_code(depth: int) -> int:
    return 2 * depth + 1


class Liveness:
    def __init__(self, body: Sequence[ast.stmt], always: Live) -> None:
        self.ends: dict[ast.stmt, Mapping[int, Live]] = {}  # for each way in which a statement may end
        self.heads: dict[ast.stmt, Live] = {}  # between the steps of a loop
        self._names = functools.cache(lambda *nodes: Names(nodes))
        self.at_entry = self._block(body, {NORMAL: frozenset(), RETURN: frozenset()}, always, 0)

    def _through(self, live: Live, *nodes: ast.AST | None) -> Live:
        names = self._names(*nodes)
        return live - names.killed | names.exposed

    def _block(self, body: Sequence[ast.stmt], ends: Mapping[int, Live], always: Live, depth: int) -> Live:
        """`always` is what a function or a handler may read at any time."""
        ends = {code: live | always for code, live in ends.items()}
        for statement in reversed(body):
            self.ends[statement] = ends
            ends = {**ends, NORMAL: self._statement(statement, ends, always, depth) | always}
        return ends[NORMAL]

    def _statement(self, node: Any, ends: Mapping[int, Live], always: Live, depth: int) -> Live:
        match node:
            case ast.Break():
                return ends[break_code(depth)]
            case ast.Continue():
                return ends[continue_code(depth)]
            case ast.Return() | ast.Raise():
                return self._through(ends[RETURN], node)
            case ast.If():
                body, orelse = (self._block(block, ends, always, depth) for block in (node.body, node.orelse))
                return self._through(body | orelse, node.test)
            case ast.For() | ast.While():
                return self._loop(node, ends, always, depth)
            case ast.With():  # Its manager may swallow an error.
                return self._through(self._block(node.body, ends, always | ends[NORMAL], depth), *node.items)
            case ast.Try() | ast.TryStar():
                return self._try(node, ends, always, depth)
            case ast.Match():
                found = [self._block(case.body, ends, always, depth) for case in node.cases]
                tests = Names([node.subject, *(part for case in node.cases for part in (case.pattern, case.guard))])
                return ends[NORMAL].union(tests.read, *found)
        return self._through(ends[NORMAL], node)

    def _loop(self, node: Any, ends: Mapping[int, Live], always: Live, depth: int) -> Live:
        done = self._block(node.orelse, ends, always, depth)
        if isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value:
            done = always
        head = always
        for _ in range(2):  # What one step reads is all that any number of them can.
            inner = {**ends, NORMAL: head, continue_code(depth + 1): head, break_code(depth + 1): ends[NORMAL]}
            body = self._block(node.body, inner, always, depth + 1)
            is_for = isinstance(node, ast.For)
            head = always | (
                done | self._through(body, node.target) if is_for else self._through(done | body, node.test)
            )
        self.heads[node] = head if is_for else head | done | body
        return self._through(head, node.iter) if is_for else head

    def _try(self, node: Any, ends: Mapping[int, Live], always: Live, depth: int) -> Live:
        if node.finalbody:
            self._block(node.finalbody, {**ends, NORMAL: always.union(*ends.values())}, always, depth)
            always |= Names(node.finalbody).read
        handlers = [self._through(self._block(x.body, ends, always, depth), x.type) for x in node.handlers]
        after = self._block(node.orelse, ends, always, depth)
        return self._block(node.body, {**ends, NORMAL: after}, always.union(*handlers), depth)
