"""Turns the trace of a cell that keeps its rows apart into a source for rows that lie end to end."""

from dataclasses import replace

from recurro.frontends.torch.cell import Trace
from recurro.ir.dims import Shape, Symbol, symbols_of
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.signature import Port
from recurro.ir.source import Source, TensorInfo
from recurro.passes.differentiate.rows import keeps_apart
from recurro.passes.drawing_ahead import SHAPED_DRAWS, drawn_ahead
from recurro.passes.keying import random_nodes
from recurro.passes.specialise import specialise

#: Any size serves for the proof, since it holds for all or fails.
_HINT = 7


def packed_source(trace: Trace) -> Source | None:
    """For a trace without lengths. It gives None unless each row would get the same results on its own.

    The source takes each x with a batch of one and all the entries for its steps, and gives y so. After the
    trace's inputs it takes the spans of a packed scan, and a tensor that is as long as the longest row.
    """
    source, (sequences, states, *_), time = trace.source, trace.arguments.counts, trace.arguments.batch_first
    source = replace(source, graph=drawn_ahead(source.graph))
    batched = ["B" in shape for shape in trace.shapes]
    if batched != [n < sequences + states for n in range(len(batched))] or not _keeps_rows_apart(source):
        return None
    graph, spans, longest = source.graph.copied(), Value(name="spans"), Value(name="longest")
    batches = {
        (x, shape.index("B"))
        for x, shape in zip(graph.inputs, trace.shapes[: sequences + states], strict=False)
    }

    def packed(node: Node) -> Node:
        if node.op == "masked_scan":
            return replace(node, op="packed_scan", inputs=(spans, longest, *node.inputs[1:]))
        if node.op == "shape" and (node.inputs[0], node.attributes["start"]) in batches:
            axis = int(not time)
            return replace(node, inputs=graph.inputs[:1], attributes={"start": axis, "end": axis + 1})
        return node

    packed_graph = IRGraph((*graph.inputs, spans, longest), tuple(map(packed, graph.nodes)), graph.outputs)
    leading = (1, "N") if time else ("N", 1)
    inputs = [replace(x, shape=(*leading, *(x.shape or ())[2:])) for x in source.inputs[:sequences]]
    tables = TensorInfo("spans", DType.I64.numpy, (2, "B")), TensorInfo("longest", DType.I64.numpy, ("T",))
    return Source(packed_graph, (*inputs, *source.inputs[sequences:], *tables), source.outputs)


def _keeps_rows_apart(source: Source) -> bool:
    """Numbers that are drawn ahead are independent, so any other tensor of their shape may stand for them."""
    source = replace(source, graph=source.graph.copied())
    for node in source.graph.nodes:
        if node.op in SHAPED_DRAWS:
            node.op, node.attributes = "cast", {"to": node.attributes["dtype"]}
    if any(random_nodes(source.graph)):
        return False
    symbols = {dim: Symbol(dim) for x in source.inputs for dim in x.shape or () if isinstance(dim, str)}

    def shape_of(info: TensorInfo) -> Shape:
        return tuple(n if isinstance(n, int) else symbols[str(n)].dim for n in info.shape or ())

    ports = [Port(x.name, DType.of(x.dtype), shape_of(x)) for x in source.inputs]
    graph, signature = specialise(source, ports, dict.fromkeys(symbols.values(), _HINT), None)
    is_free = not any(symbols["B"] in symbols_of(guard.dim) for guard in signature.guards)
    return is_free and keeps_apart(graph.pruned(), symbols["B"])
