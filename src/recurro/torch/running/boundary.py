"""What lies between a caller's tensors and the program of a recorded source.

A program that draws random numbers takes one more input, a key from torch's generator of the device. It is a
pure function of that key, so its backward pass sees the same numbers. A program takes and gives a complex
tensor as reals, with a last axis for the two parts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.source import Source, TensorInfo
from recurro.passes.drawing_ahead import drawn_ahead
from recurro.passes.keying import keyed, random_nodes
from recurro.torch.running.tensors import Tensors

#: torch draws no unsigned integers of this size.
_KEY = TensorInfo("(random key)", DType.I64.numpy, (2,))
#: Each word of a key is below this.
KEYS = (1 << 63) - 1


def keyed_source(source: Source) -> Source:
    """The source of the program, whose last input is the key. It is `source` itself if that draws nothing."""
    if not any(random_nodes(source.graph)):
        return source
    graph, key = keyed(drawn_ahead(source.graph), ""), Value(name=_KEY.name)
    unsigned = Node("cast", (key,), graph.inputs[-1:], {"to": DType.U64})
    graph = IRGraph((*graph.inputs[:-1], key), (unsigned, *graph.nodes), graph.outputs)
    graph.number_sources()
    return replace(source, graph=graph, inputs=(*source.inputs, _KEY))


class Boundary(NamedTuple):
    """Whether a program takes a key, and the positions of its complex inputs and outputs."""

    draws: bool = False
    complex_inputs: tuple[int, ...] = ()
    complex_outputs: tuple[int, ...] = ()

    @staticmethod
    def of(source: Source, inputs: Sequence[torch.dtype], outputs: Sequence[torch.dtype]) -> "Boundary":
        """For a source as it was recorded, whose inputs and outputs have these dtypes in torch."""
        first, second = (tuple(n for n, x in enumerate(side) if x.is_complex) for side in (inputs, outputs))
        return Boundary(any(random_nodes(source.graph)), first, second)

    def inputs(self, tensors: list[torch.Tensor], *, with_empty_key: bool = False) -> list[torch.Tensor]:
        """Those of the program, for one call."""
        if self.complex_inputs:
            tensors = [
                torch.view_as_real(x.resolve_conj()) if n in self.complex_inputs else x
                for n, x in enumerate(tensors)
            ]
        if not self.draws:
            return tensors
        if with_empty_key:
            return [*tensors, tensors[0].new_empty(2, dtype=torch.int64)]
        return [*tensors, torch.randint(KEYS, (2,), dtype=torch.int64, device=tensors[0].device)]

    def outputs(self, results: Tensors) -> Tensors:
        """The caller's, from the program's."""
        if not self.complex_outputs:
            return results
        return [torch.view_as_complex(y) if n in self.complex_outputs else y for n, y in enumerate(results)]
