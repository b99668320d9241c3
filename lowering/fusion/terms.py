"""What fusion decides: for each value that a kernel needs at some index, how the kernel gets it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from cinn.lowering.ir.nodes import Range
from cinn.lowering.ir.program import Buffer
from cinn.prim.core.ir import Value
from cinn.prim.symbolic.algebra import Index

if TYPE_CHECKING:
    from cinn.lowering.fusion.nests import Nest


@dataclass(eq=False)
class Use:
    """`value[index]`, which `nest` needs at each point of the loops `space`."""

    value: Value
    index: tuple[Index, ...]
    nest: Nest
    space: Index
    term: Term | None = None


class Strided(NamedTuple):
    """A value seen in the memory of the stored value `root`. Counts are in elements."""

    root: Value
    offset: int
    strides: tuple[int, ...]


@dataclass
class Same:
    use: Use


@dataclass
class Loaded:
    """Read from the value's buffer."""


@dataclass
class Computed:
    """The value's own elementwise or input-free primitive."""

    operands: Sequence[Use]


@dataclass
class Chosen:
    """The first case whose ranges all hold, or else the last."""

    cases: Sequence[tuple[Sequence[Range], Use]]


@dataclass
class Gathered:
    source: Strided
    indices: Sequence[Use]


@dataclass
class Unrolled:
    """A short reduction, as one tuple of operands per step."""

    steps: Sequence[Sequence[Use]]


@dataclass
class Looped:
    """A reduction over the loops `over`."""

    over: Index
    operands: Sequence[Use]


Term: TypeAlias = Same | Loaded | Computed | Chosen | Gathered | Unrolled | Looped


@dataclass
class Sink:
    """Writes `use` to element `position` of `buffer`, at each point of the use's space.

    A scatter adds `stride * index` for each of its `indices`, which are `(index, extent, stride)`. With a
    `condition`, it writes only where that holds.
    """

    buffer: Buffer
    position: Index
    use: Use
    indices: Sequence[tuple[Use, int, int]] = ()
    op: str | None = None
    condition: Use | None = None

    @property
    def uses(self) -> list[Use]:
        return [self.use, *(use for use, _, _ in self.indices), *([self.condition] if self.condition else [])]


def operands(term: Term | None) -> Sequence[Use]:
    if isinstance(term, Same):
        return [term.use]
    if isinstance(term, Chosen):
        return [use for _, use in term.cases]
    if isinstance(term, Unrolled):
        return [use for step in term.steps for use in step]
    if isinstance(term, Gathered):
        return term.indices
    return term.operands if isinstance(term, Computed | Looped) else ()
