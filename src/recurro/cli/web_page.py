"""The page that `explain -o` writes. It is one file, with no script, and loads nothing."""

from collections.abc import Iterable, Sequence

from recurro.cli.drawing import drawing, escaped
from recurro.compiler.segments.flow import Flow
from recurro.compiler.segments.report import Explanation, shortened

#: Of a group's engines, the last here gives its colour.
_COLOURS = {
    "folded": "#eeeeee",
    "cpu": "#c4e4f7",
    "cuda": "#b3e2d5",
    "reference": "#f8eea0",
    "fallback": "#f2bf99",
}
_STYLE = """
body { font: 14px system-ui, sans-serif; color: #111; background: #fff; margin: 2em }
svg text { font: 12px monospace; white-space: pre }
svg .heading { font-weight: bold }
rect { fill: #fff; stroke: #555 }
.recurrence rect { stroke-width: 3 }
.edge { fill: none; stroke: #777; marker-end: url(#tip) }
.edge:hover { stroke: #d00; stroke-width: 2.5 }
span { padding: 2px 8px }
table { border-collapse: collapse }
th, td { text-align: left; vertical-align: top; padding: 2px 8px; border-bottom: 1px solid #ccc }
""" + "".join(
    f".{x} {{ background: {colour} }} .{x} rect {{ fill: {colour} }}\n" for x, colour in _COLOURS.items()
)


def web_page(title: str, explanation: Explanation, flow: Flow) -> str:
    engines = [node.engine for node in explanation.nodes]
    legend = (f'<span class="{x}">{x}: {engines.count(x)}</span>' for x in _COLOURS if x in engines)
    kernels = ([x.name, x.engine, x.kind, shortened(x.nodes), x.note] for x in explanation.kernels)
    nodes = (
        [x.name, x.engine, x.op, ", ".join(x.kernels), "; ".join(x.reasons) or x.note]
        for x in explanation.nodes
    )
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
            f"<title>{escaped(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escaped(title)}</h1>",
            f"<p>Nodes by engine: {' '.join(legend)}</p>",
            "<p>A box holds the nodes that end in one kernel, and a thick border marks a fused recurrence. "
            "Folded nodes left no work, and are only in the table.</p>",
            drawing(flow),
            "<h2>Kernels</h2>",
            _table(["kernel", "engine", "kind", "nodes", "note"], kernels),
            "<h2>Nodes</h2>",
            _table(["node", "engine", "op", "kernels", "reasons"], nodes),
            "</html>\n",
        ]
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The second cell of a row is its engine."""
    lines = [f"<tr>{''.join(f'<th>{cell}</th>' for cell in header)}</tr>"]
    for name, engine, *others in (map(escaped, row) for row in rows):
        cells = "".join(f"<td>{cell}</td>" for cell in others)
        lines.append(f'<tr><td>{name}</td><td class="{engine}">{engine}</td>{cells}</tr>')
    return "\n".join(["<table>", *lines, "</table>"])
