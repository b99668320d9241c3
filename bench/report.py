"""Collects the results, and writes them into docs/performance.md with a chart."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from bench.machine import installed

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"


def _table(rows: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|" + "---|" * len(rows[0]), *body])


@dataclass
class Report:
    target: str
    machine: str
    bars: list[tuple[str, str, str, str]] = field(default_factory=list)
    sections: dict[str, list[Sequence[str]]] = field(default_factory=dict)
    speedups: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    folder: Path | None = None  # where a copy of the page is kept up to date, in case the run is cut short

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Notes a failure of what runs within, and goes on."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failures.append(name)
        finally:
            if self.folder:
                self.write(self.folder)

    def bar(self, what: str, bar: str, measured: str, met: bool) -> None:
        self.bars.append((what, bar, measured, "met" if met else "**missed**"))

    def judge(self, what: str, ratios: Sequence[float], goal: float, least: float = 0) -> None:
        mean, worst, floor = geometric_mean(ratios), min(ratios), f", none under {least}×" if least else ""
        self.bar(what, f"≥ {goal}×{floor}", f"{mean:.2f}×, worst {worst:.2f}×", mean >= goal and worst >= least)

    def row(self, section: str, cells: dict[str, str]) -> None:
        self.sections.setdefault(section, [list(cells)]).append(list(cells.values()))
        print(f"{section}: " + ", ".join(f"{name} {text}" for name, text in cells.items() if text), flush=True)

    def summary(self) -> str:
        """For the terminal. The page has the figures alone."""
        return _table([("Target", "Bar", "Measured", "Result"), *self.bars])

    def write(self, folder: Path, with_chart: bool = False) -> None:
        """Writes the page into `folder`, with this target's part replaced."""
        figures = [(what, measured) for what, _, measured, _ in self.bars]
        parts = [f"Measured on {self.machine}.", _table([("Measure", "Result"), *figures])]
        parts += [f"These failed: {', '.join(self.failures)}."] * bool(self.failures)
        folder.mkdir(parents=True, exist_ok=True)
        if with_chart and installed("matplotlib") and self.speedups:
            chart = folder / f"performance-{self.target}.svg"
            self._draw(chart)
            parts.append(f"![Speed against the faster peer, by program]({chart.name})")
        parts += [f"### {title}\n\n{_table(rows)}" for title, rows in self.sections.items()]
        marked = re.compile(rf"(<!-- {self.target} -->).*?(<!-- end -->)", re.DOTALL)
        text = "\n\n".join(parts)
        page = marked.sub(lambda found: f"{found[1]}\n{text}\n{found[2]}", PAGE.read_text(encoding="utf-8"))
        (folder / PAGE.name).write_text(page, encoding="utf-8")

    def _draw(self, path: Path) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        count = sum(map(len, self.speedups.values()))
        figure = Figure(figsize=(7.5, 1.2 + 0.22 * count), layout="constrained")
        axes = figure.subplots()
        for title, ratios in self.speedups.items():
            bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, label=title)
            axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios.values()], padding=3, fontsize=8)
        axes.set(xscale="log", xlabel="cinn's speed over the faster peer's", ylim=(count - 0.4, -0.6))
        ticks = [2.0**n for n in range(-1, 6)]
        axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cinn"}):
            figure.savefig(path, metadata={"Date": None})
