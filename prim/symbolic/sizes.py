"""Symbolic sizes: numbers that have a value for now, and record every question that is asked about it.

A `Size` is a formula over named sizes. Code that was written for ints runs on it unchanged. Arithmetic gives another
formula. A comparison is answered from the present values, and becomes a condition of its `Sizes`; so does any use that
needs a real int. Whatever the code made is then right for all values that meet the conditions, because on those it
would have taken the same path. Tracing and lowering both work this way.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from cinn.prim.base.errors import UnsupportedError
from cinn.prim.symbolic import intervals
from cinn.prim.symbolic.algebra import Expr, Symbol, SymbolicInt, bounds, linear
from cinn.prim.symbolic.formulas import (
    FUNCTIONS,
    OPERATORS,
    Applied,
    Condition,
    Formula,
    content,
    evaluate,
    exact_quotient,
    multiply,
    names,
)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_LONGEST_FORMULA = 2000
_MOST_ANSWERS = 4096
_USUAL_CAPACITY = 16
_PERIOD = math.lcm(2**16, *range(1, 14))  # A step that keeps the usual conditions on remainders true.
_COMPARISONS = ("<", "<=", "==")

traced_sizes: ContextVar[Sizes | None] = ContextVar("sizes", default=None)


def is_usable_name(name: Any) -> bool:
    """Whether a formula with this name in it reads as it should."""
    plain = type(name) is str and name.isascii() and name.isidentifier() and not name.startswith("__")
    return plain and not keyword.iskeyword(name) and name not in (*FUNCTIONS, "inf", "nan")


class Sizes:
    """Named sizes with their present `values`, and the `conditions` that have been relied on, by their text.

    In lowering, `typical` has the values that heuristics go by. In a trace there are none.
    """

    def __init__(self, typical: Mapping[str, int] | None = None) -> None:
        self.typical = typical
        self.values: dict[str, int] = {}
        self.conditions: dict[str, Condition] = {}
        self.equated: set[str] = set()  # The names in an equation that was found to hold.
        self.pinned: set[str] = set()  # Those of them that it leaves with a single value.
        self.on_pin: Callable[[str], None] = lambda name: None  # Is called with each name that is specialised.
        self.before_pin: Callable[[Size], None] = lambda size: None  # May raise, to keep a size free.
        self.clamps = True  # Whether `at_least_zero` gives a formula, and not a condition.
        self.has_clamped = self.closed = False
        self.modes: frozenset[str] = frozenset()  # Which of `structural` and `by_formula` are in force.
        self.made: dict[Any, Any] = {}
        self.unsigned: set[Formula] = set()  # The formulas that cannot be negative, though their bounds allow it.
        self.parameters: dict[str, Size] | None = None  # See `as_parameters`.
        self._answers: dict[tuple[Any, ...], bool] = {}

    @property
    def are_numbers(self) -> bool:
        """Whether a size must hash and print as its value does, because the traced function may be asking."""
        return self.typical is None and not self.modes and not self.closed

    def add(self, name: str, value: int) -> Size:
        self.values[name] = value
        return Size(self, Symbol(name, math.inf), value)  # type: ignore[arg-type]

    def require(self, condition: Condition) -> None:
        if (text := str(condition)) not in self.conditions:
            if self.closed:
                raise UnsupportedError(
                    f"A symbolic size has escaped from the function that was traced with it: `{text}` is unknown.",
                    advice="Return it from the traced function instead of storing it elsewhere.",
                )
            self.conditions[text] = condition

    def require_equation(self, equation: Condition, may_pin: bool) -> None:
        if str(equation) in self.conditions:
            return
        self.require(equation)
        for name in names(equation.left, equation.right):
            self.equated.add(name)
            others = (self.values[name] + step for step in (-1, 1, _PERIOD))
            if may_pin and not any(equation.holds(self.values | {name: n}) for n in others if n >= 0):
                self.pinned.add(name)

    @contextlib.contextmanager
    def as_parameters(self) -> Iterator[dict[str, Size]]:
        """While a kernel is written, each size in it is formatted as a scalar parameter. Gives those in order."""
        self.parameters = found = dict[str, Size]()
        try:
            yield found
        finally:
            self.parameters = None

    def close(self) -> None:
        self.closed = True
        self.made.clear()

    def allow(self, values: Mapping[str, int]) -> bool:
        """Whether other values meet the conditions, once there can be no more of those."""
        key = tuple(values.items())
        if (answer := self._answers.get(key)) is None:
            if len(self._answers) > _MOST_ANSWERS:
                self._answers.clear()
            answer = self._answers[key] = all(condition.holds(values) for condition in self.conditions.values())
        return answer


def _binary(symbol: str, reflected: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if (other := _number(other)) is None:
            return NotImplemented
        key = (symbol, reflected, self.text, _text(other))
        if key not in self.sizes.made or (type(other) is Size and other.sizes is not self.sizes):
            work = _compare if symbol in _COMPARISONS else _apply
            self.sizes.made[key] = work(symbol, other, self) if reflected else work(symbol, self, other)
        return self.sizes.made[key]

    return method


if TYPE_CHECKING:
    _Integer = int  # To a type checker, code that was written for ints takes a size as it is.
else:
    _Integer = object


class Size(SymbolicInt, _Integer):
    """A `formula`, whose present `value` is an int or a float.

    `isinstance` takes it for its value, so that it goes the way that numbers go; `type(x) is Size` tells it apart. It
    is no subclass of int, since C code would then read its value without asking.
    """

    __slots__ = ("formula", "is_whole", "sizes", "text", "value")

    def __init__(self, sizes: Sizes, formula: Expr, value: Any) -> None:
        self.sizes, self.formula, self.value = sizes, formula, value
        self.text, self.is_whole = repr(formula), type(value) is int

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    __add__, __radd__, __sub__, __rsub__ = _binary("+"), _binary("+", True), _binary("-"), _binary("-", True)
    __mul__, __rmul__ = _binary("*"), _binary("*", True)
    __pow__, __rpow__ = _binary("**"), _binary("**", True)  # type: ignore[assignment]
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", True)
    __mod__, __rmod__ = _binary("%"), _binary("%", True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", True)
    __lt__, __gt__, __le__, __ge__ = _binary("<"), _binary("<", True), _binary("<="), _binary("<=", True)

    def __eq__(self, other: object) -> Any:
        if (other := _number(other)) is None:
            return NotImplemented
        if type(other) is Size and (other.sizes is not self.sizes or other.text == self.text):
            return other.sizes is self.sizes
        if self.sizes.closed:
            return str(_condition("==", self, other)) in self.sizes.conditions
        return "structural" not in self.sizes.modes and _compare("==", self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        # The traced function may look the size up in a dict of ints, so there it must hash as its value.
        return hash(self.specialise()) if self.sizes.are_numbers else hash((self.text, id(self.sizes)))

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self if self.is_whole else ~self.value

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Any:
        return self if _is_unsigned(self) or self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __ceil__(self) -> Any:
        return self if self.is_whole else applied("ceil", self)

    def __floor__(self) -> Any:
        return self if self.is_whole else applied("floor", self)

    def __trunc__(self) -> Any:
        return self if self.is_whole else applied("int", self)

    def __round__(self, digits: Any = None) -> Any:
        return (
            round(self.specialise(), digits)
            if digits is not None
            else self
            if self.is_whole
            else applied("round", self)
        )

    def __index__(self) -> int:
        return operator.index(self.specialise())

    def __int__(self) -> int:
        return int(self.__trunc__().specialise())

    def __float__(self) -> float:
        return float(self.specialise())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.specialise(), dtype)

    def bit_length(self) -> int:
        length: int = self.value.bit_length()
        magnitude = Applied("abs", [self.formula])
        self.sizes.require(Condition("<=", (1 << length) >> 1, magnitude))
        self.sizes.require(Condition("<", magnitude, 1 << length))
        return length

    def common_factor(self, other: int) -> int:
        for divisor, multiple in ((self, other), (other, self)):
            if exact_quotient(_formula(multiple), _formula(divisor)) is not None:
                return abs(divisor)
        return content(self.formula, _formula(other))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Size.__slots__ or not hasattr(self.value, name):
            raise AttributeError(f"'{type(self.value).__name__}' object has no attribute {name!r}")
        return getattr(self.specialise(), name)

    def __copy__(self) -> Size:
        return self

    def __deepcopy__(self, _: Any) -> Size:
        return self

    def __repr__(self) -> str:
        return self.text if self.sizes.typical is None else f"{{{self.text}}}"

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        if (parameters := self.sizes.parameters) is not None:
            parameters.setdefault(self.text, self)
            return f"size{list(parameters).index(self.text)}"
        return format(self.specialise(), spec) if self.sizes.are_numbers else repr(self)

    def specialise(self) -> Any:
        """The value, which becomes a condition."""
        self.sizes.before_pin(self)
        self.sizes.require_equation(_condition("==", self, self.value), may_pin=True)
        for name in self.sizes.pinned & names(self.formula):
            self.sizes.on_pin(name)
        return self.value


Dim: TypeAlias = int | Size  # The length of an axis.


class Capacity(int):
    """The length of a tape, which is chosen when the program runs. Its value only tells it from others."""

    def __new__(cls, number: int) -> Capacity:
        return super().__new__(cls, 2**32 | number)

    def __repr__(self) -> str:
        return f"?{self - 2**32:x}"


def _on_value(name: str) -> Callable[..., Any]:
    function = getattr(operator, f"__{name.removeprefix('r_')}__")

    def method(self: Size, other: Any) -> Any:
        if _number(other) is None:
            return NotImplemented
        if self.is_whole and type(other) is int and other >= 0:
            if name in ("lshift", "rshift"):
                return self * 2**other if name == "lshift" else self // 2**other
            if name.endswith("and") and not other & (other + 1):
                return self % (other + 1)
        return function(other, self.specialise()) if name.startswith("r_") else function(self.specialise(), other)

    return method


for _name in ("and", "or", "xor", "lshift", "rshift"):
    setattr(Size, f"__{_name}__", _on_value(_name))
    setattr(Size, f"__r{_name}__", _on_value(f"r_{_name}"))


def _number(x: Any) -> Any:
    if type(x) in (int, Size, float):
        return x
    return int(x) if isinstance(x, int | np.integer) else None


def _text(x: Any) -> str:
    return x.text if type(x) is Size else repr(x)


def _formula(x: Any) -> Any:
    return x.formula if type(x) is Size else x


def _value(x: Any) -> Any:
    return x.value if type(x) is Size else x


def _is_whole(x: Any) -> bool:
    return type(_value(x)) is int


def _owner(a: Any, b: Any) -> Sizes:
    if type(a) is Size and type(b) is Size and a.sizes is not b.sizes:
        raise UnsupportedError("A symbolic size has escaped from the function that was traced with it.")
    sizes: Sizes = (a if type(a) is Size else b).sizes
    return sizes


def _condition(symbol: str, a: Any, b: Any, outcome: bool = True) -> Condition:
    return Condition(symbol, _formula(a), _formula(b), outcome)


def _compare(symbol: str, a: Any, b: Any) -> bool:
    sizes, answer = _owner(a, b), bool(OPERATORS[symbol](_value(a), _value(b)))
    condition = _condition(symbol, a, b, answer)
    if answer and symbol == "==":
        sizes.require_equation(condition, may_pin=len(names(condition.left, condition.right)) == 1)
    elif symbol == "==" or not _is_evident(a, b, strict=symbol == "<"):
        sizes.require(condition)
    return answer


def _is_evident(a: Any, b: Any, strict: bool) -> bool:
    """Whether the order of two numbers follows from their bounds."""
    if not (_is_whole(a) and _is_whole(b)) or _is_huge(a, b):
        return False
    low, high = bounds(_formula(b) - _formula(a) - strict)
    return low >= 0 or high < 0


def _is_huge(*numbers: Any) -> bool:
    """Whether arithmetic on them could give an int too large to be added to an infinite bound."""
    return any(n.bit_length() > 256 for x in numbers if _is_whole(x) for n in _coefficients(x))


def _coefficients(x: Any) -> list[int]:
    return [x.value, x.formula.constant, *(n for _, n in x.formula.terms)] if type(x) is Size else [x]


def _size(sizes: Sizes, formula: Formula, value: Any = None, unsigned: bool = False) -> Any:
    """A Size, or a plain number if the formula is constant or cannot be kept. Equal polynomials have the same text."""
    if not isinstance(formula, Expr):
        return formula
    value = evaluate(formula, sizes.values) if value is None else value
    if formula.low < 0 and (unsigned or formula in sizes.unsigned):
        sizes.unsigned.add(formula)
        formula.low = 0
    result = Size(sizes, formula, value)
    if type(value) in (int, float) and value == value and len(result.text) < _LONGEST_FORMULA:
        return result
    for name in sorted(names(formula)):
        sizes.add(name, sizes.values[name]).specialise()
    return value


def _apply(symbol: str, a: Any, b: Any) -> Any:
    sizes, left, right = _owner(a, b), _formula(a), _formula(b)
    whole = _is_whole(a) and _is_whole(b) and not _is_huge(a, b)
    if whole and symbol in ("//", "%") and (exact := exact_quotient(left, right)) is not None:
        return _size(sizes, exact) if symbol == "//" else 0
    value, unsigned = OPERATORS[symbol](_value(a), _value(b)), symbol != "-" and _is_unsigned(a) and _is_unsigned(b)
    if whole:
        if symbol in ("+", "-") or (symbol == "//" and type(b) is int and b > 0):
            return _size(sizes, OPERATORS[symbol](left, right), value, unsigned)
        if symbol == "*":
            return _size(sizes, multiply(left, right), value, unsigned)
        if symbol == "%":
            return a - a // b * b
        if symbol == "**" and type(b) is int and 0 <= b <= 8:
            return math.prod([a] * b)
    if symbol in ("//", "/", "%") and type(b) is Size:
        sizes.require(_condition("==", b, 0, False))
    if symbol == "**":  # The signs decide whether a power is an int, a float or complex, or fails.
        _ = a > 0 or a < 0, b < 0
    return _size(sizes, Applied(symbol, (left, right), intervals.UNSIGNED if unsigned else intervals.EVERYTHING), value)


def _is_unsigned(x: Any) -> bool:
    return bool((x.formula.low if type(x) is Size else x) >= 0)


def applied(function: str, x: Size) -> Any:
    """One of `FUNCTIONS`, applied with no condition."""
    return _size(x.sizes, Applied(function, [x.formula]), FUNCTIONS[function](x.value))


def at_least_zero(x: Any) -> Any:
    """`max(x, 0)`, as one formula for either case."""
    if type(x) is not Size or not x.sizes.clamps:
        return x if x >= 0 else 0
    if _is_unsigned(x) or _is_unsigned(-x):
        return x if _is_unsigned(x) else 0
    _, leading = min(x.formula.terms, key=lambda term: term[0].key)
    if leading < 0:  # Writing max(-y, 0) as max(y, 0) - y lets the lengths of two slices cancel.
        return at_least_zero(-x) + x
    shift, sizes = x.formula.constant, x.sizes
    if shift < 0 and (inner := sizes.made.get(("clamped", _text(x - shift)))) is not None:
        return at_least_zero(inner + shift)
    clamped = Applied("max", (x.formula, 0), intervals.maximum(x.formula.bounds, (0, 0)))
    result = _size(sizes, clamped, max(x.value, 0))
    sizes.made["clamped", _text(result)], sizes.has_clamped = x, True
    return result


def as_difference(x: Size) -> tuple[Any, Any]:
    """Two numbers that are never negative, and whose difference is `x`."""
    plus = _size(x.sizes, linear(term for term in x.formula.terms if term[1] > 0) + max(x.formula.constant, 0))
    return (plus, plus - x) if _is_unsigned(plus) and _is_unsigned(plus - x) else (at_least_zero(x), at_least_zero(-x))


def least(a: Any, b: Any) -> Any:
    """`min(a, b)`, as one formula for either case."""
    result = a - at_least_zero(a - b)
    if type(result) is Size and _is_unsigned(a) and _is_unsigned(b):
        result.sizes.unsigned.add(result.formula)
        result.formula.low = max(result.formula.low, 0)
    return result


def divides(divisor: Any, x: Any) -> bool:
    """Whether `x // divisor` is exact. A symbol that both have cancels, even where it is 0."""
    if is_symbolic(x, divisor) and exact_quotient(_formula(x), _formula(divisor)) is not None:
        return True
    return not agree(divisor, 0) and agree(x % divisor, 0)


def always_divides(divisor: int, x: Any) -> bool:
    """Whether `x` is a multiple of `divisor`, whatever its value."""
    return is_certainly(x % divisor, 0)


def exactly_divided(x: Any, divisor: int) -> Any:
    """`x // divisor` if that leaves no remainder, and otherwise 0, as one formula for either case."""
    rest = x % divisor
    return x // divisor * (at_least_zero(1 - rest) if type(rest) is Size else int(rest == 0))


def is_symbolic(*numbers: Any) -> bool:
    return Size in map(type, numbers)


def is_certainly(size: Any, number: int) -> bool:
    """`size == number`, for a shortcut that a symbolic size can do without."""
    return type(size) is not Size and size == number


def is_empty(shape: Iterable[Any]) -> bool:
    """`0 in shape`, for a shortcut that a symbolic size can do without."""
    return any(type(size) is not Size and size == 0 for size in shape)


def typical(x: Any) -> Any:
    """A number about as large as `x`, which puts no condition on it: for choices that affect speed alone."""
    if type(x) is not Size or x.sizes.typical is None:
        return x
    try:
        return max(evaluate(x.formula, x.sizes.typical), 1)
    except ArithmeticError:
        return 1


def roughly(size: Any) -> int:
    """A plain int about as large as a length, which puts no condition on it even in a trace."""
    return _USUAL_CAPACITY if type(size) is Capacity else max(size.value, 1) if type(size) is Size else int(size)


def sizes_in(shapes: Iterable[Iterable[Any]]) -> Sizes | None:
    return next((size.sizes for shape in shapes for size in shape if type(size) is Size), None)


def structural(function: F) -> F:
    """While `function` runs in a trace, `==` holds between sizes only if it always does, and sets no condition.

    That is right where equality allows a shortcut, or its absence is an error: so a symbol never broadcasts.
    """

    return _in_mode("structural", function)


def by_formula(function: F) -> F:
    """While `function` runs in a trace, a size hashes and prints as its formula, and so is not specialised by either.

    That is right for tables in which a missing key costs only time. A frame turns it off for the code that it traces.
    """
    return _in_mode("by_formula", function)


def _in_mode(mode: str, function: F) -> F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        sizes = traced_sizes.get()
        if sizes is None or mode in sizes.modes:
            return function(*args, **kwargs)
        sizes.modes |= {mode}
        try:
            return function(*args, **kwargs)
        finally:
            sizes.modes -= {mode}

    return call  # type: ignore[return-value]


@by_formula
def distinct(items: Iterable[T]) -> list[T]:
    """The sizes, shapes or types among `items` that have different formulas."""
    return list(dict.fromkeys(items))


def agree(a: Any, b: Any) -> bool:
    """`a == b` by their values, even in a `structural` function."""
    if not is_symbolic(a, b) or _text(a) == _text(b):
        return bool(a == b)
    return _compare("==", a, b)
