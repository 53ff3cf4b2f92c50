"""A source node's ONNX form, which can be held and saved without importing onnx."""

from collections.abc import Sequence

from recurro.ir.graph import IRGraph, ItemType, Origin


class OnnxOrigin(Origin):
    def body(self, types: Sequence[ItemType]) -> IRGraph:
        from recurro.frontends.onnx.graphs import defined_body

        return defined_body(self, types)
