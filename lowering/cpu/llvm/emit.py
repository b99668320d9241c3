"""A small writer of LLVM IR text.

No IR pass runs on most of what it writes, so loops carry their state in phi nodes and never in stack slots.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from cinn.prim.symbolic.sizes import Size


class Reg(NamedTuple):
    """An operand: its LLVM type, and its name or literal."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def i64(value: int | Reg) -> Reg:
    """A symbolic size is a register, which `codegen.generalised` defines."""
    return value if isinstance(value, Reg) else Reg("i64", f"%{value}" if type(value) is Size else str(value))


def vector(element: str, lanes: int) -> str:
    """The type of `lanes` elements; one lane is a plain scalar."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


def split_type(type_: str) -> tuple[str, int]:
    """The inverse of `vector`."""
    if not type_.startswith("<"):
        return type_, 1
    lanes, element = type_[1:-1].split(" x ")
    return element, int(lanes)


def mangled(type_: str) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    element, lanes = split_type(type_)
    name = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return name if lanes == 1 else f"v{lanes}{name}"


@dataclass
class LlvmLoop:
    """Inside the loop `values` are the carried values, and the body sets `next`. After it they are the last ones."""

    index: Reg
    values: list[Reg]
    next: Sequence[Reg] = ()


@dataclass
class LlvmRepetition:
    """`values` are the carried ones, in the loop and after it. The body calls `only_while` first, and sets `next`."""

    values: list[Reg]
    only_while: Callable[[Reg], None]
    next: Sequence[Reg] = ()


@dataclass
class LlvmFunction:
    """The body of one function. `preamble` collects the declarations, constants and helpers that it needs, by name."""

    header: str
    preamble: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=lambda: ["entry:", ""])
    block: str = "entry"
    count: int = 0

    def fresh(self, hint: str = "v") -> str:
        self.count += 1
        return f"{hint}{self.count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, type_: str, instruction: str) -> Reg:
        self.count += 1
        self.lines.append(f"  %v{self.count} = {instruction}")
        return Reg(type_, f"%v{self.count}")

    def binary(self, op: str, a: Reg, b: Reg | int) -> Reg:
        return self.let(a.type, f"{op} {a}, {self._like(a, b)}")

    def compare(self, op: str, a: Reg, b: Reg | int) -> Reg:
        """`op` is such as `icmp slt` or `fcmp olt`."""
        return self.let(vector("i1", split_type(a.type)[1]), f"{op} {a}, {self._like(a, b)}")

    def convert(self, op: str, a: Reg, type_: str) -> Reg:
        return self.let(type_, f"{op} {a} to {type_}")

    def select(self, condition: Reg, a: Reg, b: Reg) -> Reg:
        return self.let(a.type, f"select {condition}, {a}, {b}")

    def splat(self, a: Reg, lanes: int) -> Reg:
        """`a` in each of `lanes` lanes; a vector is left as it is."""
        if lanes == 1 or a.type.startswith("<"):
            return a
        type_ = vector(a.type, lanes)
        if not a.name.startswith("%"):
            return Reg(type_, f"splat ({a})")
        first = self.let(type_, f"insertelement {type_} poison, {a}, i32 0")
        return self.let(type_, f"shufflevector {first}, {type_} poison, <{lanes} x i32> zeroinitializer")

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        lanes = ", ".join(f"i32 {pick}" for pick in picks)
        type_ = f"<{len(picks)} x {split_type(a.type)[0]}>"
        return self.let(type_, f"shufflevector {a}, {b}, <{len(picks)} x i32> <{lanes}>")

    def address(self, element: str, base: Reg, index: Reg | int) -> Reg:
        index = i64(index)
        if index.name == "0":
            return base
        return self.let(vector("ptr", split_type(index.type)[1]), f"getelementptr {element}, {base}, {index}")

    def stack(self, type_: str, count: int = 1) -> Reg:
        """Memory that lasts for the call, aligned to a cache line."""
        name = f"%{self.fresh('slot')}"
        self.lines[1] += f"  {name} = alloca {type_}, i64 {count}, align 64\n"
        return Reg("ptr", name)

    def call(self, returns: str, name: str, *arguments: Reg) -> Reg:
        """Calls a function, and declares it unless the preamble has it."""
        self.preamble.setdefault(name, f"declare {returns} @{name}({', '.join(a.type for a in arguments)})")
        instruction = f"call {returns} @{name}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.let(returns, instruction)
        self.do(instruction)
        return Reg("void", "")

    def intrinsic(self, name: str, *arguments: Reg) -> Reg:
        """An intrinsic that is overloaded on, and returns, the type of its first argument."""
        return self.call(arguments[0].type, f"llvm.{name}.{mangled(arguments[0].type)}", *arguments)

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    @contextmanager
    def loop(self, start: Reg | int, stop: Reg | int, step: int = 1, carried: Sequence[Reg] = ()) -> Iterator[LlvmLoop]:
        """`for index in range(start, stop, step)`, which must run at least once."""
        before, head = self.block, self.fresh("loop")
        self.do(f"br label %{head}")
        self.start(head)
        at = len(self.lines)
        loop = LlvmLoop(Reg("i64", f"%{self.fresh('i')}"), [Reg(value.type, f"%{self.fresh()}") for value in carried])
        yield loop
        following = self.binary("add nsw", loop.index, step)
        edges = zip((loop.index, *loop.values), (i64(start), *carried), (following, *loop.next), strict=True)
        self.lines[at:at] = [
            f"  {phi.name} = phi {phi.type} [{first.name}, %{before}], [{later.name}, %{self.block}]"
            for phi, first, later in edges
        ]
        more = self.compare("icmp slt", following, stop)
        self.do(f"br {more}, label %{head}, label %{head}.end")
        self.start(f"{head}.end")
        loop.values = list(loop.next)

    @contextmanager
    def repeat(self, carried: Sequence[Reg]) -> Iterator[LlvmRepetition]:
        """A loop that tests first, and so may run no step."""
        before, head = self.block, self.fresh("while")
        self.do(f"br label %{head}")
        self.start(head)
        at = len(self.lines)

        def only_while(condition: Reg) -> None:
            self.do(f"br {condition}, label %{head}.step, label %{head}.end")
            self.start(f"{head}.step")

        loop = LlvmRepetition([Reg(value.type, f"%{self.fresh()}") for value in carried], only_while)
        yield loop
        self.lines[at:at] = [
            f"  {phi.name} = phi {phi.type} [{first.name}, %{before}], [{later.name}, %{self.block}]"
            for phi, first, later in zip(loop.values, carried, loop.next, strict=True)
        ]
        self.do(f"br label %{head}")
        self.start(f"{head}.end")

    def either(self, condition: Reg, *sides: Callable[[], Sequence[Reg]]) -> list[Reg]:
        """The values of the first of two functions if `condition` holds, and otherwise those of the second."""
        label, ends = self.fresh("if"), []
        self.do(f"br {condition}, label %{label}.0, label %{label}.1")
        for number, side in enumerate(sides):
            self.start(f"{label}.{number}")
            ends.append((side(), self.block))
            self.do(f"br label %{label}.end")
        self.start(f"{label}.end")
        (taken, first), (others, second) = ends
        return [
            self.let(a.type, f"phi {a.type} [{a.name}, %{first}], [{b.name}, %{second}]") for a, b in zip(taken, others)
        ]

    def when(self, condition: Reg, then: Callable[[], Sequence[Reg]], otherwise: Sequence[Reg] = ()) -> list[Reg]:
        """The values of `then()`, which runs only if `condition` holds, or else `otherwise`."""
        before, taken = self.block, self.fresh("then")
        self.do(f"br {condition}, label %{taken}, label %{taken}.end")
        self.start(taken)
        values, last = then(), self.block
        self.do(f"br label %{taken}.end")
        self.start(f"{taken}.end")
        pairs = zip(values, otherwise, strict=True)
        return [self.let(a.type, f"phi {a.type} [{a.name}, %{last}], [{b.name}, %{before}]") for a, b in pairs]

    def text(self) -> str:
        """The definition, without the preamble. The body must have ended in a `ret`."""
        return "\n".join([f"define {self.header} {{", *filter(None, (line.rstrip("\n") for line in self.lines)), "}"])

    def number(self, type_: str, value: int) -> Reg:
        """An integer, which may be a symbolic size, in every lane."""
        element, lanes = split_type(type_)
        if type(value) is not Size:
            return Reg(type_, str(value) if lanes == 1 else f"splat ({element} {value})")
        return self.splat(i64(value) if element == "i64" else self.convert("trunc", i64(value), element), lanes)

    def _like(self, a: Reg, b: Reg | int) -> str:
        return (b if isinstance(b, Reg) else self.number(a.type, b)).name
