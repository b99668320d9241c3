"""A kernel as text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from cinn.lowering.ir.nodes import (
    Accumulate,
    Apply,
    Const,
    Load,
    Position,
    Range,
    Reduced,
    Reduction,
    Scalar,
    Scatter,
    Store,
    Within,
    walk,
)
from cinn.prim.symbolic.algebra import Symbol

if TYPE_CHECKING:
    from cinn.lowering.ir.kernel import Kernel


def _loops(loops: Iterable[Symbol]) -> str:
    return ", ".join(f"{symbol.name} < {symbol.extent}" for symbol in loops)


def _range(range_: Range) -> str:
    return f"0 <= {range_.position} < {range_.extent}"


def _literal(const: Const) -> str:
    """Shows the bits too wherever the digits might not tell two numbers apart."""
    number = const.value.item()
    return f"{number}" if number == number else f"nan:{np.asarray(const.value).tobytes().hex()}"


def expression_text(scalar: Scalar, operands: list[str]) -> str:
    if isinstance(scalar, Apply):
        return f"{scalar.op}({', '.join(operands)})"
    if isinstance(scalar, Load):
        mask = f" if {' and '.join(map(_range, scalar.mask))}" if scalar.mask else ""
        return f"p{scalar.param.number}[{' + '.join([str(scalar.index), *operands])}]{mask}"
    if isinstance(scalar, Reduction):
        return f"reduce {scalar.combiner.name}({', '.join(operands)}) over {_loops(scalar.over)}"
    if isinstance(scalar, Reduced):
        return f"{operands[0]}.{scalar.item}"
    if isinstance(scalar, Within):
        return _range(scalar.range)
    if isinstance(scalar, Const):
        return f"const {_literal(scalar)}"
    assert isinstance(scalar, Position)
    return str(scalar.index)


def _statement(store: Store, names: dict[Scalar, str]) -> str:
    place, value = f"p{store.param.number}[{store.index}", names[store.value]
    if isinstance(store, Accumulate):
        return f"{place} + {store.size}*part] {store.combiner.name}= {value}"
    if isinstance(store, Scatter):
        op = store.combiner.name if store.combiner else ""
        text = f"{place} + {names[store.offset]}] {op}= {value} if {names[store.condition]}"
        return text if store.collides else f"{text} (distinct)"
    return f"{place}] = {value}"


def kernel_text(kernel: Kernel) -> str:
    params = ", ".join(f"p{p.number}: {'out ' * p.written}{'bulky ' * p.bulky}{p.dtype.name}" for p in kernel.params)
    traits = [
        f"vectors along {'rows' if kernel.along_rows else 'columns'}",
        *[f"{kernel.parts} parts"] * (kernel.parts > 1),
    ]
    lines = [f"({params}):", f"  rows {_loops(kernel.rows) or 'none'}; {'; '.join(traits)}"]
    names: dict[Scalar, str] = {}
    type_names = {dtype: dtype.name for dtype in {scalar.dtype for scalar in kernel.scalars}}
    for stage in kernel.stages:
        limit = "" if stage.limit is None else f", at most {stage.limit}"
        lines.append(f"  stage over {_loops(stage.columns)}{limit}" if stage.columns else "  stage once per row")
        for scalar in walk([*stage.reductions, *stage.roots], names):
            text = expression_text(scalar, [names[operand] for operand in scalar.operands])
            names[scalar] = f"s{len(names)}"
            lines.append(f"    {names[scalar]}: {type_names[scalar.dtype]} = {text}")
        lines += [f"    {_statement(store, names)}" for store in stage.stores]
    return "\n".join(lines)


def without_literals(text: str) -> str:
    return re.sub(r"const \S+", "const", text)
