"""The origin of a node that is read from a plan or a saved graph."""

from collections.abc import Sequence

from recurro.ir.graph import IRGraph, ItemType, Origin


class OnnxOrigin(Origin):
    """A node's saved ONNX form. onnx, which is slow to import, is loaded only if the body is needed."""

    def body(self, types: Sequence[ItemType]) -> IRGraph:
        from recurro.frontends.onnx.graphs import defined_body

        return defined_body(self, types)
