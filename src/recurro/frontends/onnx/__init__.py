"""The ONNX importer."""

from recurro.frontends.onnx.importer import import_model
from recurro.frontends.onnx.reference import node_model

__all__ = ["import_model", "node_model"]
