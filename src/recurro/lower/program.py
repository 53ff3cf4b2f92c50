"""The way in: from a typed graph of primitives to a program of kernels."""

from dataclasses import replace

from recurro.ir.graph import IRGraph
from recurro.ir.signature import Signature
from recurro.ir.strides import span
from recurro.lower.kernels import Program
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Buffer
from recurro.lower.translate.block import Block, LoweringOptions
from recurro.lower.translate.graphs import translate
from recurro.lower.translate.loops.chunks import is_written_in_chunks
from recurro.lower.translate.products.winograd import largest_filter
from recurro.lower.views import Region


def lower(graph: IRGraph, signature: Signature, options: LoweringOptions | None = None) -> Program:
    """Translates a graph and fuses the result."""
    return fuse(translate_graph(graph, signature, options or LoweringOptions()))


def fuse(program: Program) -> Program:
    """Joins a translated program's steps into as few kernels as pays."""
    return replace(program, steps=tuple(finished(program.steps, program.outputs)))


def translate_graph(graph: IRGraph, signature: Signature, options: LoweringOptions) -> Program:
    """Makes a step for each stored value. `graph` has an input and an output for each of the ports."""
    count = len(signature.inputs)
    regions = []
    values, ports = (*graph.inputs, *graph.outputs), (*signature.inputs, *signature.outputs)
    for position, (value, port) in enumerate(zip(values, ports, strict=True)):
        size = span(value.shape, port.strides)
        buffer = Buffer(value.dtype, size, "input" if position < count else "output", position)
        regions.append(Region.strided(buffer, value.shape, port.strides))
    block = Block(options=replace(options, largest_filter=largest_filter(graph)))
    outputs = list(zip(graph.outputs, regions[count:], strict=True))
    homes = {value: region for value, region in outputs if is_written_in_chunks(value)}
    results = translate(graph, block, [region.view for region in regions[:count]], homes)
    for (value, region), result in zip(outputs, results, strict=True):
        if homes.get(value) is not region:
            block.fill(region, result)
    buffers = tuple(region.buffer for region in regions)
    return Program(buffers[:count], buffers[count:], tuple(block.steps))
