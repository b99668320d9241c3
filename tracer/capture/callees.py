"""Reads from the bytecode what a name that is being loaded is for; above all, whether it is about to be called.

`float(x)` and `np.float32(x)` need a stand-in that accepts tracers, yet `type(v) is float` needs the real class.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

_CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_NULL_COMES_FIRST = sys.version_info < (3, 13)


@functools.lru_cache(1024)
def _uses(code: CodeType) -> tuple[frozenset[int], frozenset[str]]:
    """The offsets of loads whose result is called or has an attribute read, and the free variables used otherwise."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    offsets, bare = set(), set()
    following = {a.offset: b.opname for a, b in itertools.pairwise(steps)}
    # From Python 3.13, the mark of the call in `Stack[int]()` comes only after the subscript.
    subscripted = {_start(a) for a, b in itertools.pairwise(steps) if _is_subscript(a) and b.opname == "PUSH_NULL"}
    subscripted -= {False, None}  # code with no positions
    calling = False  # whether the chain `a.b.c` that is being loaded began with the mark of a call
    for before, step, after in zip(steps, steps[1:], steps[2:]):
        if step.opname not in _ATTRIBUTE_LOADS:
            calling = _NULL_COMES_FIRST and before.opname == "PUSH_NULL"
        flagged = step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_ATTR" and sys.version_info >= (3, 12))
        calling |= step.opname == "LOAD_METHOD" or bool(flagged and (step.arg or 0) & 1)
        used = after.opname in _ATTRIBUTE_LOADS or (not _NULL_COMES_FIRST and after.opname == "PUSH_NULL")
        used |= after.opname == "COPY" and following.get(after.offset) == "LOAD_ATTR"  # as in `a.b += 1`
        used |= not _NULL_COMES_FIRST and _start(step) in subscripted
        if step.opname.startswith("LOAD_") and (calling or used):
            offsets.add(step.offset)
        elif step.opname in ("LOAD_DEREF", "STORE_DEREF"):
            bare.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            bare |= _uses(inner)[1]
    return frozenset(offsets), frozenset(bare)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")  # from Python 3.14


def is_callee(frame: FrameType) -> bool:
    """Whether what `frame` is loading will be called, or have an attribute read, and nothing else."""
    return frame.f_lasti in _uses(frame.f_code)[0]


def is_only_callee(code: CodeType, variable: str) -> bool:
    return variable not in _uses(code)[1]


class _Facts(NamedTuple):
    tested: frozenset[int]  # offsets of the loads that give a class to `isinstance`
    matched: frozenset[int]  # and of those that give one to a `case`
    chained: frozenset[int]  # of the calls whose result is called, or has an attribute read
    compares_identities: bool
    compares_to_bools: bool  # as in `flag is True`
    assigned: frozenset[str]  # the free variables that it assigns to
    identity_names: frozenset[str]  # the globals, attributes and free variables that stand beside an `is`


def _start(step: dis.Instruction) -> Any:
    return step.positions and step.positions.col_offset is not None and step.positions[::2]


@functools.lru_cache(1024)
def facts(code: CodeType) -> _Facts:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    tests = {_start(step) for step in steps if step.opname == "LOAD_GLOBAL" and step.argval == "isinstance"} - {False}
    tested, matched = set(), set()
    chained: set[int] = set()
    loads: list[int] = []
    for number, step in enumerate(steps):
        if step.opname in _CALLS and _start(step) in tests and loads:
            before = steps[number - 1]
            classes = (before.arg or 1) if before.opname == "BUILD_TUPLE" else 1
            tested.update(loads[-classes:])
        elif step.opname == "MATCH_CLASS":
            matched.add(steps[number - 2].offset)
        if step.opname != "BUILD_TUPLE":
            loads = [*loads, step.offset] if step.opname == "LOAD_GLOBAL" else []
    if "type" in code.co_names:
        inner: dict[Any, list[dis.Instruction]] = {}  # the latest calls that begin at each place in the source
        for step in filter(_start, steps):
            calls = inner.get(_start(step), [])
            if calls and step.positions != calls[0].positions:
                if step.opname in (*_CALLS, *_ATTRIBUTE_LOADS, "PUSH_NULL", "KW_NAMES"):
                    chained.update(call.offset for call in calls)
                calls = []
            inner[_start(step)] = [*calls, step] if step.opname in _CALLS else calls
    within = [facts(inner_code) for inner_code in code.co_consts if isinstance(inner_code, CodeType)]
    compares = any(b.opname == "IS_OP" and a.opname not in _CONSTANT_LOADS for a, b in itertools.pairwise(steps))
    to_bools = any(b.opname == "IS_OP" and type(a.argval) is bool for a, b in itertools.pairwise(steps))
    beside = (x for n, step in enumerate(steps) if step.opname == "IS_OP" for x in steps[max(n - 4, 0) : n])
    named = {step.argval for step in beside if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF")}
    assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}.union(*(x.assigned for x in within))
    return _Facts(
        frozenset(tested),
        frozenset(matched),
        frozenset(chained),
        compares or any(x.compares_identities for x in within),
        to_bools or any(x.compares_to_bools for x in within),
        frozenset(assigned.intersection(code.co_freevars)),
        frozenset(named.union(*(x.identity_names for x in within))),
    )
