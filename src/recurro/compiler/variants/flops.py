"""Counts the arithmetic in a graph's matrix products and convolutions, as torch's FlopCounterMode does."""

from recurro.ir.dims import Dim, product
from recurro.ir.graph import IRGraph, Node
from recurro.ops import primitives as p


def product_flops(graph: IRGraph) -> Dim:
    """Counts two for each term of each sum, and every step of a scan, whatever its rows' lengths."""
    return sum(map(_flops, graph.nodes))


def _flops(node: Node) -> Dim:
    match p.primitive_of(node):
        case p.Matmul():
            return 2 * product(node.outputs[0].shape) * node.operands[0].shape[-1]
        case p.Conv():
            return 2 * product(node.outputs[0].shape) * product(node.operands[1].shape[1:])
        case p.ConvGradient():
            return 2 * product(node.operands[1].shape) * product(node.outputs[0].shape[1:])
        case p.Scan(steps=steps):
            return steps * product_flops(node.regions[0])
        case p.ChunkScan() as op:
            return op.chunks * product(op.items) * product_flops(node.regions[0])
    return 0
