"""Symbolic sizes: numbers that have a value for now, and record every question that is asked about it.

A `Size` is a formula over named sizes. Code that was written for ints runs on it unchanged. Arithmetic gives another
formula. A comparison is answered from the present values, and becomes a condition of its `Sizes`; so does any use that
needs a real int. Whatever the code made is then right for all values that meet the conditions, because on those it
would have taken the same path. Tracing and lowering both work this way.
"""

from __future__ import annotations

import functools
import keyword
import math
import operator
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

import numpy as np

from cinn.prim.base.errors import UnsupportedError
from cinn.prim.symbolic.polynomials import Terms, added, exact_quotient, multiplied, term_order, written

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS = {"max": max, "abs": abs, "float": float, "int": int, "round": round, "ceil": math.ceil, "floor": math.floor}
MARKED = re.compile("«([^»]*)»")  # A size as lowering prints it, which is how it is found again in generated code.
_GLOBALS = {"__builtins__": {}, **FUNCTIONS, "inf": math.inf, "nan": math.nan}
_LONGEST_FORMULA = 2000
_PERIOD = math.lcm(2**16, *range(1, 14))  # A step that keeps the usual conditions on remainders true.
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow}
_ARITHMETIC |= {"//": operator.floordiv, "%": operator.mod}

traced_sizes: ContextVar[Sizes | None] = ContextVar("sizes", default=None)


@functools.lru_cache(8192)
def _compiled(formula: str) -> CodeType:
    return compile(formula, "<cinn size>", "eval")


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    """The values may be Sizes themselves."""
    return eval(_compiled(formula), _GLOBALS, values)


def is_usable_name(name: Any) -> bool:

    plain = type(name) is str and name.isascii() and name.isidentifier()
    return plain and not keyword.iskeyword(name) and name not in _GLOBALS and not name.startswith("__")


class Sizes:
    """Named sizes with their present `values`, and the `conditions` that have been relied on.

    In a trace, `is_foreign` tells the files of the user's code from ours. In lowering, `typical` has the values that
    heuristics go by.
    """

    def __init__(
        self, typical: Mapping[str, int] | None = None, is_foreign: Callable[[str], bool] | None = None
    ) -> None:
        self.typical, self.is_foreign = typical, is_foreign
        self.values: dict[str, int] = {}
        self.conditions: dict[str, None] = {}
        self.equated: set[str] = set()  # The names in an equation that was found to hold.
        self.pinned: set[str] = set()  # Those of them that it leaves with a single value.
        self.on_pin: Callable[[str], None] = lambda name: None  # Hears of each that code needed as a real number.
        self.clamps = True  # Whether `at_least_zero` gives a formula, and not a condition.
        self.has_clamped = self.structural = self.closed = False
        self.made: dict[Any, Any] = {}
        self.unsigned: set[str] = set()  # The formulas that cannot be negative.

    def add(self, name: str, value: int) -> Size:
        self.values[name] = value
        self.unsigned.add(name)
        return Size(self, name, value, {(name,): 1})

    def require(self, condition: str) -> None:
        if condition not in self.conditions:
            if self.closed:
                raise UnsupportedError(
                    f"A symbolic size has escaped from the function that was traced with it: `{condition}` is unknown.",
                    advice="Return it from the traced function instead of storing it elsewhere.",
                )
            self.conditions[condition] = None

    def require_equation(self, condition: str, may_pin: bool) -> None:
        if condition in self.conditions:
            return
        self.require(condition)
        for name in self.values.keys() & _compiled(condition).co_names:
            self.equated.add(name)
            others = (self.values[name] + step for step in (-1, 1, _PERIOD))
            if may_pin and not any(_is_true(condition, self.values | {name: n}) for n in others if n >= 0):
                self.pinned.add(name)

    def close(self) -> None:
        self.closed = True
        self.made.clear()
        self._all = " and ".join(self.conditions) or "True"

    def allow(self, values: Mapping[str, int]) -> bool:
        """Whether other values meet the conditions, once there can be no more of those."""
        return _is_true(self._all, values)


def _is_true(condition: str, values: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, values))
    except ArithmeticError:
        return False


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


class Size:
    """A formula, whose `value` is an int or, with no `terms`, a float.

    `isinstance` takes it for its value, so that it goes the way that numbers go; `type(x) is Size` tells it apart. It
    is no subclass of int, since C code would then read its value without asking.
    """

    __slots__ = ("sizes", "terms", "text", "value")

    def __init__(self, sizes: Sizes, text: str, value: Any, terms: Terms | None) -> None:
        self.sizes, self.text, self.value, self.terms = sizes, text, value, terms

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    __add__, __radd__, __sub__, __rsub__ = _binary("+"), _binary("+", True), _binary("-"), _binary("-", True)
    __mul__, __rmul__, __pow__, __rpow__ = _binary("*"), _binary("*", True), _binary("**"), _binary("**", True)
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
            return _condition("==", self, other) in self.sizes.conditions
        return not self.sizes.structural and _compare("==", self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        # A key that a table of ours lacks only costs an optimisation, but the user's code would act on it.
        return hash(self.specialise()) if self._is_asked_by_user() else hash((self.text, id(self.sizes)))

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self if self.terms else ~self.value

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Any:
        return self if _is_unsigned(self) or self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __ceil__(self) -> Any:
        return self if self.terms else applied("ceil", self)

    def __floor__(self) -> Any:
        return self if self.terms else applied("floor", self)

    def __trunc__(self) -> Any:
        return self if self.terms else applied("int", self)

    def __round__(self, digits: int | None = None) -> Any:
        return (
            round(self.specialise(), digits) if digits is not None else self if self.terms else applied("round", self)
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
        self.sizes.require(f"{(1 << length) >> 1} <= abs({self.text}) < {1 << length}")
        return length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Size.__slots__ or not hasattr(self.value, name):
            raise AttributeError(f"'{type(self.value).__name__}' object has no attribute {name!r}")
        return getattr(self.specialise(), name)

    def __copy__(self) -> Size:
        return self

    def __deepcopy__(self, _: Any) -> Size:
        return self

    def __repr__(self) -> str:
        return self.text if self.sizes.typical is None else f"«{self.text}»"

    def __str__(self) -> str:
        return str(self.specialise()) if self._is_asked_by_user() else repr(self)

    def __format__(self, spec: str) -> str:
        return format(self.specialise(), spec) if self._is_asked_by_user() else repr(self)

    def specialise(self) -> Any:
        """The value, which becomes a condition."""
        self.sizes.require_equation(_condition("==", self, self.value), may_pin=True)
        for name in self.sizes.pinned.intersection(_compiled(self.text).co_names):
            self.sizes.on_pin(name)
        return self.value

    def _is_asked_by_user(self) -> bool:
        sizes = self.sizes
        return bool(sizes.is_foreign and not sizes.closed and sizes.is_foreign(sys._getframe(2).f_code.co_filename))


def _on_value(name: str) -> Callable[..., Any]:
    function = getattr(operator, f"__{name.removeprefix('r_')}__")

    def method(self: Size, other: Any) -> Any:
        if _number(other) is None:
            return NotImplemented
        if self.terms and type(other) is int and other >= 0:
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
    return int(x) if isinstance(x, bool | np.integer) else None


def _text(x: Any) -> str:
    return x.text if type(x) is Size else repr(x)


def _operand(x: Any) -> str:
    return text if (text := _text(x)).replace(".", "_").isalnum() or text.isidentifier() else f"({text})"


def _value(x: Any) -> Any:
    return x.value if type(x) is Size else x


def _terms(x: Any) -> Terms | None:
    return x.terms if type(x) is Size else None if type(x) is float else {(): x} if x else {}


def _owner(a: Any, b: Any) -> Sizes:
    if type(a) is Size and type(b) is Size and a.sizes is not b.sizes:
        raise UnsupportedError("A symbolic size has escaped from the function that was traced with it.")
    sizes: Sizes = (a if type(a) is Size else b).sizes
    return sizes


def _condition(symbol: str, a: Any, b: Any) -> str:
    return f"{_text(a)} {symbol} {_text(b)}"


def _compare(symbol: str, a: Any, b: Any) -> bool:
    sizes, answer = _owner(a, b), _COMPARISONS[symbol](_value(a), _value(b))
    condition = _condition(symbol, a, b)
    if symbol != "==" and condition not in sizes.conditions and _is_evident(a, b, strict=symbol == "<"):
        return bool(answer)
    if answer and symbol == "==":
        sizes.require_equation(condition, may_pin=len(sizes.values.keys() & _compiled(condition).co_names) == 1)
    else:
        sizes.require(condition if answer else f"not {condition}")
    return bool(answer)


def _is_evident(a: Any, b: Any, strict: bool) -> bool:
    """Whether the order of two numbers follows from no size being negative."""
    left, right = _terms(a), _terms(b)
    if left is None or right is None:
        return False
    gap, unsigned = added(added(right, left, -1), {(): strict}, -1), _owner(a, b).unsigned
    if not all(map(unsigned.issuperset, gap)):
        return False
    return all(n > 0 for n in gap.values()) or (() in gap and all(n < 0 for n in gap.values()))


def _polynomial(sizes: Sizes, terms: Terms, value: int | None = None) -> Any:
    """An int if it is constant. Equal polynomials have the same text."""
    if not any(terms):
        return terms.get((), 0)
    text = written(terms)
    result = Size(sizes, text, evaluate(text, sizes.values) if value is None else value, terms)
    return result if len(text) < _LONGEST_FORMULA else result.specialise()


def _opaque(sizes: Sizes, text: str, value: Any, unsigned: bool = False) -> Any:
    if type(value) not in (int, float) or len(text) > _LONGEST_FORMULA or value != value:
        for name in sizes.values.keys() & _compiled(text).co_names:
            sizes.add(name, sizes.values[name]).specialise()
        return value
    if unsigned:
        sizes.unsigned.add(text)
    return Size(sizes, text, value, {(text,): 1} if type(value) is int else None)


def _apply(symbol: str, a: Any, b: Any) -> Any:
    sizes, left, right = _owner(a, b), _terms(a), _terms(b)
    whole = left is not None and right is not None
    if whole and symbol in ("//", "%") and right and (exact := exact_quotient(left, right)) is not None:  # type: ignore[arg-type]
        return _polynomial(sizes, exact) if symbol == "//" else 0
    value = _ARITHMETIC[symbol](_value(a), _value(b))
    if left is not None and right is not None:
        if symbol in ("+", "-"):
            return _polynomial(sizes, added(left, right, 1 if symbol == "+" else -1), value)
        if symbol == "*":
            return _polynomial(sizes, multiplied(left, right), value)
        if symbol == "%":
            return a - a // b * b
        if symbol == "//" and type(b) is int and b > 0:
            carried = {atoms: n // b for atoms, n in left.items() if not n % b or not atoms}
            rest = added(left, carried, -b)
            common = math.gcd(b, *rest.values())
            if (carried and any(carried.values())) or common > 1:
                reduced = _polynomial(sizes, {atoms: n // common for atoms, n in rest.items()})
                return _polynomial(sizes, added({}, carried)) + reduced // (b // common)
        if symbol == "**" and type(b) is int and 0 <= b <= 8:
            return math.prod([a] * b)
    if symbol in ("//", "/", "%") and type(b) is Size:
        sizes.require(f"{b.text} != 0")
    if symbol == "**":  # The signs decide whether a power is an int, a float or complex, or fails.
        _ = a > 0 or a < 0, b < 0
    return _opaque(sizes, f"({_operand(a)} {symbol} {_operand(b)})", value, _is_unsigned(a) and _is_unsigned(b))


def _is_unsigned(x: Any) -> bool:
    if type(x) is not Size:
        return bool(x >= 0)
    known = x.sizes.unsigned
    return x.text in known or bool(x.terms and all(n > 0 and known.issuperset(atoms) for atoms, n in x.terms.items()))


def applied(function: str, x: Size) -> Any:
    """One of `FUNCTIONS`, applied with no condition."""
    return _opaque(x.sizes, f"{function}({x.text})", FUNCTIONS[function](x.value))  # type: ignore[operator]


def at_least_zero(x: Any) -> Any:
    """`max(x, 0)`, as one formula for either case."""
    if type(x) is not Size or not x.sizes.clamps:
        return x if x >= 0 else 0
    assert x.terms is not None
    if _is_unsigned(x) or _is_unsigned(-x):
        return x if _is_unsigned(x) else 0
    leading = min(x.terms, key=term_order)
    if x.terms[leading] < 0:  # With one form for both signs, the parts of an axis add up to it.
        return at_least_zero(-x) + x
    shift, sizes = x.terms.get((), 0), x.sizes
    if shift < 0 and (inner := sizes.made.get(("clamped", (x - shift).text))) is not None:
        return at_least_zero(inner + shift)
    result = _opaque(sizes, f"max({x.text}, 0)", max(x.value, 0), unsigned=True)
    sizes.made["clamped", _text(result)], sizes.has_clamped = x, True
    return result


def as_difference(x: Size) -> tuple[Any, Any]:
    """Two numbers that are never negative, and whose difference is `x`."""
    assert x.terms is not None
    plus = _polynomial(x.sizes, {atoms: n for atoms, n in x.terms.items() if n > 0})
    return (plus, plus - x) if _is_unsigned(plus) and _is_unsigned(plus - x) else (at_least_zero(x), at_least_zero(-x))


def least(a: Any, b: Any) -> Any:
    """`min(a, b)`, as one formula for either case."""
    result = a - at_least_zero(a - b)
    if type(result) is Size and _is_unsigned(a) and _is_unsigned(b):
        result.sizes.unsigned.add(result.text)
    return result


def common_factor(a: Any, b: Any) -> Any:
    """The greatest common divisor of ints. Of Sizes, a divisor that they have whatever their values."""
    if type(a) is not Size and type(b) is not Size:
        return math.gcd(a, b)
    left, right = _terms(a), _terms(b)
    assert left is not None and right is not None
    for divisor, terms, other in ((a, left, right), (b, right, left)):
        if terms and exact_quotient(other, terms) is not None:
            return abs(divisor)
    return math.gcd(*left.values(), *right.values())


def divides(divisor: Any, x: Any) -> bool:
    """Whether `x // divisor` is exact. A symbol that both have cancels, even where it is 0."""
    left, right = _terms(x), _terms(divisor)
    if left is not None and right and exact_quotient(left, right) is not None:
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
        return max(evaluate(x.text, x.sizes.typical), 1)
    except ArithmeticError:
        return 1


def sizes_in(shapes: Iterable[Iterable[Any]]) -> Sizes | None:
    return next((size.sizes for shape in shapes for size in shape if type(size) is Size), None)


def structural(function: F) -> F:
    """While `function` runs in a trace, `==` holds between sizes only if it always does, and sets no condition.

    That is right where equality allows a shortcut, or its absence is an error: so a symbol never broadcasts.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        sizes = traced_sizes.get()
        if sizes is None or sizes.structural:
            return function(*args, **kwargs)
        sizes.structural = True
        try:
            return function(*args, **kwargs)
        finally:
            sizes.structural = False

    return call  # type: ignore[return-value]


def agree(a: Any, b: Any) -> bool:
    """`a == b` by their values, even in a `structural` function."""
    if not is_symbolic(a, b) or _text(a) == _text(b):
        return bool(a == b)
    return _compare("==", a, b)
