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
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cinn.lowering.ir.kernel_text import kernel_text
from cinn.lowering.ir.nodes import (
    Accumulate,
    Load,
    Param,
    Position,
    Reduction,
    Scalar,
    Stage,
    Store,
    Within,
    points,
    walk,
)
from cinn.prim.base.dtypes import int64
from cinn.prim.base.errors import Location
from cinn.prim.symbolic.algebra import Expr, Index, Quotient, Remainder, Symbol
from cinn.prim.symbolic.sizes import Size


@dataclass(eq=False)
class Kernel:
    """See the module's description.

    `along_rows` says that memory runs mostly along `rows[-1]` (an elementwise kernel, a column reduction) and not
    along each stage's `columns[-1]` (a row reduction). Such a kernel has no `Accumulate`.
    """

    params: tuple[Param, ...]
    rows: tuple[Symbol, ...]
    stages: Sequence[Stage]
    along_rows: bool
    parts: int = 1
    label: str = "kernel"
    locations: dict[Scalar, Location] = field(default_factory=dict)
    code: Any = None  # If it takes sizes as scalar parameters: the target's code, with the numbers of this launch.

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
        return kernel_text(self)

    @cached_property
    def is_symbolic(self) -> bool:
        """Whether it holds a symbolic size, or takes one as a parameter."""
        if self.code is not None:
            return True
        found: list[Index | None] = [self.parts, *self.rows]
        for stage in self.stages:
            found += [stage.limit, *stage.columns, *(store.index for store in stage.stores)]
            found += [store.size for store in stage.stores if isinstance(store, Accumulate)]
        for x in self.scalars:
            found += [x.index] if isinstance(x, Load | Position) else x.over if isinstance(x, Reduction) else ()
            ranges = x.mask if isinstance(x, Load) else [x.range] if isinstance(x, Within) else ()
            found += [number for each in ranges for number in each]
        return any(map(_holds_size, found))

    def at_sizes(self, generated: Generated, concrete: Callable[[Any], Any]) -> Kernel:
        """The kernel for the sizes that `concrete` puts in. All such kernels share one function."""
        params = (*self.params, *[Param(len(self.params), int64)] * bool(generated.sizes))
        rows, parts, code = concrete((self.rows, self.parts, generated.code))
        kernel = Kernel(params, rows, _StagesOnDemand(self, concrete), self.along_rows, parts, self.label, code=code)
        kernel.text, kernel.name = self.text, generated.name
        return kernel

    @cached_property
    def name(self) -> str:
        """An identifier that says what the kernel fuses, and is the same in every run."""
        return f"{self.label}_{hashlib.sha256(self.text.encode()).hexdigest()[:8]}"


class Generated(NamedTuple):
    """A target's `code` for a kernel whose scalar parameters are `sizes`. One more pointer leads to them, as int64."""

    name: str
    sizes: tuple[Size, ...]
    code: Any


class _StagesOnDemand(Sequence[Stage]):
    """Most launches never look at them."""

    def __init__(self, general: Kernel, concrete: Callable[[Any], Any]) -> None:
        self._general, self._concrete = general, concrete

    @cached_property
    def _stages(self) -> Any:
        self._concrete(self._general.scalars)  # Operands come first, which keeps the recursion shallow.
        return self._concrete(self._general.stages)

    def __len__(self) -> int:
        return len(self._general.stages)

    def __getitem__(self, number: Any) -> Any:
        return self._stages[number]


def _holds_size(index: Index | None) -> bool:
    if not isinstance(index, Expr):
        return type(index) is Size
    if isinstance(index, Symbol):
        return _holds_size(index.extent)
    if isinstance(index, Quotient | Remainder):
        return _holds_size(index.divisor) or _holds_size(index.operand)
    return _holds_size(index.constant) or any(_holds_size(atom) or _holds_size(n) for atom, n in index.terms)


def generated_name(kernel: Kernel, code: str) -> str:
    """Kernels for different ranges of sizes have one name if they have one code."""
    return f"{kernel.label}_{hashlib.sha256(code.replace(kernel.name, '').encode()).hexdigest()[:12]}"
