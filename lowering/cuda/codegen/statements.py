"""Writes a loop kernel as CUDA C. Each unit is a thread."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Sequence

import numpy as np

from cinn.lowering.cuda.codegen import operations
from cinn.lowering.cuda.codegen.geometry import Geometry, ceil_div
from cinn.lowering.cuda.codegen.operations import literal, memory_type, value_type
from cinn.lowering.cuda.codegen.scope import from_memory, pointer
from cinn.lowering.cuda.codegen.writer import Writer
from cinn.lowering.ir.nodes import Apply, Const, Position, Scalar, walk
from cinn.lowering.ir.statements import Declare, Element, Fail, For, If, Let, LoopKernel, Memory, Read, Statement, Write
from cinn.lowering.loops.tuning import LARGEST_IN_REGISTERS, POLL_CYCLES
from cinn.prim.base.dtypes import int64
from cinn.prim.base.errors import Location
from cinn.prim.symbolic.algebra import Expr, Index, Quotient, Remainder

_THREADS = 128


def schedule(kernel: LoopKernel, writer: Writer) -> Geometry:
    threads = min(kernel.units, _THREADS)
    writer.line(f"const i64 unit = i64(block) * {threads} + thread;")
    if kernel.units % threads:
        writer.line(f"if (unit >= {kernel.units}) return;")
    if kernel.is_long:
        writer.line(f"i64 countdown = {POLL_CYCLES};")
    if kernel.status:
        status = pointer(kernel.status)
        writer.line(f"{status}[unit * 3] = {status}[unit * 3 + 1] = {status}[unit * 3 + 2] = 0;")
    _Statements(kernel, writer).block(kernel.body)
    return Geometry("parallel loop" if kernel.spread else "serial loop", ceil_div(kernel.units, threads), threads)


class _Statements:
    def __init__(self, kernel: LoopKernel, writer: Writer) -> None:
        self.kernel, self.writer = kernel, writer
        self.values: ChainMap[Scalar, str] = ChainMap({kernel.unit: "unit"})
        self.locals: dict[Memory, str] = {}
        self.scratch_words, self.step = 0, "0"
        self._quoted: Location | None = None

    @contextlib.contextmanager
    def scope(self, header: str) -> Iterator[None]:
        outer, self.values = self.values, self.values.new_child()
        with self.writer.block(header):
            yield
        self.values = outer

    def define(self, x: Scalar, text: str) -> None:
        self.values[x] = self.writer.fresh("v")
        self.writer.line(f"const {value_type(x.dtype)} {self.values[x]} = {text};")

    def variable(self, x: Scalar, text: str | None = None) -> str:
        name = self.values[x] = self.writer.fresh("carry" if text else "chosen")
        self.writer.line(f"{value_type(x.dtype)} {name}{f' = {text}' if text else ''};")
        return name

    def value(self, root: Scalar) -> str:
        for x in walk([root], self.values):
            if isinstance(x, Apply):
                self.define(
                    x, operations.apply(x.op, [self.values[y] for y in x.operands], x.operands[-1].dtype, x.dtype)
                )
            elif isinstance(x, Position):
                self.define(x, self._index(x.index))
            else:
                assert isinstance(x, Const), "a variable is used outside its statement"
                self.values[x] = literal(x.value, x.dtype)
        return self.values[root]

    def _index(self, index: Index) -> str:
        if not isinstance(index, Expr):
            return str(index) if abs(index) < 2**31 else literal(np.uint64(index % 2**64).astype(int64), int64)
        if isinstance(index, Quotient | Remainder):
            function = "floor_div" if isinstance(index, Quotient) else "floor_mod"
            return f"{function}<i64>({self._index(index.operand)}, {index.divisor})"
        if len(index.terms) == 1 and index.terms[0][0] is index:
            return self.values[index.meaning]  # type: ignore[attr-defined]
        is_safe = max(-index.low, index.high) < 2**62  # Otherwise a term may wrap around, which only unsigned ones may.
        terms = [(self._index(atom) if is_safe else f"u64({self._index(atom)})", n) for atom, n in index.terms]
        parts = [text if n == 1 else f"{text} * {self._index(n)}" for text, n in terms]
        total = " + ".join([*parts, *[self._index(index.constant)] * bool(index.constant)]).replace("+ -", "- ")
        return total if is_safe else f"i64({total})"

    def element(self, element: Element) -> str:
        memory, offset = element.memory, self.value(element.offset)
        if memory.param:
            return f"{pointer(memory.param)}[{offset}]"
        is_shared = memory.nbytes > LARGEST_IN_REGISTERS and self.kernel.units > 1
        return f"{self.locals[memory]}[{offset}{f' * {self.kernel.units}' * is_shared}]"

    def _declare(self, memory: Memory) -> None:
        """A large array lies in global memory, with each thread's element beside those of its neighbours."""
        name, type_, scratch = self.writer.fresh("local"), memory_type(memory.dtype), self.kernel.scratch
        self.locals[memory] = name
        if memory.nbytes <= LARGEST_IN_REGISTERS or scratch is None:
            self.writer.line(f"{type_} {name}[{max(memory.size, 1)}];")
            return
        self.writer.line(f"{type_}* const {name} = ({type_}*)({pointer(scratch)} + {self.scratch_words}ll) + unit;")
        self.scratch_words += ceil_div(memory.nbytes, 8) * self.kernel.units

    def quote(self, location: Location | None) -> None:
        if location and location != self._quoted:
            self.writer.quote(location)
            self._quoted = location

    def block(self, block: Sequence[Statement]) -> None:
        line = self.writer.line
        for it in block:
            match it:
                case Let():
                    self.quote(it.location)
                    self.value(it.value)
                case Declare():
                    self._declare(it.memory)
                case Read():
                    self.define(it.variable, from_memory(self.element(it.element), it.variable.dtype))
                case Write():
                    line(f"{self.element(it.element)} = {self.value(it.value)};")
                case Fail():
                    assert self.kernel.status is not None
                    with self.scope(f"if ({self.value(it.condition)})"):
                        for number, word in enumerate([self.value(it.fault), it.site, self.step]):
                            line(f"{pointer(self.kernel.status)}[unit * 3 + {number}] = {word};")
                        line("return;")
                case If():
                    self._branch(it)
                case For():
                    self._loop(it)

    def _branch(self, it: If) -> None:
        condition, names = self.value(it.condition), [self.variable(each.variable) for each in it.results]
        sides = (f"if ({condition})", it.if_true, "if_true"), ("else", it.if_false, "if_false")
        for header, block, side in sides if it.if_false or names else sides[:1]:
            with self.scope(header):
                self.block(block)
                for name, each in zip(names, it.results):
                    self.writer.line(f"{name} = {self.value(getattr(each, side))};")

    def _loop(self, it: For) -> None:
        writer, spread = self.writer, self.kernel.spread
        self.quote(it.location)
        inner = [int(loop.stop.value) for loop in spread[spread.index(it) + 1 :]] if it in spread else []  # type: ignore[attr-defined]
        if it in spread[1:]:  # This thread has one step of it.
            self.define(it.counter, f"{self.step} / {np.prod(inner, dtype=int)} % {self.value(it.stop)}")
            self.block(it.body)
            return
        start, stop = self.value(it.start), self.value(it.stop)
        names = [self.variable(carry.result, self.value(carry.first)) for carry in it.carries]
        counter, size = writer.fresh("step"), int(np.prod(inner, dtype=int))
        test = f"{counter} < {stop}" + f" * {size}" * (size > 1) + (f" && {names[0]}" if it.exits else "")
        first, advance = ("unit", f"{counter} += {self.kernel.units}") if it in spread else (start, f"++{counter}")
        header = f"for (i64 {counter} = {first}; {test}; {advance})"
        outer_step, self.step = self.step, counter if it in spread else self.step
        with self.scope(header):
            self.define(it.counter, counter if size == 1 else f"{counter} / {size}")
            for carry, name in zip(it.carries, names):  # Carries may change places, so each is read first.
                self.define(carry.variable, name)
            if it.poll and self.kernel.stop:
                with writer.block(f"if ((countdown -= {it.poll}) < 0)"):
                    writer.line(f"if (*(const volatile i32*){pointer(self.kernel.stop)}) return;")
                    writer.line(f"countdown = {POLL_CYCLES};")
            self.block(it.body)
            for name, following in zip(names, [self.value(carry.following) for carry in it.carries]):
                writer.line(f"{name} = {following};")
        self.step = outer_step
