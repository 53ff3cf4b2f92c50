"""The ONNX importer."""

from recurro.frontends.onnx.importer import import_model

__all__ = ["import_model"]
