"""The report of what a model became: its kernels, and where each source node went."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from recurro.compiler.segments.placement import label
from recurro.compiler.segments.segment import PlacedKernel
from recurro.ir.graph import IRGraph, Node
from recurro.ops.composite import display_op, is_listed
from recurro.printable import table

FOLDED = "folded"
NAMES_SHOWN = 4


@dataclass(frozen=True)
class KernelEntry:
    name: str
    engine: str
    kind: str
    nodes: list[str]
    note: str


@dataclass(frozen=True)
class NodeEntry:
    """`reasons` says why the model's engine did not take it. `note` says what else is unusual."""

    name: str
    op: str
    engine: str
    kernels: list[str]
    reasons: list[str]
    note: str


@dataclass(frozen=True, repr=False)
class Explanation:
    nodes: list[NodeEntry]
    kernels: list[KernelEntry]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def turned_away(self) -> "Explanation":
        """Only the nodes that have reasons, and no kernels."""
        return Explanation([node for node in self.nodes if node.reasons], [])

    def __repr__(self) -> str:
        kernels = [[k.name, k.engine, k.kind, shortened(k.nodes), k.note] for k in self.kernels]
        nodes = [
            [n.name, n.op, n.engine, shortened(n.kernels), "; ".join(n.reasons) or n.note] for n in self.nodes
        ]
        tables = [table(["kernel", "engine", "kind", "nodes", "note"], kernels)] if kernels else []
        if nodes or not kernels:
            tables.append(table(["node", "op", "engine", "kernels", "reasons"], nodes))
        return "\n\n".join(tables)


def listed_nodes(graph: IRGraph) -> dict[int, Node]:
    """By their numbers as sources, in the order of a report."""
    return {number: node for node in filter(is_listed, graph.walk()) for number in node.sources}


def explain(
    graph: IRGraph,
    kernels: Sequence[PlacedKernel],
    reasons: Mapping[Node, Sequence[str]],
    notes: Mapping[Node, str],
) -> Explanation:
    listed = listed_nodes(graph)
    work: dict[int, list[KernelEntry]] = {number: [] for number in listed}
    entries, uses = [], dict[str, int]()
    for kernel in kernels:
        report, numbers = kernel.report, sorted(kernel.report.sources & listed.keys())
        uses[report.name] = count = uses.get(report.name, 0) + 1
        name = report.name if count == 1 else f"{report.name}.{count}"  # each segment names its own
        entries.append(
            KernelEntry(name, kernel.engine, report.kind, [label(listed[n]) for n in numbers], report.note)
        )
        for number in numbers:
            work[number].append(entries[-1])
    nodes = [
        NodeEntry(
            label(node),
            display_op(node),
            work[number][0].engine if work[number] else FOLDED,
            [kernel.name for kernel in work[number]],
            list(reasons.get(node, ())),
            notes.get(node, ""),
        )
        for number, node in listed.items()
    ]
    return Explanation(nodes, entries)


def shortened(names: Sequence[str]) -> str:
    hidden = len(names) - NAMES_SHOWN
    return ", ".join(names) if hidden <= 1 else f"{', '.join(names[:NAMES_SHOWN])} and {hidden} more"
