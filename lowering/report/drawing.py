"""Draws a directed acyclic graph as SVG, in layers from top to bottom."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from cinn.lowering.ir.printing import printable

_CHARACTER_WIDTH, _LINE_HEIGHT, _PADDING = 6.7, 14, 6  # for the font of report.css
_MOST_CHARACTERS = 36
_GAP_ACROSS, _GAP_DOWN, _TIP = 12, 34, 6
_SWEEPS = 4


@dataclass(eq=False)
class Box:
    """A node, with an edge from each of its `sources`. One with no `style` is a point that long edges pass through."""

    style: str = ""
    title: str = ""
    details: Sequence[str] = ()
    tooltip: str = ""
    sources: dict[Box, None] = field(default_factory=dict)
    x: float = 0.0  # of its centre

    @property
    def labels(self) -> list[str]:
        texts = (self.title, *self.details)
        return [text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..." for text in texts]

    @property
    def width(self) -> float:
        return max(map(len, self.labels)) * _CHARACTER_WIDTH + 3 * _PADDING if self.style else 0.0

    @property
    def height(self) -> float:
        return (1 + len(self.details)) * _LINE_HEIGHT + 2 * _PADDING if self.style else 0.0


def escaped(text: str) -> str:
    return html.escape(printable(text))


def svg(boxes: Sequence[Box]) -> str:
    """A box must come after its sources."""
    layers = _layers(boxes)
    _place(layers)
    width = max(box.x + box.width / 2 for layer in layers for box in layer) + 2
    top, above = 1.0, 0.0
    shapes: list[str] = []
    for layer in layers:
        height = max(box.height for box in layer)
        for box in layer:
            shapes += _edges(box, top, above)
            shapes += _shape(box, top) if box.style else ()
        top, above = top + height + _GAP_DOWN, height
    size = f'width="{width:.0f}" height="{top - _GAP_DOWN + 1:.0f}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>{"".join(shapes)}</svg>'


def _layers(boxes: Sequence[Box]) -> list[list[Box]]:
    """Afterwards every edge joins neighbouring layers, and the long edges of one source share their points."""
    depth: dict[Box, int] = {}
    for box in boxes:
        depth[box] = 1 + max((depth[source] for source in box.sources), default=-1)
    first_use: dict[Box, int] = {}
    for box in boxes:
        for source in box.sources:
            first_use[source] = min(depth[box], first_use.get(source, depth[box]))
    depth |= {box: first - 1 for box, first in first_use.items() if not box.sources}

    layers: list[list[Box]] = [[] for _ in range(max(depth.values()) + 1)]
    trails = {box: [box] for box in boxes}
    for box in boxes:
        layers[depth[box]].append(box)
        for source in box.sources:
            trail = trails[source]
            while depth[source] + len(trail) < depth[box]:
                layers[depth[source] + len(trail)].append(point := Box(sources={trail[-1]: None}))
                trail.append(point)
        box.sources = {trails[source][depth[box] - depth[source] - 1]: None for source in box.sources}
    return [layer for layer in layers if layer]


def _place(layers: Sequence[list[Box]]) -> None:
    """Moves each box towards its neighbours, sweeping down and up, which also undoes most crossings."""
    targets: dict[Box, list[Box]] = {box: [] for layer in layers for box in layer}
    for box in targets:
        for source in box.sources:
            targets[source].append(box)
    for layer in layers:
        _pack(layer, dict.fromkeys(layer, 0.0))
    for _ in range(_SWEEPS):
        for layer in layers[1:]:
            _pack(layer, {box: fmean(other.x for other in box.sources or targets[box] or [box]) for box in layer})
        for layer in layers[-2::-1]:
            _pack(layer, {box: fmean(other.x for other in targets[box] or box.sources or [box]) for box in layer})
    left = min(box.x - box.width / 2 for box in targets) - 1
    for box in targets:
        box.x -= left


def _pack(layer: list[Box], wishes: dict[Box, float]) -> None:
    """Puts the boxes as near to their wishes as they can be without overlapping, in the sense of least squares."""
    layer.sort(key=wishes.__getitem__)
    offsets = [0.0]
    for left, right in pairwise(layer):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + _GAP_ACROSS)
    runs: list[tuple[float, int]] = []  # of boxes that touch: the shift that they share, and their number
    for box, offset in zip(layer, offsets):
        shift, count = wishes[box] - offset, 1
        while runs and runs[-1][0] > shift:
            other, others = runs.pop()
            shift, count = (shift * count + other * others) / (count + others), count + others
        runs.append((shift, count))
    for box, offset, shift in zip(layer, offsets, (shift for shift, count in runs for _ in range(count))):
        box.x = offset + shift


def _edges(box: Box, top: float, above: float) -> Iterator[str]:
    """The edges into a box whose layer starts at `top`. `above` is the height of the layer before."""
    floor = top - _GAP_DOWN
    for number, source in enumerate(sorted(box.sources, key=lambda source: source.x)):
        x = box.x + (number - (len(box.sources) - 1) / 2) * min(14, box.width / (len(box.sources) + 1))
        end = top - _TIP * bool(box.style)
        middle = (floor + end) / 2
        start = f"M{source.x:.1f} {floor - above + source.height:.1f}V{floor:.1f}"
        yield f'<path class="edge" d="{start}C{source.x:.1f} {middle:.1f} {x:.1f} {middle:.1f} {x:.1f} {end:.1f}"/>'
        if box.style:
            yield f'<path class="tip" d="M{x:.1f} {top:.1f}l-3.5 -{_TIP}h7z"/>'


def _shape(box: Box, top: float) -> Iterator[str]:
    tooltip = "\n".join(map(escaped, [box.title, *box.tooltip.splitlines()]))
    place = f'x="{box.x - box.width / 2:.1f}" y="{top:.1f}" width="{box.width:.1f}" height="{box.height:.1f}"'
    yield f'<g class="{box.style}"><title>{tooltip}</title><rect {place} rx="{14 if box.style == "array" else 3}"/>'
    for number, label in enumerate(box.labels):
        y = top + _PADDING + (number + 0.78) * _LINE_HEIGHT
        yield f'<text class="{"detail" if number else "title"}" x="{box.x:.1f}" y="{y:.1f}">{escaped(label)}</text>'
    yield "</g>"
