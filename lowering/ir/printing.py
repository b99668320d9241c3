"""Kernels and programs as text, and programs as Graphviz graphs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from cinn.lowering.ir.kernel import (
    Accumulate,
    Apply,
    Const,
    Kernel,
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
from cinn.lowering.ir.program import Branch, Buffer, Instruction, Launch, Loop, Nested, Program
from cinn.prim.symbolic.algebra import Symbol


def _loops(loops: Iterable[Symbol]) -> str:
    return ", ".join(f"{symbol.name} < {symbol.extent}" for symbol in loops)


def _range(range_: Range) -> str:
    return f"0 <= {range_.position} < {range_.extent}"


def _literal(const: Const) -> str:
    """Shows the bits too wherever the digits might not tell two numbers apart."""
    number = const.value.item()
    return f"{number}" if number == number else f"nan:{np.asarray(const.value).tobytes().hex()}"


def _expression(scalar: Scalar, operands: list[str]) -> str:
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
        return f"{place} + {names[store.offset]}] {op}= {value} if {names[store.condition]}"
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
            text = _expression(scalar, [names[operand] for operand in scalar.operands])
            names[scalar] = f"s{len(names)}"
            lines.append(f"    {names[scalar]}: {type_names[scalar.dtype]} = {text}")
        lines += [f"    {_statement(store, names)}" for store in stage.stores]
    return "\n".join(lines)


def without_literals(text: str) -> str:
    return re.sub(r"const \S+", "const", text)


def buffer_names(program: Program) -> dict[Buffer, str]:
    prefixes = {"input": "in", "output": "out", "internal": "tmp", "constant": "const"}
    counts: Counter[str] = Counter()
    names = {}
    for buffer in dict.fromkeys(buffer for each in program.programs for buffer in each.buffers):
        names[buffer] = f"{prefixes[buffer.role]}{counts[buffer.role]}"
        counts[buffer.role] += 1
    return names


def _typed(buffer: Buffer) -> str:
    return f"{buffer.dtype.name}[{','.join(map(str, buffer.shape))}]"


def title(step: Instruction) -> str:
    if isinstance(step, Loop):
        limit = "" if step.length is None else f" of {'at most ' * step.conditional}{step.length} steps"
        return f"{'while ' * step.conditional}loop{limit}"
    if isinstance(step, Branch):
        return "branch"
    return f"launch {step.kernel.name}" if isinstance(step, Launch) else f"call {step.op}"


def instruction_lines(program: Program, names: dict[Buffer, str] | None = None) -> list[str]:
    names = names or buffer_names(program)
    lines = []
    for step in program.instructions:
        results = ", ".join(f"{names[buffer]}: {_typed(buffer)}" for buffer in step.writes)
        where = f"  # {', '.join(map(str, step.locations))}" if step.locations else ""
        lines.append(f"{results} = {title(step)}({', '.join(names[buffer] for buffer in step.reads)}){where}")
        for body in step.bodies if isinstance(step, Nested) else ():
            takes, gives = (", ".join(names[buffer] for buffer in side) for side in (body.inputs, body.outputs))
            lines += [f"  body({takes}) -> {gives}:", *(f"    {line}" for line in instruction_lines(body, names))]
    return lines


def printable(text: str) -> str:
    """The user's text without what would break a line, steer a terminal or fail to be encoded."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def _quoted(*lines: str) -> str:
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def to_dot(program: Program) -> str:
    names = buffer_names(program)
    lines = ["digraph program {", '  node [fontname="Helvetica", fontsize=11];']
    for buffer, name in names.items():
        style = "dashed" if buffer.role == "internal" else "solid"
        lines.append(f"  {name} [shape=ellipse, style={style}, label={_quoted(name, _typed(buffer))}];")
    for number, step in enumerate(step for each in program.programs for step in each.instructions):
        colour = "lightblue" if isinstance(step, Launch) else "wheat"
        label = _quoted(title(step), *map(str, step.locations[:4]))
        lines.append(f"  step{number} [shape=box, style=filled, fillcolor={colour}, label={label}];")
        lines += [f"  {names[buffer]} -> step{number};" for buffer in dict.fromkeys(step.reads)]
        lines += [f"  step{number} -> {names[buffer]};" for buffer in dict.fromkeys(step.writes)]
        for body in step.bodies if isinstance(step, Nested) else ():
            lines += [f"  step{number} -> {names[buffer]} [style=dotted];" for buffer in body.inputs]
            lines += [f"  {names[buffer]} -> step{number} [style=dotted];" for buffer in body.outputs]
    return "\n".join([*lines, "}"])
