"""The text of one kernel's body: indentation, fresh names, loops and index arithmetic."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from cinn.lowering.ir.nodes import Range
from cinn.prim.base.errors import Location
from cinn.prim.symbolic.algebra import Atom, Expr, Index, Quotient, Remainder, Symbol, bounds

# The margin covers the idle threads of a last block, whose positions lie past the end.
_INT_LIMIT = 2**31 - 2**24


class Writer:
    """Every index has the C type `Index`, which is `int` unless something that was printed may not fit."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._largest = 0

    @property
    def text(self) -> str:
        return "\n".join([f"  typedef {'int' if self._largest < _INT_LIMIT else 'i64'} Index;", *self._lines])

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def quote(self, location: Location) -> None:
        """The user's line, as a comment. A control character or a last backslash would reach into the code."""
        text = "".join(c if " " <= c <= "~" else "?" for c in f"{location}  {location.text}"[:110])
        self.line("// " + text.rstrip("\\ "))

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def reach(self, magnitude: int) -> None:
        """Notes that some index may get this large."""
        self._largest = max(self._largest, magnitude)

    def define(self, name: str, extent: int, value: str) -> Symbol:
        self.reach(extent)
        self.line(f"const Index {name} = {value};")
        return Symbol(name, extent)

    @contextlib.contextmanager
    def block(self, header: str = "", end: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + end)

    def when(self, *conditions: str | None) -> contextlib.AbstractContextManager[None]:
        condition = " && ".join(filter(None, conditions))
        return self.block(f"if ({condition})") if condition else contextlib.nullcontext()

    @contextlib.contextmanager
    def loops(self, counters: Iterable[Symbol], unroll_up_to: int | None = None) -> Iterator[None]:
        """A nest of loops, outermost first. Unrolling is what lets the arrays that they index live in registers."""
        with contextlib.ExitStack() as nest:
            for counter in counters:
                if unroll_up_to is None or counter.extent <= unroll_up_to:
                    self.line("#pragma unroll")
                extent = self.index(counter.extent)
                nest.enter_context(self.block(f"for (Index {counter} = 0; {counter} < {extent}; ++{counter})"))
            yield

    def index(self, index: Index) -> str:
        if not isinstance(index, Expr):
            self.reach(abs(index))
            return str(index)
        self.reach(sum(abs(n) * max(-atom.low, atom.high, 1) for atom, n in index.terms) + abs(index.constant))
        terms = [(n, self._atom(atom) + f" * {abs(n)}" * (abs(n) != 1)) for atom, n in index.terms]
        terms += [(index.constant, str(abs(index.constant)))] * bool(index.constant)
        terms.sort(key=lambda term: term[0] < 0)
        text = "".join(f" {'-' if n < 0 else '+'} {term}" for n, term in terms)
        return text[3:] if terms[0][0] > 0 else "0" + text

    def holds(self, condition: Range) -> str | None:
        """The condition in C, or None if it always holds."""
        low, high = bounds(condition.position)
        position = self.index(condition.position)
        tests = [f"{position} >= 0"] * (low < 0) + [f"{position} < {condition.extent}"] * (high >= condition.extent)
        return " && ".join(tests) or None

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Quotient | Remainder):
            return repr(atom)
        operand, divisor = self.index(atom.operand), self.index(atom.divisor)
        if atom.operand.low < 0:
            return f"floor_{'div' if isinstance(atom, Quotient) else 'mod'}<Index>({operand}, {divisor})"
        operand = operand if isinstance(atom.operand, Atom) else f"({operand})"
        return f"{operand} {'/' if isinstance(atom, Quotient) else '%'} {divisor}"
