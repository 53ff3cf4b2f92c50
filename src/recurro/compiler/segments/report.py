"""The report of what a model became: its engines, its recurrences, its kernels, and where each node went."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from recurro.compiler.segments.placement import label
from recurro.compiler.segments.segment import PlacedKernel
from recurro.engines.engine import RECURRENT_KINDS, KernelReport
from recurro.ir.graph import IRGraph, Node
from recurro.ops.composite import display_op, is_listed
from recurro.tables import counted, shortened, table, wrapped

FOLDED = "folded"
#: Unless the full report is asked for, a table has at most this many rows, and the summary so many causes.
MOST_ROWS, MOST_CAUSES = 30, 5
#: The source ops that expand into a scan or a while.
_STANDARD_OPS = {"rnn", "lstm", "gru", "dynamic_quantized_lstm", "layer", "cumsum", "cumprod"}
_RECURRENT_OPS = _STANDARD_OPS | {"scan", "batched_scan", "masked_scan", "packed_scan", "loop"}
_RECURRENT_OPS |= {"linear_attention", "windowed_linear_attention", "gated_delta_net"}


@dataclass(frozen=True)
class KernelEntry:
    """One kernel. `note` says how it was scheduled, and `shape` gives the sizes that it runs over."""

    name: str
    engine: str
    kind: str
    nodes: list[str]
    note: str
    shape: str = ""


@dataclass(frozen=True)
class NodeEntry:
    """One node. `reasons` says why the model's engine did not take it. `note` says what else is unusual."""

    name: str
    op: str
    engine: str
    kernels: list[str]
    reasons: list[str]
    note: str


@dataclass(frozen=True)
class RecurrenceEntry:
    """One recurrence. If it is not `fused`, `reason` says why, and `culprits` names any nodes at fault.

    A linear one takes `chunk` steps at a time. If a cell of your own does not, `not_chunked` says why.
    """

    name: str
    kernel: str
    fused: bool
    reason: str
    culprits: list[str]
    chunk: int = 0
    not_chunked: str = ""


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a model became. Printing it gives `text()`."""

    nodes: list[NodeEntry]
    kernels: list[KernelEntry]
    recurrences: list[RecurrenceEntry] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which leaves nothing out. `engines` counts the nodes of each engine."""
        return {"engines": dict(Counter(node.engine for node in self.nodes)), **asdict(self)}

    def turned_away(self) -> "Explanation":
        """Only the nodes that have reasons, and no kernels."""
        return Explanation([node for node in self.nodes if node.reasons], [])

    def summary(self, full: bool = False) -> list[str]:
        """A few lines on the engines, on which recurrences are fused, and on what was turned away."""
        kernels, nodes = (Counter(x.engine for x in xs) for xs in (self.kernels, self.nodes))
        engines = [
            f"{engine} runs {counted(nodes[engine], 'node')} in {counted(kernels[engine], 'kernel')}"
            for engine in kernels | nodes
            if engine != FOLDED
        ]
        lines = [f"engines: {'; '.join(engines) or 'none'}; {counted(nodes[FOLDED], 'node')} folded away"]
        fused = [x.name for x in self.recurrences if x.fused]
        share = f"{len(fused)} of {len(self.recurrences)} fused" if self.recurrences else "none"
        lines.append(f"recurrences: {share}" + f": {shortened(fused)}" * bool(fused))
        unfused = (
            (
                f"{x.name} ({x.kernel})" if x.kernel else x.name,
                f"because {x.reason}" + f"; see {shortened(x.culprits)}" * bool(x.culprits),
            )
            for x in self.recurrences
            if not x.fused
        )
        refused = (
            (x.name, f"({x.op}) to {x.engine}: {'; '.join(x.reasons)}") for x in self.nodes if x.reasons
        )
        chunked = dict.fromkeys(
            (x.name, f"in chunks of {x.chunk} steps") for x in self.recurrences if x.chunk
        )
        stepwise = dict.fromkeys(
            (x.name, f"because {x.not_chunked}") for x in self.recurrences if x.not_chunked
        )
        lines += [*_by_cause("not fused", unfused, full), *_by_cause("chunked", chunked, full)]
        lines += _by_cause("not chunked", stepwise, full)
        return lines + (list(_by_cause("turned away", refused, full)) or ["turned away: nothing"])

    def text(self, full: bool = False) -> str:
        """The summary and tables of the kernels and nodes, in 120 columns.

        Unless `full`, it leaves out folded nodes, and of a large model lists only what is remarkable.
        """
        kernels, nodes = self.kernels, self.nodes
        if not (kernels or self.recurrences):
            return _node_table(nodes)
        if not full:
            recurrent, nodes = {x.kernel for x in self.recurrences}, [x for x in nodes if x.engine != FOLDED]
            if len(kernels) > MOST_ROWS:
                kernels = [x for x in kernels if x.name in recurrent][:MOST_ROWS]
            if len(nodes) > MOST_ROWS:
                nodes = [x for x in nodes if x.note][:MOST_ROWS]
        parts = ["\n".join(map(wrapped, self.summary(full)))]
        if kernels:
            rows = [[x.name, x.engine, x.kind, x.shape, shortened(x.nodes)] for x in kernels]
            parts.append(
                table(["kernel", "engine", "kind", "shape", "nodes"], rows, [x.note for x in kernels])
            )
        if nodes:
            parts.append(_node_table(nodes))
        folded = 0 if full else sum(x.engine == FOLDED for x in self.nodes)
        others = len(self.nodes) - len(nodes) - folded
        hidden = {"kernel": len(self.kernels) - len(kernels), "node": others, "folded node": folded}
        if missing := ", ".join(counted(n, noun) for noun, n in hidden.items() if n):
            parts.append(f"not listed: {missing}; `explain --all`, or `text(full=True)`, lists everything")
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.text()


def _by_cause(heading: str, named_causes: Iterable[tuple[str, str]], full: bool) -> Iterator[str]:
    """One line for each distinct cause, with the names that share it."""
    names: dict[str, list[str]] = {}
    for name, cause in named_causes:
        names.setdefault(cause, []).append(name)
    shown = list(names)[: None if full else MOST_CAUSES]
    yield from (f"{heading}: {shortened(names.pop(cause))} {cause}" for cause in shown)
    if names:
        yield f"{heading}: {sum(map(len, names.values())):,} more, for other reasons"


def _node_table(nodes: Sequence[NodeEntry]) -> str:
    rows = [[x.name, x.op, x.engine, shortened(x.kernels)] for x in nodes]
    return table(["node", "op", "engine", "kernels"], rows, ["; ".join(x.reasons) or x.note for x in nodes])


def listed_nodes(graph: IRGraph) -> dict[int, Node]:
    """The model's own nodes, by their numbers as sources, in the order of a report."""
    return {number: node for node in filter(is_listed, graph.walk()) for number in node.sources}


def explain_passes(
    graph: IRGraph, engine: str, passes: Iterable[tuple[str, Sequence[KernelReport]]]
) -> Explanation:
    """Reports on the named passes of a layer, such as "forward". A kernel's name starts with its pass's."""
    kernels = [PlacedKernel(engine, replace(x, name=f"{name}:{x.name}")) for name, own in passes for x in own]
    return explain(graph, kernels, {}, {})


def explain(
    graph: IRGraph,
    kernels: Sequence[PlacedKernel],
    reasons: Mapping[Node, Sequence[str]],
    notes: Mapping[Node, str],
) -> Explanation:
    """Reports on the `kernels` that the source `graph` became."""
    listed = listed_nodes(graph)
    # The body of a loop that the host drives is a copy, whose nodes have the sources of the originals.
    why, remarks = (
        {x.sources: texts for x, texts in reasons.items()},
        {x.sources: y for x, y in notes.items()},
    )
    work: dict[int, list[KernelEntry]] = {number: [] for number in listed}
    entries, recurrences, uses, named = [], [], Counter[str](), set[Node]()
    chunked: set[tuple[str, Node]] = set()
    in_items = {n for _, x in kernels if x.kind == "items" and x.chunk for n in x.sources}
    for engine, report in kernels:
        numbers = sorted(
            report.sources & listed.keys(), key=lambda n: (listed[n].op not in _RECURRENT_OPS, n)
        )
        uses[report.name] += 1  # Each segment names its own.
        name = report.name if uses[report.name] == 1 else f"{report.name}.{uses[report.name]}"
        labels = [label(listed[n]) for n in numbers]
        entries.append(KernelEntry(name, engine, report.kind, labels, report.note, report.shape))
        for number in numbers:
            work[number].append(entries[-1])
        cells = [listed[n] for n in numbers if listed[n].op in _RECURRENT_OPS]
        if report.chunk and not report.obstacle:
            # One entry stands for all the kernels of a pass that its chunks have become.
            own_pass = name.rpartition(":")[0]
            is_main = report.kind == "items" or (report.kind == "recurrence" and in_items.isdisjoint(numbers))
            if is_main and (own := [x for x in cells if (own_pass, x) not in chunked]):
                chunked.update((own_pass, x) for x in own)
                recurrences.append(
                    RecurrenceEntry(" + ".join(map(label, own)), name, True, "", [], report.chunk)
                )
        elif report.kind in RECURRENT_KINDS or (cells and report.kind in ("host", "fallback")):
            reason = report.obstacle
            if not reason and report.kind != "recurrence":
                refusals = (x for cell in cells for x in why.get(cell.sources, ()))
                reason = "; ".join(refusals) or f"it runs on the {engine} engine"
            # A layer's kernel may also finish the work of the layer below, which has its own entry.
            own = [cell for cell in cells if cell not in named] or cells
            named.update(own)
            title = " + ".join(map(label, own)) or shortened(labels) or name
            blamed = (listed[n] for n in sorted(report.culprits & listed.keys()))
            culprits = dict.fromkeys(label(node) for node in blamed if node not in cells)
            stepwise = "" if all(cell.op in _STANDARD_OPS for cell in own) else report.unchunked
            recurrences.append(RecurrenceEntry(title, name, not reason, reason, list(culprits), 0, stepwise))
    nodes = [
        NodeEntry(
            label(node),
            display_op(node),
            work[number][0].engine if work[number] else FOLDED,
            [kernel.name for kernel in work[number]],
            list(why.get(node.sources, ())),
            remarks.get(node.sources, ""),
        )
        for number, node in listed.items()
    ]
    return Explanation(nodes, entries, recurrences)
