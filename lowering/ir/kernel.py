"""The kernel IR that all targets share.

A kernel visits every point of its `rows`, in any order or all at once. For each row it runs its stages in order, and
each stage loops over its own `columns`. What a stage computes is a DAG of `Scalar`s; a scalar belongs to no stage,
and may be computed wherever the loop variables that it `depends` on are defined. A scalar that two stages share may
therefore be kept on chip between them or computed again: both give the same bits.

No scalar traps or has an effect, so lanes that a `select` discards may be computed. No kernel reads an element that
another of its points writes. Kernels hold no complex numbers, and no loop has an extent of 0.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cinn.prim.base.dtypes import DType, int64
from cinn.prim.base.errors import Location
from cinn.prim.symbolic.algebra import Expr, Index, Symbol
from cinn.prim.symbolic.sizes import MARKED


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
    """Writes, or with a combiner combines, `value` at `index + offset`, where `condition` holds. Points may collide.

    Without a combiner any of the colliding points may win.
    """

    offset: Scalar
    condition: Scalar
    combiner: Combiner | None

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


@dataclass(eq=False)
class Kernel:
    """See the module's description.

    `along_rows` says that memory runs mostly along `rows[-1]` (an elementwise kernel, a column reduction) and not
    along each stage's `columns[-1]` (a row reduction). Such a kernel has no `Accumulate`.
    """

    params: tuple[Param, ...]
    rows: tuple[Symbol, ...]
    stages: tuple[Stage, ...]
    along_rows: bool
    parts: int = 1
    label: str = "kernel"
    locations: dict[Scalar, Location] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return points(self.rows)

    @cached_property
    def scalars(self) -> list[Scalar]:
        """Every scalar of the kernel, operands first."""
        return list(walk(s for stage in self.stages for s in (*stage.reductions, *stage.roots)))

    @cached_property
    def stores(self) -> list[Store]:
        return [store for stage in self.stages for store in stage.stores]

    @cached_property
    def text(self) -> str:
        """The kernel's whole meaning: kernels with equal text are interchangeable."""
        from cinn.lowering.ir.printing import kernel_text

        return kernel_text(self)

    @cached_property
    def is_symbolic(self) -> bool:
        """Whether it holds a symbolic size. Its text alone would not show one that is a term of 0 or a factor of 1."""
        indices = [getattr(x, "index", None) for x in (*self.scalars, *self.stores)] + [s.limit for s in self.stages]
        indices += [x.range.position for x in self.scalars if isinstance(x, Within)]
        indices += [position for x in self.scalars if isinstance(x, Load) for position, _ in x.mask]
        return any(map(MARKED.search, (self.text, *(index.key for index in indices if isinstance(index, Expr)))))

    @cached_property
    def name(self) -> str:
        """An identifier that says what the kernel fuses, and is the same in every run."""
        return f"{self.label}_{hashlib.sha256(self.text.encode()).hexdigest()[:8]}"


class Generated(NamedTuple):
    """A target's `code` for a kernel with symbolic sizes. It reads `formulas` from one more parameter, as int64."""

    name: str
    formulas: tuple[str, ...]
    code: Any


class Prebuilt(Kernel):
    """The kernel `general` at given sizes, whose `code` all such kernels share, apart from the numbers of a launch."""

    def __init__(
        self,
        general: Kernel,
        generated: Generated,
        concrete: Callable[[Any], Any],
    ) -> None:
        self.general, self.name, self._concrete = general, generated.name, concrete
        self.params = (*general.params, *[Param(len(general.params), int64)] * bool(generated.formulas))
        self.rows, self.parts, self.code = concrete((general.rows, general.parts, generated.code))
        self.is_symbolic = True
        self.along_rows, self.label, self.text, self.locations = general.along_rows, general.label, general.text, {}

    @cached_property
    def stages(self) -> tuple[Stage, ...]:  # type: ignore[override]
        """Most launches need none of this."""
        self._concrete(self.general.scalars)  # Operands come first, which keeps the recursion shallow.
        stages: tuple[Stage, ...] = self._concrete(self.general.stages)
        return stages


def generated_name(kernel: Kernel, code: str) -> str:
    """Kernels for different ranges of sizes have one name if they have one code."""
    return f"{kernel.label}_{hashlib.sha256(code.replace(kernel.name, '').encode()).hexdigest()[:12]}"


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
