"""Writes the page of kernels for `explain -o FILE.html`. It has no script, and loads nothing."""

import html

from recurro.bench.profile import Profile, TimedKernel
from recurro.cli.graphviz import COLOURS
from recurro.cli.reports import TIMING_HEADER, profile_totals, timing_cells
from recurro.printable import printable
from recurro.tables import shortened

_STYLE = """
body { font: 14px system-ui, sans-serif; color: #111; background: #fff; margin: 2em }
li { margin: 2px 0 }
table { border-collapse: collapse; width: 100% }
th { position: sticky; top: 0; background: #fff }
th, td { text-align: left; vertical-align: top; padding: 3px 8px; border-bottom: 1px solid #ddd }
td { white-space: nowrap }
td:last-child { white-space: normal; overflow-wrap: anywhere; width: 40% }
:is(th, td):is(:nth-child(4), :nth-child(5), :nth-child(6)) { text-align: right }
.recurrence td:first-child, .loop td:first-child { font-weight: bold }
small { display: block; color: #555 }
""" + "".join(f".{engine} td:nth-child(2) {{ background: {colour} }}\n" for engine, colour in COLOURS.items())


def web_page(title: str, profile: Profile, inputs: list[str]) -> str:
    """`inputs` has a line on each input that was generated."""
    facts = [*profile.explanation.summary(full=True), profile_totals(profile), *inputs]
    header = ["kernel", "engine", "shape", *TIMING_HEADER, "", "nodes and schedule"]
    longest = max((x.seconds for x in profile.kernels), default=0)
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
            f"<title>{_escaped(title)}</title>\n<style>{_STYLE}</style>\n<h1>{_escaped(title)}</h1>",
            f"<ul>{''.join(f'<li>{_escaped(fact)}</li>' for fact in facts)}</ul>",
            "<p>The kernels are in the order in which they run. A floor is the least time that this CPU "
            "could take, and the limit is what sets it. A full bar is the slowest kernel's time.</p>",
            f"<table>\n<tr>{''.join(f'<th>{cell}</th>' for cell in header)}</tr>",
            *(_row(timed, profile, longest) for timed in profile.kernels),
            "</table>\n</html>\n",
        ]
    )


def _row(timed: TimedKernel, profile: Profile, longest: float) -> str:
    kernel = timed.kernel
    cells = [*map(_escaped, [kernel.name, kernel.engine, kernel.shape, *timing_cells(timed, profile)])]
    cells.append(f'<meter value="{timed.seconds / (longest or 1):.3f}"></meter>')
    nodes, first = _escaped(", ".join(kernel.nodes)), _escaped(shortened(kernel.nodes))
    nodes = nodes if nodes == first else f"<details><summary>{first}</summary>{nodes}</details>"
    cells.append(f"{nodes}<small>{_escaped(kernel.note)}</small>")
    classes = _escaped(f"{kernel.engine} {kernel.kind}")
    return f'<tr class="{classes}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
