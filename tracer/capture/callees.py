"""Tells whether the name that is being loaded is about to be called.

`float(x)` and `np.float32(x)` need a stand-in that accepts tracers, yet `type(v) is float` needs the real class.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FrameType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NULL_COMES_FIRST = sys.version_info < (3, 13)


@functools.lru_cache(1024)
def _uses(code: CodeType) -> tuple[frozenset[int], frozenset[str]]:
    """The offsets of loads whose result is called or has an attribute read, and the free variables used otherwise."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    offsets, bare = set(), set()
    calling = False  # whether the chain `a.b.c` that is being loaded began with the mark of a call
    for before, step, after in zip(steps, steps[1:], steps[2:]):
        if step.opname not in _ATTRIBUTE_LOADS:
            calling = _NULL_COMES_FIRST and before.opname == "PUSH_NULL"
        flagged = step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_ATTR" and sys.version_info >= (3, 12))
        calling |= step.opname == "LOAD_METHOD" or bool(flagged and (step.arg or 0) & 1)
        used = after.opname in _ATTRIBUTE_LOADS or (not _NULL_COMES_FIRST and after.opname == "PUSH_NULL")
        if step.opname.startswith("LOAD_") and (calling or used):
            offsets.add(step.offset)
        elif step.opname in ("LOAD_DEREF", "STORE_DEREF"):
            bare.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            bare |= _uses(inner)[1]
    return frozenset(offsets), frozenset(bare)


def is_callee(frame: FrameType) -> bool:
    """Whether what `frame` is loading will be called, or have an attribute read, and nothing else."""
    return frame.f_lasti in _uses(frame.f_code)[0]


def is_only_callee(code: CodeType, variable: str) -> bool:
    return variable not in _uses(code)[1]
