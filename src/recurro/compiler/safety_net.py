"""A segment of one node that no engine takes, run by `onnx.reference`."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from recurro.compiler.segment import Call, PlacedKernel
from recurro.compiler.transfers import on_host
from recurro.engines.engine import KernelReport
from recurro.errors import UnsupportedError
from recurro.ir.graph import Graph
from recurro.ops.composite import describe


class SafetyNet:
    def __init__(self, graph: Graph) -> None:
        from onnx.reference import ReferenceEvaluator

        from recurro.frontends.onnx import node_model

        self.graph = graph
        (self._node,) = graph.nodes
        model, names = node_model(self._node)
        self._names = [name for name, x in zip(names, self._node.inputs, strict=True) if x is not None]
        report = KernelReport("fallback", "fallback", self._node.sources, "onnx.reference")
        self._kernel = PlacedKernel("fallback", report)
        try:
            self._evaluator = ReferenceEvaluator(model)
        except Exception as error:  # its errors share no base class
            raise self._failure("has no implementation of", error) from error

    def run(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        feeds = {
            n: on_host(x, call.stream) for n, x in zip(self._names, inputs, strict=True) if n is not None
        }
        start = time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                results = iter(self._evaluator.run(None, feeds))
        except Exception as error:
            raise self._failure("failed on", error) from error
        call.spend(self._kernel, time.perf_counter() - start)
        return [_plain(next(results)) if value.name else None for value in self.graph.outputs]

    def kernels(self) -> Iterator[PlacedKernel]:
        yield self._kernel

    def _failure(self, verb: str, error: Exception) -> UnsupportedError:
        cause = str(error.__cause__ or error).partition("\n")[0][:300]
        return UnsupportedError(
            f"no engine takes the {describe(self._node)}, and onnx.reference {verb} it: {cause}"
        )


def _plain(value: Any) -> Any:
    """With each array in the form that engines read."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_plain(element) for element in value]
    array = np.require(np.asarray(value), requirements=["C", "A"])
    return array.astype(object) if array.dtype.kind == "U" else array
