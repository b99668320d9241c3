"""Writes a loop kernel as LLVM IR. In a loop with `lanes`, each lane of a vector runs one step, under a mask."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from cinn.lowering.cpu.codegen import accesses, arithmetic
from cinn.lowering.cpu.codegen.arithmetic import memory_type
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, i64, split_type, vector
from cinn.lowering.cpu.llvm.native import OPTIMISED
from cinn.lowering.ir.nodes import Apply, Const, Position, Scalar, walk
from cinn.lowering.ir.statements import (
    Carry,
    Declare,
    Element,
    Fail,
    For,
    If,
    Let,
    LoopKernel,
    Memory,
    Read,
    Statement,
    Write,
)
from cinn.lowering.loops.tuning import POLL_CYCLES, differs, lane_stride, neutral, varying
from cinn.prim.symbolic.algebra import Expr, Index, Quotient, Remainder, bounds

_SELDOM = '!prof !{!"branch_weights", i32 1, i32 100000}'
_LARGEST_ON_STACK = 2048  # bytes of a local array; larger ones are in the thread's scratch


def write_loop_kernel(kernel: LoopKernel, f: LlvmFunction, pointers: Sequence[Reg]) -> tuple[str, int]:
    """Writes the loop over the units into `f`. Gives the function that runs one, and its bytes of scratch."""
    own = [Reg("ptr", f"%p{param.number}") for param in kernel.params]
    steps = (it for loop in kernel.body if isinstance(loop, For) for it in loop.body)
    is_plain = all(isinstance(it, Let | Write) for it in steps)  # The optimiser would only disturb its order.
    name = f"{kernel.name}{'.plain' if is_plain else OPTIMISED}"
    parameters = [*(f"ptr noalias {x.name}" for x in own), "ptr noalias %scratch", "ptr %arguments", "i64 %unit"]
    body = LlvmFunction(f"internal void @{name}({', '.join(parameters)}) nounwind noinline", f.preamble)
    writer = _Writer(kernel, body, own)
    writer.run()
    with f.loop(Reg("i64", "%first"), Reg("i64", "%last")) as loop:
        f.do(f"call void @{name}({', '.join(map(str, [*pointers, 'ptr %scratch', 'ptr %arguments', loop.index]))})")
    return body.text(), writer.scratch_bytes


def _counts_from_the_end(x: Apply) -> bool:
    """Whether it is `i + n if i < 0 else i`, and not for a remainder, whose sign may be hard to foresee."""
    match x:
        case Apply(op="select", operands=(Apply(op="lt", operands=(i, Const(value=0))), Apply(op="add"), same)):
            return i is same and not (isinstance(i, Apply) and i.op == "rem")
    return False


class _Writer:
    """A register is a vector only where the lanes may differ. `mask` has the running lanes, or is None for all."""

    def __init__(self, kernel: LoopKernel, f: LlvmFunction, pointers: Sequence[Reg]) -> None:
        self.kernel, self.f, self.pointers = kernel, f, pointers
        self.values: ChainMap[Scalar, Reg] = ChainMap({kernel.unit: Reg("i64", "%unit")})
        self.locals: dict[Memory, tuple[Reg, Reg | None]] = {}  # with the mask under which each was declared
        self.along: For | None = None
        self.varied: set[Scalar | Memory] = set()
        self.lanes, self.first_step, self.scratch_bytes = 1, i64(0), 0
        self.mask: Reg | None = None
        self.countdown = f.stack("i64")

    def run(self) -> None:
        self.f.do(f"store i64 {POLL_CYCLES}, {self.countdown}")
        if self.kernel.status:
            self._store_status([i64(0)] * 3)
        self.block(self.kernel.body)
        self.f.do("ret void")

    @contextlib.contextmanager
    def scope(self, mask: Reg | None) -> Iterator[None]:
        outer = self.values, self.mask
        self.values, self.mask = self.values.new_child(), mask
        yield
        self.values, self.mask = outer

    # Scalars.

    def value(self, root: Scalar) -> Reg:
        for x in walk([root], self.values):
            if isinstance(x, Apply):
                operands = self._alike([self.values[operand] for operand in x.operands])
                if operands[-1].type == "i64" and _counts_from_the_end(x):  # A branch, for which no load has to wait.
                    self.values[x] = self.f.let("i64", f"select {', '.join(map(str, operands))}, {_SELDOM}")
                    continue
                self.values[x] = arithmetic.apply(self.f, x.op, operands, [each.dtype for each in x.operands], x.dtype)
            elif isinstance(x, Position):
                self.values[x] = self._index(x.index, self.values.__getitem__)
            else:
                assert isinstance(x, Const), "a variable is used outside its statement"
                self.values[x] = arithmetic.constant(x.value, 1)
        return self.values[root]

    def wide(self, x: Scalar, like: Scalar | None = None) -> Reg:
        """In every lane, unless it is for a variable `like` that is the same in all."""
        return self.f.splat(self.value(x), self.lanes if like is None or like in self.varied else 1)

    def _alike(self, operands: Sequence[Reg]) -> list[Reg]:
        lanes = max(split_type(x.type)[1] for x in operands)
        return [self.f.splat(x, lanes) for x in operands]

    def _binary(self, op: str, a: Reg, b: Reg) -> Reg:
        return self.f.binary(op, *self._alike([a, b]))

    def _index(self, index: Index, lookup: Callable[[Scalar], Reg]) -> Reg:
        f = self.f
        if not isinstance(index, Expr):
            return i64(index)
        if isinstance(index, Quotient | Remainder):
            operand = self._index(index.operand, lookup)
            if bounds(index.operand)[0] >= 0:
                return f.binary("udiv" if isinstance(index, Quotient) else "urem", operand, index.divisor)
            sign = f.binary("ashr", operand, 63)  # Rounding down a negative number is rounding its complement.
            quotient = f.binary("xor", f.binary("udiv", f.binary("xor", operand, sign), index.divisor), sign)
            return (
                quotient
                if isinstance(index, Quotient)
                else f.binary("sub", operand, f.binary("mul", quotient, index.divisor))
            )
        if len(index.terms) == 1 and index.terms[0][0] is index:
            return lookup(index.meaning)  # type: ignore[attr-defined]
        terms = [(self._index(atom, lookup), n) for atom, n in sorted(index.terms, key=lambda term: term[0].key)]
        scaled = [x if n == 1 else f.binary("mul", x, _wrapped(n)) for x, n in terms]
        total = reduce(lambda a, b: self._binary("add", a, b), scaled)
        return f.binary("add", total, _wrapped(index.constant)) if index.constant else total

    def _any(self, flags: Reg) -> Reg:
        lanes = split_type(flags.type)[1]
        return flags if lanes == 1 else self.f.compare("icmp ne", self.f.convert("bitcast", flags, f"i{lanes}"), 0)

    def _running(self, flags: Reg) -> Reg:
        return self._binary("and", self.mask, flags) if self.mask else flags

    # Memory.

    def _address(self, element: Element) -> tuple[Reg, int | None]:
        """That of the first lane and the stride to the next, if that is -1, 0 or 1, and otherwise that of each lane."""
        f, memory, offset = self.f, element.memory, element.offset
        base = self.pointers[memory.param.number] if memory.param else self.locals[memory][0]
        type_, ramp = memory_type(memory.dtype), accesses.ramp("i64", self.lanes)
        if memory in self.varied:  # The lanes' own elements lie side by side.
            position = f.binary("mul", self.value(offset), self.lanes)
            if differs(offset, self.varied):
                return f.address(type_, base, self._binary("add", position, ramp)), None
            return f.address(type_, base, position), 1
        along = self.along
        stride = lane_stride(offset, along, self.varied) if along else 0
        if not stride or along is None:
            return f.address(type_, base, self.value(offset)), stride

        def in_first_lane(x: Scalar) -> Reg:
            return self.first_step if x is along.counter else self.value(x)

        first = self._index(offset.index, in_first_lane) if isinstance(offset, Position) else self.first_step
        start = f.address(type_, base, first)
        if abs(stride) > 1:
            return f.address(type_, start, f.binary("mul", ramp, stride)), None
        return f.address(type_, start, 1 - self.lanes if stride < 0 else 0), stride

    def _ordered(self, x: Reg, stride: int | None) -> Reg:
        return self.f.shuffle(x, x, range(self.lanes - 1, -1, -1)) if stride == -1 else x

    def _read(self, element: Element) -> Reg:
        address, stride = self._address(element)
        is_safe = stride == 0 or (stride == 1 and element.memory in self.varied)
        mask = self._ordered(self.mask, stride) if self.mask and not is_safe else None
        return self._ordered(
            accesses.read(self.f, element.memory.dtype, address, 1 if stride == 0 else self.lanes, mask), stride
        )

    def _write(self, element: Element, value: Reg) -> None:
        (address, stride), memory, mask = self._address(element), element.memory, self.mask
        if stride == 1 and memory in self.varied and mask:
            if mask != self.locals[memory][1]:
                value = self.f.select(mask, value, accesses.read(self.f, memory.dtype, address, self.lanes))
            mask = None
        assert stride != 0 or self.lanes == 1, "independent steps write to one element"
        accesses.write(
            self.f, memory.dtype, address, self._ordered(value, stride), mask and self._ordered(mask, stride)
        )

    def _declare(self, memory: Memory) -> None:
        count = max(memory.size, 1) * self.lanes
        if count * memory.dtype.itemsize <= _LARGEST_ON_STACK:
            start = self.f.stack(memory_type(memory.dtype), count)
        else:
            start = self.f.address("i8", Reg("ptr", "%scratch"), self.scratch_bytes)
            self.scratch_bytes += -(-count * memory.dtype.itemsize // 64) * 64
        self.locals[memory] = start, self.mask

    # Statements.

    def block(self, block: Sequence[Statement]) -> None:
        for it in block:
            match it:
                case Let():
                    self.value(it.value)
                case Declare():
                    self._declare(it.memory)
                case Read():
                    self.values[it.variable] = self._read(it.element)
                case Write():
                    self._write(it.element, self.wide(it.value))
                case Fail():
                    self._fail(it)
                case If():
                    self._branch(it)
                case For():
                    self._loop(it)

    def _leave_if(self, condition: Reg, before: Callable[[], object] = list) -> None:
        f, label = self.f, self.f.fresh("leave")
        f.do(f"br {condition}, label %{label}, label %{label}.not, {_SELDOM}")
        f.start(label)
        with self.scope(self.mask):
            before()
        f.do("ret void")
        f.start(f"{label}.not")

    def _store_status(self, words: Sequence[Reg]) -> None:
        assert self.kernel.status is not None
        row = self.f.address(
            "i64", self.pointers[self.kernel.status.number], self.f.binary("mul", Reg("i64", "%unit"), 3)
        )
        for number, word in enumerate(words):
            self.f.do(f"store {word}, {self.f.address('i64', row, number)}")

    def _fail(self, it: Fail) -> None:
        f, failed = self.f, self._running(self.value(it.condition))

        def record() -> None:
            fault = self.value(it.fault)
            if fault.type != "i64":
                bits = f.convert("bitcast", f.splat(failed, self.lanes), f"i{self.lanes}")
                fault = f.let("i64", f"extractelement {fault}, {f.intrinsic('cttz', bits, Reg('i1', 'false'))}")
            self._store_status([fault, i64(it.site), Reg("i64", "%unit")])  # The units are in the order of their steps.

        self._leave_if(self._any(failed), record)

    def _poll(self, cycles: int) -> None:
        f = self.f
        left = f.binary("sub", f.let("i64", f"load i64, {self.countdown}"), cycles)
        f.do(f"store {left}, {self.countdown}")
        label = f.fresh("poll")
        f.do(f"br {f.compare('icmp slt', left, 0)}, label %{label}, label %{label}.end, {_SELDOM}")
        f.start(label)
        f.do(f"store i64 {POLL_CYCLES}, {self.countdown}")
        # The runtime puts these before the kernel's arguments.
        listen, frame, thread = (
            f.let("ptr", f"load ptr, {f.address('ptr', Reg('ptr', '%arguments'), -n)}") for n in (1, 2, 3)
        )
        self._leave_if(f.let("i1", f"call i1 {listen.name}({frame}, {thread}) cold nounwind"))
        f.do(f"br label %{label}.end")
        f.start(f"{label}.end")

    def _branch(self, it: If) -> None:
        f, condition = self.f, self.value(it.condition)

        def side(block: Sequence[Statement], results: Sequence[Scalar], mask: Reg | None) -> list[Reg]:
            with self.scope(mask):
                self.block(block)
                return [self.wide(x, each.variable) for x, each in zip(results, it.results)]

        sides = (it.if_true, [x.if_true for x in it.results]), (it.if_false, [x.if_false for x in it.results])
        if condition.type == "i1":
            found = f.either(condition, lambda: side(*sides[0], self.mask), lambda: side(*sides[1], self.mask))
        else:
            nothing = [
                Reg(vector(arithmetic.register_type(x.variable.dtype), self.lanes), "zeroinitializer")
                for x in it.results
            ]
            each = []
            for (block, results), flags in zip(
                sides, (condition, f.binary("xor", condition, f.splat(Reg("i1", "true"), self.lanes)))
            ):
                mask = self._running(flags)
                if all(isinstance(inner, Let) for inner in block) and len(block) < 4:
                    each.append(side(block, results, mask))
                else:
                    each.append(f.when(self._any(mask), lambda a=(block, results, mask): side(*a), nothing))  # type: ignore[misc]
            found = [f.select(condition, x, y) for x, y in zip(*each)]
        self.values.update(zip((each.variable for each in it.results), found))

    def _loop(self, it: For) -> None:
        f, start, stop = self.f, self.value(it.start), self.value(it.stop)
        if it in self.kernel.spread:
            count = f.intrinsic("smax", stop, i64(0))
            share = f.binary(
                "udiv", f.binary("add", count, self.kernel.units * it.lanes - 1), self.kernel.units * it.lanes
            )
            start = f.binary("mul", f.binary("mul", share, it.lanes), Reg("i64", "%unit"))
            stop = f.intrinsic("smin", f.binary("add", start, f.binary("mul", share, it.lanes)), count)
        state = [self.wide(carry.first, carry.variable) for carry in it.carries]
        if it.lanes > 1 and self.along is None:
            whole = f.binary("and", f.intrinsic("smax", f.binary("sub", stop, start), i64(0)), -it.lanes)
            middle = f.binary("add", start, whole)
            state, start = self._in_vectors(it, start, middle, state), middle
            is_done = (
                isinstance(it.start, Const)
                and isinstance(it.stop, Const)
                and not (int(it.stop.value) - int(it.start.value)) % it.lanes
            )
        else:
            is_done = False
        if not is_done:
            state = self._in_order(it, start, stop, state)
        self.values.update(zip((carry.result for carry in it.carries), state))

    def _step(self, it: For, counter: Reg, state: Sequence[Reg], mask: Reg | None, lanes: int = 1) -> list[Reg]:
        with self.scope(mask):
            self.values.update({it.counter: counter, **dict(zip((carry.variable for carry in it.carries), state))})
            if it.poll:
                self._poll(it.poll * lanes)
            self.block(it.body)
            return [self.wide(carry.following, carry.variable) for carry in it.carries]

    def _in_order(self, it: For, start: Reg, stop: Reg, first: list[Reg]) -> list[Reg]:
        f = self.f
        start = f.splat(start, self.lanes if it.counter in self.varied else 1)
        with f.repeat([start, *first]) as loop:
            counter, *state = loop.values
            goes_on = f.compare("icmp slt", *self._alike([counter, stop]))
            goes_on = self._binary("and", goes_on, state[0]) if it.exits else goes_on
            mask = self._running(goes_on) if goes_on.type != "i1" else self.mask
            loop.only_while(goes_on if goes_on.type == "i1" else self._any(mask))  # type: ignore[arg-type]
            following = self._step(it, counter, state, mask)
            if goes_on.type != "i1":
                following = [f.select(goes_on, new, old) for new, old in zip(following, state)]
            loop.next = [f.binary("add nsw", counter, 1), *following]
        return state

    def _in_vectors(self, it: For, start: Reg, stop: Reg, first: list[Reg]) -> list[Reg]:
        f = self.f
        self.along, self.lanes, self.varied = it, it.lanes, varying(it)
        nothing = [arithmetic.constant(neutral(carry.fold, carry.first.dtype), it.lanes) for carry in it.carries]
        with f.repeat([start, *nothing]) as loop:
            self.first_step, *state = loop.values
            loop.only_while(f.compare("icmp slt", self.first_step, stop))
            counter = self._binary("add", self.first_step, accesses.ramp("i64", it.lanes))
            following = self._step(it, counter, state, None, it.lanes)
            loop.next = [f.binary("add nsw", loop.values[0], it.lanes), *following]
        self.along, self.lanes, self.varied = None, 1, set()
        return [self._folded(carry, x, lanes) for carry, x, lanes in zip(it.carries, first, state)]

    def _folded(self, carry: Carry, first: Reg, x: Reg) -> Reg:
        f, dtype = self.f, carry.first.dtype

        def combined(a: Reg, b: Reg) -> Reg:
            return arithmetic.apply(f, str(carry.fold), [a, b], [dtype] * 2, dtype)

        while (lanes := split_type(x.type)[1]) > 2:
            x = combined(f.shuffle(x, x, range(lanes // 2)), f.shuffle(x, x, range(lanes // 2, lanes)))
        return combined(first, combined(*(f.let(first.type, f"extractelement {x}, i32 {lane}") for lane in range(2))))


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
