"""The fallback: runs a node that no engine takes through `onnx.reference`, if its op is allowed there."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from recurro.compiler.segments.segment import HostSegment, ModelCall
from recurro.compiler.transfers import on_host
from recurro.errors import UnsupportedError
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph
from recurro.ops.composite import describe


class FallbackSegment(HostSegment):
    """A segment of one node that falls back. Making it raises an UnsupportedError if that is not allowed."""

    def __init__(self, graph: IRGraph) -> None:
        from recurro.frontends.onnx.reference import ReferenceNode

        super().__init__(graph, "fallback", "fallback", "onnx.reference")
        self._meaning = ReferenceNode(self._node)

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


def _plain(value: Any) -> Array:
    """Brings a result of `onnx.reference` into the form that engines read."""
    array = np.require(np.asarray(value), requirements=["C", "A"])
    return array.astype(object) if array.dtype.kind == "U" else array
