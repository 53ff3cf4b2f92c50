"""Groups a model's source nodes by kernel, and finds how data passes between the groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from recurro.compiler.segments.report import Explanation, KernelEntry, NodeEntry, listed_nodes
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.source import Source

#: These read only dims, so no data passes through them.
_MEASURES = ("shape", "size")


@dataclass(eq=False)
class Group:
    """One box of the graph: the nodes that end in one kernel, with the kernels that lead up to that one.

    A group with no kernels stands for an input or an output of the model.
    """

    name: str
    kernels: list[KernelEntry] = field(default_factory=list)
    nodes: list[NodeEntry] = field(default_factory=list)
    #: The groups that it reads.
    sources: dict["Group", None] = field(default_factory=dict)


@dataclass(frozen=True)
class Flow:
    """A model as a graph of groups. `work` is in the order of execution. A folded node is in no group."""

    inputs: list[Group]
    work: list[Group]
    outputs: list[Group]


def flow_of(source: Source, explanation: Explanation) -> Flow:
    kernels = {kernel.name: kernel for kernel in explanation.kernels}
    groups = {name: Group(name) for name in kernels}
    homes: dict[Node, Group] = {}
    for node, entry in zip(listed_nodes(source.graph).values(), explanation.nodes, strict=True):
        if entry.kernels:
            loops = [name for name in entry.kernels if kernels[name].kind == "recurrence"]
            homes[node] = groups[(loops or entry.kernels)[-1]]
            homes[node].nodes.append(entry)
    # A kernel in which no node ends, such as a layer's input projection, joins one of its nodes.
    joined = {name: home for home in groups.values() for entry in home.nodes for name in entry.kernels}
    for name, kernel in kernels.items():
        (groups[name] if groups[name].nodes else joined.get(name, groups[name])).kernels.append(kernel)
    inputs = [Group(info.name) for info in source.inputs]
    results = _follow(source.graph, [{group: None} for group in inputs], homes)
    outputs = [Group(info.name, sources=x) for info, x in zip(source.outputs, results, strict=True)]
    return Flow(inputs, [group for group in groups.values() if group.kernels], outputs)


def _follow(
    graph: IRGraph, inputs: Sequence[dict[Group, None]], homes: dict[Node, Group]
) -> list[dict[Group, None]]:
    """Fills in the groups' sources, and gives the groups that each output of the graph comes from."""
    origins: dict[Value | None, dict[Group, None]] = dict(zip(graph.inputs, inputs, strict=False))
    for node in graph.nodes:
        read = [origins.get(value, {}) for value in node.inputs]
        first_captured = len(read) - node.captures
        own = _merged(read[:first_captured] if node.regions else read)
        # An arm with no work, beside one with some, is an arm that was not taken.
        taken = [region for region in node.regions if any(inner in homes for inner in region.walk())]
        inside = [
            _follow(region, [own] * (len(region.inputs) - node.captures) + read[first_captured:], homes)
            for region in taken or node.regions
        ]
        made = [_merged([own, *(x for results in inside for x in results)])] * len(node.outputs)
        if node.op == "if" and node not in homes:
            made = [_merged(arms) for arms in zip(*inside, strict=False)]
        elif home := homes.get(node):
            home.sources |= {group: None for x in made[:1] for group in x if group is not home}
            made = [{home: None}] * len(node.outputs)
        elif node.op in _MEASURES:
            made = []
        origins.update(zip(node.outputs, made, strict=False))
    return [origins.get(value, {}) for value in graph.outputs]


def _merged(parts: Sequence[dict[Group, None]]) -> dict[Group, None]:
    return parts[0] if len(parts) == 1 else {group: None for part in parts for group in part}
