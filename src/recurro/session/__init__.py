"""ONNX Runtime's Python interface, so that a program written for it runs on recurro."""
