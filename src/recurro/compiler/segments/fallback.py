"""A segment of one node that no engine takes, run by `onnx.reference` if its op is on the allow-list."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from recurro.compiler.segments.segment import ModelCall, PlacedKernel
from recurro.compiler.transfers import on_host
from recurro.engines.engine import KernelReport
from recurro.errors import UnsupportedError
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph
from recurro.ops.composite import describe


class SafetyNet:
    def __init__(self, graph: IRGraph) -> None:
        from recurro.frontends.onnx.reference import NetNode

        self.graph = graph
        (self._node,) = graph.nodes
        self._meaning = NetNode(self._node)
        report = KernelReport("fallback", "fallback", self._node.sources, "onnx.reference")
        self._kernel = PlacedKernel("fallback", report)

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any]:
        operands, start = [on_host(x, call.stream) for x in inputs], time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                results = self._meaning.run(operands)
            outputs = [_plain(results[n]) for n in range(len(self.graph.outputs))]
        except Exception as error:  # Its errors share no base class.
            cause = str(error.__cause__ or error).partition("\n")[0][:300]
            raise UnsupportedError(
                f"no engine takes the {describe(self._node)}, and onnx.reference failed on it: {cause}"
            ) from error
        call.spend(self._kernel, time.perf_counter() - start)
        return outputs

    def kernels(self) -> Iterator[PlacedKernel]:
        yield self._kernel


def _plain(value: Any) -> Array:
    """In the form that engines read."""
    array = np.require(np.asarray(value), requirements=["C", "A"])
    return array.astype(object) if array.dtype.kind == "U" else array
