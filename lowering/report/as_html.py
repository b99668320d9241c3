"""A report for a notebook. It holds no script and loads nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cinn.lowering.ir.program import Buffer
from cinn.lowering.report.drawing import Box, escaped, svg
from cinn.lowering.report.findings import Findings, Line, Section
from cinn.lowering.report.rows import Row
from cinn.prim.base.errors import Location
from cinn.prim.core.ir import ArrayType

MOST_DRAWN = 120
_MOST_QUOTED = 8
_WORDS = ("#", "step", "gives")


def as_html(report: Findings) -> str:
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    summary = "".join(f"<tr><th>{name}</th><td>{escaped(text)}</td></tr>" for name, text in report.summary)
    parts = [f"<style>{style}</style>", f"<h3>{escaped(report.heading)}</h3>", f"<table>{summary}</table>"]
    if report.lines:
        header = "".join(f"<th{_class(column)}>{column}</th>" for column in report.columns)
        parts.append(f'<table class="steps"><thead><tr>{header}</tr></thead><tbody>')
        parts += [*_table_rows(report), "</tbody></table>"]
    parts += map(_section, report.sections)
    names = {buffer: _short(name) for buffer, name in report.input_names.items()}
    parts += _drawing("Graph", report, report.top_rows, names)
    for line in report.lines:
        for case, body in enumerate(line.rows[0].bodies):
            caption = f"Case {case} of step {line.number}" if line.kind == "branch" else f"Body of step {line.number}"
            parts += _drawing(caption, report, body.rows, {})
    return "\n".join(['<div class="cinn-report">', *parts, "</div>"])


def overview_as_html(heading: str, sections: Sequence[Section]) -> str:
    return "\n".join(['<div class="cinn-report">', f"<h3>{escaped(heading)}</h3>", *map(_section, sections), "</div>"])


def _section(section: Section) -> str:
    listed = "".join(f"<li>{escaped(text)}{_quoted([at] if at else [])}</li>" for text, at in section.items)
    return f"<h4>{section.heading}</h4><ul>{listed}</ul>"


def _class(column: str) -> str:
    return "" if column in _WORDS else ' class="figure"'


def _table_rows(report: Findings) -> Iterator[str]:
    columns = report.columns
    for line in report.lines:
        cells = {column: escaped(text) for column, text in report.cells(line).items()}
        cells["step"] = f'<div style="margin-left:{line.depth}em"><b>{cells["step"]}</b>{_quoted(line.locations)}</div>'
        if cells["share"]:
            cells["share"] += f'<span class="bar" style="width:{cells["share"]}"></span>'
        yield "<tr>" + "".join(f"<td{_class(column)}>{cells[column]}</td>" for column in columns) + "</tr>"


def _quoted(locations: Sequence[Location]) -> str:
    lines = [
        f'<div><code><span class="where" title="{escaped(at.file)}">{escaped(str(at))}</span> '
        f"{escaped(at.text.expandtabs(4))}</code></div>"
        for at in locations
    ]
    shown, hidden = "".join(lines[:_MOST_QUOTED]), lines[_MOST_QUOTED:]
    return shown + (f"<details><summary>{len(hidden)} more</summary>{''.join(hidden)}</details>" if hidden else "")


def _short(name: str) -> str:
    """`x` for "the argument `x`"."""
    return name[name.index("`") + 1 : -1] if name.endswith("`") and name.count("`") > 1 else name


def _drawing(caption: str, report: Findings, rows: Sequence[Row], names: Mapping[Buffer, str]) -> list[str]:
    if len(rows) > MOST_DRAWN:
        return [f"<h4>{caption}</h4><p>Its {len(rows):,} steps are too many to draw.</p>"]
    return [f'<h4>{caption}</h4><div class="drawing">{svg(_boxes(report, rows, names))}</div>'] if rows else []


def _step_box(report: Findings, line: Line) -> Box:
    cells, row = report.cells(line), line.rows[0]
    style = "nested" if row.bodies else "joint" if row.members else line.kind
    figures = ", ".join(filter(None, [cells["moved"], cells["time"]]))
    members = [f"{member.number} {member.title}" for member in (line.parts[0] if row.members else ())]
    details = [*members[:4], *["..."] * (len(members) > 4), figures + f" in {cells['runs']} runs" * (line.runs != 1)]
    return Box(style, f"{line.number} {line.title}", details, "\n".join(map(str, line.locations)))


def _boxes(report: Findings, rows: Sequence[Row], names: Mapping[Buffer, str]) -> list[Box]:
    """The inputs, the steps and the results. Equal steps each have a box; arrays of the same steps share one."""
    lines = {row: line for line in report.lines for row in line.rows}
    steps: list[Box] = []
    readers: dict[Buffer, dict[Box, None]] = {}
    writers: dict[Buffer, dict[Box, None]] = {}
    for row in rows:
        steps.append(box := _step_box(report, lines[row]))
        for buffer in row.reads:
            box.sources.update(writers.get(buffer, {}))
            if buffer.role == "input" and buffer not in writers:
                readers.setdefault(buffer, {})[box] = None
        for buffer in row.writes:
            writers.setdefault(buffer, {})[box] = None

    inputs = []
    for users, box in _array_boxes(readers, names, "input"):
        inputs.append(box)
        for user in users:
            user.sources[box] = None
    results = {buffer: boxes for buffer, boxes in writers.items() if buffer.role != "internal"}
    updated = {buffer: f"{name}, in place" for buffer, name in names.items()}
    outputs = []
    for users, box in _array_boxes(results, updated, "result"):
        box.sources.update(dict.fromkeys(users))
        outputs.append(box)
    return [*inputs, *steps, *outputs]


def _array_boxes(
    users: Mapping[Buffer, Mapping[Box, None]], names: Mapping[Buffer, str], otherwise: str
) -> Iterator[tuple[tuple[Box, ...], Box]]:
    groups: dict[tuple[Box, ...], list[Buffer]] = {}
    for buffer, boxes in users.items():
        groups.setdefault(tuple(boxes), []).append(buffer)
    for group, buffers in groups.items():
        labels = [(names.get(b, otherwise), str(ArrayType(b.shape, b.dtype))) for b in buffers]
        title = ", ".join(name for name, _ in labels) if buffers[0] in names else otherwise + "s" * (len(buffers) > 1)
        detail = labels[0][1] if len(buffers) == 1 else f"{len(buffers)} arrays"
        yield group, Box("array", title, [detail], "\n".join(f"{name}: {type_}" for name, type_ in labels))
