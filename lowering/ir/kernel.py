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
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cinn.lowering.ir.kernel_text import kernel_text
from cinn.lowering.ir.nodes import Load, Param, Position, Scalar, Stage, Store, Within, points, walk
from cinn.prim.base.dtypes import int64
from cinn.prim.base.errors import Location
from cinn.prim.symbolic.algebra import Expr, Symbol
from cinn.prim.symbolic.sizes import MARKED, Size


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
        return kernel_text(self)

    @cached_property
    def is_symbolic(self) -> bool:
        """Whether it holds a symbolic size. Its text alone would not show one that is a term of 0 or a factor of 1."""
        indices = [stage.limit for stage in self.stages] + [store.index for store in self.stores]
        indices += [x.index for x in self.scalars if isinstance(x, Load | Position)]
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
    formulas: tuple[Size, ...]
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
