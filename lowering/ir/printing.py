"""Programs as text and as Graphviz graphs."""

from __future__ import annotations

from collections import Counter

from cinn.lowering.ir.program import Branch, Buffer, Instruction, Launch, Loop, Nested, Program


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
