"""Writes the graph of a model's kernels in Graphviz's DOT language, for `explain -o FILE.dot`."""

from collections.abc import Iterable

from recurro.compiler.segments.flow import Flow, Group
from recurro.printable import printable
from recurro.tables import shortened

#: The fill of each engine's boxes, here and on the web page.
COLOURS = {"cpu": "#c4e4f7", "cuda": "#b3e2d5", "reference": "#f8eea0", "fallback": "#f2bf99"}
#: Graphviz refuses a quoted string of more than 16 KiB, and a long line makes a box too wide to read.
_MOST_LINES, _LONGEST_LINE = 12, 120


def dot_graph(flow: Flow) -> str:
    numbers = {group: n for n, group in enumerate((*flow.inputs, *flow.work, *flow.outputs))}
    lines = ["digraph model {", 'node [fontname="monospace", fontsize=10, style=filled, fillcolor=white]']
    for group, n in numbers.items():
        lines.append(f"n{n} [{_box(group) if group.kernels else f'label={_quoted([group.name])}'}]")
        lines += (f"n{numbers[source]} -> n{n}" for source in group.sources)
    return "\n  ".join(lines) + "\n}\n"


def _box(group: Group) -> str:
    """A box lists its nodes and then its kernels. A thick border marks a fused recurrence."""
    label = [shortened([node.name for node in group.nodes])]
    label += (f"{x.name} on {x.engine}" + f": {x.shape}" * bool(x.shape) for x in group.kernels)
    notes = [f"{kernel.name}: {kernel.note}" for kernel in group.kernels if kernel.note]
    notes += (f"{node.name}: {reason}" for node in group.nodes for reason in node.reasons)
    border = 3 if any(kernel.kind == "recurrence" for kernel in group.kernels) else 1
    style = f'shape=box, penwidth={border}, fillcolor="{COLOURS[group.kernels[-1].engine]}"'
    return f"{style}, label={_quoted(label)}, tooltip={_quoted(notes or label)}"


def _quoted(lines: Iterable[str]) -> str:
    """Graphviz gives a meaning to backslashes and to HTML's entities, even in a quoted string."""
    kept = [printable(line)[:_LONGEST_LINE] for line in lines if line]
    kept[_MOST_LINES:] = ["..."] * (len(kept) > _MOST_LINES)
    escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in kept)
    return '"' + "\\n".join(escaped) + '"'
