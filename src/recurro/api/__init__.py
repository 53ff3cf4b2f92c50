"""The objects that users hold. The ops, ONNX and LLVM are slow to import, and wait until they are needed."""
