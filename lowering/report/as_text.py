"""A report for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from cinn.lowering.ir.printing import printable
from cinn.lowering.report.findings import Findings, Section
from cinn.prim.base.errors import Location

_WIDTH = 100
_MOST_QUOTED = 8
_LEFT_ALIGNED = ("#", "step", "gives")


def as_text(report: Findings) -> str:
    margin = max(len(name) for name, _ in report.summary) + 2
    summary = [f"{name:{margin}}{text}" for name, text in report.summary]
    blocks = [[report.heading], list(_table(report)), summary]
    return _joined([*blocks, *map(_section_lines, report.sections)])


def overview_as_text(heading: str, sections: Sequence[Section]) -> str:
    return _joined([[heading], *map(_section_lines, sections)])


def _section_lines(section: Section) -> list[str]:
    lines = [f"{section.heading}:"]
    for text, location in section.items:
        lines += textwrap.wrap(text, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
        lines += _quoted([location] if location else [], 6)
    return lines


def _joined(blocks: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(printable(line.rstrip()) for line in block) for block in blocks if block)


def _table(report: Findings) -> Iterator[str]:
    if not report.lines:
        return
    columns = report.columns
    table = [report.cells(line) for line in report.lines]
    widths = {column: max(len(column), *(len(cells[column]) for cells in table)) for column in columns}

    def aligned(cells: dict[str, str]) -> str:
        return "  ".join(f"{cells[c]:{'<' if c in _LEFT_ALIGNED else '>'}{widths[c]}}" for c in columns)

    yield aligned({column: column for column in columns})
    for line, cells in zip(report.lines, table):
        yield aligned(cells)
        yield from _quoted(line.locations, widths["#"] + 4)


def _quoted(locations: Sequence[Location], indent: int) -> list[str]:
    lines = [f"{location}  {location.text.expandtabs(4)}" for location in locations[:_MOST_QUOTED]]
    if len(locations) > _MOST_QUOTED:
        lines.append(f"and {len(locations) - _MOST_QUOTED} more lines")
    room = _WIDTH - indent
    return [" " * indent + (line if len(line) <= room else line[: room - 3] + "...") for line in lines]
