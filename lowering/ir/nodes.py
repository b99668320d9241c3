"""The scalars, stores and stages that a kernel is made of. `kernel` says how they run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base.dtypes import DType
from cinn.prim.symbolic.algebra import Index, Symbol


@dataclass(frozen=True)
class Param:
    """A pointer that the kernel takes: the `number`th of its arguments.

    It is `bulky` if it points into an array too large for a cache to hold on to: when read, one that is worth fetching
    ahead, and when written, a result of the program.
    """

    number: int
    dtype: DType
    written: bool = False
    bulky: bool = False


class Range(NamedTuple):
    """The condition `0 <= index < extent`."""

    position: Index
    extent: int


@dataclass(eq=False)
class Scalar:
    """One number per point. Equal scalars of a kernel are the same object."""

    dtype: DType
    operands: tuple[Scalar, ...]
    depends: frozenset[Symbol]


@dataclass(eq=False)
class Const(Scalar):
    value: np.generic


@dataclass(eq=False)
class Position(Scalar):
    """The value of an index, as an int64."""

    index: Index


@dataclass(eq=False)
class Within(Scalar):
    """Whether a range holds, as a bool."""

    range: Range


@dataclass(eq=False)
class Load(Scalar):
    """The element at `index`, plus the int64 `operands[0]` if there is one.

    Where some range of `mask` fails, memory is not touched and the value is arbitrary. An index may be negative.
    """

    param: Param
    index: Index
    mask: tuple[Range, ...]


@dataclass(eq=False)
class Apply(Scalar):
    """The elementwise primitive named `op`. Half precision meets only `cast`, `bitcast` and `select`."""

    op: str


@dataclass(eq=False)
class Placeholder(Scalar):
    """An argument of a `Combiner`."""


@dataclass(eq=False, frozen=True)
class Combiner:
    """An associative and commutative function on tuples: `result` in terms of `left` and `right`.

    With a state of one number, `name` is the elementwise primitive that it applies.
    """

    name: str
    identity: tuple[Const, ...]
    left: tuple[Placeholder, ...]
    right: tuple[Placeholder, ...]
    result: tuple[Scalar, ...]


@dataclass(eq=False)
class Reduction(Scalar):
    """The tuple `operands`, combined over all points of `over`. Only a `Reduced` refers to it.

    One that a stage lists is computed by that stage, over its columns. Any other is a short serial loop, run at each
    point that needs it.
    """

    combiner: Combiner
    over: tuple[Symbol, ...]


@dataclass(eq=False)
class Reduced(Scalar):
    """One item of the result of the `Reduction` in `operands[0]`."""

    item: int


@dataclass(frozen=True)
class Store:
    """Writes `value` at `index`, once for each point of its stage."""

    param: Param
    index: Index
    value: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Accumulate(Store):
    """Combines `value` across rows. `index` maps the stage's points one to one onto `range(size)`.

    The target deals the rows out to `Kernel.parts` parts, in a way that depends on shapes alone. Part `p` writes its
    own result at `p * size + index`, and a later kernel combines the parts.
    """

    combiner: Combiner
    size: int


@dataclass(frozen=True)
class Scatter(Store):
    """Writes, or with a combiner combines, `value` at `index + offset`, where `condition` holds.

    If it `collides`, several points may name one element. Without a combiner any of those may win.
    """

    offset: Scalar
    condition: Scalar
    combiner: Combiner | None
    collides: bool

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.value, self.offset, self.condition


@dataclass(frozen=True)
class Stage:
    """One loop nest over `columns`, outermost first; with none, it runs once per row.

    With a `limit`, which depends on rows alone and is positive, `columns[0]` stops at `min(extent, limit)`.
    """

    columns: tuple[Symbol, ...]
    reductions: tuple[Reduction, ...]
    stores: tuple[Store, ...]
    limit: Index | None = None

    @property
    def roots(self) -> list[Scalar]:
        """What the stage computes at each of its points."""
        consumers: tuple[Reduction | Store, ...] = (*self.reductions, *self.stores)
        return [operand for consumer in consumers for operand in consumer.operands]


def points(loops: Iterable[Symbol]) -> int:
    return prod(symbol.extent for symbol in loops)


def walk(roots: Iterable[Scalar], known: Container[Any] = (), opaque: type | tuple[()] = ()) -> Iterator[Scalar]:
    """The scalars that `roots` need, operands first, leaving out the `known` and not looking inside the `opaque`."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        scalar, ready = stack.pop()
        if ready:
            yield scalar
        elif scalar not in seen and scalar not in known:
            seen.add(scalar)
            stack.append((scalar, True))
            if not isinstance(scalar, opaque):
                stack.extend((operand, False) for operand in reversed(scalar.operands))
