"""Quantizes an ONNX model to int8, as far as its accuracy allows."""
