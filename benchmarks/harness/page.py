"""A suite's page of results: what it holds, how it is written as Markdown, and how it is read back.

The prose of each page is a template in benchmarks/templates, whose fields the suite fills in.
"""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness.charts import Ratios, draw_speedups

PAGES = Path(__file__).resolve().parents[2] / "docs" / "performance"
TEMPLATES = Path(__file__).resolve().parents[1] / "templates"
_EMPTY_TABLE = "<no rows>"
NO_LOSSES = "none"
_SUMMARY_COLUMNS = ("measure", "against", "rows", "result", "lowest", "losses")


@dataclass(frozen=True)
class Machine:
    """What a suite ran on."""

    hardware: str
    software: str = ""
    #: The name of a CPU's vector instructions, such as AVX2.
    vectors: str = ""
    #: A sentence on the measured limits of a core.
    ceilings: str = ""


class Comparison(NamedTuple):
    """One line of the summary at the top of a page. A headline is in bold, and the overview repeats it."""

    measure: str
    peer: str
    rows: int
    result: str
    lowest: str = ""
    losses: str = ""
    is_headline: bool = False


@dataclass(frozen=True)
class Page:
    """A suite's results. Comparisons, tables and panels that have no rows are left off the page."""

    suite: str
    machine: Machine
    comparisons: Sequence[Comparison]
    #: The value of each field of the suite's template.
    fields: Mapping[str, object]
    #: The speed-ups to draw, by the title of their panel.
    chart: Mapping[str, Ratios] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """A suite whose title names the CPU's vector instructions has a page for each kind of them."""
        if "{machine.vectors}" not in template(self.suite):
            return self.suite
        return self.suite + "-" + re.sub(r"\W", "", self.machine.vectors.lower())

    def text(self, command: str) -> str:
        machine = self.machine
        facts = {"Hardware": machine.hardware, "Limits": machine.ceilings, "Software": machine.software}
        lines = [
            [measure, peer, str(rows), f"**{result}**" if is_headline else result, lowest, losses]
            for measure, peer, rows, result, lowest, losses, is_headline in self.comparisons
            if rows
        ]
        summary = [
            "This command writes the whole page, and [the overview](../performance.md) explains its terms.",
            f"    {command}",
            "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact),
            "## Means and losses",
            markdown_table(_SUMMARY_COLUMNS, lines, numbers=False),
            f"![The speed-up of each row]({self.name}.svg)" * any(self.chart.values()),
        ]
        text = template(self.suite).format(machine=machine, summary="\n\n".join(summary), **self.fields)
        sections = [x for x in re.split(r"(?m)^(?=## )", text) if _EMPTY_TABLE not in x]
        return re.sub(r"\n{3,}", "\n\n", "".join(sections)).rstrip() + "\n"

    def write(self, folder: Path, command: str) -> Path:
        """Writes the page and its chart into `folder`, in place of any that are there."""
        path = folder / f"{self.name}.md"
        path.write_text(self.text(command), encoding="utf-8")
        if panels := {title: ratios for title, ratios in self.chart.items() if ratios}:
            draw_speedups(path.with_suffix(".svg"), panels)
        return path


def template(name: str) -> str:
    return (TEMPLATES / f"{name}.md").read_text(encoding="utf-8")


class Summary(NamedTuple):
    """The top of a page that has been written."""

    title: str
    hardware: str
    comparisons: list[Comparison]


def read_summary(path: Path) -> Summary:
    pattern = r"# ([^\n]+)\n.*?\n- Hardware: ([^\n]+)\n.*?\n## Means and losses\n\n(.*?)\n\n"
    if not (found := re.match(pattern, path.read_text(encoding="utf-8"), re.DOTALL)):
        raise SystemExit(f"{path} is not a page that a benchmark wrote")
    title, hardware, table = found.groups()
    comparisons = []
    for line in table.splitlines()[2:]:
        measure, peer, rows, result, lowest, losses = (cell.strip() for cell in line.split("|")[1:-1])
        is_headline = result.startswith("**")
        comparisons.append(
            Comparison(measure, peer, int(rows), result.strip("*"), lowest, losses, is_headline)
        )
    return Summary(title, hardware, comparisons)


def mean_speedup(measure: str, peer: str, ratios: Ratios, *, is_headline: bool = False) -> Comparison:
    """Sums up rows by their geometric mean. A loss is a row whose speed-up is printed as less than 1.00."""
    if not ratios:
        return Comparison(measure, peer, 0, "")
    row, least = min(ratios.items(), key=lambda item: item[1])
    lost = [f"{name} ({times(ratio)})" for name, ratio in ratios.items() if round(ratio, 2) < 1]
    lowest, losses = f"{times(least)}, {row}", ", ".join(lost) or NO_LOSSES
    if len(lost) == len(ratios) > 1:
        lowest, losses = times(least), f"all {len(lost)} rows, {span(ratios.values(), '{:.2f}x')}"
    mean = times(statistics.geometric_mean(ratios.values()))
    return Comparison(measure, peer, len(ratios), mean, lowest, losses, is_headline)


def relative_cost(
    measure: str, peer: str, cost: str, ratios: Ratios, *, is_headline: bool = False
) -> Comparison:
    """Sums up rows by the range of recurro's time or memory over the peer's. A loss is a row above 1.00."""
    lost = [name for name, ratio in ratios.items() if round(ratio, 2) > 1]
    losses = f"all {len(lost)} rows" if len(lost) == len(ratios) > 1 else ", ".join(lost) or NO_LOSSES
    result = f"{span(ratios.values())} times {cost}"
    return Comparison(measure, peer, len(ratios), result, "", losses, is_headline)


def span(values: Iterable[float], form: str = "{:.2f}") -> str:
    """The least and the greatest value, or one of them if they print alike."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(form.format, ordered[:1] + ordered[-1:])))


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def microseconds(seconds: float) -> str:
    micro = seconds * 1e6
    return f"{micro:.0f}" if micro >= 100 else f"{micro:.1f}" if micro >= 10 else f"{micro:.2f}"


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown_table(columns: Sequence[str], rows: Sequence[Sequence[str]], numbers: bool = True) -> str:
    """With `numbers`, all columns but the first are aligned on the right."""
    rule = ["---", *["--:" if numbers else "---"] * (len(columns) - 1)]
    return "\n".join(map(markdown_row, [columns, rule, *rows])) if rows else _EMPTY_TABLE
