"""Lays out the groups of a model in rows, and draws them as SVG."""

import heapq
import html
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from recurro.compiler.segments.flow import Flow, Group
from recurro.printable import printable

#: In pixels, for a monospaced font of 12.
_CHARACTER, _LINE, _PADDING, _GAP, _LANE = 7.3, 16, 8, 44, 8
_LONGEST_LINE = 56


@dataclass
class _Box:
    group: Group
    headings: list[str]
    lines: list[str]
    row: int = 0
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        return _CHARACTER * max(map(len, [*self.headings, *self.lines])) + 2 * _PADDING

    @property
    def height(self) -> float:
        return _LINE * (len(self.headings) + len(self.lines)) + _PADDING


def escaped(text: str) -> str:
    return html.escape(printable(text))


def drawing(flow: Flow) -> str:
    boxes = {group: _box(group) for group in (*flow.inputs, *flow.work, *flow.outputs)}
    rows = _rows(flow, boxes)
    half_width, bottoms = _place(rows, boxes)
    lanes = _lanes(boxes)
    shapes = []
    for box in boxes.values():
        for source in box.group.sources:
            lane = half_width + _LANE * (2 + lanes.get(source, 0))
            shapes.append(f'<path class="edge" d="{_route(boxes[source], box, bottoms, lane)}"/>')
    shapes += ("".join(_drawn(box)) for box in boxes.values())
    width = 2 * half_width + _LANE * (4 + max(lanes.values(), default=0))
    height = bottoms[-1] + _GAP if bottoms else 0
    return "\n".join(
        [
            f'<svg width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="{-half_width - 2:.0f} 0 {width:.0f} {height:.0f}">',
            '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" '
            'orient="auto"><path d="M0 0L8 4L0 8z"/></marker>',
            *shapes,
            "</svg>",
        ]
    )


def _box(group: Group) -> _Box:
    headings = [f"{kernel.name}: {kernel.engine} {kernel.kind}" for kernel in group.kernels] or [group.name]
    lines = [f"{node.op} {_cut(node.name, _LONGEST_LINE - len(node.op))}" for node in group.nodes]
    return _Box(group, [_cut(heading, _LONGEST_LINE) for heading in headings], lines)


def _cut(name: str, room: int) -> str:
    """Exporters' names differ at their ends."""
    name, room = printable(name), max(room, 8)
    return name if len(name) <= room else f"…{name[1 - room :]}"


def _rows(flow: Flow, boxes: dict[Group, _Box]) -> list[list[_Box]]:
    """A group lies below the earlier ones that it reads, and an input just above its first reader."""
    first_reads: dict[Group, int] = {}
    for group in (*flow.work, *flow.outputs):
        box = boxes[group]
        box.row = 1 + max((boxes[source].row for source in group.sources), default=0)
        for source in group.sources:
            first_reads[source] = min(box.row, first_reads.get(source, box.row))
    for group in flow.inputs:
        boxes[group].row = first_reads.get(group, 1) - 1
    rows: list[list[_Box]] = [[] for _ in range(1 + max((box.row for box in boxes.values()), default=-1))]
    for box in boxes.values():
        rows[box.row].append(box)
    return rows


def _place(rows: list[list[_Box]], boxes: dict[Group, _Box]) -> tuple[float, list[float]]:
    """Centres each row on x = 0. Gives half the width, and the bottom of each row."""
    half_width, bottoms = 0.0, list[float]()
    for row in rows:
        row.sort(key=lambda box: statistics.fmean([boxes[source].x for source in box.group.sources] or [0]))
        left = -(sum(box.width + _LINE for box in row) - _LINE) / 2
        top, half_width = _GAP + (bottoms[-1] if bottoms else 0), max(half_width, -left)
        for box in row:
            box.x, box.y = left + box.width / 2, top
            left += box.width + _LINE
        bottoms.append(top + max((box.height for box in row), default=0))
    return half_width, bottoms


def _lanes(boxes: dict[Group, _Box]) -> dict[Group, int]:
    """Edges that pass a row go down the margin, in one lane for each source while it needs one."""
    spans: dict[Group, tuple[int, int]] = {}
    for box in boxes.values():
        for source in box.group.sources:
            if (row := boxes[source].row) != box.row - 1:
                first, last = spans.get(source, (row, row))
                spans[source] = min(first, box.row - 1), max(last, box.row - 1)
    lanes, in_use = {}, list[tuple[int, int]]()
    for source, (first, last) in sorted(spans.items(), key=lambda item: item[1]):
        lanes[source] = heapq.heappop(in_use)[1] if in_use and in_use[0][0] < first else len(in_use)
        heapq.heappush(in_use, (last, lanes[source]))
    return lanes


def _route(source: _Box, target: _Box, bottoms: list[float], lane: float) -> str:
    below = bottoms[source.row]
    if source.row == target.row - 1:
        middle, end = below + _GAP / 2, target.x + (source.x - target.x) / (4 + abs(source.x - target.x) / 24)
        curve = f"C{source.x:.0f} {middle:.0f} {end:.0f} {middle:.0f} {end:.0f} {target.y:.0f}"
        return f"M{source.x:.0f} {source.y + source.height:.0f}V{below:.0f}{curve}"
    leave, enter = (box.x + box.width / 2 - _PADDING for box in (source, target))
    down = f"V{below + _GAP / 4:.0f}H{lane:.0f}V{target.y - _GAP / 3:.0f}H{enter:.0f}V{target.y:.0f}"
    return f"M{leave:.0f} {source.y + source.height:.0f}{down}"


def _drawn(box: _Box) -> Iterator[str]:
    group = box.group
    classes = {word for kernel in group.kernels for word in (kernel.engine, kernel.kind)} or {"port"}
    notes = [f"{kernel.name}: {kernel.note}" for kernel in group.kernels if kernel.note]
    notes += (f"{node.name}: {reason}" for node in group.nodes for reason in node.reasons)
    place = f"translate({box.x - box.width / 2:.0f} {box.y:.0f})"
    yield f'<g class="{escaped(" ".join(sorted(classes)))}" transform="{place}">'
    yield f"<title>{'&#10;'.join(map(escaped, notes or [group.name]))}</title>"
    yield f'<rect width="{box.width:.0f}" height="{box.height:.0f}" rx="{4 if group.kernels else 12}"/>'
    for number, line in enumerate([*box.headings, *box.lines], 1):
        weight = ' class="heading"' * (number <= len(box.headings))
        yield f'<text x="{_PADDING}" y="{_LINE * number}"{weight}>{escaped(line)}</text>'
    yield "</g>"
