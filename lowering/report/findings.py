"""The figures and findings of a report, apart from how they are shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cinn.lowering.ir.program import Buffer, Program
from cinn.lowering.report.copies import copies
from cinn.lowering.report.rows import Row, Survey, Timing, at_any_depth
from cinn.lowering.report.widening import Widening
from cinn.prim.base.errors import Location
from cinn.prim.core.ir import ArrayType


@dataclass(eq=False)
class Line:
    """A line of the table, which stands for one row or for several equal ones. Figures are totals for a call.

    A step that runs as part of another has no figures; without a profile there are no `seconds`.
    """

    number: str
    rows: list[Row]
    runs: int
    bytes_moved: int | None
    seconds: float | None
    parts: list[list[Line]]  # the lines of its members, or those of each body

    @property
    def kind(self) -> str:
        return self.rows[0].kind

    @property
    def name(self) -> str:
        return self.rows[0].name

    @property
    def title(self) -> str:
        return self.name if self.kind == "kernel" else f"{self.kind} {self.name}".strip()

    @property
    def locations(self) -> tuple[Location, ...]:
        return self.rows[0].locations

    @property
    def depth(self) -> int:
        return self.number.count(".")

    @property
    def results(self) -> str:
        largest_first = sorted(self.rows[0].writes, key=lambda buffer: -buffer.nbytes)
        types = [str(ArrayType(buffer.shape, buffer.dtype)) for buffer in largest_first]
        return f"{types[0]} and {len(types) - 1} more" if len(types) > 1 else "".join(types)


class Section(NamedTuple):
    """Sentences under a heading, each with the user's line that it is about, if any."""

    heading: str
    items: list[tuple[str, Location | None]]


class InPython(NamedTuple):
    """A place that runs as Python, with its figures for one call."""

    name: str
    location: Location | None
    runs: int
    seconds: float
    share: float  # of the whole call's time


def python_section(places: Sequence[InPython]) -> Section:
    items = [
        (f"{x.name}{f', {x.runs} times' * (x.runs > 1)}: {time_text(x.seconds)}, {x.share:.0%} of the call", x.location)
        for x in places
    ]
    return Section("Runs as Python", items)


class Findings:
    """What a program does on a target.

    `bytes_moved` is the traffic with memory of one call, and `minimum_bytes` that of reading the inputs and writing
    the results once. `peak_bytes` is the memory of the results and the workspace. `copies` has each copy of a whole
    array that the call makes. `loops` says how each loop runs, and why. Only a profile has `seconds`.
    """

    def __init__(
        self,
        name: str,
        target: str,
        program: Program,
        input_names: Sequence[str],
        widenings: Sequence[Widening],
        survey: Survey,
        timing: Timing | None,
        timing_wanted: bool,
        size_notes: Sequence[str] = (),
        inputs: Sequence[Any] = (),
    ) -> None:
        self.name, self.target, self.program, self.widenings = name, target, program, list(widenings)
        self.input_names = dict(zip(program.inputs, input_names))
        self.copies = copies(program, self.input_names, inputs, target)
        self._rows, self._timing, self._timing_wanted = list(at_any_depth(survey.rows)), timing, timing_wanted
        self.top_rows, self.top = survey.rows, self._lines(survey.rows, "", 1)
        self.lines = list(_flattened(self.top))
        self.bytes_moved = sum(line.bytes_moved or 0 for line in self.top)
        self.minimum_bytes = _minimum(survey.rows)
        self._workspace_bytes = survey.workspace_bytes
        self.peak_bytes = survey.workspace_bytes + _size(program.outputs)
        self.refusals, self.size_notes = list(program.refusals), list(size_notes)
        self.loops = program.notes
        self.seconds = timing.call_seconds if timing else None
        self.copy_bandwidth = timing.copy_bytes_per_second if timing else None

    def _lines(self, rows: Sequence[Row], prefix: str, runs: int, figures: bool = True) -> list[Line]:
        """`runs` is how often the program that holds the rows is taken to run, where nothing was measured."""
        groups: dict[Hashable, list[Row]] = {}
        for row in rows:
            groups.setdefault(_likeness(row), []).append(row)
        return [self._line(group, f"{prefix}{n}", runs, figures) for n, group in enumerate(groups.values(), 1)]

    def _line(self, rows: list[Row], number: str, outer_runs: int, figures: bool) -> Line:
        first, sample = rows[0], self._timing.steps if self._timing and figures else None
        runs = sum(sample.runs[row.step] for row in rows) if sample else outer_runs * len(rows)
        seconds = sum(sample.seconds.get(row.step, 0.0) for row in rows) if sample else None
        if not first.bodies:
            members = [self._lines(first.members, f"{number}.", runs, figures=False)] if first.members else []
            return Line(number, rows, runs, runs * sum(first.traffic.values()) if figures else None, seconds, members)
        parts = []
        for case in range(len(first.bodies)):
            inner = [inner for row in rows for inner in row.bodies[case].rows]
            prefix = f"{number}.case{case}." if first.kind == "branch" else f"{number}."
            parts.append(
                self._lines(inner, prefix, outer_runs * (1 if first.steps_per_run is None else first.steps_per_run))
            )
        totals = [sum(line.bytes_moved or 0 for line in part) for part in parts]
        return Line(number, rows, runs, sum(totals) if sample else max(totals), seconds, parts)

    def share_of_copy(self, line: Line) -> float | None:
        """The line's bytes per second, over those of a plain copy."""
        if not (line.seconds and line.bytes_moved and self.copy_bandwidth):
            return None
        return line.bytes_moved / line.seconds / self.copy_bandwidth

    @property
    def heading(self) -> str:
        kinds = Counter(row.kind for row in self._rows)
        counts = [(kinds["kernel"], "kernel launch", "es"), (kinds["call"], "library call", "s")]
        counts += [(kinds["loop"] + kinds["while loop"], "loop", "s"), (kinds["branch"], "branch", "es")]
        parts = [f"{count} {noun}{ending * (count != 1)}" for count, noun, ending in counts if count]
        return f"{self.name} on {self.target}: {', '.join(parts) or 'nothing to run'}"

    @property
    def columns(self) -> list[str]:
        repeats = any(line.runs != 1 for line in self.lines)
        return ["#", "step", "gives", *["runs"] * repeats, "moved", *["time", "share", "of copy"] * bool(self._timing)]

    def cells(self, line: Line) -> dict[str, str]:
        total = sum(line.seconds or 0.0 for line in self.top)
        share = self.share_of_copy(line)
        return {
            "#": line.number,
            "step": line.title,
            "gives": line.results,
            "runs": f"{line.runs:,}",
            "moved": "" if line.bytes_moved is None else size_text(line.bytes_moved),
            "time": "" if line.seconds is None else time_text(line.seconds),
            "share": "" if line.seconds is None or not total else f"{line.seconds / total:.0%}",
            "of copy": "" if share is None else f"{share:.0%}",
        }

    @property
    def summary(self) -> list[tuple[str, str]]:
        moved, least = size_text(self.bytes_moved), size_text(self.minimum_bytes)
        if self.minimum_bytes:
            moved += f", {self.bytes_moved / self.minimum_bytes:.2f} times the minimum of {least}"
        constants = {b for each in self.program.programs for b in each.buffers if b.role == "constant"}
        parts = f"{size_text(_size(self.program.outputs))} of results, {size_text(self._workspace_bytes)} of workspace"
        given = size_text(_size([*self.program.inputs, *constants]))
        items = [("Moved", moved), ("Peak memory", f"{size_text(self.peak_bytes)} ({parts}), and {given} of inputs")]
        if self.copies:
            items.append(("Copies", f"{len(self.copies)}, of {size_text(sum(copy.nbytes for copy in self.copies))}"))
        if timing := self._timing:
            rate = timing.copy_bytes_per_second
            share = f"{self.bytes_moved / timing.call_seconds / rate:.0%} of the copy bandwidth ({size_text(rate)}/s)"
            items.append(("Time", f"{time_text(timing.call_seconds)} a call, {share}"))
        return items

    @property
    def sections(self) -> list[Section]:
        inside = (row for row in self._rows if any(buffer.role == "internal" for buffer, _ in row.traffic))
        walls = dict.fromkeys(row.name for row in inside if row.kind == "call")
        refusals = [text + f" ({count} times)" * (count > 1) for text, count in Counter(self.refusals).items()]
        refusals += [f"{name} is a library call, so its operands and results are stored" for name in walls]
        widened = [
            (f"{w.source} becomes {w.target}{f', to meet {w.cause}' if w.cause else ''}", w.location)
            for w in self.widenings
        ]
        copied = [
            (f"{copy.sentence} ({size_text(copy.nbytes)}{f', {count} times' * (count > 1)})", copy.location)
            for copy, count in Counter(self.copies).items()
        ]
        loops = [(f"{how[0].upper()}{how[1:]}: {why}", where) for how, why, where in dict.fromkeys(self.loops)]
        sections = [
            Section("Loops", loops),
            Section("Not fused", [(text, None) for text in refusals]),
            Section("Copied", copied),
            Section("Widened to float64", widened),
            Section("Symbolic sizes", [(note, None) for note in self.size_notes]),
            Section("Notes", [(note, None) for note in self._notes()]),
        ]
        return [section for section in sections if section.items]

    def _notes(self) -> Iterator[str]:
        kinds = {row.kind for row in self._rows}
        if cached := sum(line.runs * line.rows[0].cached_bytes for line in self.lines):
            yield (
                "The steps of strips run together, a few rows at a time. What they store for each other stays in "
                f"the cache, which saves {size_text(cached)} of traffic."
            )
        if "side by side" in kinds:
            yield "Kernels side by side share one launch."
        if "while loop" in kinds and not self._timing:
            yield "A while loop is counted for one step."
        if "branch" in kinds and not self._timing:
            yield "A branch is counted for the case that moves the most."
        if self._timing:
            yield self._timing.note
            if any((self.share_of_copy(line) or 0) > 1.2 for line in self.lines):
                yield "A step that is much faster than a copy finds its arrays in a cache."
        elif self._timing_wanted:
            yield f"Nothing was timed: {self.target} is a simulator, and its speed says nothing about a GPU's."


def _likeness(row: Row) -> Hashable:
    inner = tuple(tuple(map(_likeness, rows)) for rows in (row.members, *(body.rows for body in row.bodies)))
    return row.kind, row.name, row.locations, tuple(row.traffic.values()), row.cached_bytes, inner


def _flattened(lines: Iterable[Line]) -> Iterator[Line]:
    for line in lines:
        yield line
        for part in line.parts:
            yield from _flattened(part)


def _minimum(rows: Sequence[Row]) -> int:
    """Of an array that is used only in part, only that part counts."""
    used: Counter[tuple[Buffer, bool]] = Counter()
    for row in rows:
        used.update(row.traffic)
    needed = (
        (b, count) for (b, written), count in used.items() if b.role != "internal" and (written or b.role != "output")
    )
    return sum(min(count, buffer.nbytes) for buffer, count in needed)


def _size(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def size_text(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def time_text(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def _scaled(amount: float, units: Sequence[str]) -> str:
    power = 0
    while amount >= 999.5 and power < len(units) - 1:
        amount, power = amount / 1000, power + 1
    return f"{amount:.{0 if amount >= 99.95 or not power else 1 if amount >= 9.995 else 2}f} {units[power]}"
