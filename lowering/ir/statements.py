"""Kernels made of ordered statements, which run a whole nest of loops and branches.

Their scalars are those of `nodes`, and `Variable`s, which statements define. A scalar has no effect, so a target may
compute it anywhere after its variables. Statements run in order, and no access lies outside its array.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.kernel_text import expression_text
from cinn.lowering.ir.nodes import Param, Position, Scalar, walk
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import Location
from cinn.prim.symbolic.algebra import Expr, Index, Quotient, Remainder
from cinn.prim.symbolic.facts import Elements, Unknown


@dataclass(eq=False)
class Variable(Scalar):
    """What a read gives, a loop counts or carries, or a branch chooses."""

    @staticmethod
    def of(dtype: DType) -> Variable:
        return Variable(dtype, (), frozenset())


@dataclass(eq=False)
class Memory:
    """A dense array behind a `param`, or else a local one of `size` elements."""

    dtype: DType
    shape: tuple[Index, ...]
    size: int  # or about that, if the shape is symbolic
    param: Param | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Element(NamedTuple):
    """`offset` counts elements. `place` says the same by axes, for the test of independence."""

    memory: Memory
    offset: Scalar
    place: Elements


@dataclass(eq=False)
class Let:
    """The best place to compute a scalar that is not an index."""

    value: Scalar
    location: Location | None


@dataclass(eq=False)
class Declare:
    """A local array, which lives to the end of the block."""

    memory: Memory


@dataclass(eq=False)
class Read:
    variable: Variable
    element: Element


@dataclass(eq=False)
class Write:
    element: Element
    value: Scalar


@dataclass(eq=False)
class Fail:
    """If `condition` holds, records the uint64 `fault` and the number of its complaint, and ends the unit."""

    condition: Scalar
    fault: Scalar
    site: int


@dataclass(eq=False)
class Selected:
    variable: Variable
    if_true: Scalar
    if_false: Scalar


@dataclass(eq=False)
class If:
    condition: Scalar
    if_true: list[Statement]
    if_false: list[Statement]
    results: list[Selected]


@dataclass(eq=False)
class Carry:
    """`variable` holds `first`, and after each step `following`. Then `result` has its last value.

    With a `fold`, a step only combines other values into it by that elementwise primitive, in any grouping.
    """

    variable: Variable
    first: Scalar
    following: Scalar
    result: Variable
    fold: str | None = None


@dataclass(eq=False)
class For:
    """Counts from `start` up to `stop`. If it `exits`, it also ends as soon as its first carry is false.

    `obstacle` says why its steps must run in order, or is None if they are independent. `steps` is about how many
    there are, and `most_steps` a bound. With `poll`, each step counts so many cycles towards the next look for Ctrl-C.
    """

    counter: Variable
    start: Scalar
    stop: Scalar
    carries: list[Carry]
    body: list[Statement]
    steps: int
    most_steps: int
    exits: bool = False
    obstacle: str | None = None
    lanes: int = 1  # of the vectors that run neighbouring steps together
    poll: int = 0
    location: Location | None = None
    is_guess: bool = False  # Nothing is known about its steps.
    is_users: bool = False  # It was a loop in the graph, and not an operation on arrays.


Statement: TypeAlias = Let | Declare | Read | Write | Fail | If | For


def blocks(statement: Statement) -> list[list[Statement]]:
    if isinstance(statement, If):
        return [statement.if_true, statement.if_false]
    return [statement.body] if isinstance(statement, For) else []


def inside(block: Iterable[Statement]) -> Iterator[Statement]:
    """The statements at any depth, each before those that it holds."""
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from inside(inner)


def needs(statement: Statement) -> list[Scalar]:
    """The scalars that the statement itself uses."""
    match statement:
        case Read():
            return [statement.element.offset]
        case Write():
            return [statement.element.offset, statement.value]
        case Fail():
            return [statement.condition, statement.fault]
        case If():
            return [statement.condition, *(x for each in statement.results for x in (each.if_true, each.if_false))]
        case For():
            return [statement.start, statement.stop, *(x for c in statement.carries for x in (c.first, c.following))]
    return []


def defines(statement: Statement) -> list[Variable]:
    match statement:
        case Read():
            return [statement.variable]
        case If():
            return [each.variable for each in statement.results]
        case For():
            return [statement.counter, *(x for carry in statement.carries for x in (carry.variable, carry.result))]
    return []


@dataclass(eq=False, kw_only=True)
class LoopKernel(Kernel):
    """Each of its `units` runs `body`, in any order or all at once. It has no rows and no stages.

    The units share out the steps of the `spread` loops, each of which lies directly in the one before. Nothing
    outside those writes to memory, apart from what each unit stores at its own number, the variable `unit`.
    A unit that fails stores three numbers at its row of `status`: the fault, the site, and the step that it was at.
    """

    body: list[Statement]
    unit: Variable
    units: int = 1
    spread: tuple[For, ...] = ()
    status: Param | None = None
    stop: Param | None = None  # On a GPU, a word that the host sets to end the kernel.
    scratch: Param | None = None  # On a GPU, the large local arrays of all the units.
    cycles: float = 0  # about how long all the units take
    rows: tuple = ()
    stages: tuple = ()
    along_rows: bool = True
    label: str = "loop"
    is_symbolic: bool = field(default=False, init=False)

    @cached_property
    def statements(self) -> list[Statement]:
        return list(inside(self.body))

    @cached_property
    def is_long(self) -> bool:
        """Whether Ctrl-C may end it before it has finished."""
        return any(isinstance(statement, For) and statement.poll for statement in self.statements)

    @cached_property
    def text(self) -> str:
        params = ", ".join(f"p{p.number}: {'out ' * p.written}{p.dtype.name}" for p in self.params)
        roles = {"status": self.status, "stop": self.stop, "scratch": self.scratch}
        traits = [
            f"{self.units} unit{'s' * (self.units > 1)}",
            *(f"{role} p{p.number}" for role, p in roles.items() if p),
        ]
        printer = _Printer(self)
        printer.block(self.body, 1)
        return "\n".join([f"({params}):", f"  {'; '.join(traits)}", *printer.lines])


class _Printer:
    def __init__(self, kernel: LoopKernel) -> None:
        self.spread, self.lines, self.depth = kernel.spread, list[str](), 1
        self.names: dict[Scalar | Memory, str] = {kernel.unit: "unit"}

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def new(self, x: Scalar) -> str:
        return f"{self.names.setdefault(x, f's{len(self.names)}')}: {x.dtype.name}"

    def name(self, root: Scalar) -> str:
        for x in walk([root], self.names):
            operands = [self.names[operand] for operand in x.operands]
            text = self.index(x.index) if isinstance(x, Position) else expression_text(x, operands)
            self.line(f"{self.new(x)} = {text}")
        return self.names[root]

    def index(self, index: Index) -> str:
        if isinstance(index, Unknown):
            return self.names[index.meaning]
        if isinstance(index, Quotient | Remainder):
            return f"(({self.index(index.operand)}) {'//' if isinstance(index, Quotient) else '%'} {index.divisor})"
        if not isinstance(index, Expr):
            return str(index)
        terms = [self.index(atom) if n == 1 else f"{n}*{self.index(atom)}" for atom, n in index.terms]
        return " + ".join([*terms, *[str(index.constant)] * bool(index.constant)])

    def element(self, element: Element) -> str:
        memory = element.memory
        return f"{f'p{memory.param.number}' if memory.param else self.names[memory]}[{self.name(element.offset)}]"

    def block(self, block: Iterable[Statement], depth: int) -> None:
        outer, self.depth = self.depth, depth
        for statement in block:
            self.statement(statement)
        self.depth = outer

    def ending(self, block: Iterable[Statement], word: str, values: Iterable[Scalar]) -> None:
        self.block(block, self.depth + 1)
        self.depth += 1
        if given := ", ".join(map(self.name, values)):
            self.line(f"{word} {given}")
        self.depth -= 1

    def statement(self, it: Statement) -> None:
        match it:
            case Let():
                self.name(it.value)
            case Declare():
                name = self.names.setdefault(it.memory, f"local{len(self.names)}")
                self.line(f"{name}: {it.memory.dtype.name}[{it.memory.size}]")
            case Read():
                source = self.element(it.element)
                self.line(f"{self.new(it.variable)} = {source}")
            case Write():
                self.line(f"{self.element(it.element)} = {self.name(it.value)}")
            case Fail():
                self.line(f"fail {it.site} with {self.name(it.fault)} if {self.name(it.condition)}")
            case If():
                test, results = self.name(it.condition), ", ".join(self.new(each.variable) for each in it.results)
                self.line(f"{results}{' = ' * bool(results)}if {test}:")
                self.ending(it.if_true, "give", (each.if_true for each in it.results))
                self.line("else:")
                self.ending(it.if_false, "give", (each.if_false for each in it.results))
            case For():
                self.loop(it)

    def loop(self, it: For) -> None:
        limits, firsts = f"{self.name(it.start)} to {self.name(it.stop)}", [self.name(c.first) for c in it.carries]
        carried = [f"{self.new(c.variable)} = {x}{f' ({c.fold})' * bool(c.fold)}" for c, x in zip(it.carries, firsts)]
        traits = [*["spread"] * (it in self.spread), *[f"{it.lanes} lanes"] * (it.lanes > 1), *["exits"] * it.exits]
        traits += [*[f"polls {it.poll}"] * bool(it.poll), *carried]
        results = ", ".join(self.new(carry.result) for carry in it.carries)
        head = "; ".join([f"for {self.new(it.counter)} from {limits}", *traits])
        self.line(f"{results}{' = ' * bool(results)}{head}:")
        self.ending(it.body, "carry", (carry.following for carry in it.carries))
